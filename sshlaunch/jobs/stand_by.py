"""A coordinator inside a command, for a job whose own is frozen or cannot start.

It runs the same `decide` as any other, but stores only a verdict, since it lacks the record's lock.
"""

from __future__ import annotations

import asyncio
from dataclasses import replace

from sshlaunch.coordinator.lifecycle.model import Role
from sshlaunch.coordinator.lifecycle.run import Recorder
from sshlaunch.diagnose.model import Outcome
from sshlaunch.jobs import control
from sshlaunch.jobs.local import LocalCoordinator
from sshlaunch.jobs.stored import StoredJob
from sshlaunch.plan.build import plan_before_start
from sshlaunch.tasks import in_thread


class StandBy:
    def __init__(self, job: StoredJob) -> None:
        self.coordinator: LocalCoordinator | None = None
        self._job = job

    async def step_in(self, role: Role, stop: tuple[int, bool] | None) -> LocalCoordinator:
        manifest = replace((await self._job.load()).manifest)
        if self.coordinator is None:
            spec = self._job.read_spec(manifest)
            manifest.plan = manifest.plan or plan_before_start(spec, manifest.id)
            self.coordinator = LocalCoordinator(spec, role, Recorder(manifest))
            if stop:
                self.coordinator.stop(stop[0], hurry=stop[1])
        return self.coordinator

    async def step_back(self) -> None:
        if self.coordinator:
            self.coordinator.task.cancel()
            await asyncio.wait([self.coordinator.task])

    async def verdict(self) -> Outcome | None:
        """Return our verdict or an earlier command's, unless the job's own coordinator answers."""
        record = self._job.record
        task = self.coordinator.task if self.coordinator else None
        is_ours = task is not None and task.done() and not task.cancelled()
        verdict = await in_thread(record.verdict)
        if not (is_ours or verdict):
            return None
        if await control.is_answering(record):
            if task and is_ours:
                task.exception()  # ignore our error, since that coordinator knows better
                self.coordinator = None
            return None
        if task and is_ours:
            verdict = outcome = task.result()
            if not outcome.unreached:
                await in_thread(lambda: record.note_verdict(outcome))
        return (await self._job.load()).outcome or verdict
