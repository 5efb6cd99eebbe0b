"""The coordinator of a detached job, as a process of its own. There is no service to install.

The daemon keeps the terminal until the job is under way, since a login may ask for a passphrase.
Then it leaves the session, and tells the command that has started it.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket
from dataclasses import replace

from sshlaunch import service
from sshlaunch.coordinator.lifecycle.decide import STOPPED
from sshlaunch.coordinator.lifecycle.model import Role
from sshlaunch.diagnose.model import Outcome
from sshlaunch.jobs.local import LocalCoordinator
from sshlaunch.jobs.record import Record, Stored, cannot_store, unlock
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.notice import Notice
from sshlaunch.spec.codec import spec_from_json
from sshlaunch.tasks import in_thread
from sshlaunch.wire.control import Coordinate, Underway
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.local import BlockingLink

MOST_DAEMONS = 3


async def run_daemon(record: Record, lock: int, request: Coordinate) -> bool:
    """Hand the record's lock to a new daemon, and wait until the job is under way.

    Return False if the job never gets that far. Cancelling a launch stops the job, unless it has
    --wait.
    """

    def start() -> socket.socket:  # in one step, so that no cancellation can come between the two
        connection = service.start("job", lock, str(record.daemon_log), record.id)
        with contextlib.suppress(OSError):
            BlockingLink(connection).send(request)
        return connection

    link, is_underway = service.channel_on(await in_thread(start)), asyncio.Future[bool]()
    link.dispatcher.add(Underway.heard_by(lambda _: is_underway.set_result(True)))
    link.on_close = lambda: None if is_underway.done() else is_underway.set_result(False)
    try:
        return await is_underway
    finally:
        link.close()


class Successors:
    """Starts a daemon for a job that has none. It gives up if they keep ending with no outcome."""

    def __init__(self, record: Record, warnings: list[Notice]) -> None:
        self.started = 0
        self._record = record
        self._warnings = warnings

    async def start(self, request: Coordinate) -> bool:
        """Return False if no daemon can start. Raise the last daemon's error, if it had one."""
        if self.started and (last_error := await in_thread(self._record.last_error)):
            raise last_error
        if self.started >= MOST_DAEMONS:
            return False
        try:
            lock = await in_thread(self._record.try_lock)
        except OSError as error:
            self.started, refusal = MOST_DAEMONS, cannot_store(error)
            self._warnings.append(Notice("warning", refusal.message, refusal.hint))
            return False
        if lock is not None:
            self.started += 1
            await run_daemon(self._record, lock, request)
        return True


def main(lock: int, parent: socket.socket, job_id: str) -> None:
    """On SIGTERM we just die, and the job goes on."""
    record = Record(job_id)
    record.note_last_error(None)
    try:
        asyncio.run(_serve(record, BlockingLink(parent)))
    except LaunchError as error:
        record.note_last_error(error)
    unlock(lock)


def make_coordinator(
    record: Record, stored: Stored, verdict: Outcome | None, request: Coordinate
) -> tuple[LocalCoordinator, RecordWriter]:
    """Make a coordinator for the process that has the record's lock."""
    spec = spec_from_json(request.spec) if request.spec else stored.manifest.read_spec()
    spec = replace(spec, ssh=replace(spec.ssh, **request.ssh or {}))
    role: Role = "launcher" if request.spec else "collector" if stored.outcome else "successor"
    writer = RecordWriter(record, Stored(stored.manifest, "running") if stored.outcome else stored)
    coordinator = LocalCoordinator(spec, role, writer)
    if (earlier := stored.outcome or verdict) and earlier.state == "stopped":
        coordinator.stop(earlier.exit_code)
    if request.stop:
        coordinator.stop(request.stop[0], hurry=request.stop[1])
    return coordinator, writer


async def _serve(record: Record, parent: BlockingLink) -> None:
    try:
        request = parent.expect(Coordinate)[0]
    except OSError:  # our parent was killed before it said what to do
        return
    stored = record.load()
    if stored.outcome and not request.reopen:
        return
    coordinator, writer = make_coordinator(record, stored, record.verdict(), request)
    loop = asyncio.get_running_loop()

    def go_on_alone() -> None:  # our parent has gone
        loop.remove_reader(parent.socket)
        if stored.manifest.spec["wait"]:  # the job may wait for hours, and needs no terminal
            coordinator.stop_prompting()
            with contextlib.suppress(OSError):
                os.setsid()
        else:
            coordinator.stop(STOPPED)

    if request.spec:
        loop.add_reader(parent.socket, go_on_alone)
    is_underway = await coordinator.until_underway()
    loop.remove_reader(parent.socket)
    if is_underway:
        await writer.flush()  # our parent may read the record as soon as we tell it
        with contextlib.suppress(OSError):
            os.setsid()
        with contextlib.suppress(OSError):
            parent.send(Underway())
    await coordinator.task
