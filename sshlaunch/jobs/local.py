"""A coordinator in this process, with the record that it keeps and the socket that controls it."""

from __future__ import annotations

import asyncio
import contextlib
import os
from typing import TYPE_CHECKING

from sshlaunch.coordinator.lifecycle.model import Role
from sshlaunch.coordinator.lifecycle.run import Coordinator, Recorder
from sshlaunch.coordinator.prepare.start import spool_limit
from sshlaunch.coordinator.prepare.steps import Prepared
from sshlaunch.diagnose.model import Outcome
from sshlaunch.hosts.dialers import dialer_for_launch, plain_dialer
from sshlaunch.hosts.node import Context
from sshlaunch.hosts.session import allow_descriptors
from sshlaunch.jobs.backfill import backfill, fetch_missed
from sshlaunch.jobs.control import serve_control
from sshlaunch.jobs.record import standing, unlock
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.spec.model import JobSpec
from sshlaunch.tasks import TaskOwner
from sshlaunch.wire.errors import InputError, LaunchError

if TYPE_CHECKING:
    from sshlaunch.jobs.forward import Ports

BACKFILL_SECONDS = 2.0


def check_before_launch(spec: JobSpec) -> None:
    """Run the checks that need no connection."""
    spool_limit()
    if spec.log_dir:
        try:
            os.makedirs(spec.log_dir, 0o700, exist_ok=True)
        except OSError as error:
            raise InputError(f"--log-dir: {spec.log_dir}: {error.strerror}") from None


class LocalCoordinator(Coordinator):
    """Runs as `task`. Other commands can find it only if its recorder writes the record."""

    def __init__(
        self,
        spec: JobSpec,
        role: Role,
        recorder: Recorder,
        lock: int | None = None,
        ports: Ports | None = None,
    ) -> None:
        self.is_unrecorded = False  # its launcher could not store the job
        self._ports = ports
        allow_descriptors(len(spec.hosts))
        dialer = dialer_for_launch(spec) if role == "launcher" else plain_dialer(spec)
        context = Context(spec, dialer, recorder.emit, standing=standing)
        super().__init__(context, role, recorder)
        work = self._attend(recorder, lock) if isinstance(recorder, RecordWriter) else self.run()
        self.task = asyncio.create_task(work)

    async def until_underway(self) -> bool:
        """False if the job ended without having started on every node."""
        underway = asyncio.create_task(self.underway.wait())
        try:
            await asyncio.wait([underway, self.task], return_when=asyncio.FIRST_COMPLETED)
        finally:
            underway.cancel()
        return self.underway.is_set()

    def stop_prompting(self) -> None:
        self._context.dialer.stop_prompting()

    def _start(self, prepared: Prepared, started: asyncio.Event, late_ranks: list[int]) -> None:
        if self._ports:
            self._ports.lead_to(prepared.nodes[0], prepared.members[0].facts.machine, self._say)
        super()._start(prepared, started, late_ranks)

    async def _attend(self, writer: RecordWriter, lock: int | None) -> Outcome:
        context, helpers = self._context, TaskOwner()
        writer.on_backlog.append(
            lambda held: context.hold_output(held or not writer.takes_live_output)
        )
        writer.on_missed = lambda attempts: helpers.start(
            fetch_missed(context.spec, context.dialer, writer, attempts)
        )
        helpers.start(self._keep_up(writer))
        try:
            async with serve_control(writer.record, self):
                if writer.manifest.plan:
                    await writer.flush()  # after this, the writer knows how much output is stored
                outcome = await self.run()
            if writer.stored.outcome and writer.manifest.spec.get("on_end"):
                await self._run_on_end(writer, outcome)
            return outcome
        finally:
            try:
                if self._ports:
                    await self._ports.close()
                await helpers.close()
                await writer.close()
            finally:
                unlock(lock)

    async def _run_on_end(self, writer: RecordWriter, outcome: Outcome) -> None:
        from sshlaunch.jobs.on_end import run_on_end

        await writer.flush()  # the --on-end command may call `ps` or `logs`
        record, manifest = writer.record, writer.manifest
        for notice in await run_on_end(record, manifest, outcome, is_unrecorded=self.is_unrecorded):
            self._say(notice)

    async def _keep_up(self, writer: RecordWriter) -> None:
        while await writer.fell_behind.wait():
            await asyncio.sleep(BACKFILL_SECONDS)
            with contextlib.suppress(LaunchError):  # the next round tries again
                await backfill(self._context.spec, self._context.dialer, writer)
