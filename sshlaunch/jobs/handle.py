"""A job, wherever its coordinator is. The commands and the public API both work through this.

A handle decides nothing about its job. It only makes sure that the job has a coordinator:

- its own, for a foreground job that this process launched;
- the one that holds the record's lock, which it asks through a socket;
- the queue's daemon, for a job that is queued;
- a new daemon, if nobody holds the lock;
- a visitor in this process, which stores nothing, if the lock's holder is frozen or no daemon can
  start.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import Any

from sshlaunch.diagnose.model import Outcome
from sshlaunch.diagnose.verdict import stopped_by_user
from sshlaunch.errors import LaunchError, Unreachable
from sshlaunch.hosts.connection import make_job_dialer
from sshlaunch.hosts.discovery import discover_job
from sshlaunch.jobs import control, pending
from sshlaunch.jobs.backfill import backfill
from sshlaunch.jobs.daemon import Orders, run_daemon
from sshlaunch.jobs.local import LocalCoordinator, check_before_launch
from sshlaunch.jobs.record import Damaged, Record, Stored, cannot_store, new_job_id, unlock
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.launch.lifecycle.decide import STOPPED
from sshlaunch.launch.lifecycle.model import Role
from sshlaunch.launch.lifecycle.run import Recorder
from sshlaunch.notice import Notice
from sshlaunch.output.entries import Chunk, Entry, gap
from sshlaunch.output.feed import Feed
from sshlaunch.output.journal import JournalReader, read_shortfall
from sshlaunch.output.tail import read_tail
from sshlaunch.plan.build import plan_before_start
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.build import refuse_queue_options
from sshlaunch.spec.codec import spec_to_json
from sshlaunch.spec.model import JobSpec, SshOptions
from sshlaunch.tasks import in_thread, join

POLL_SECONDS = 0.05
PING_SECONDS = 1.0
PICK_UP_SECONDS = 5.0
QUICK_LOOK_SECONDS = 4.0
MOST_DAEMONS = 3


class Handle:
    def __init__(
        self, record: Record, ssh: SshOptions | None = None, known: Stored | None = None
    ) -> None:
        """`ssh` overrides the job's own options. `known` is used if the record is unreadable."""
        self.id = record.id
        self.record = record
        self.feed: Feed | None = None
        self.warnings: list[Notice] = []
        self.on_warning: Callable[[Notice], None] = self.warnings.append
        self.left_nothing = False  # its record is damaged, and its nodes have nothing of it
        self._arguments = record, ssh, known
        self._pid = os.getpid()
        usual = vars(SshOptions())
        self._ssh = {k: v for k, v in vars(ssh or SshOptions()).items() if v != usual[k]}
        self._known = known
        self._own: LocalCoordinator | None = None
        self._visitor: LocalCoordinator | None = None
        self._daemon_start: asyncio.Task[bool] | None = None
        self._daemons = 0
        self._resumed = float("-inf")  # when we last made sure that the queue is running
        self._stop: tuple[int, bool] | None = None
        self._polling = asyncio.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle, self._arguments

    def in_this_process(self) -> Handle:
        """Return a new handle in a forked child, which has none of its parent's coordinators."""
        return self if self._pid == os.getpid() else Handle(*self._arguments)

    @classmethod
    async def launch(cls, spec: JobSpec, *, with_feed: bool = False, trial: bool = False) -> Handle:
        """Begin to launch. A foreground job's coordinator is a task of the running loop.

        A `trial` saves no checkpoint, so where its rank 0 was is not remembered.
        """
        refuse_queue_options(spec)
        ports = None
        if spec.forward:
            from sshlaunch.jobs.forward import Ports

            ports = Ports(spec.forward)
        record = Record(new_job_id())
        stored = Stored(Manifest.new(record.id, spec))

        def create() -> tuple[int | None, OSError | None]:
            check_before_launch(spec)
            lock = None
            try:
                lock = record.try_lock()
                record.save(stored)
                if spec.on_end:
                    pending.add("on-end", [record.id])
            except OSError as error:
                return lock, error
            return lock, None

        self, (lock, error) = cls(record), await in_thread(create)
        if not spec.detach:
            self.feed = Feed(record.journal) if with_feed else None
            writer = RecordWriter(record, stored, self.feed)
            writer.remembers_rank_zero = not trial
            self._own = LocalCoordinator(spec, "launcher", writer, lock, ports)
            self._own.is_unrecorded = error is not None
        elif error:
            unlock(lock)
            raise cannot_store(error)
        else:
            assert lock is not None
            orders: Orders = {"spec": spec_to_json(spec, values=True)}
            self._daemon_start = asyncio.create_task(run_daemon(record, lock, orders))
        return self

    async def until_underway(self) -> bool:
        """False if the job ended without having started on every node."""
        if self._own:
            return await self._own.until_underway()
        return await self._daemon_start if self._daemon_start else True

    async def load(self) -> Stored:
        try:
            return await in_thread(self.record.load)
        except Damaged:
            if self._known is None:
                raise
            return self._known

    async def describe(self) -> Stored:
        """Return the job's state. The record may be stale if the coordinator is dead or frozen."""
        if await control.ask(self.record, "ping") is not None:
            return await self.load()
        with contextlib.suppress(asyncio.TimeoutError):
            if outcome := await asyncio.wait_for(self._look_again(), PICK_UP_SECONDS):
                stored = await self.load()
                return stored if stored.outcome else Stored(stored.manifest, outcome.state, outcome)
        stored = await self.load()
        return replace(stored, state=(self._visitor and self._visitor.announced) or stored.state)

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
                await self._start_daemon({"reopen": True})

    async def catch_up(self) -> None:
        """Wait until the record has all that the reachable nodes had when we asked."""
        if await self.poll(for_output=True) is None:
            is_answered = await control.ask(self.record, "catch_up") is not None
            if not (is_answered or await self._is_awake()):
                raise Unreachable("its coordinator is frozen, and the nodes keep the rest")
        if (await self.load()).outcome and await in_thread(
            lambda: read_shortfall(self.record.journal)
        ) == "behind":
            await self._fetch_the_rest()

    async def wait(self, *, for_output: bool = False) -> Outcome:
        """Wait for the outcome.

        With `for_output`, also wait until the output is stored, even if the coordinator is frozen.
        """
        if self._own:
            return await join(self._own.task)
        asked, answered = float("-inf"), time.monotonic()
        while (outcome := await self.poll(for_output=for_output)) is None:
            if time.monotonic() - asked > PING_SECONDS and not (self._visitor or for_output):
                if await self._ask_to_stop() if self._stop else await self._is_awake():
                    asked = answered = time.monotonic()
                # Wait before stepping in: a daemon that is just starting or ending has no socket.
                elif time.monotonic() - answered > control.PATIENCE:
                    await self._visit("bystander")
            await asyncio.sleep(POLL_SECONDS)
        if self._visitor:
            self._visitor.task.cancel()
            await asyncio.wait([self._visitor.task])
        return outcome

    async def note_collected(self) -> None:
        await in_thread(self.record.note_collected)

    async def stop(self, code: int = STOPPED, *, hurry: bool = False) -> Outcome:
        """Stop the job, and return when nothing of it is left on the reachable nodes."""
        self._stop = (self._stop[0], hurry or self._stop[1]) if self._stop else (code, hurry)
        if coordinator := self._own or self._visitor:
            coordinator.stop(code, hurry=hurry)
        elif hurry:
            await self._ask_to_stop()
        return await self.wait()

    async def poll(self, *, for_output: bool = False) -> Outcome | None:
        """Return the outcome if the job is over. Start a new coordinator if the job has none."""
        if self._own:
            return self._own.task.result() if self._own.task.done() else None
        async with self._polling:
            while not (is_attended := await in_thread(self.record.is_attended)):
                stored = await self.load()
                if stored.outcome:
                    return stored.outcome
                if stored.state == "queued" and not (self._stop and stored.manifest.plan):
                    await self._mind_queue()
                    return None
                if not await self._start_daemon({"stop": self._stop}):
                    # Without the lock, nothing proves that a job's launcher has given up.
                    if stored.manifest.plan or self._stop:
                        await self._visit("collector")
                    break
            return None if is_attended and for_output else await self._verdict_without_record()

    async def stacks(self) -> str:
        if outcome := await self.poll():
            if outcome.stacks:
                return outcome.stacks
            raise LaunchError(f"job {self.id} has ended", "see its output with `logs`")
        if not self._own and (await self.load()).state == "queued":
            raise LaunchError(f"job {self.id} is still queued", "`sshlaunch ps` says why")
        if not self._own and (reply := await control.ask(self.record, "stacks")):
            return reply["stacks"]
        coordinator = self._own or await self._visit("bystander")
        await coordinator.until_underway()
        return await coordinator.stacks()

    async def send_input(self, data: bytes, debugger: tuple[int, int] | None) -> None:
        if self._own:
            await self._own.send_input(data, debugger)
        else:
            await control.ask(self.record, {"op": "input", "hex": data.hex(), "debugger": debugger})

    async def read_output(
        self,
        tail: int | None = None,
        wanted: Callable[[Chunk], bool] = lambda chunk: True,
        follow: bool = False,
    ) -> tuple[Iterable[Entry], JournalReader]:
        """What the journal has now, and a reader of what it gets later. Use them in a thread."""
        reader, plan = JournalReader(self.record.journal), None
        with contextlib.suppress(Damaged):
            stored = await self.load()
            plan = stored.manifest.plan
            reader.final_size = stored.journal_size if stored.outcome else None
        if tail is None:
            return reader.read(), reader
        return read_tail(reader, wanted, tail, follow, plan), reader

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

    def read_spec(self, manifest: Manifest) -> JobSpec:
        """Return the job's spec, with this command's ssh options overriding the job's own."""
        spec = manifest.read_spec()
        return replace(spec, ssh=replace(spec.ssh, **self._ssh))

    async def _is_awake(self) -> bool:
        """Whether the coordinator answers. One on another login node is assumed to be awake."""
        return await control.ask(self.record, "ping") is not None or not self.record.is_listening()

    async def _ask_to_stop(self) -> bool:
        code, hurry = self._stop or (STOPPED, False)
        return (
            await control.ask(self.record, {"op": "stop", "code": code, "hurry": hurry}) is not None
        )

    async def _look_again(self) -> Outcome | None:
        """Check the state of a job whose coordinator has not answered."""
        if outcome := await self.poll():
            return outcome
        if self._daemons and not self._visitor:
            await control.ask(self.record, "catch_up")
        elif self._visitor or self.record.is_listening():
            visitor = await self._visit("bystander")
            await visitor.catch_up()
            if visitor.is_over:
                await asyncio.wait([visitor.task])
        return await self.poll()

    async def _mind_queue(self) -> None:
        """Withdraw a queued job if a stop was requested, or else keep the queue running."""
        from sshlaunch.jobs import queue_link, submission

        if self._stop:
            outcome = stopped_by_user(self._stop[0])
            notices = (await in_thread(lambda: submission.withdraw([self.id], outcome)))[1]
        elif time.monotonic() - self._resumed > PING_SECONDS:
            notices, self._resumed = await in_thread(queue_link.resume), time.monotonic()
        else:
            return
        for notice in notices:
            self.on_warning(notice)

    async def _start_daemon(self, orders: Orders) -> bool:
        """Return False if no daemon can start. Raise the last daemon's error, if it had one."""
        if self._daemons and (last_error := await in_thread(self.record.last_error)):
            raise last_error
        if self._daemons >= MOST_DAEMONS:
            return False
        try:
            lock = await in_thread(self.record.try_lock)
        except OSError as error:
            self._daemons, refusal = MOST_DAEMONS, cannot_store(error)
            self.warnings.append(Notice("warning", refusal.message, refusal.hint))
            return False
        if lock is not None:
            self._daemons += 1
            await run_daemon(self.record, lock, {**orders, "ssh": self._ssh})
        return True

    async def _visit(self, role: Role) -> LocalCoordinator:
        manifest = replace((await self.load()).manifest)
        if self._visitor is None:
            spec = self.read_spec(manifest)
            manifest.plan = manifest.plan or plan_before_start(spec, self.id)
            self._visitor = LocalCoordinator(spec, role, Recorder(manifest))
            if self._stop:
                self._visitor.stop(self._stop[0], hurry=self._stop[1])
        return self._visitor

    async def _verdict_without_record(self) -> Outcome | None:
        """Return the verdict of our visitor or an earlier command, unless a coordinator answers."""
        task = self._visitor.task if self._visitor else None
        is_ours = task is not None and task.done() and not task.cancelled()
        verdict = await in_thread(self.record.verdict)
        if not (is_ours or verdict):
            return None
        if await control.ask(self.record, "ping") is not None:
            if task and is_ours:
                task.exception()  # ignore the visitor's error, since the coordinator knows better
                self._visitor = None
            return None
        if task and is_ours:
            verdict = outcome = task.result()
            if not outcome.unreached:
                await in_thread(lambda: self.record.note_verdict(outcome))
        return (await self.load()).outcome or verdict

    async def _fetch_the_rest(self) -> None:
        lock = None
        with contextlib.suppress(OSError):
            lock = await in_thread(
                lambda: self.record.try_lock() if self.record.has_room() else None
            )
        if lock is None:
            return
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(unlock, lock)
            writer = RecordWriter(self.record, await self.load())
            stack.push_async_callback(writer.close)
            spec = self.read_spec(writer.manifest)
            dialer = make_job_dialer(spec, own=False)
            stack.push_async_callback(dialer.close)
            try:
                await backfill(spec, dialer, writer)
            except LaunchError as error:
                self.warnings.append(
                    Notice("warning", f"cannot fetch the rest of the output: {error.message}")
                )
