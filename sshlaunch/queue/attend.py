"""One job of the queue, from its turn to its end. Its coordinator is a task of the daemon."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sshlaunch.coordinator.lifecycle.run import NO_OUTPUT
from sshlaunch.diagnose.model import Outcome
from sshlaunch.hosts.dialers import plain_dialer
from sshlaunch.hosts.node import Context, nodes_of, try_on_all
from sshlaunch.jobs.daemon import make_coordinator
from sshlaunch.jobs.local import LocalCoordinator
from sshlaunch.jobs.on_end import run_on_end
from sshlaunch.jobs.record import Record, Stored, unlock
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.notice import Notice
from sshlaunch.output.entries import notice_entry
from sshlaunch.paths import machine_name
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.options import sweep
from sshlaunch.tasks import in_thread
from sshlaunch.wire.control import Coordinate
from sshlaunch.wire.errors import InputError, LaunchError

POLL_SECONDS = 0.25
UNREACHED_SECONDS = 15.0


class Turn(NamedTuple):
    """Permission to launch a job."""

    spec: JobSpec  # the batch's, with the values of its variables and the hosts to use
    ticket: int
    may_return: Callable[[LaunchError], bool]  # whether this error puts the job back in the queue
    on_underway: Callable[[], object]


class Returned(NamedTuple):
    """The job has not started, and waits again."""

    error: LaunchError | None


async def attend(record: Record, turn: Turn | None = None) -> Outcome | Returned:
    """Follow a job to its end, whoever started it. Only a job with a `turn` is launched."""
    while True:
        try:
            lock = await in_thread(lambda: _try_lock(record))
        except (OSError, InputError) as error:
            return Outcome("lost", 255, [Notice("error", str(error))])
        pause = POLL_SECONDS
        if lock is not None:
            try:
                if result := await _attend_locked(record, turn):
                    return result
            except InputError as error:
                return Outcome("lost", 255, [Notice("error", error.message)])
            except LaunchError:  # the job is out of reach, and may be running
                pause, turn = UNREACHED_SECONDS, None
            finally:
                unlock(lock)
        await asyncio.sleep(pause)


def _try_lock(record: Record) -> int | None:
    if not record.folder.is_dir():
        raise InputError("its record has been removed")
    return record.try_lock()


async def _attend_locked(record: Record, turn: Turn | None) -> Outcome | Returned | None:
    stored = await in_thread(record.load)
    manifest = stored.manifest
    if stored.outcome:
        if notices := await run_on_end(record, manifest, stored.outcome):
            await _add_to_journal(record, stored, notices)
        return stored.outcome
    if stored.state == "queued":
        if manifest.spec["queued"]["machine"] != machine_name():
            return None
        if manifest.plan is None:
            return await _launch(record, stored, turn) if turn else Returned(None)
        if not await _may_have_started(stored):
            await in_thread(lambda: _forget_launch(record, stored))
            return Returned(None)
    verdict = await in_thread(record.verdict)
    return await make_coordinator(record, stored, verdict, Coordinate())[0].task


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
        error = coordinator.refusal
        if (
            stored.manifest.plan
            or outcome.state != "failed"
            or not (error and turn.may_return(error))
        ):
            return True
        writer.emit(notice_entry(Notice("info", f"back in the queue: {error.message}")))
        return False

    writer.is_final = is_final
    if await coordinator.until_underway():
        turn.on_underway()
    outcome = await coordinator.task
    return outcome if stored.outcome else Returned(coordinator.refusal)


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
    record.save(Stored(replace(stored.manifest, plan=None), "queued"))


async def _add_to_journal(record: Record, stored: Stored, notices: list[Notice]) -> None:
    with contextlib.suppress(OSError):
        writer = RecordWriter(record, stored)
        for notice in notices:
            writer.emit(notice_entry(notice))
        await writer.close()
