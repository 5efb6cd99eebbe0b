"""What a coordinator knows about a job, what can happen to it, and what it can do in reply."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sshlaunch.coordinator.prepare.spares import Vacancy
from sshlaunch.diagnose.model import NodeState, Outcome
from sshlaunch.hosts.node import NodeReport, Order
from sshlaunch.notice import Notice
from sshlaunch.plan.model import History, Plan
from sshlaunch.spec.model import JobSpec
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.status import Epoch, JobState, Marks, Stop

Phase = Literal["running", "between", "searching", "concluding", "done"]
Role = Literal[
    "launcher",  # starts the job, and has the values of its variables
    "successor",  # takes a detached job over, and may restart it
    "collector",  # follows the job to its end, but never steers or restarts it
    "observer",  # like a collector, but waits for a frozen coordinator that may restart the job
]


@dataclass
class NodeView:
    report: NodeReport = field(default_factory=NodeReport)
    missed: float = 0.0  # seconds out of reach
    awaited: float = 0.0  # seconds out of reach since the job began to stop
    given_up: str | None = None  # why we gave up on the node
    # The last order of each kind: on which connection it went, what it was, and when.
    told: dict[str, tuple[int, Order, float]] = field(default_factory=dict)

    @property
    def is_open(self) -> bool:
        return not (self.report.drained or self.given_up)

    @property
    def is_finished(self) -> bool:
        return self.report.status.get("phase") == "finished"


@dataclass
class Attempt:
    """The latest known attempt, and the launch of the next. Before any start, `plan` is None."""

    plan: Plan | None
    phase: Phase
    nodes: list[NodeView] = field(default_factory=list)
    since: float = 0.0  # when the phase began
    seen_started: set[str] = field(default_factory=set)  # folders, of this attempt or of others
    cause: Stop | None = None  # our reason to stop the attempt
    verdict: Outcome | None = None  # the outcome of this attempt alone
    proposal: Outcome | None = None  # the outcome that we propose for the whole job
    output: tuple[int, float] = (-1, 0.0)  # the output's size, and when it last changed
    said: set[object] = field(default_factory=set)
    first_heard: dict[str, float] = field(default_factory=dict)  # what nodes have said, and when
    deadlock: tuple[str, float] = ("", 0.0)  # the one that has been found, and since when
    due: float | None = None  # when to launch, or to search again
    launch: int | None = None  # the number of the launch that is under way
    prepared: Plan | None = None
    has_waited: bool = False  # the launch has waited for GPUs
    failing_since: float | None = None
    refusal: LaunchError | None = None  # the launch has failed for good
    unusable: set[int] = field(default_factory=set)  # nodes on which the launch kept failing
    stopped_by: float = 0.0  # when the nodes that are missing will have stopped by themselves

    @property
    def open_nodes(self) -> list[NodeView]:
        return [node for node in self.nodes if node.is_open]

    @property
    def is_superseded(self) -> bool:
        """Whether another attempt on the nodes has replaced this one as the job's latest."""
        if self.plan is None:
            return False
        others = [attempt_of(folder) for folder in self.seen_started - self.plan.folders]
        # If every node refused our start, this attempt never began.
        never_began = not self.seen_started & self.plan.folders and all(
            not node.report.status.get("started") and (node.report.gone or node.is_finished)
            for node in self.nodes
        )
        return any(never_began or number >= self.plan.attempt for number in others)

    @property
    def is_open_to_doubt(self) -> bool:
        """Whether another coordinator's clock, or a lost status, could lead to another verdict."""
        statuses = [node.report.status for node in self.nodes]
        reasons = [stop["reason"] for status in statuses if (stop := status.get("stop"))]
        return reasons.count("failure") > 1 or not all(one.get("started") for one in statuses)


def attempt_of(folder: str) -> int:
    return int(folder.split(".")[1])


