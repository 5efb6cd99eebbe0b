"""How commands reach a queue's daemon, and start it when it has work. All calls block.

The values of variables go to the daemon through its socket, and it keeps them in memory only.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import time
from collections.abc import Collection, Iterator
from typing import TypeVar

from sshlaunch import service
from sshlaunch.jobs import pending
from sshlaunch.jobs.pending import Queue
from sshlaunch.jobs.record import Record, Stored, unlock
from sshlaunch.notice import Notice, count
from sshlaunch.paths import code_stamp
from sshlaunch.spec.again import Restored, restore
from sshlaunch.spec.kept import values_of
from sshlaunch.spec.model import JobSpec
from sshlaunch.wire.control import Describe, Description, NoteStops, Orders, Scan, Trouble
from sshlaunch.wire.errors import InputError, LaunchError, OtherVersion
from sshlaunch.wire.link import Request
from sshlaunch.wire.local import BlockingLink

PATIENCE = 60.0  # a scan may read thousands of records
SHORT_PATIENCE = 3.0
LIMIT = "the queue moves only while this machine is up"

R = TypeVar("R")


@contextlib.contextmanager
def our_turn(queue: Queue) -> Iterator[None]:
    """Hold the `turn` lock, so that the daemon neither exits nor reads a half-written batch."""
    deadline = time.monotonic() + 2 * PATIENCE
    while (lock := queue.take_lock("turn", wait=False)) is None:
        if time.monotonic() > deadline:
            hint = f"a command may be frozen; find it with `fuser {queue.path('turn.lock')}`"
            raise LaunchError("another command keeps the queue locked", hint)
        time.sleep(0.02)
    try:
        discard_unsaved(queue)
        yield
    finally:
        unlock(lock)


@contextlib.contextmanager
def queue_for_new_jobs() -> Iterator[Queue]:
    """Take our turn in a queue whose daemon has exactly this code, or that has no daemon."""

    def is_ours(queue: Queue) -> bool:
        with contextlib.suppress(LaunchError):
            return not queue.has_daemon() or _describe(queue)["stamp"] == code_stamp()
        return not queue.has_daemon()

    for queue in filter(
        is_ours, sorted(pending.possible_queues(), key=lambda q: not q.has_daemon())
    ):
        with our_turn(queue):
            if is_ours(queue):
                yield queue
                return
    raise LaunchError(
        f"{pending.MOST_QUEUES} other installations of sshlaunch have queued jobs on this machine",
        "wait until the jobs of one have ended",
    )


def discard_unsaved(queue: Queue) -> None:
    """Remove the jobs of a `submit` that was killed halfway. The caller holds the `turn` lock."""
    if jobs := queue.listed("unsaved"):
        discard(queue, jobs)
        queue.clear("unsaved")


def discard(queue: Queue, jobs: list[str]) -> None:
    """Remove these jobs, except any that the daemon has launched. The daemon removes their code."""
    for job in jobs:
        record = Record(job)
        if not record.is_attended():
            shutil.rmtree(record.folder, ignore_errors=True)
            for kind in ("jobs", "on-end"):
                queue.remove(kind, job)


def describe() -> tuple[dict[str, str], list[Trouble]]:
    """Return why each job of this machine waits, and what will not go away by itself."""
    reasons: dict[str, str] = {}
    troubles: list[Trouble] = []
    for queue in pending.queues():
        try:
            described = _describe(queue) if queue.listed("jobs") else None
        except LaunchError as error:
            why = "; ".join(filter(None, [error.message, error.hint]))
            reasons |= dict.fromkeys(queue.listed("jobs"), why)
            continue
        if described:
            reasons |= described["reasons"]
            troubles += described["troubles"]
    return reasons, troubles


def as_warnings(troubles: list[Trouble], batches: Collection[str]) -> list[Notice]:
    ours = (one for one in troubles if one["batch"] in batches)
    return list(dict.fromkeys(Notice("warning", one["text"], one["hint"]) for one in ours))


def add_reasons(jobs: list[Stored], reasons: dict[str, str]) -> None:
    """Give each of these queued jobs the reason why it waits."""
    for job in jobs:
        name = job.manifest.spec["queued"]["machine"]
        if reason := reasons.get(job.manifest.id):
            job.reason = reason
        elif not Queue(name).is_here:
            job.reason = f"it is in the queue of {name}; `sshlaunch ps` there says more"
        job.reason = job.reason or "it is starting"


def resume() -> list[Notice]:
    """Start a daemon for each queue that has work, and no daemon."""
    notices: list[Notice] = []
    for queue in pending.queues():
        try:
            if queue.may_need_daemon() and _has_work(queue):
                with our_turn(queue):
                    notices += scan(queue, {}) if queue.may_need_daemon() else []
        except (OSError, LaunchError) as error:
            notices.append(Notice("warning", f"cannot resume the queue: {error}"))
    return notices


def scan(queue: Queue, orders: dict[str, Orders]) -> list[Notice]:
    """Have the daemon read the pending jobs. The caller holds the `turn` lock.

    With `orders`, this returns when the new jobs have their places.
    """
    notices: list[Notice] = []
    request = Scan(orders=orders, env=dict(os.environ), awaits_places=bool(orders))
    if queue.has_daemon():
        _ask(queue, request)
    else:
        request.orders = {**_orders_from_records(queue, orders, notices), **orders}
        _ask(queue, request, first_link=_start_daemon(queue))
    return notices


def note_stops() -> None:
    """Have the daemons give up the places of stopped jobs. One that is frozen does so later."""
    for queue in filter(Queue.has_daemon, pending.queues()):
        with contextlib.suppress(LaunchError):
            _ask(queue, NoteStops(), SHORT_PATIENCE)


def as_orders(spec: JobSpec) -> Orders:
    return {"values": values_of(spec), "env": dict(os.environ)}


def about_unchecked(restored: list[Restored]) -> list[Notice]:
    names = ", ".join(sorted({name for one in restored for name in one.unchecked}))
    text = f"taking {names} from the job's files and this shell: its record cannot check them"
    return [Notice("info", text)] if names else []


def about_lack(batch: str, lacking: Collection[str]) -> Trouble:
    flags = " ".join(f"-x {name}=VALUE" for name in lacking)
    return {
        "batch": batch,
        "kind": "variables",
        "text": f"{name_batch(batch)} cannot start without {', '.join(lacking)}",
        "hint": f"`sshlaunch rerun {batch} {flags}` lets it start",
    }


def name_batch(batch: str) -> str:
    return f"{'job' if Record(batch).folder.exists() else 'sweep'} {batch}"


def _has_work(queue: Queue) -> bool:
    is_left = (not Record(job).is_attended() for job in queue.listed("on-end"))
    return bool(queue.listed("jobs") or queue.listed("code") or any(is_left))


def _orders_from_records(
    queue: Queue, known: dict[str, Orders], notices: list[Notice]
) -> dict[str, Orders]:
    waiting = []
    for job in queue.listed("jobs"):
        with contextlib.suppress(InputError):  # `ps` names a damaged record
            stored = Record(job).load()
            if stored.state == "queued" and stored.manifest.submission not in known:
                waiting.append(stored.manifest)
    firsts, varying = {one.submission: one for one in waiting}, queue.listed("varying")
    restored = {k: restore(one.spec, one.variables, None, varying) for k, one in firsts.items()}
    if waiting:
        text = f"resuming the queue, with {count(len(waiting), 'job')}; {LIMIT}"
        notices += [Notice("info", text), *about_unchecked(list(restored.values()))]
    lacks = [(firsts[key].batch, one.spec.environment.lacking) for key, one in restored.items()]
    notices += as_warnings([about_lack(*one) for one in lacks if one[1]], dict(lacks))
    return {key: as_orders(one.spec) for key, one in restored.items()}


def _start_daemon(queue: Queue) -> socket.socket:
    lock = queue.take_lock("daemon", wait=True)  # another command may be testing the lock
    assert lock is not None
    return service.start("queue", lock, queue.path("daemon.log"), queue.name)


def _describe(queue: Queue) -> Description:
    return _ask(queue, Describe(env=dict(os.environ)), SHORT_PATIENCE)


def _ask(
    queue: Queue,
    request: Request[R],
    patience: float = PATIENCE,
    first_link: socket.socket | None = None,
) -> R:
    daemon = service.Service(queue.socket, queue.has_daemon, patience)
    try:
        with BlockingLink(first_link, patience) if first_link else daemon.connect() as link:
            return link.call(request)
    except OtherVersion as error:
        hint = f"after `kill {error.pid}`, this version resumes that queue"
        raise OtherVersion("another version of sshlaunch has this job in its queue", hint) from None
    except OSError:
        hint = f"see {queue.path('daemon.log')}; if sshlaunch-queue is frozen, kill it"
        raise LaunchError("the queue's daemon does not answer", hint) from None
