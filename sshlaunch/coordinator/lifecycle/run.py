"""The one loop: it gives events to `decide`, and carries out the actions. It decides nothing."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections import deque
from dataclasses import replace

from sshlaunch.coordinator.lifecycle import function, model
from sshlaunch.coordinator.lifecycle.decide import begin, decide
from sshlaunch.coordinator.lifecycle.elsewhere import with_file_hint
from sshlaunch.coordinator.prepare import start
from sshlaunch.coordinator.prepare.spares import Restart, listed_now
from sshlaunch.coordinator.prepare.steps import Prepared, prepare
from sshlaunch.coordinator.prepare.waiting import Waiting, manner_of
from sshlaunch.diagnose.model import Outcome
from sshlaunch.hosts.discovery import discover
from sshlaunch.hosts.node import Context, Node, collect_stacks, nodes_of
from sshlaunch.notice import Notice
from sshlaunch.output.entries import Entry, notice_entry
from sshlaunch.plan import describe
from sshlaunch.plan.build import input_node
from sshlaunch.plan.jobfolder import wants_project_folder
from sshlaunch.plan.manifest import Manifest
from sshlaunch.plan.model import Plan
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.units import format_duration
from sshlaunch.tasks import TaskOwner
from sshlaunch.wire.errors import LaunchError, OtherVersion, Unreachable
from sshlaunch.wire.folder import Order
from sshlaunch.wire.job import Conclude, Input, NoteWriters, Release
from sshlaunch.wire.status import JobState, Result

RUNNING_TICK, OTHER_TICK = 0.5, 0.1
PATIENCE_FOR_RECORD = 2.0  # a foreground job starts after this long, even if the disk has stalled
NO_OUTPUT = 1 << 62  # an offset past the end of any spool


class Recorder:
    """Stores what a coordinator learns. This base class keeps nothing, and takes no output."""

    def __init__(self, manifest: Manifest) -> None:
        self.manifest = manifest

    def emit(self, entry: Entry) -> None:
        """Add to the job's journal. Like every non-async method here, it never blocks or raises."""

    def begin_attempt(self, plan: Plan) -> None:
        self.manifest.plan = plan

    def collected(self, plan: Plan) -> list[int]:
        """How much of each node's output is already here."""
        return [NO_OUTPUT] * len(plan.nodes)

    def log_paths(self, plan: Plan) -> list[str]:
        return []

    def set_state(self, state: JobState) -> None:
        pass

    def set_reason(self, reason: str | None) -> None:
        """Store why the job is waiting."""

    def finish(self, outcome: Outcome) -> None:
        pass

    async def flush(self) -> bool:
        """Wait for the disk. True if the nodes may now delete the output that they have sent."""
        return False

    async def require_record(self) -> None:
        """Wait for the disk, and refuse the job if its record lacks the plan."""

    def note_order(self, spec: JobSpec, folder: str | None, order: Order) -> None:
        """Remember the ranks for later launches from the same folder."""


