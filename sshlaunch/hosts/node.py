"""One node of a job, across however many connections it takes."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import time
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from sshlaunch.diagnose.stacks import NodeStacks, format_stacks
from sshlaunch.hosts.connection import Connection
from sshlaunch.notice import Notice, fold_by_text
from sshlaunch.output.entries import Chunk, Entry, gap, notice_entry
from sshlaunch.plan.jobfolder import Standing
from sshlaunch.plan.model import NodePlan, Plan
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.units import format_size
from sshlaunch.ssh.base import Dialer
from sshlaunch.wire.errors import LaunchError, LoginRefused, Refused, Unreachable
from sshlaunch.wire.frames import DEBUGGER
from sshlaunch.wire.job import Drained, HoldOutput, ReadStacks, StatusChanged, Steer, Steering
from sshlaunch.wire.link import Request
from sshlaunch.wire.session import Join, Mark, MarksChanged
from sshlaunch.wire.status import Epoch, Marks, Stack, Status

T = TypeVar("T")
Order = Request[Any]  # nobody awaits its answer


class Named(Protocol):
    @property
    def name(self) -> str: ...


N = TypeVar("N", bound=Named)

SILENCE_BEFORE_REDIAL = 8.0
FAREWELL_SECONDS = 5.0


@dataclass
class Context:
    """What all nodes of one coordinator share."""

    spec: JobSpec
    dialer: Dialer
    emit: Callable[[Entry], None] = lambda entry: None
    epoch: Epoch | None = None  # None if this coordinator only watches
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    on_marks: Callable[[Marks], None] = lambda marks: None
    standing: Callable[[str], Standing] = lambda job: "unsure"  # of other jobs, by their records
    held: bool = False
    nodes: weakref.WeakSet[Node] = field(default_factory=weakref.WeakSet)

    def hold_output(self, held: bool) -> None:
        """Keep output on the nodes while our disk is behind. Heartbeats and statuses go on."""
        self.held = held
        for node in self.nodes:
            node.order(HoldOutput(held=held))


class NodeReport(NamedTuple):
    """The state of a node, and of our connection to it, at one moment."""

    name: str = ""
    status: Status = {}  # noqa: RUF012 - never changed
    marks: Marks = {}  # noqa: RUF012
    dialled: bool = False  # the first try to connect has succeeded or failed
    connection: int = 0  # how many connections have been made
    reachable: bool = False
    silence: float = 0.0
    problem: LaunchError | None = None  # why the last try to connect failed
    locked_out: bool = False  # another try to connect would fail too
    gone: bool = False  # the node knows nothing of the attempt
    drained: bool = False  # the attempt has ended there, and all its output is here
    collected: int = 0
    held: bool = False  # we have asked it to send no output for now
    debugging: bool = False
    has_restart_data: bool | None = (
        None  # whether the agent had the data for a restart; None until asked
    )
    clock: float = 0.0  # add to the node's times to get ours
    log: str | None = None


class Node:
    def __init__(self, context: Context, host: Host, folder: str = "", offset: int = 0) -> None:
        """`offset` is how much of the node's output we already have."""
        self.host = host
        self.name = host.host
        self.folder = folder
        self.listed = 0  # its index in the host list
        self.attempt = self.rank = 0
        self.log: str | None = None
        self.on_restart_data: Callable[[str], None] = lambda packed: None
        self.status: Status = {}
        self.drained = self.gone = False
        self.problem: LaunchError | None = None
        self._context = context
        self._connection: Connection | None = None
        self._connections = 0
        self._offset = offset
        self._clock = math.inf  # the clock offset, from the least delayed reading
        self._debugging = False
        self._has_restart_data: bool | None = None
        self._marks: Marks = {}
        self._unsent_marks: Marks = {}
        self._wake = asyncio.Event()
        context.nodes.add(self)

    @property
    def agent(self) -> Connection:
        if self._connection is None:
            raise self.problem or Unreachable("not connected")
        return self._connection

    @property
    def reachable(self) -> bool:
        limit = min(SILENCE_BEFORE_REDIAL, self._context.spec.orphan_timeout / 2)
        return self._is_linked() and not self.gone and self.agent.silence < limit

    @property
    def warm_server(self) -> str | None:
        return self._context.dialer.warm_server_of(self.host)

    def report(self) -> NodeReport:
        return NodeReport(
            name=self.name,
            status=self.status,
            marks=self._marks,
            dialled=bool(self._connection or self.problem),
            connection=self._connections,
            reachable=self.reachable,
            silence=self._connection.silence if self._connection else 0.0,
            problem=self.problem,
            locked_out=self._is_locked_out() and not self._is_linked(),
            gone=self.gone,
            drained=self.drained,
            collected=self._offset,
            held=self._context.held,
            debugging=self._debugging,
            has_restart_data=self._has_restart_data,
            clock=self._clock if math.isfinite(self._clock) else 0.0,
            log=self.log,
        )

    async def connect(
        self, op: Literal["create", "attach"], marks: Marks, ahead: Iterable[Request[Any]] = ()
    ) -> None:
        """Connect. The old connection stays until the new one works, since it may recover."""
        context, spec = self._context, self._context.spec
        connection = self._new_connection()
        if marks:
            connection.send(Mark(job=self.folder.partition(".")[0], marks=marks))
        joined = connection.call(
            Join(
                folder=self.folder,
                creates=op == "create",
                epoch=context.epoch,
                offset=self._offset,
                orphan_timeout=spec.orphan_timeout,
            )
        )
        for request in ahead:
            connection.call_ahead(request)
        dial = functools.partial(context.dialer.open, self.host)
        pythons, patience = spec.agent_pythons(self.host), spec.ssh.connect_timeout
        try:
            if (await connection.open(dial, pythons, patience, joined))["is_gone"]:
                self.gone = True
                self._skip_to(self.status.get("end", 0))
                connection.close()
        except LaunchError as error:
            if isinstance(error, LoginRefused) and self.host.unread_keys:
                error.hint = (
                    f"sshlaunch does not read the inventory's {', '.join(self.host.unread_keys)}:"
                    " give a key with --identity, and put other settings in ~/.ssh/config"
                )
            self.problem = error
            raise
        finally:
            context.changed.set()
        self.close()
        self._connection, self.problem = connection, None
        self._connections += 1
        if context.held:
            self.order(HoldOutput(held=True))

    async def stay_connected(self) -> None:
        pause = 0.0
        while not self._is_locked_out():
            if (self.reachable or self.gone) and not self._unsent_marks:
                pause = 0.0
                self._wake.clear()
                timer = asyncio.get_running_loop().call_later(1.0, self._wake.set)
                await self._wake.wait()
                timer.cancel()
                continue
            await asyncio.sleep(pause)
            marks = self._unsent_marks
            with contextlib.suppress(LaunchError):
                await self.connect("attach", marks)
                if self._unsent_marks == marks:
                    self._unsent_marks = {}
            # A foreground job's agent waits only 10 s for a reconnect. A stop waits only 10 s too.
            is_urgent = self._unsent_marks or not self._context.spec.detach
            pause = min(pause * 2 + 0.25, 2.0 if is_urgent else 15.0)

    def order(self, order: Order) -> None:
        """Send the order if there is an agent. `decide` repeats orders that had no effect."""
        if isinstance(order, Mark) and not self.reachable:
            self._unsent_marks = order.marks  # a new session can store them without an agent
            self._wake.set()
        elif isinstance(order, Steer) and self._connection:
            self._connection.ask(order, self._on_steering)
        elif self._connection:
            self._connection.send(order)

    async def leave(self) -> None:
        """Disconnect, and wait for the agent to exit if it has nothing else to do."""
        if self.reachable:
            await self.agent.leave(FAREWELL_SECONDS)
        self.close()

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    def _is_linked(self) -> bool:
        return bool(self._connection and not self._connection.ended.is_set())

    def _is_locked_out(self) -> bool:
        return isinstance(self.problem, LoginRefused | Refused) and not self.problem.temporary

    def _new_connection(self) -> Connection:
        spec = self._context.spec
        connection = Connection(spec.orphan_timeout, "container" if spec.image else None)
        connection.dispatcher.add(
            StatusChanged.heard_by(lambda report: self._on_status(report.status)),
            Drained.heard_by(self._on_drained),
            MarksChanged.heard_by(self._on_marks),
        )
        connection.on_output, connection.on_failure = self._on_output, self._on_failure
        connection.on_close, connection.collected = self._on_close, lambda: self._offset
        connection.on_clock = self._on_clock
        return connection

    def _on_close(self) -> None:
        self._wake.set()
        self._context.changed.set()

    def _on_clock(self, now: float) -> None:
        self._clock = min(self._clock, time.monotonic() - now)

    def _on_status(self, status: Status) -> None:
        self.status = status
        self._on_clock(status["now"])
        self._context.changed.set()

    def _on_drained(self, report: Drained) -> None:
        self._on_status(report.status)
        self.drained = True
        self._skip_to(self.status.get("end", 0))

    def _on_marks(self, report: MarksChanged) -> None:
        self._marks = report.marks
        if self._marks:
            self._context.on_marks(self._marks)
        self._context.changed.set()

    def _on_steering(self, answer: Steering | Exception) -> None:
        if isinstance(answer, Refused):
            self._on_failure(answer)
        elif not isinstance(answer, Exception):
            self._has_restart_data = bool(answer["restart_data"])
            if answer["restart_data"]:
                self.on_restart_data(answer["restart_data"])
            self._context.changed.set()

    def _on_failure(self, error: LaunchError) -> None:
        if not error.temporary:
            self._context.emit(notice_entry(Notice("warning", f"{self.name}: {error.message}")))

    def _on_output(self, payload: bytes) -> None:
        chunk = Chunk.parse(payload)
        if chunk.offset >= self._offset:  # two connections may overlap
            self._skip_to(chunk.offset)
            self._offset = chunk.end
            if chunk.stream == DEBUGGER:
                self._debugging = bool(chunk.data)
            self._context.emit(chunk)

    def _skip_to(self, offset: int) -> None:
        if offset > self._offset:
            entry = gap(
                self.rank, f"the node no longer has {format_size(offset - self._offset)} of it"
            )
            entry["span"] = self.attempt, self._offset, offset
            self._offset = offset
            self._context.emit(entry)


