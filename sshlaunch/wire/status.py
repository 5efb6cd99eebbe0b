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
    "wiring",  # the nodes train apart, or wait for each other in ways that can never meet
    "too_late",  # with --warm, an import has missed one of the job's settings
    "objection",  # a check on this node has failed
    "hang",  # --hang-timeout ran out
    "done",  # not a failure: every node's command has ended, so leftovers may be stopped
]
EndState = Literal["succeeded", "failed", "stopped", "timed-out", "lost"]
JobState = Literal["queued", "starting", "running", "restarting"] | EndState
Frame = tuple[str, int, str]  # file, line, function
Objection = tuple[str, str, str]  # as `spec.checks.Objection`: the check, the fault, the fix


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
    code: int  # the code of a SystemExit
    in_flight: bool  # the exception was still being handled
    ends_job: bool  # nothing has caught the exception, and nothing will restart the process
    at: float
    pid: int


class Program(TypedDict, total=False):
    program: str  # the Python file that runs
    library: str  # the training library that it has loaded


class Meeting(Program, total=False):
    """A rendezvous in which a process waits, with the settings that it really has."""

    backend: str  # torchrun's rendezvous backend, or "worker" for init_process_group
    sizes: list[int]  # the fewest and the most participants
    rank: int | None
    run_id: str
    host: str
    port: str
    addresses: list[str]  # what `host` resolves to on this node
    is_here: bool  # the host is this machine
    flags: str  # torchrun and its wiring flags, as the script gave them
    since: float


class Trainer(Program, total=False):
    """A process that has stepped an optimizer."""

    rank: int  # its rank in its process group; with no group, it is rank 0 of 1
    size: int
    is_grouped: bool
    is_rank: bool  # a launcher started it as one of several
    is_mute: bool  # it has exchanged nothing with its group
    is_sure: bool  # its library has also decided to exchange nothing
    is_lasting: bool  # it has trained like this for a minute
    has_trained: bool  # in `joined`: a process has stepped an optimizer in this group
    since: float
    flags: str


class World(TypedDict):
    """How this node's processes have joined process groups and trained."""

    waiting: list[Meeting]
    is_stuck: bool  # processes wait at a rendezvous, and no other process here can still come
    joined: list[Trainer]  # each (rank, size) that a process here has ever had in a group
    trainers: list[Trainer]  # the processes of the latest training run
    impossible: Meeting | None  # the last rendezvous that had no room for this node


class Span(TypedDict):
    """What one process did in a stretch of time."""

    seconds: float
    looks: int  # the number of samples, taken at random moments
    waits: int  # how many of these samples found the process in a collective
    collectives: int
    steps: int


class Pace(TypedDict):
    rank: int | None
    quiet: float | None  # seconds since it last made progress
    windows: list[list[Span]]  # a short and a long recent period, each split into equal parts


class _Stack(TypedDict):
    rank: int | None


class Stack(_Stack, total=False):
    frames: list[Frame]
    dump: str  # faulthandler's text, if native code holds the GIL
    code: int  # the exit code, if the rank has ended
    is_waiting: bool | None  # waits for a collective. This and `collective` are only for a stall
    collective: str | None
    loaders: list["Stack"]  # of its DataLoader workers, if it waits for a batch


class Leftover(TypedDict):
    name: str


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
    is_waiting: bool | None  # whether it waited for a collective when the stop began
    loaders: list[Stack]  # where its DataLoader workers were then, if it waited for a batch
    left: float  # when it began to destroy its process group
    tail: str
    alarm: str  # what NCCL's watchdog, or an uncaught C++ exception, last printed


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
    stacks: str
    faulty: int | None
    culprit: tuple[int, str, str] | None


class Status(TypedDict, total=False):
    """One attempt on one node. It is sent whole at every change, and kept as status.json."""

    phase: Phase
    started: bool
    detached: bool
    pulling: str | None  # the progress of the image pull, while it runs
    stop: Stop | None  # the first reason to stop that the node heard of
    cancelled: bool  # the user asked for a stop, perhaps after another reason came first
    code: int  # the exit code of the first command that failed
    ranks: list[Rank]
    world: World
    beats: int  # rises now and then while its ranks step or complete collectives
    stall: list[Stack]  # where the ranks were at half of --hang-timeout, or at all of it
    missing: list[str]  # paths that the last words of a failed job name, and that are not there
    has_unshared: bool  # a failed job has outputs here that --share does not name
    written: str  # a file that the job wrote in its folder. Empty if there are too many to check
    writers: list[int]  # the nodes known to have written a file. Only if that is watched
    error: Error  # the error of a torchrun, or of a Python process that is not a rank
    tail: str
    alarm: str
    ignored: dict[str, str]  # a word in its errors -> the file that --sync left out
    ended: float  # when the command had succeeded, if no stop came first
    is_lingering: bool  # the command succeeded, and other nodes may need its leftover processes
    leftovers: list[Leftover]  # the leftover processes that we stopped
    survivors: list[Survivor]  # processes that could not be killed
    reaches: list[tuple[int, bool]]  # whether it could reach these nodes when the stop began
    notes: list[str]
    warnings: list[str]
    objections: list[Objection]  # any of these fails the job
    gpu_usage: list[dict[str, Any]]
    end: int  # the offset after the last output
    epoch: Epoch  # the newest epoch that the agent has seen
    steered: bool  # the coordinator with that epoch is connected and responding
    result: Result
    now: float


class Marks(TypedDict, total=False):
    """What a node remembers of a job across its attempts. It checks them before every start."""

    stopped: int  # the user stopped the job, with this exit status: no attempt may start
    ended: int  # this attempt was declared the last: the next may not start
    epoch: Epoch  # this coordinator has begun a restart: no older one may start
    latest: str  # the folder of the last attempt that started here