class Coordinator:
    def __init__(self, context: Context, role: model.Role, recorder: Recorder) -> None:
        self.underway = asyncio.Event()  # the job runs on every node, or has been taken over
        self.refusal: LaunchError | None = None  # why the last launch failed
        self.is_trial = False  # the job is part of a check, and must not affect later launches
        self.results = function.Results(context.spec.orphan_timeout, self._has_new_stop)
        self._context = context
        self._recorder = recorder
        self._manifest = manifest = recorder.manifest
        token = os.urandom(8).hex()
        self._state, self._first = begin(context.spec, role, token, manifest.plan, manifest.started)
        self._waiting = Waiting(manner_of(context.spec), manifest.ticket)
        self._events: deque[model.Event] = deque()
        self._nodes: list[Node] = []
        self._former: list[Node] = []  # the last attempt's nodes, kept until the next can be found
        self._listed: list[int] = []  # each node's index in the host list, in some attempt
        self._order: Order | None = None  # as the nodes have last been told
        self._restart: Restart | None = None
        self._launch: asyncio.Task[None] | None = None
        self._prepared: tuple[Prepared, asyncio.Event] | None = None
        self._attempt_tasks = TaskOwner(context.changed.set)  # cancelled when the attempt changes
        self._awaited = TaskOwner(context.changed.set)  # these clean up, so they are awaited
        context.on_marks = lambda marks: self._post(model.MarksSeen(marks))

    @property
    def is_over(self) -> bool:
        return self._state.attempt.phase == "done"

    @property
    def announced(self) -> JobState | None:
        return self._state.announced

    def stop(self, code: int, *, hurry: bool = False) -> None:
        """`code` is the exit status that the job should end with."""
        self._post(model.StopRequested(code, hurry))
        if hurry and self._launch and self._state.stop:
            self._launch.cancel()  # the launch may be waiting for its agents to exit

    async def run(self) -> Outcome:
        """Raises Unreachable, with no outcome, if a detached job got out of reach."""
        try:
            outcome = await with_file_hint(self._context.spec, await self._loop(), self._nodes)
            if self._context.spec.function and self._nodes:
                outcome = await self.results.fetch(self._state.plan, self._nodes, outcome)
            self._recorder.finish(outcome)
            await self._attempt_tasks.close()
            self._dismiss_former()
            await self._dismiss(self._nodes, outcome.to_json())
            await self._awaited.wait()
            return outcome
        finally:
            self._attempt_tasks.cancel()
            self._awaited.cancel()
            for node in (*self._nodes, *self._former):
                node.close()
            await self._context.dialer.close()

    async def catch_up(self) -> None:
        """Wait for the output that the nodes are known to have, and for an outcome that is due."""
        while (phase := self._state.attempt.phase) != "done":
            reports = [node.report() for node in self._nodes]
            is_over = all(report.status.get("phase") == "finished" for report in reports)
            is_due = reports and is_over and self._state.announced != "restarting"
            is_behind = any(
                not one.dialled or (one.reachable and one.collected < one.status.get("end", 0))
                for one in reports
            )
            if not (is_behind or is_due or phase in ("searching", "concluding")):
                break
            await asyncio.sleep(0.02)
        await self._recorder.flush()

    async def stacks(self) -> str:
        attempt = self._state.attempt
        if (
            attempt.plan is None
            or attempt.plan.attempt < 0
            or self._state.announced == "restarting"
        ):
            raise LaunchError("the job has no ranks yet", "it is starting, or waiting for GPUs")
        return await collect_stacks(attempt.plan, self._nodes)

    async def send_input(self, data: bytes, debugger: tuple[int, int] | None = None) -> None:
        """Send input to --stdin's rank, or to a debugger at (node, rank). Empty data means EOF."""
        token, target = os.urandom(8).hex(), debugger[1] if debugger else None
        while (attempt := self._state.attempt).phase == "running" and attempt.plan:
            rank = debugger[0] if debugger else input_node(self._context.spec, attempt.plan)
            if rank is None or self._nodes[rank].drained:
                return
            with contextlib.suppress(Unreachable):
                agent = self._nodes[rank].agent
                await agent.call(Input(token=token, debugger=target, data=data))
                return
            await asyncio.sleep(0.2)

    async def _loop(self) -> Outcome:
        changed, actions = self._context.changed, self._first
        changed.set()
        while True:
            self._context.epoch = self._state.epoch
            for action in actions:
                if isinstance(action, model.Finish):
                    return action.outcome
                self._carry_out(action)
            if not (actions or self._events):
                tick = RUNNING_TICK if self._state.attempt.phase == "running" else OTHER_TICK
                timer = asyncio.get_running_loop().call_later(tick, changed.set)
                await changed.wait()
                timer.cancel()
            self._attempt_tasks.check()
            self._awaited.check()
            actions = decide(self._state, self._next_event(), time.time())

    def _next_event(self) -> model.Event:
        if self._events:
            return self._events.popleft()
        self._context.changed.clear()
        for node in self._nodes:
            if isinstance(node.problem, OtherVersion):  # the node is not lost, but we cannot steer
                raise node.problem
        self._share_writers()
        return model.Observed([node.report() for node in self._nodes])

    def _share_writers(self) -> None:
        """Tell all nodes which of them have outputs, for a later launch that finds one down."""
        spec, plan = self._context.spec, self._manifest.plan
        writers = (rank for node in self._nodes for rank in node.status.get("writers", ()))
        order = start.order_of(self._manifest, plan, writers) if plan and self._nodes else None
        if plan and order and order != self._order:
            self._order = order
            for node in self._nodes if order["writers"] else ():
                node.order(NoteWriters(writers=order["writers"]))
            if wants_project_folder(spec) or not spec.sync:
                self._recorder.note_order(spec, plan.history.job_folder, order)

    def _has_new_stop(self) -> bool:
        return any(isinstance(event, model.StopRequested) for event in self._events)

    def _post(self, event: model.Event) -> None:
        self._events.append(event)
        self._context.changed.set()

    def _carry_out(self, action: model.Action) -> None:
        match action:
            case model.Send(rank, order):
                self._nodes[rank].order(order)
            case model.Say(notice):
                self._say(notice)
            case model.Stopping(by_user):
                self._recorder.emit({"op": "stopping", "by_user": by_user})
            case model.Launch():
                self._launch = self._awaited.start(self._prepare(action))
            case model.CancelLaunch() if self._launch:
                self._launch.cancel()
            case model.Start(_, later) if self._prepared:
                self._start(*self._prepared, later)
            case model.Search():
                self._attempt_tasks.start(self._search())
            case model.Watch(plan):
                self._recorder.begin_attempt(plan)
                self._watch(plan, nodes_of(self._context, plan, self._recorder.collected(plan)))
            case model.Announce(state):
                self._recorder.set_state(state)
                self._context.dialer.stop_prompting()
                self._dismiss_former()
                self.underway.set()
            case model.ShowStacks(silence):
                self._attempt_tasks.start(self._show_stacks(silence))
            case model.GiveUp(error):
                raise error

    def _say(self, notice: Notice) -> None:
        self._recorder.emit(notice_entry(notice))

    def _describe(self, plan: Plan) -> None:
        for notice in describe.overview(plan):
            self._say(notice)

    async def _prepare(self, order: model.Launch) -> None:
        """Prepare the nodes and wait for the start. If cancelled, they release everything."""
        launch, attempt = order.launch, order.attempt
        context, earlier = self._context, self._state.attempt.plan
        if earlier and not (self._restart and self._restart.earlier is earlier):
            self._restart = Restart(context, earlier, self._listed, self._say)

        def waits(reason: str) -> None:
            self._recorder.set_reason(reason)
            self._post(model.LaunchWaits(launch))

        waiting = self._waiting
        waiting.manner, waiting.on_waiting = "wait" if earlier else waiting.manner, waits
        try:
            is_trial = self.is_trial
            async with (
                self._restart.prepare(order.history, order.vacancies, waiting)
                if self._restart
                else prepare(context, self._manifest.id, 0, self._say, None, waiting, is_trial)
            ) as prepared:
                self._manifest.ticket = waiting.ticket
                self._recorder.set_reason(None)
                if context.spec.max_restarts and len(context.spec.hosts) > len(prepared.nodes):
                    history = replace(prepared.plan.history, folders=prepared.folders)
                    prepared.plan = replace(prepared.plan, history=history)
                if context.spec.function:
                    await function.send(context.spec.function.archive, prepared.nodes)
                await start.open_hub(context.spec, prepared)
                if attempt == 0:
                    await self._record_first(prepared)
                self._prepared = prepared, started = prepared, asyncio.Event()
                self._post(model.LaunchPrepared(launch, prepared.plan))
                await started.wait()
        except LaunchError as error:
            self.refusal = error
            self._post(model.LaunchFailed(launch, error))

    async def _record_first(self, prepared: Prepared) -> None:
        """Record the plan before the job runs, so that it is found if the launcher is killed."""
        plan, master = prepared.plan, prepared.plan.nodes[0]
        self._manifest.note_launch(self._context.spec)
        self._recorder.begin_attempt(plan)
        self._describe(plan)
        facts = prepared.members[0].facts
        python = f", with {facts.describe_python()}" * facts.uses_python
        self._say(Notice("info", f"rank 0 is on {master.host}, in {master.workdir}{python}"))
        spec = self._context.spec
        if spec.hang_timeout and spec.hook:
            self._say(
                Notice("verbose", "--hang-timeout counts from the job's first collective or step")
            )
        stored = self._awaited.start(self._recorder.flush())
        await asyncio.wait([stored], timeout=None if spec.detach else PATIENCE_FOR_RECORD)
        if spec.detach:
            await self._recorder.require_record()

    def _start(self, prepared: Prepared, started: asyncio.Event, late_ranks: list[int]) -> None:
        self._manifest.started, self._launch = self._state.started, None
        self._listed = self._listed or [node.listed for node in prepared.nodes]
        self._recorder.begin_attempt(prepared.plan)
        if prepared.plan.attempt:
            self._describe(prepared.plan)
        listed = listed_now(self._listed, prepared.plan.history)
        arguments = self._context.spec, prepared, self._manifest, listed
        later = [prepared.nodes[rank] for rank in late_ranks]
        first = [node for node in prepared.nodes if node not in later]
        start.start(*arguments, first)
        self._context.dialer.stop_prompting()
        started.set()
        self._watch(prepared.plan, prepared.nodes)

        async def start_the_rest() -> None:
            while not any(node.status.get("started") for node in first):
                await asyncio.sleep(0.01)
            start.start(*arguments, [one for one in later if one.status["phase"] == "preparing"])

        if later:
            self._attempt_tasks.start(start_the_rest())

    def _watch(self, plan: Plan, nodes: list[Node]) -> None:
        self._attempt_tasks.cancel()
        self._dismiss_former()
        self._former, self._nodes = self._nodes, nodes
        for node, path in zip(nodes, self._recorder.log_paths(plan), strict=False):
            node.log = path
        for node in nodes:
            node.on_restart_data = self._take_restart_data
            self._attempt_tasks.start(node.stay_connected())

    def _take_restart_data(self, packed: str) -> None:
        if not self._listed:
            spec, self._listed = start.unpack_restart_data(packed)
            self._context.spec = replace(spec, ssh=self._context.spec.ssh)

    async def _search(self) -> None:
        spec, hosts = self._context.spec, [node.host for node in self._nodes]
        found = await discover(
            self._context.dialer, hosts, spec.origin.pythons, spec.ssh.connect_timeout
        )
        job = found.jobs.get(self._manifest.id)
        self._post(model.Found(job.manifest.plan if job else None))

    async def _show_stacks(self, silence: float) -> None:
        with contextlib.suppress(LaunchError):  # the attempt has just ended
            lead = f"no output for {format_duration(silence)}; the job is still running, here"
            self._say(Notice("warning", f"{lead}:\n{await self.stacks()}"))

    def _dismiss_former(self) -> None:
        former, self._former = self._former, []
        if former:
            self._awaited.start(self._dismiss(former, {"state": "restarting"}))

    async def _dismiss(self, nodes: list[Node], result: Result) -> None:
        replaced = self._manifest.plan.history.replaced if self._manifest.plan else ()
        everyone = all(node.drained for node in nodes)
        is_stored = await self._recorder.flush()
        for node in nodes:
            if node.drained and is_stored:
                left = any(one.rank == node.rank and one.attempt > node.attempt for one in replaced)
                node.order(Conclude(result=result, everyone=everyone))
                node.order(Release(is_last=result["state"] != "restarting", is_replaced=left))
        await asyncio.gather(*(node.leave() for node in nodes))
