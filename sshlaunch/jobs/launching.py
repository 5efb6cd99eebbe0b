"""Begins a job: makes its record, and gives it its first coordinator."""

from __future__ import annotations

import asyncio

from sshlaunch.coordinator.lifecycle.decide import STOPPED
from sshlaunch.diagnose.model import Outcome
from sshlaunch.jobs import pending
from sshlaunch.jobs.daemon import run_daemon
from sshlaunch.jobs.handle import Handle
from sshlaunch.jobs.local import LocalCoordinator, check_before_launch
from sshlaunch.jobs.record import Record, Stored, cannot_store, new_job_id, unlock
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.output.feed import Feed
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.build import refuse_queue_options
from sshlaunch.spec.codec import spec_to_json
from sshlaunch.spec.model import JobSpec
from sshlaunch.tasks import in_thread, join
from sshlaunch.wire.control import Coordinate


class Launched(Handle):
    """A job that this process has launched."""

    feed: Feed | None = None

    async def until_underway(self) -> bool:
        """False if the job ended without having started on every node."""
        raise NotImplementedError


class Detached(Launched):
    def __init__(self, record: Record, lock: int, spec: JobSpec) -> None:
        super().__init__(record)
        request = Coordinate(spec=spec_to_json(spec, values=True))
        self._starting = asyncio.create_task(run_daemon(record, lock, request))

    async def until_underway(self) -> bool:
        return await self._starting


class Foreground(Launched):
    """Its coordinator is a task of the running loop."""

    def __init__(
        self, writer: RecordWriter, coordinator: LocalCoordinator, feed: Feed | None
    ) -> None:
        super().__init__(writer.record)
        self.feed = feed
        self.returned = coordinator.results.pickled
        self._stored = writer.stored
        self._coordinator = coordinator

    def read_record(self) -> Stored:
        return self._stored  # the one on the disk may be behind

    async def until_underway(self) -> bool:
        return await self._coordinator.until_underway()

    async def poll(self, *, for_output: bool = False) -> Outcome | None:
        return self._coordinator.task.result() if self._coordinator.task.done() else None

    async def wait(self, *, for_output: bool = False) -> Outcome:
        return await join(self._coordinator.task)

    async def stop(self, code: int = STOPPED, *, hurry: bool = False) -> Outcome:
        self._coordinator.stop(code, hurry=hurry)
        return await self.wait()

    async def send_input(self, data: bytes, debugger: tuple[int, int] | None) -> None:
        await self._coordinator.send_input(data, debugger)

    async def _stacks_now(self) -> str:
        await self._coordinator.until_underway()
        return await self._coordinator.stacks()


async def launch_job(spec: JobSpec, *, with_feed: bool = False, is_trial: bool = False) -> Launched:
    """Begin to launch. A trial saves nothing, so it has no effect on later launches."""
    refuse_queue_options(spec)
    ports = None
    if spec.forward:
        from sshlaunch.jobs.forward import Ports

        ports = Ports(spec.forward)
    record = Record(new_job_id())
    stored = Stored(Manifest.new(record.id, spec))
    lock, error = await in_thread(lambda: _create(record, stored, spec))
    if spec.detach:
        if error or lock is None:
            unlock(lock)
            raise cannot_store(error or BlockingIOError())
        return Detached(record, lock, spec)
    feed = Feed(record.journal) if with_feed else None
    writer = RecordWriter(record, stored, feed)
    coordinator = LocalCoordinator(spec, "launcher", writer, lock, ports)
    coordinator.is_trial, coordinator.is_unrecorded = is_trial, error is not None
    return Foreground(writer, coordinator, feed)


def _create(record: Record, stored: Stored, spec: JobSpec) -> tuple[int | None, OSError | None]:
    """Return the record's lock, and why the record could not be stored."""
    check_before_launch(spec)
    lock = None
    try:
        lock = record.try_lock()
        record.save(stored)
        if spec.on_end:
            pending.Queue().add("on-end", [record.id])
    except OSError as error:
        return lock, error
    return lock, None
