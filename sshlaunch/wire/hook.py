"""What the hook inside a job's process and the node's agent say to each other."""

from __future__ import annotations

from .link import Done, Request, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal

    from .status import Error, Frame, Meeting, Trainer

    Purpose = Literal["stack", "stall", "ending"]


class Fork(TypedDict):
    """The pids of the helper processes that belong to a fork of a warm process."""

    stand_in: int
    monitor: int


# A connection begins with one of these three.


class Register(Request[Done]):
    pid: int
    rank: int | None
    streams: list[int]
    fds: list[int]  # the read end of a pipe for each of these streams
    fork: Fork | None
    loads_for: int  # for a DataLoader's worker, the pid of the process that it serves; else 0


class OpenDebugger(Request[Done]):
    rank: int


class TooLate(Request[Done]):
    """A fork did something that must come before an import, and cannot start again."""

    what: str


class DebuggerText(Request[Done]):
    """Goes both ways."""

    data: bytes


# What a registered process reports.


class TorchrunBegan(Request[Done]):
    flags: str


class TorchrunRefused(Request[Done]):
    """torchrun does not understand its command line."""

    text: str


class WorkerSpawned(Request[Done]):
    rank: int
    pid: int


class WorkerEnded(Request[Done]):
    rank: int
    code: int


class Waiting(Request[Done]):
    meeting: Meeting


class Met(Request[Done]):
    """The rendezvous has ended."""


class JoinedGroup(Request[Done]):
    rank: int
    size: int


class Leaving(Request[Done]):
    """The process begins to destroy its process group."""


class Unwinding(Request[Done]):
    """It does so with this error in flight."""

    error: Error


class Unblocked(Request[Done]):
    """The process group has been destroyed."""


class Stepped(Request[Done]):
    trainer: Trainer


class SteppedElsewhere(Request[Done]):
    """The process has stepped, and exchanges its gradients outside torch's process groups."""


class Progressed(Request[Done]):
    """The hook sends this twice a second, after the agent has sent `Watch`."""

    looks: int  # the number of samples since the last report
    waits: int  # how many of these samples found a collective in progress
    collectives: int  # the total number of completed collectives
    steps: int  # the total number of optimizer steps
    has_moved: bool  # since the last report: a collective, a send, a step or a graph's replay
    has_begun: bool  # it has done one of these, and has not left its process group since
    has_peers: bool  # it is in a process group with others
    is_nccl_busy: bool  # a collective or a send of NCCL has not completed
    why_blind: str | None  # why its collectives cannot be seen


class OtherGpus(Request[Done]):
    """The process's CUDA_VISIBLE_DEVICES differs from the value that we gave the job."""

    given: str
    visible: str | None


class RunsCold(Request[Done]):
    reason: str


class Note(Request[Done]):
    text: str


class Raised(Request[Done]):
    error: Error


class Interrupted(Request[Done]):
    """The main thread has taken the interrupt."""


class Exiting(Request[Done]):
    pass


# What the agent asks of it.


class Whereabouts(TypedDict, total=False):
    frames: list[Frame]
    error: Error | None
    is_waiting: bool | None
    collective: str | None


class ReadStack(Request[Whereabouts]):
    """Unless it is only for the stack, the answer also says in which collective the rank waits."""

    purpose: Purpose


class Watch(Request[Done]):
    """Starts the reports of progress."""


class Interrupt(Request[Done]):
    must_send: bool


class HoldWorkers(Request[Done]):
    """Tells torchrun to leave its workers alone: the agent is stopping them."""


class LeaveWorkers(Request[Done]):
    """Tells torchrun that it may go on."""


class EndThread(Request[Done]):
    pass