@dataclass
class State:
    """Durations use the clock `awake`, so a suspend here does not count as a node's silence."""

    spec: JobSpec
    role: Role
    token: str  # random, to make our epochs unique
    attempt: Attempt
    started: float | None = None  # the Unix time of the first start
    epoch: Epoch | None = None  # our own epoch
    newest: Epoch = field(default_factory=lambda: [0, ""])  # of any coordinator
    ended: int = -2  # the highest attempt that was declared the last
    can_restart: bool = False
    joining: bool = False  # we have not yet seen the job's state
    stop: int | None = None  # the exit status that the user's stop gives
    hurry: bool = False
    announced: JobState | None = None
    launches: int = 0
    awake: float = 0.0
    then: float | None = None

    @property
    def plan(self) -> Plan:
        assert self.attempt.plan is not None
        return self.attempt.plan

    @property
    def node_states(self) -> list[NodeState]:
        return [
            NodeState(planned, one.status, one.clock, node.given_up, one.log, one.gone)
            for planned, node in zip(self.plan.nodes, self.attempt.nodes, strict=True)
            for one in [node.report]
        ]

    @property
    def has_restarts(self) -> bool:
        return self.attempt.plan is not None and self.plan.attempt < self.spec.max_restarts

    @property
    def is_restart_due(self) -> bool:
        """Whether some coordinator might start another attempt after this one."""
        verdict = self.attempt.verdict
        return bool(
            verdict and self.has_restarts and (verdict.restartable or self.plan.attempt < 0)
        )

    @property
    def may_steer(self) -> bool:
        return self.spec.detach and self.role in ("launcher", "successor") and not self.stop

    @property
    def steers(self) -> bool:
        return self.epoch == self.newest

    @property
    def is_steered_by_another(self) -> bool:
        reached = (node.report.status for node in self.attempt.nodes if node.report.reachable)
        is_steered = any(one["steered"] and one["epoch"] == self.newest for one in reached)
        return is_steered and not self.steers

    def is_overdue(self, now: float) -> bool:
        return bool(self.spec.timeout and self.started and now >= self.started + self.spec.timeout)


# Events


class Observed(NamedTuple):
    """Comes at every change and on a timer, with a report for each node of the attempt."""

    reports: list[NodeReport]


class StopRequested(NamedTuple):
    code: int
    hurry: bool = False


class MarksSeen(NamedTuple):
    """Marks from any node, including a node that is being prepared for a launch."""

    marks: Marks


class LaunchWaits(NamedTuple):
    """The nodes are ready, but have no room for the job yet."""

    launch: int


class LaunchPrepared(NamedTuple):
    launch: int
    plan: Plan


class LaunchFailed(NamedTuple):
    launch: int
    error: LaunchError


class Found(NamedTuple):
    plan: Plan | None  # the latest that the nodes have


Event = Observed | StopRequested | MarksSeen | LaunchWaits | LaunchPrepared | LaunchFailed | Found

# Actions


@dataclass
class Launch:
    """Prepare this attempt on every node, and report back. Nothing runs until Start."""

    launch: int
    attempt: int
    history: History
    vacancies: list[Vacancy]


@dataclass
class CancelLaunch:
    pass


@dataclass
class Start:
    plan: Plan
    later: list[int]  # these nodes get the order only once one of the others has started


@dataclass
class Search:
    """Ask the nodes for the job's latest attempt."""


@dataclass
class Watch:
    """Connect to the nodes of an attempt that is already there."""

    plan: Plan


@dataclass
class Send:
    node: int
    order: Order


@dataclass
class Announce:
    """The job is under way, and in this state."""

    state: JobState


@dataclass
class Stopping:
    """Mark the place in the output after which ranks fail because the attempt is ending."""

    by_user: bool


@dataclass
class Say:
    notice: Notice


@dataclass
class ShowStacks:
    silence: float


@dataclass
class Finish:
    outcome: Outcome


@dataclass
class GiveUp:
    """Exit without a verdict, since the job may still be running. A later command takes over."""

    error: LaunchError


Action = (
    Launch
    | CancelLaunch
    | Start
    | Search
    | Watch
    | Send
    | Announce
    | Stopping
    | Say
    | ShowStacks
    | Finish
    | GiveUp
)
