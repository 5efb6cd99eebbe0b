"""Keeps the list of jobs, and carries out what `schedule` decides for them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Mapping
from typing import Any, NamedTuple

from sshlaunch.coordinator.lifecycle.decide import STOPPED
from sshlaunch.diagnose.model import Outcome
from sshlaunch.files.disk import remove_tree
from sshlaunch.jobs.catalogue import Catalogue
from sshlaunch.jobs.pending import Queue
from sshlaunch.jobs.placed import find_placed
from sshlaunch.jobs.record import Record
from sshlaunch.jobs.submission import end_unstarted
from sshlaunch.notice import Notice, count
from sshlaunch.paths import code_stamp
from sshlaunch.plan.manifest import Manifest
from sshlaunch.queue.attend import Returned, Turn, attend
from sshlaunch.queue.holds import release_folders
from sshlaunch.queue.hosts import Hosts
from sshlaunch.queue.schedule import Start, schedule
from sshlaunch.queue.submissions import Submission
from sshlaunch.spec.model import Continued
from sshlaunch.ssh import caller
from sshlaunch.tasks import TaskOwner, in_thread
from sshlaunch.wire.control import Description, Orders
from sshlaunch.wire.errors import InputError

TICK_SECONDS = 1.0
MOST_LAUNCHES, LAUNCH_SECONDS = 8, 3.0  # sshd drops logins if too many come at once
MOST_ENDINGS = 8
SETTLE_SECONDS = 12.0


class Manager:
    def __init__(self, queue: Queue, tasks: TaskOwner) -> None:
        self._queue = queue
        self.has_emptied = asyncio.Event()
        self._tasks = tasks
        self._changed = asyncio.Event()
        self._hosts = Hosts(tasks, self._changed.set, self._caller)
        self._submissions: dict[str, Submission] = {}  # in the order of their arrival
        self._jobs: dict[str, Submission | None] = {}  # all tracked jobs; None for a job of `run`
        self._ends: defaultdict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._latest_env: Mapping[str, str] = dict(os.environ)
        self._launching: dict[str, float] = {}  # job -> when its launch began
        self._releasing: set[str] = set()  # batches whose holds on job folders are being ended
        self._scanning = asyncio.Lock()
        self._endings = asyncio.Semaphore(MOST_ENDINGS)
        self._unsettled: set[asyncio.Task[None]] = set()  # tasks that a scan request waits for
        self._round_over = asyncio.Event()

    @property
    def is_empty(self) -> bool:
        return not (self._jobs or self._releasing)

    def note_caller(self, env: Mapping[str, str]) -> None:
        """Note a new command's variables, and retry logins, since the user may have fixed one."""
        if env.get("SSH_AUTH_SOCK") or not self._latest_env.get("SSH_AUTH_SOCK"):
            self._latest_env = env
        self._hosts.retry_logins()
        for submission in self._submissions.values():
            submission.note_caller(env)
        self._changed.set()

    def describe(self) -> Description:
        reasons: dict[str, str] = {}
        for one in self._submissions.values():
            reason = one.obstacle() or one.batch.reason
            for number, job in enumerate(one.batch.waiting):
                reasons[job] = f"behind {count(number, 'job')} of its sweep" if number else reason
        troubles = [trouble for one in self._submissions.values() for trouble in one.troubles()]
        return {"stamp": code_stamp(), "reasons": reasons, "troubles": troubles}

    async def leave_hosts(self) -> None:
        await self._hosts.close()

    # What is pending.

    async def scan(
        self, orders: Mapping[str, Orders], env: Mapping[str, str] | None, *, takes_new: bool = True
    ) -> None:
        """To take in new jobs, the caller must have the `turn` lock."""
        async with self._scanning:
            known = set(self._jobs) if takes_new else None
            listed, found = await in_thread(lambda: _read_pending(self._queue, known))
            new = self._take_in(found, env or self._latest_env)
            for key, given in orders.items():
                if key in self._submissions:
                    self._submissions[key].take_orders(given)
            for one in new:
                if one.spec.after and one.batch.waiting:
                    one.after = one.spec.after[0]
                    self._start(self._wait_for_earlier_jobs(one), one)
            for one in self._submissions.values():
                for job in [job for job in one.batch.waiting if job not in listed]:
                    del one.batch.waiting[job]  # a command has stopped it
                    self._settle(self._start(self._end(job), one))
            if new:
                self._hosts.serve(self._submissions.values())
                self._settle(self._tasks.start(self._admit(new)))
            if takes_new:
                await self._remove_unused_code()
                await self._release_folders()
        self._changed.set()

    async def until_settled(self) -> None:
        """Wait until new jobs hold their places, and stopped jobs have given theirs up."""
        if self._unsettled:
            await asyncio.wait(self._unsettled, timeout=SETTLE_SECONDS)
        self._changed.set()
        for _ in range(2):  # two rounds, since one may have begun already
            self._changed.set()
            await self._round_over.wait()

    def _take_in(self, found: list[_Found], env: Mapping[str, str]) -> list[Submission]:
        new = []
        for job in found:
            one = self._submissions.get(job.batch)
            if one is None and job.first:
                one = self._submissions[job.batch] = Submission(job.first, env)
                new.append(one)
            self._jobs[job.id] = one
            if one is None or job.has_ended:
                self._settle(self._start(self._end(job.id), one))
            elif job.hosts is None:
                one.add(job.id, job.name, job.continues)
            else:
                hosts = one.positions_of(job.hosts)
                start = one.batch.started[job.id] = Start(job.id, job.name, 0, hosts, [])
                self._start(self._run(one, start, None), one)
        return new

    async def _admit(self, new: list[Submission]) -> None:
        """Look at the hosts first, so that our tickets are above those taken before `submit`."""
        await self._hosts.look_again({login for one in new for login in one.batch.logins})
        for one in new:
            one.is_admitted = True

    async def _remove_unused_code(self) -> None:
        used = {*self._submissions, *(one.sweep for one in self._submissions.values())}

        def remove() -> None:
            for kind in ("code", "versions"):
                for batch in set(self._queue.listed(kind)) - used:
                    if batch.isalnum():  # and not a file that is being written
                        remove_tree(f"{self._queue.path(kind)}/{batch}")

        await in_thread(remove)

    async def _release_folders(self) -> None:
        held = set(await in_thread(lambda: self._queue.listed("holds")))
        self._releasing &= held
        for batch in held - self._releasing - self._submissions.keys():
            self._releasing.add(batch)
            self._start(release_folders(self._queue, batch), None)

    # Turns.

    async def give_turns(self) -> None:
        while True:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), TICK_SECONDS)
            self._changed.clear()
            began = time.monotonic()
            submissions = {one.batch: one for one in self._submissions.values()}
            for batch, one in submissions.items():
                batch.hold = one.hold()
            self._hosts.serve(submissions.values())
            batches = [batch for batch, one in submissions.items() if one.is_admitted]
            launching = sum(began - since < LAUNCH_SECONDS for since in self._launching.values())
            decided = schedule(
                batches, self._hosts.states(), self._hosts.owner, MOST_LAUNCHES - launching
            )
            took = time.monotonic() - began
            # Update the places first, or a starting job would still see older, wider claims.
            await self._hosts.hold(decided.places)
            for batch, start in decided.starts:
                self._launch(submissions[batch], start)
            over, self._round_over = self._round_over, asyncio.Event()
            over.set()
            await asyncio.sleep(took)

    def _launch(self, one: Submission, start: Start) -> None:
        if start.is_unsure or one.has_been_misjudged(start.job):
            start.is_unsure, start.claims = True, []
        self._launching[start.job] = time.monotonic()

        async def drop_claims(hosts: list[str]) -> None:
            start.hosts = one.positions_of(hosts) if one.spec.nnodes else start.hosts
            one.note_start()
            self._launching.pop(start.job, None)
            self._changed.set()
            await self._hosts.look_again({login for login, _ in start.claims})  # to see its leases
            start.claims, start.is_unsure = [], False
            self._changed.set()

        turn = Turn(
            one.spec_for(start),
            start.ticket,
            lambda error: one.may_return(start, error),
            lambda hosts: self._tasks.start(drop_claims(hosts)),
        )
        self._start(self._run(one, start, turn), one)

    async def _run(self, one: Submission, start: Start, turn: Turn | None) -> None:
        try:
            result = await attend(self._queue, Record(start.job), turn)
            if isinstance(result, Returned):
                await self._hosts.look_again(set(one.batch.logins))
                one.take_back(start, result.error)
            elif result.state == "failed":
                one.batch.note_own_fault(start.job)
        except Exception:  # the next scan finds the job again, so pause to avoid a busy loop
            await asyncio.sleep(10 * TICK_SECONDS)
            del self._jobs[start.job]
            raise
        finally:
            self._launching.pop(start.job, None)
            del one.batch.started[start.job]
            self._changed.set()
        if not isinstance(result, Returned):
            await self._forget(start.job)

    # Ends.

    async def _end(self, job: str) -> None:
        """Run the --on-end of a job that is not waiting, and that we have not launched."""
        record = Record(job)
        async with (
            self._endings if await in_thread(record.has_result) else contextlib.nullcontext()
        ):
            await attend(self._queue, record)
        await self._forget(job)

    async def _forget(self, job: str) -> None:
        async with self._scanning:
            await in_thread(lambda: self._queue.remove("jobs", job))
            await in_thread(lambda: self._queue.remove("on-end", job))
            one = self._jobs.pop(job, None)
            if one and not (one.batch.waiting or one.batch.started):
                self._submissions.pop(one.id, None)
        if job in self._ends:
            self._ends.pop(job).set()
        if self.is_empty:
            self.has_emptied.set()

    async def _wait_for_earlier_jobs(self, one: Submission) -> None:
        try:
            for earlier in one.spec.after:
                one.after = earlier
                for job in await in_thread(lambda: _jobs_of(one.after or "")):
                    if job in self._jobs:
                        await self._ends[job].wait()
                    outcome = await attend(self._queue, Record(job))
                    if not isinstance(outcome, Outcome) or outcome.state != "succeeded":
                        raise InputError(f"job {job} did not succeed")
            if one.spec.awaits_place:
                placed = await in_thread(lambda: find_placed(one.spec.in_job or ""))
                one.note_place(placed)
        except InputError as error:
            text = f"{error.message}, so this job was not started (--after)"
            never = Outcome("stopped", STOPPED, [Notice("error", text)])
            jobs = list(one.batch.waiting)
            await in_thread(lambda: [end_unstarted(Record(job), never) for job in jobs])
            return  # the next scan sees that they have ended
        await self._hosts.look_again(set(one.batch.logins))
        one.after = None
        self._changed.set()

    def _start(self, work: Coroutine[Any, Any, None], one: Submission | None) -> asyncio.Task[None]:
        """Start a task whose logins and --on-end use the submitting command's variables."""

        async def on_behalf() -> None:
            caller.current.set(self._caller(one))
            await work

        return self._tasks.start(on_behalf())

    def _caller(self, one: Submission | None) -> caller.Caller:
        env = one.login_variables(self._latest_env) if one else self._latest_env
        return caller.Caller(env, None, os.getpid())

    def _settle(self, task: asyncio.Task[None]) -> None:
        self._unsettled.add(task)
        task.add_done_callback(self._unsettled.discard)