def host_of(spec: JobSpec, node: NodePlan) -> Host:
    python = next((host.python for host in spec.hosts if host.host == node.host), None)
    return Host(node.host, node.user, node.port, python=python)


def nodes_of(context: Context, plan: Plan, offsets: Sequence[int]) -> list[Node]:
    """The nodes of an attempt that is already there. They are not yet connected."""
    nodes = []
    for planned, offset in zip(plan.nodes, offsets, strict=True):
        nodes.append(Node(context, host_of(context.spec, planned), planned.folder, offset))
        nodes[-1].attempt, nodes[-1].rank = plan.attempt, planned.rank
    return nodes


async def collect_stacks(plan: Plan, nodes: Sequence[Node]) -> str:
    async def ask(node: Node) -> NodeStacks:
        workdir = plan.nodes[node.rank].workdir
        if node.status.get("phase") == "finished":
            ended: list[Stack] = [
                {"rank": one["rank"], "code": one["code"]}
                if "code" in one
                else {"rank": one["rank"]}
                for one in node.status.get("ranks", [])
            ]
            return NodeStacks(node.name, workdir, ended, "its command has ended")
        try:
            if not node.reachable:
                raise node.problem or LaunchError("the link is down")
            return NodeStacks(node.name, workdir, (await node.agent.call(ReadStacks()))["stacks"])
        except LaunchError as error:
            return NodeStacks(node.name, workdir, [], f"not reached: {error.message}")

    return format_stacks(await asyncio.gather(*map(ask, nodes)))


