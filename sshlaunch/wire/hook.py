"""What reaches the agent through its Unix socket: mostly the hook's reports.

The agent sends the hook an `op` of stack, stall, ending, watch, interrupt, hold, leave or bye.
"""

from typing import Literal, TypedDict

from .messages import Join
from .status import Error, Frame, Meeting, Trainer


class Fork(TypedDict):
    """The pids of the helper processes that belong to a fork of a warm process."""

    stand_in: int
    monitor: int


class HookGreeting(TypedDict):
    role: Literal["hook"]
    pid: int
    rank: int | None
    streams: list[int]
    fork: Fork | None
    loads_for: int  # for a DataLoader's worker, the pid of the process that it serves; else 0


class DebuggerGreeting(TypedDict):
    role: Literal["debugger"]
    rank: int


class TooLate(TypedDict):
    """A fork did something that must come before an import, and cannot start again."""

    role: Literal["too_late"]
    what: str


class GlanceGreeting(TypedDict):
    """Sent only to an agent whose status has `takes_glances`. The answer is a `healing.Glance`."""

    role: Literal["glance"]


class SessionGreeting(Join):
    role: Literal["link"]


class HookAnswer(TypedDict, total=False):
    op: Literal["answer"]
    id: int
    frames: list[Frame]
    error: Error | None
    is_waiting: bool | None
    collective: str | None


class TorchrunBegan(TypedDict):
    op: Literal["torchrun"]
    flags: str


class TorchrunRefused(TypedDict):
    """torchrun does not understand its command line."""

    op: Literal["refused"]
    message: str


class Waiting(Meeting):
    op: Literal["waiting"]


class Stepped(Trainer):
    op: Literal["stepped"]


class Progressed(TypedDict):
    """The hook sends this twice a second, after the agent has sent `watch`."""

    op: Literal["progress"]
    looks: int  # the number of samples since the last report
    waits: int  # how many of these samples found a collective in progress
    collectives: int  # the total number of completed collectives
    steps: int  # the total number of optimizer steps
    has_moved: bool  # since the last report: a collective, a send, a step or a graph's replay
    has_begun: bool  # it has done one of these, and has not left its process group since
    has_peers: bool  # it is in a process group with others
    is_nccl_busy: bool  # a collective or a send of NCCL has not completed
    why_blind: str | None  # why its collectives cannot be seen


class OtherGpus(TypedDict):
    """The process's CUDA_VISIBLE_DEVICES differs from the value that we gave the job."""

    op: Literal["gpus"]
    given: str
    visible: str | None


class RunsCold(TypedDict):
    op: Literal["cold"]
    reason: str


class Note(TypedDict):
    op: Literal["note"]
    text: str


class WorkerSpawned(TypedDict):
    op: Literal["spawned"]
    rank: int
    pid: int


class WorkerEnded(TypedDict):
    op: Literal["ended"]
    rank: int
    code: int


class Joined(TypedDict):
    op: Literal["world"]
    rank: int
    size: int


class Raised(Error):
    op: Literal["error"]


class Unwinding(Error):
    """The process begins to destroy its process group, with this error in flight."""

    op: Literal["unwinding"]


class Milestone(TypedDict):
    """`met` says that a rendezvous ended, and `unblocked` that a teardown did. `training` says
    that the process has stepped, and exchanges its gradients outside torch's process groups.
    """

    op: Literal["met", "left", "unblocked", "training", "interrupted", "exiting"]


Greeting = HookGreeting | DebuggerGreeting | TooLate | GlanceGreeting | SessionGreeting
HookReport = (
    HookAnswer
    | TorchrunBegan
    | TorchrunRefused
    | WorkerSpawned
    | WorkerEnded
    | Waiting
    | Joined
    | Stepped
    | Progressed
    | OtherGpus
    | RunsCold
    | Note
    | Raised
    | Unwinding
    | Milestone
)