class _Found(NamedTuple):
    """The few fields that we keep from a record, since there may be thousands of records."""

    created: float
    id: str
    batch: str = ""
    name: str = ""
    first: Manifest | None = None  # that of the batch's first job; None for a job of `run`
    hosts: set[str] | None = None  # None until the job has had its turn
    has_ended: bool = True
    continues: Continued | None = None


def _read_pending(queue: Queue, known: set[str] | None) -> tuple[set[str], list[_Found]]:
    """The submitted jobs that have not ended, and all jobs that are not `known`, oldest first."""
    listed, firsts, found = set(queue.listed("jobs")), dict[str, Manifest](), []
    for job in {*listed, *queue.listed("on-end")} - known if known is not None else ():
        record = Record(job)
        if job not in listed and record.is_attended():
            continue  # its own coordinator runs its --on-end
        try:
            stored = record.load()
        except InputError:
            found.append(_Found(0.0, job))
            continue
        manifest, plan = stored.manifest, stored.manifest.plan
        batch = manifest.submission
        first = firsts.setdefault(batch, manifest) if manifest.spec.get("queued") else None
        hosts = {node.host for node in plan.nodes} if plan else None
        name, has_ended = manifest.name or "", bool(stored.outcome)
        continues = manifest.read_spec().continues if manifest.spec.get("continues") else None
        found.append(_Found(manifest.created, job, batch, name, first, hosts, has_ended, continues))
    return listed, sorted(found, key=lambda job: job[:2])


def _jobs_of(job_or_sweep: str) -> Iterable[str]:
    if Record(job_or_sweep).folder.is_dir():
        return [job_or_sweep]
    return Catalogue.of_this_machine().sweep(job_or_sweep) or [job_or_sweep]
