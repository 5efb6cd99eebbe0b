"""How commands reach the queue's daemon, and start it when it has work. All calls block.

A request and its answer are one line of JSON each. The values of variables are sent this way, and
the daemon keeps them in memory only.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Iterator
from typing import Any, Literal, TypedDict

from sshlaunch.errors import InputError, LaunchError
from sshlaunch.files.disk import remove_tree
from sshlaunch.jobs import pending
from sshlaunch.jobs.record import Record, Stored, unlock
from sshlaunch.notice import Notice, count, some_of
from sshlaunch.paths import (
    PACKAGE,
    code_stamp,
    daemon_environment,
    daemon_path,
    machine_name,
    queue_path,
)
from sshlaunch.spec.again import Restored, restore
from sshlaunch.spec.codec import spec_to_json
from sshlaunch.wire import Refusal

_START = "import sys; sys.path[0] = sys.argv[1]; from sshlaunch.queue.main import main; main()"
PATIENCE = 60.0  # for a scan, which may read thousands of records
SHORT_PATIENCE = 3.0
LIMIT = "the queue moves only while this machine is up"


class Orders(TypedDict, total=False):
    """The data that the records of one batch do not store."""

    spec: dict[str, Any]  # with the values of variables
    lacking: list[str]
    env: dict[str, str]  # the submitting command's variables, for logins and --on-end
    ticket: int | None  # from a daemon that hands the queue over


class Request(TypedDict, total=False):
    op: Literal["scan", "describe", "hand_over"]  # scan: read what is pending again
    orders: dict[str, Orders]  # by batch
    env: dict[str, str]


class Description(TypedDict):
    stamp: int  # the version stamp of the daemon's code
    reasons: dict[str, str]  # why each job waits
    lacking: dict[str, list[str]]  # by batch
    refusals: dict[str, str]  # by batch: why a host has sent one of its jobs back to the queue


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
    with contextlib.suppress(LaunchError):
        answer: Description = _ask({"op": "describe"}, SHORT_PATIENCE)
        return answer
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

    The caller holds the `turn` lock. New jobs need a daemon of exactly this version, so a daemon of
    another version hands the queue over first.
    """
    notices: list[Notice] = []
    if orders and pending.has_daemon():
        described: Description = _ask({"op": "describe"}, PATIENCE)
        if described["stamp"] != code_stamp():
            orders = {**_ask({"op": "hand_over"}, PATIENCE), **orders}
            unlock(pending.take_lock("daemon", wait=True))
    if not pending.has_daemon():
        orders = {**_orders_from_records(orders, notices), **orders}
        _start_daemon()
    _ask({"op": "scan", "orders": orders}, PATIENCE)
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


def _start_daemon() -> None:
    """Start the daemon. We make its lock and socket, so requests need not wait for it to listen."""
    with contextlib.ExitStack() as ours:
        lock = pending.take_lock("daemon", wait=True)  # another command may be testing the lock
        assert lock is not None
        ours.callback(os.close, lock)
        listener = ours.enter_context(listen())
        fds = [lock, listener.fileno()]
        subprocess.run(
            [sys.executable, "-c", _START, os.path.dirname(PACKAGE), *map(str, fds)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=ours.enter_context(open(queue_path("daemon.log"), "ab")),
            env=daemon_environment(),
            cwd="/",
            pass_fds=fds,
            start_new_session=True,
        )


def listen() -> socket.socket:
    remove_tree(socket_path())
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(socket_path())
    listener.listen(128)
    return listener


def socket_path() -> str:
    try:
        return daemon_path("queue")
    except Refusal as refusal:
        raise LaunchError(refusal.message, refusal.hint) from None


def _ask(request: Request, patience: float) -> Any:
    deadline = time.monotonic() + SHORT_PATIENCE
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(patience)
            # A cleaner of /var/tmp may have deleted the socket, which the daemon then makes again.
            while connection.connect_ex(socket_path()) and time.monotonic() < deadline:
                if not pending.has_daemon():
                    break
                time.sleep(0.05)
            connection.sendall(json.dumps({**request, "env": dict(os.environ)}).encode() + b"\n")
            with connection.makefile("rb") as answers:
                return json.loads(answers.readline())
    except (OSError, ValueError):
        hint = (
            f"see {queue_path('daemon.log')}; if sshlaunch-queue is frozen, kill it and try again"
        )
        raise LaunchError("the queue's daemon does not answer", hint) from None
