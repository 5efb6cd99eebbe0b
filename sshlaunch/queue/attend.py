"""One job of the queue, from its turn to its end. Its coordinator is a task of the daemon."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sshlaunch.coordinator.lifecycle.run import NO_OUTPUT
from sshlaunch.diagnose.model import Outcome
from sshlaunch.files.writer import FULL
from sshlaunch.hosts.dialers import plain_dialer
from sshlaunch.hosts.node import Context, host_of, nodes_of, try_on_all
from sshlaunch.hosts.session import sessions_to
from sshlaunch.jobs.daemon import make_coordinator
from sshlaunch.jobs.local import LocalCoordinator
from sshlaunch.jobs.on_end import run_on_end
from sshlaunch.jobs.pending import Queue
from sshlaunch.jobs.record import Record, Stored, cannot_store, unlock
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.notice import Notice
from sshlaunch.output.entries import notice_entry
from sshlaunch.plan.manifest import Manifest
from sshlaunch.plan.model import Plan
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.options import sweep
from sshlaunch.tasks import in_thread
from sshlaunch.wire.control import Coordinate
from sshlaunch.wire.errors import InputError, LaunchError, Refused
from sshlaunch.wire.host import Forget

POLL_SECONDS = 0.25
UNREACHED_SECONDS = 15.0
FULL_DISK_SECONDS = 1.0
AT_ONCE_SECONDS = 300.0  # a job that bad hardware fails within this time has lost little


class Turn(NamedTuple):
    """Permission to launch a job."""

    spec: JobSpec  # the batch's, with the values of its variables and the hosts to use
    ticket: int
    may_return: Callable[[LaunchError], bool]  # whether this error puts the job back in the queue
    on_underway: Callable[[list[str]], object]  # gets its hosts


class Returned(NamedTuple):
    """The job waits again. It has not started, or bad hardware has failed it at once."""

    error: LaunchError | None


async def attend(queue: Queue, record: Record, turn: Turn | None = None) -> Outcome | Returned:
    """Follow a job to its end, whoever started it. Only a job with a `turn` is launched."""
    if turn is not None and await in_thread(
        lambda: record.folder.is_dir() and not record.has_room()
    ):
        return Returned(cannot_store(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
    while True:
        pause, lock = POLL_SECONDS, None
        try:
            lock = await in_thread(lambda: _try_lock(record))
            if lock is not None and (result := await _attend_locked(queue, record, turn)):
                return result
        except InputError as error:
            return Outcome("lost", 255, [Notice("error", error.message)])
        except LaunchError:  # the job is out of reach, and may be running
            pause, turn = UNREACHED_SECONDS, None
        except OSError as error:
            if error.errno not in FULL:
                return Outcome("lost", 255, [Notice("error", str(error))])
            pause, turn = FULL_DISK_SECONDS, None
        finally:
            unlock(lock)
        await asyncio.sleep(pause)


def _try_lock(record: Record) -> int | None:
    if not record.folder.is_dir():
        raise InputError("its record has been removed")
    return record.try_lock()


async def _attend_locked(
    queue: Queue, record: Record, turn: Turn | None
) -> Outcome | Returned | None:
    stored = await in_thread(record.load)
    manifest = stored.manifest
    if stored.outcome:
        if notices := await run_on_end(record, manifest, stored.outcome):
            await _add_to_journal(record, stored, notices)
        return stored.outcome
    if stored.state == "queued":
        if manifest.spec["queued"]["machine"] != queue.name:
            return None
        if manifest.plan is None:
            return await _launch(record, stored, turn) if turn else Returned(None)
        if not await _may_have_started(stored):
            await in_thread(lambda: _forget_launch(record, stored))
            return Returned(None)
    verdict = await in_thread(record.verdict)
    coordinator, writer = make_coordinator(record, stored, verdict, Coordinate())
    outcome = await coordinator.task
    await _store_result(record, writer.stored)
    return outcome


class _Writer(RecordWriter):
    """Keeps the job queued if its launch failed but may work later."""

    is_final: Callable[[Outcome], bool]

    def finish(self, outcome: Outcome) -> None:
        if self.is_final(outcome):
            super().finish(outcome)


async def _launch(record: Record, stored: Stored, turn: Turn) -> Outcome | Returned:
    own, shared = stored.manifest.read_spec(), turn.spec
    values = sweep.variables(own.queued.values) if own.queued else {}
    environment = replace(shared.environment, explicit={**shared.environment.explicit, **values})
    spec = replace(
        shared, command=own.command, name=own.name, queued=own.queued, environment=environment
    )
    stored.manifest.ticket = turn.ticket
    writer = _Writer(record, stored)
    coordinator = LocalCoordinator(spec, "launcher", writer)
    coordinator.stop_prompting()

    def is_final(outcome: Outcome) -> bool:
        error = _setback(stored.manifest, outcome, coordinator.refusal)
        if not (error and turn.may_return(error)):
            return True
        writer.emit(notice_entry(Notice("info", f"back in the queue: {error.message}")))
        return False

    writer.is_final = is_final
    if await coordinator.until_underway() and stored.manifest.plan:
        turn.on_underway([node.host for node in stored.manifest.plan.nodes])
    outcome = await coordinator.task
    if stored.outcome:
        await _store_result(record, stored)
        return outcome
    error = _setback(stored.manifest, outcome, coordinator.refusal)
    if (plan := stored.manifest.plan) and (await in_thread(record.load)).manifest.plan:
        if stored.manifest.started and error:
            stored.manifest.spec = {**stored.manifest.spec, "moved_after": error.message}
        await in_thread(lambda: _forget_launch(record, stored))
        if stored.manifest.started:
            await _forget_on_nodes(spec, plan)
    return Returned(error)


def _setback(
    manifest: Manifest, outcome: Outcome, refusal: LaunchError | None
) -> LaunchError | None:
    """Return why the job has failed, if that may be no fault of its own."""
    if outcome.state != "failed" or not manifest.started:
        return refusal if outcome.state == "failed" else None
    is_early = time.time() - manifest.started < AT_ONCE_SECONDS
    if outcome.faulty is None or outcome.unreached or not (is_early and manifest.plan):
        return None
    error = Refused(outcome.report[-1].text, about="hardware")
    error.hosts = (manifest.plan.nodes[outcome.faulty].host,)
    return error


async def _store_result(record: Record, stored: Stored) -> None:
    """On a full disk, the job must not leave the queue without its result."""
    while await in_thread(lambda: _lacks_result(record, stored)):
        await asyncio.sleep(FULL_DISK_SECONDS)


def _lacks_result(record: Record, stored: Stored) -> bool:
    is_removed = not record.folder.is_dir()  # by its --on-end
    if is_removed or not stored.outcome or record.has_result():
        return False
    if stored.state == "stopped" and (queued := stored.manifest.spec.get("queued")):
        Queue(queued["machine"]).remove("jobs", record.id)  # no later daemon may start it
    with contextlib.suppress(OSError):
        record.save(stored)
        return False
    return True


async def _forget_on_nodes(spec: JobSpec, plan: Plan) -> None:
    async with sessions_to(spec, [host_of(spec, node) for node in plan.nodes]) as sessions:
        sessions[0].dialer.stop_prompting()
        await try_on_all(sessions, lambda session: session.call(Forget(jobs=[plan.job_id])))


async def _may_have_started(stored: Stored) -> bool:
    """Ask the nodes about a job whose launcher died while starting it.

    Raises if a node cannot answer. An agent that has not started cancels its launch when we attach,
    so the answer stays true.
    """
    manifest = stored.manifest
    if manifest.started or manifest.plan is None:
        return True
    spec = manifest.read_spec()
    dialer = plain_dialer(spec)
    dialer.stop_prompting()
    context = Context(spec, dialer, epoch=[0, ""])
    nodes = nodes_of(context, manifest.plan, [NO_OUTPUT] * len(manifest.plan.nodes))
    try:
        answers = await try_on_all(nodes, lambda node: node.connect("attach", {}))
    finally:
        for node in nodes:
            node.close()
        await dialer.close()
    if any(node.status.get("started") for node in nodes):
        manifest.started = time.time()
        return True
    for answer in answers:
        if answer:
            raise LaunchError(answer.message)
    return False


def _forget_launch(record: Record, stored: Stored) -> None:
    """Delete the journal and logs, which name hosts that the next launch may not use."""
    for path in (record.journal, *record.folder.glob(f"{record.id}-*.log")):
        path.unlink(missing_ok=True)
    record.save(Stored(replace(stored.manifest, plan=None, started=None), "queued"))


async def _add_to_journal(record: Record, stored: Stored, notices: list[Notice]) -> None:
    if record.folder.is_dir():  # its --on-end may have removed it
        writer = RecordWriter(record, stored)
        for notice in notices:
            writer.emit(notice_entry(notice))
        await writer.close()
