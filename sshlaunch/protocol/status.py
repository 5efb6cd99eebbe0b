"""What a node knows about a job. Times are the node's monotonic clock."""

from typing import Any, Literal, TypedDict

Epoch = list[Any]  # a number and a random word. The coordinator with the highest one steers
Phase = Literal["preparing", "running", "stopping", "finished"]
StopReason = Literal[
    "failure",  # a process of this node failed
    "peer",  # another node failed
    "user",  # a signal, or `sshlaunch stop`
    "timeout",  # --timeout ran out
    "orphaned",  # the launcher of a foreground job went away
    "lost",  # a node or an agent went away
    "limit",  # the job used more memory than it may
]
EndState = Literal["succeeded", "failed", "stopped", "timed-out", "lost"]
JobState = Literal["starting", "running", "restarting"] | EndState
Frame = tuple[str, int, str]  # file, line, function


class _Stop(TypedDict):
    reason: StopReason


class Stop(_Stop, total=False):
    code: int  # the job's exit status, for `user`
    at: float  # the time of a `failure`
    node: int  # the node that this one has `lost`
    detail: str
    hint: str


class _Error(TypedDict):
    type: str
    message: str
    traceback: str


class Error(_Error, total=False):
    code: int  # of a SystemExit
    in_flight: bool  # it was still being handled
    at: float
    pid: int


class Group(TypedDict, total=False):
    rank: int
    size: int
    url: str


class Torchrun(TypedDict):
    """The settings that a torchrun really has."""

    nnodes: list[int]  # fewest and most
    nproc: int
    backend: str
    endpoint: str
    node_rank: int | None


class _Rank(TypedDict):
    rank: int
    pid: int


class Rank(_Rank, total=False):
    code: int  # its exit code, or its negated signal
    ended: float
    signalled: bool  # we sent it a signal, so its end proves nothing
    oom: bool  # the kernel had just killed something for lack of memory
    error: Error  # its uncaught exception, or the one in flight when the stop began
    where: list[Frame]  # its innermost frames when the stop began
    joining: Group  # the process group that it asked for
    world: Group  # the one that it got
    left: float  # when it destroyed that group
    tail: str


class Survivor(TypedDict):
    pid: int
    name: str
    state: str


class _Result(TypedDict):
    state: JobState


class Result(_Result, total=False):
    """A coordinator's verdict on an attempt. While it is `restarting`, it has only the state."""

    exit_code: int
    report: list[dict[str, Any]]
    unreached: list[str]  # if there are any, a later verdict may replace this one
    gpu_usage: list[dict[str, Any]]
    survivors: int


class Status(TypedDict, total=False):
    """One attempt on one node. It is sent whole at every change, and kept as status.json."""

    phase: Phase
    started: bool
    detached: bool
    stop: Stop | None  # the first reason to stop that the node heard of
    cancelled: bool  # the user asked for a stop, perhaps after another reason came first
    code: int  # of the first command that failed
    ranks: list[Rank]
    torchrun: Torchrun | None
    tail: str
    survivors: list[Survivor]  # processes that could not be killed
    reaches: list[tuple[int, bool]]  # whether it could reach these nodes when the stop began
    warnings: list[str]
    gpu_usage: list[dict[str, Any]]
    end: int  # the offset after the last output
    epoch: Epoch  # the newest that the agent has seen
    steered: bool  # that coordinator is connected and awake
    result: Result
    now: float


class Marks(TypedDict, total=False):
    """What a node remembers of a job across its attempts. It checks them before every start."""

    stopped: int  # the user stopped the job, with this exit status: no attempt may start
    ended: int  # this attempt was declared the last: the next may not start
    epoch: Epoch  # this coordinator has begun a restart: no older one may start
    latest: str  # the folder of the last attempt that started here
