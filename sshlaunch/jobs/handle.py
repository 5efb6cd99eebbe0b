"""A job whose coordinator is in another process. The commands and the API work through this.

A handle decides nothing about its job. It only makes sure that the job has a coordinator: the one
that holds the record's lock, or the queue's daemon, or a new daemon, or else a stand-by.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from itertools import islice
from typing import Any

from sshlaunch.coordinator.lifecycle.decide import STOPPED
from sshlaunch.diagnose.model import Outcome
from sshlaunch.diagnose.verdict import stopped_by_user
from sshlaunch.hosts.discovery import discover_job
from sshlaunch.jobs import control
from sshlaunch.jobs.daemon import Successors
from sshlaunch.jobs.record import Damaged, Record, Stored
from sshlaunch.jobs.stand_by import StandBy
from sshlaunch.jobs.stored import StoredJob
from sshlaunch.notice import Notice
from sshlaunch.output.entries import Entry, gap
from sshlaunch.output.journal import read_shortfall
from sshlaunch.spec.model import SshOptions
from sshlaunch.tasks import in_thread
from sshlaunch.wire.control import CatchUp, Coordinate, PassInput, ShowStacks, Stop
from sshlaunch.wire.errors import LaunchError, OtherVersion, Unreachable

POLL_SECONDS = 0.05
PING_SECONDS = 1.0
PICK_UP_SECONDS, HURRIED_SECONDS = 5.0, 0.2
QUICK_LOOK_SECONDS = 4.0


class Handle(StoredJob):
    def __init__(
        self, record: Record, ssh: SshOptions | None = None, known: Stored | None = None
    ) -> None:
        super().__init__(record, ssh, known)
        self.on_warning: Callable[[Notice], None] = self.warnings.append
        self.left_nothing = False  # its record is damaged, and its nodes have nothing of it
        self._arguments = record, ssh, known
        self._pid = os.getpid()
        self._successors = Successors(record, self.warnings)
        self._stand_by = StandBy(self)
        self._resumed = float("-inf")  # when we last made sure that the queue is running
        self._stop: tuple[int, bool] | None = None
        self._polling = asyncio.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, self._arguments

    def in_this_process(self) -> Handle:
        """Return a new handle in a forked child, which has none of its parent's coordinators."""
        return self if self._pid == os.getpid() else Handle(*self._arguments)

    async def describe(self, *, hurry: bool = False) -> Stored:
        """Return the job's state. The record may be stale if the coordinator is dead or frozen."""
        if await control.is_answering(self.record):
            return await self.load()
        with contextlib.suppress(asyncio.TimeoutError):
            patience = HURRIED_SECONDS if hurry else PICK_UP_SECONDS
            if outcome := await asyncio.wait_for(self._look_again(), patience):
                stored = await self.load()
                return stored if stored.outcome else Stored(stored.manifest, outcome.state, outcome)
        stored, stand_by = await self.load(), self._stand_by.coordinator
        return replace(stored, state=(stand_by and stand_by.announced) or stored.state)

    async def revisit(self) -> None:
        """Open a detached job again if it ended without some nodes, and one of them is back."""
        with contextlib.suppress(Damaged):
            stored = await self.load()
            if not (stored.outcome and stored.outcome.unreached and stored.manifest.spec["detach"]):
                return
            spec = self.read_spec(stored.manifest)
            spec = replace(spec, ssh=replace(spec.ssh, connect_timeout=QUICK_LOOK_SECONDS))
            if (
                self.id
                in (await discover_job(spec, stored.manifest.plan, stored.outcome.unreached)).jobs
            ):
                await self._successors.start(Coordinate(ssh=self._ssh, reopen=True))

    async def catch_up(self) -> None:
        """Wait until the record has all that the reachable nodes had when we asked."""
        if await self.poll(for_output=True) is None:
            is_answered = await control.ask(self.record, CatchUp()) is not None
            if not (is_answered or await self._is_awake()):
                raise Unreachable("its coordinator is frozen, and the nodes keep the rest")
        has_ended = (await self.load()).outcome
        if has_ended and await in_thread(lambda: read_shortfall(self.record.journal)) == "behind":
            await self.fetch_the_rest()

    async def wait(self, *, for_output: bool = False) -> Outcome:
        """Wait for the outcome.

        With `for_output`, also wait until the output is stored, even if the coordinator is frozen.
        """
        asked, answered = float("-inf"), time.monotonic()
        while (outcome := await self.poll(for_output=for_output)) is None:
            is_due = time.monotonic() - asked > PING_SECONDS
            if is_due and not (self._stand_by.coordinator or for_output):
                if await self._ask_to_stop() if self._stop else await self._is_awake():
                    asked = answered = time.monotonic()
                # Wait before stepping in: a daemon that is just starting or ending has no socket.
                elif time.monotonic() - answered > control.PATIENCE:
                    await self._stand_by.step_in("observer", self._stop)
            await asyncio.sleep(POLL_SECONDS)
        await self._stand_by.step_back()
        return outcome

    async def stop(self, code: int = STOPPED, *, hurry: bool = False) -> Outcome:
        """Stop the job, and return when nothing of it is left on the reachable nodes."""
        self._stop = (self._stop[0], hurry or self._stop[1]) if self._stop else (code, hurry)
        try:
            if stand_by := self._stand_by.coordinator:
                stand_by.stop(code, hurry=hurry)
            elif hurry:
                await self._ask_to_stop()
            return await self.wait()
        except OtherVersion as error:
            from sshlaunch.jobs.other_version import stop_by_signal

            return await stop_by_signal(
                self, code, error.pid, lambda: Handle(*self._arguments).wait()
            )

    async def poll(self, *, for_output: bool = False) -> Outcome | None:
        """Return the outcome if the job is over. Start a new coordinator if the job has none."""
        async with self._polling:
            while not (is_attended := await in_thread(self.record.is_attended)):
                stored = await self.load()
                if stored.outcome:
                    return stored.outcome
                if stored.state == "queued" and not (self._stop and stored.manifest.plan):
                    await (self._withdraw(self._stop[0]) if self._stop else self._resume_queue())
                    return None
                if not await self._successors.start(Coordinate(ssh=self._ssh, stop=self._stop)):
                    # Without the lock, nothing proves that a job's launcher has given up.
                    if stored.manifest.plan or self._stop:
                        await self._stand_by.step_in("collector", self._stop)
                    break
            return None if is_attended and for_output else await self._stand_by.verdict()

    async def stacks(self) -> str:
        if outcome := await self.poll():
            if outcome.stacks:
                return outcome.stacks
            raise LaunchError(f"job {self.id} has ended", "see its output with `logs`")
        return await self._stacks_now()

    async def send_input(self, data: bytes, debugger: tuple[int, int] | None) -> None:
        await control.ask(self.record, PassInput(debugger=debugger, data=data))

    async def entries(self) -> AsyncIterator[list[Entry]]:
        """The journal from its start, until the job has ended."""
        if await self.poll(for_output=True):
            await self.catch_up()
        _, reader = await self.read_output()
        while True:
            ended, unread = await self.poll(for_output=True), reader.read()
            while batch := await in_thread(lambda: list(islice(unread, 16))):  # noqa: B023
                yield batch
            if ended:
                if not await in_thread(self.record.has_result):
                    yield [gap(None, f"the launcher cannot store it in {self.record.folder}")]
                return
            await asyncio.sleep(POLL_SECONDS)

    async def _stacks_now(self) -> str:
        if (await self.load()).state == "queued":
            raise LaunchError(f"job {self.id} is still queued", "`sshlaunch ps` says why")
        if reply := await control.ask(self.record, ShowStacks()):
            return reply["stacks"]
        stand_by = await self._stand_by.step_in("observer", self._stop)
        await stand_by.until_underway()
        return await stand_by.stacks()

    async def _is_awake(self) -> bool:
        """Whether the coordinator answers. One on another login node is assumed to be awake."""
        return await control.is_answering(self.record) or not self.record.is_listening()

    async def _ask_to_stop(self) -> bool:
        code, hurry = self._stop or (STOPPED, False)
        return await control.ask(self.record, Stop(code=code, hurry=hurry)) is not None

    async def _look_again(self) -> Outcome | None:
        """Check the state of a job whose coordinator has not answered."""
        if outcome := await self.poll():
            return outcome
        if self._successors.started and not self._stand_by.coordinator:
            await control.ask(self.record, CatchUp())
        elif self._stand_by.coordinator or self.record.is_listening():
            stand_by = await self._stand_by.step_in("observer", self._stop)
            await stand_by.catch_up()
            if stand_by.is_over:
                await asyncio.wait([stand_by.task])
        return await self.poll()

    async def _withdraw(self, code: int) -> None:
        from sshlaunch.jobs.submission import withdraw

        for notice in (await in_thread(lambda: withdraw([self.id], stopped_by_user(code))))[1]:
            self.on_warning(notice)

    async def _resume_queue(self) -> None:
        from sshlaunch.jobs.queue_link import resume

        if time.monotonic() - self._resumed > PING_SECONDS:
            notices, self._resumed = await in_thread(resume), time.monotonic()
            for notice in notices:
                self.on_warning(notice)
