"""How commands reach the queue's daemon, and start it when it has work. All calls block.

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
from sshlaunch.jobs.record import Record, Stored, unlock
from sshlaunch.notice import Notice, count, some_of
from sshlaunch.paths import (
    code_stamp,
    daemon_socket,
    machine_name,
    queue_path,
)
from sshlaunch.spec.again import Restored, restore
from sshlaunch.spec.codec import spec_to_json
from sshlaunch.wire.control import Describe, Description, Orders, Resign, Scan
from sshlaunch.wire.errors import InputError, LaunchError, OtherVersion
from sshlaunch.wire.link import Request
from sshlaunch.wire.local import BlockingLink

PATIENCE = 60.0  # a scan may read thousands of records
SHORT_PATIENCE = 3.0
LIMIT = "the queue moves only while this machine is up"

R = TypeVar("R")


@contextlib.contextmanager
def our_turn() -> Iterator[None]:
    """Hold the `turn` lock, so that the daemon neither exits nor reads a half-written batch."""
    deadline = time.monotonic() + 2 * PATIENCE
    while (lock := pending.take_lock("turn", wait=False)) is None:
        if time.monotonic() > deadline:
            hint = f"a command may be frozen; find it with `fuser {queue_path('turn.lock')}`"
            raise LaunchError("another command keeps the queue locked", hint)
        time.sleep(0.02)
    try:
        discard_unsaved()
        yield
    finally:
        unlock(lock)


def discard_unsaved() -> None:
    """Remove the jobs of a `submit` that was killed halfway. The caller holds the `turn` lock."""
    if jobs := pending.listed("unsaved"):
        discard(jobs)
        pending.clear("unsaved")


def discard(jobs: list[str]) -> None:
    """Remove these jobs, except any that the daemon has launched. The daemon removes their code."""
    for job in jobs:
        record = Record(job)
        if not record.is_attended():
            shutil.rmtree(record.folder, ignore_errors=True)
            for kind in ("jobs", "on-end"):
                pending.remove(kind, job)


def describe() -> Description | None:
    try:
        return _ask(Describe(env=dict(os.environ)), SHORT_PATIENCE)
    except OtherVersion:
        reasons = dict.fromkeys(
            pending.listed("jobs"), "another version of sshlaunch has the queue"
        )
        return {"stamp": 0, "reasons": reasons, "lacking": {}, "refusals": {}}
    except LaunchError:
        return None


def troubles(described: Description | None, batches: Collection[str]) -> list[Notice]:
    """Warn about problems that block these batches and will not go away by themselves."""
    if described is None:
        return []
    lacking, refusals = described["lacking"], described["refusals"]
    notices = [_about_lack(batch, lacking[batch]) for batch in lacking if batch in batches]
    hint = "the jobs use the other hosts meanwhile; `sshlaunch check` tests that one"
    return notices + [
        Notice("warning", f"a host has refused {_name_batch(batch)}: {refusals[batch]}", hint)
        for batch in refusals
        if batch in batches
    ]


def add_reasons(jobs: list[Stored], described: Description | None) -> None:
    """Give each of these queued jobs the reason why it waits."""
    for job in jobs:
        machine = job.manifest.spec["queued"]["machine"]
        if machine != machine_name():
            job.reason = f"it is in the queue of {machine}; `sshlaunch ps` there says more"
        elif described is None:
            job.reason = f"the queue's daemon does not answer; see {queue_path('daemon.log')}"
        else:
            job.reason = described["reasons"].get(job.manifest.id) or job.reason or "it is starting"


def resume() -> list[Notice]:
    """Start the daemon if there is work for it, and none is running."""
    try:
        if not (pending.may_need_daemon() and _has_work()):
            return []
        with our_turn():
            return scan({}) if pending.may_need_daemon() else []
    except (OSError, LaunchError) as error:
        return [Notice("warning", f"cannot resume the queue: {error}")]


def scan(orders: dict[str, Orders]) -> list[Notice]:
    """Have the daemon read the pending jobs, and return when the new ones have their places.

    The caller holds the `turn` lock. New jobs need a daemon with exactly this code, so that of
    another installation resigns first.
    """
    notices: list[Notice] = []
    env = dict(os.environ)
    if orders and pending.has_daemon() and _ask(Describe(env=env))["stamp"] != code_stamp():
        orders = {**_ask(Resign())["orders"], **orders}
        unlock(pending.take_lock("daemon", wait=True))
    if pending.has_daemon():
        _ask(Scan(orders=orders, env=env))
    else:
        orders = {**_orders_from_records(orders, notices), **orders}
        _ask(Scan(orders=orders, env=env), first_link=_start_daemon())
    return notices


def as_orders(restored: Restored) -> Orders:
    spec = spec_to_json(restored.spec, values=True)
    return {"spec": spec, "lacking": restored.lacking, "env": dict(os.environ)}


def about_values(restored: list[Restored]) -> list[Notice]:
    """Return notices that say where the values of variables came from."""
    files = list(dict.fromkeys(path for one in restored for path in one.files))
    taken = sorted({name for one in restored for name in one.taken})
    texts = [f"reading variables from {some_of(files)} again"] if files else []
    texts += [f"taking {', '.join(taken)} from this shell: values are not stored"] if taken else []
    return [Notice("info", text) for text in texts]


def how_to_supply(job: str, lacking: list[str]) -> str:
    flags = " ".join(f"-x {name}=VALUE" for name in lacking)
    return f"`sshlaunch rerun {job} {flags}` supplies {'them' if lacking[1:] else 'it'}"


def _about_lack(batch: str, lacking: list[str]) -> Notice:
    text = f"{_name_batch(batch)} cannot start without {', '.join(lacking)}"
    return Notice("warning", text, how_to_supply(batch, lacking))


def _name_batch(batch: str) -> str:
    return f"{'job' if Record(batch).folder.exists() else 'sweep'} {batch}"


def _has_work() -> bool:
    is_left = (not Record(job).is_attended() for job in pending.listed("on-end"))
    return bool(pending.listed("jobs") or pending.listed("code") or any(is_left))


def _orders_from_records(known: dict[str, Orders], notices: list[Notice]) -> dict[str, Orders]:
    batches: dict[str, list[Stored]] = {}
    for job in pending.listed("jobs"):
        with contextlib.suppress(InputError):  # `ps` names a damaged record
            stored = Record(job).load()
            if stored.state == "queued" and stored.manifest.batch not in known:
                batches.setdefault(stored.manifest.batch, []).append(stored)
    varying = pending.listed("varying")
    restored = {key: restore(jobs[0].manifest.spec, {}, varying) for key, jobs in batches.items()}
    if batches:
        waiting = count(sum(map(len, batches.values())), "job")
        notices += [Notice("info", f"resuming the queue, with {waiting}; {LIMIT}")]
        notices += about_values(list(restored.values()))
    notices += [_about_lack(batch, one.lacking) for batch, one in restored.items() if one.lacking]
    return {batch: as_orders(one) for batch, one in restored.items()}


def _start_daemon() -> socket.socket:
    lock = pending.take_lock("daemon", wait=True)  # another command may be testing the lock
    assert lock is not None
    return service.start("queue", lock, queue_path("daemon.log"))


def socket_path() -> str:
    return daemon_socket("queue")


def _ask(
    request: Request[R], patience: float = PATIENCE, first_link: socket.socket | None = None
) -> R:
    daemon = service.Service(socket_path, pending.has_daemon, patience)
    try:
        with BlockingLink(first_link, patience) if first_link else daemon.connect() as link:
            return link.call(request)
    except OtherVersion as error:
        hint = (
            f"wait for its jobs, or end it with `kill {error.pid}`. This version then resumes the"
            " queue, and takes the values of its jobs' variables from your shell"
        )
        raise OtherVersion("another version of sshlaunch has the queue", hint) from None
    except OSError:
        hint = (
            f"see {queue_path('daemon.log')}; if sshlaunch-queue is frozen, kill it and try again"
        )
        raise LaunchError("the queue's daemon does not answer", hint) from None