def combine(failures: Sequence[tuple[str, LaunchError]], lead: str = "") -> LaunchError:
    """One error that names every host, each with its reason."""
    lines = fold_by_text((name, error.message) for name, error in failures)
    hints = dict.fromkeys(error.hint for _, error in failures if error.hint)
    lost = any(isinstance(error, Unreachable) for _, error in failures)
    if len(lines) > 1 and not lead:
        lead = f"{len(failures)} hosts cannot run the job"
    message = "\n  ".join([f"{lead}:", *lines]) if lead else lines[0]
    locked_out = any(isinstance(error, LoginRefused) for _, error in failures)
    kind = LoginRefused if locked_out else Unreachable if lost else Refused
    combined = kind(message, "; ".join(hints) or None)
    combined.temporary = all(error.temporary for _, error in failures)
    combined.hosts = tuple(name for name, _ in failures)
    return combined


async def try_on_all(
    nodes: Iterable[N], action: Callable[[N], Awaitable[T]]
) -> list[T | LaunchError]:
    async def attempt(node: N) -> T | LaunchError:
        try:
            return await action(node)
        except LaunchError as error:
            return error

    return await asyncio.gather(*map(attempt, nodes))


async def on_all(nodes: Sequence[N], action: Callable[[N], Awaitable[T]]) -> list[T]:
    """Act on all nodes at once, and report all their failures together."""
    results = await try_on_all(nodes, action)
    named = zip((node.name for node in nodes), results, strict=True)
    failures = [(name, result) for name, result in named if isinstance(result, LaunchError)]
    if failures:
        raise combine(failures)
    return [result for result in results if not isinstance(result, LaunchError)]
