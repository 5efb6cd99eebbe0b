"""Every message. A request gets one reply if it has an `id`, or if it fails."""

from collections.abc import Callable
from typing import Any, Literal, TypedDict, TypeVar

from .status import Epoch, Marks, Objection, Result, Stack, Status, Stop

T = TypeVar("T")
Reply = Callable[[T | Exception], object]  # how the agent answers a request, now or later


class Done(TypedDict):
    """A reply that only confirms success."""


class Failure(TypedDict, total=False):
    """An error, which is sent in place of a reply or a hello."""

    error: str
    hint: str | None
    about: str
    temporary: bool


# The first message on a connection, and the messages that the node sends without being asked.


class ListJobs(TypedDict):
    op: Literal["list"]


class Join(TypedDict):
    op: Literal["create", "attach"]
    folder: str
    epoch: Epoch | None  # None for a client that only watches
    offset: int  # where in the output to begin
    orphan_timeout: float
    marks: Marks  # marks to add to those on the node


class Hold(TypedDict):
    """Asks the session to be this node's holder of warm processes while the link is open."""

    op: Literal["hold"]
    orphan_timeout: float


Opening = ListJobs | Join | Hold


class Listing(TypedDict):
    folder: str
    path: str
    manifest: str  # in hex
    status: Status | None
    live: bool


class _Hello(Failure):
    op: Literal["hello"]
    version: int


class Hello(_Hello, total=False):
    can: list[str]  # the requests that the agent knows. The first release does not say
    status: Status
    gone: bool  # the node has no such attempt
    jobs: list[Listing]
    holder: str  # the holder's folder


class StatusReport(TypedDict):
    op: Literal["status", "drained"]  # drained: the attempt is over, and all output has been sent
    status: Status


class MarksReport(TypedDict):
    op: Literal["marks"]
    marks: Marks


class Pong(TypedDict):
    op: Literal["pong"]
    now: float


class _Answer(Failure):
    op: Literal["reply"]
    id: int | None


class Answer(_Answer, total=False):
    """An answer also has the fields of the reply type that belongs to the request."""

    data: bytes


Report = Hello | StatusReport | MarksReport | Pong | Answer

# Requests before the start. They go only to an agent of our own release.


class ListCopies(TypedDict):
    op: Literal["list_copies"]
    name: str
    files: dict[str, str]  # path -> digest


class CopyState(TypedDict):
    """Times come from the node's clock, in nanoseconds."""

    number: int
    folder: str
    used: int  # when a job last started in it; 0 if none has
    outputs: int  # when a job last wrote in it; 0 if none has
    busy: bool  # a job is using the copy, and the copy differs from the requested files


class Copies(TypedDict):
    copies: list[CopyState]


class LeaveCopy(TypedDict):
    op: Literal["leave_copy"]


class OfferFiles(TypedDict):
    op: Literal["offer_files"]
    name: str
    number: int  # the copy's number
    files: dict[str, str]


class FilesWanted(TypedDict):
    folder: str
    wanted: list[str]
    diverted: bool  # the copy has become busy, so the job needs another


class PutFiles(TypedDict):
    op: Literal["put_files"]
    pieces: list[tuple[int, int]]  # a file's index in `wanted`, and the piece's size
    data: bytes


class CommitFiles(TypedDict):
    op: Literal["commit_files"]
    folders: list[str]
    folder_modes: dict[str, int]
    ignored: list[str]
    is_for_a_job: bool  # False for `check`, whose start must not count as a use of the copy


class FilesKept(TypedDict):
    kept: list[str]


class PathNeeds(TypedDict):
    path: str
    needs: str | None  # what must exist on the node
    inside: str | None  # the path relative to the job's folder, if it is inside that folder


class ContainerRequest(TypedDict):
    image: str
    runtime: str | None
    mounts: list[tuple[str, str | None, bool]]  # as `spec.model.Mount`
    arguments: list[str]
    may_lease: bool  # if the node has GPUs, `enter_container` will follow
    dry_run: bool  # nothing is pulled
    lacks_copy: bool  # a dry run has skipped --sync
    is_early: bool  # a dry run of a job with --after: the image or a mount may not exist yet


class ContainerFacts(TypedDict):
    runtime: str
    kind: str  # only identities of the same kind can be compared
    identity: str  # empty if unknown
    command: list[str]  # the command that runs the container runtime
    is_missing: bool  # a dry run has not pulled the image
    is_surveyed: bool  # False if the job's Python and command are not known yet
    is_provisional: bool  # the job's own container has not been entered yet
    numbers: dict[str, str]  # GPU index on the node -> index in a container that hides other GPUs


class EnterContainer(TypedDict):
    op: Literal["enter_container"]
    gpus: list[tuple[int, str]]  # each GPU's index and UUID


class CodeRequest(TypedDict):
    """Asks for checksums of the files that the command uses, and of these."""

    tracked: list[str] | None  # None stands for what the node's own git tracks
    stamp: str  # where `tracked` have this stamp, they are the launcher's very files


class Survey(TypedDict):
    op: Literal["survey"]
    container: ContainerRequest | None
    workdirs: list[str]
    to_make: list[str]  # if none of `workdirs` exists, one of these is made
    forwarded: dict[str, str]
    paths: dict[str, list[PathNeeds]]
    explicit: dict[str, str]
    setup: str | None
    python: str | None
    pythons: list[str]
    kind: str
    argv: list[str]
    torchrun: bool  # we start the command under torchrun
    unsent: list[str]  # the names of the launcher's variables that are not sent
    launcher_machine: str | None
    if_launcher_machine: dict[str, str]  # variables for a node that is that machine
    skips_setup: bool
    lenient: bool
    master_addr: str | None
    addr: str | None
    loopback_only: bool
    logind: bool
    may_restart: bool
    links: list[str]  # symbolic links in the copy whose targets exist on the launcher
    code: CodeRequest | None
    counts_devices: bool
    ports: list[int]  # the ports that --forward leads to
    holds_port: bool  # any node may turn out to be rank 0, so each holds a master port


class Address(TypedDict):
    name: str
    address: str
    prefix: int
    speed: int
    is_virtual: bool


class JobFacts(TypedDict):
    """The facts of a survey that come from inside the container, if the job has one."""

    python: str | None
    torch_version: str | None
    python_version: str
    uses_python: bool
    vendor: str | None
    devices: int
    launcher: list[str]
    checksums: dict[str, int | None]
    mentioned: list[str]
    lacking: dict[str, list[int]]
    preset_interfaces: dict[str, str]
    objections: list[Objection]
    container: ContainerFacts | None


class SurveyFacts(JobFacts):
    """`plan.model.Facts` explains the fields."""

    workdir: str
    has_nvidia_smi: bool
    machine: str
    folder_identity: list[int]
    interfaces: list[Address]
    master_addresses: list[str]
    own_addresses: list[str]
    probe_port: int
    held_port: int | None
    nonce: str
    logind: list[str]
    ssh_port: str
    taken_ports: list[int]
    has_made_folder: bool


class Inspect(TypedDict):
    op: Literal["inspect"]
    python: str | None


class Container(TypedDict, total=False):
    container: bool
    lacking: dict[str, str | None]


class Inspection(TypedDict):
    """`diagnose.cluster.model.Details` explains the fields."""

    user: str
    versions: dict[str, str | None]
    mtus: dict[str, str]
    rdma_ports: list[dict[str, str]]
    rdma_usable: bool
    memlock: int | None
    rooms: dict[str, tuple[str, int, bool, str, str] | None]
    logind: list[str]
    process_1: Container


class ReadClock(TypedDict):
    op: Literal["read_clock"]


class Clock(TypedDict):
    time: float


class Look(TypedDict):
    op: Literal["look"]
    gpus: bool
    cpus: bool
    memory: bool


class Resources(TypedDict):
    """`plan.inventory.Inventory` explains these fields, and the fields of a GPU and of a job."""

    gpus: list[dict[str, Any]]
    jobs: list[dict[str, Any]]
    cpus: list[int]
    memory: int
    memory_available: int
    found_no_devices: bool
    ledger: str


class GpuName(TypedDict):
    index: int
    uuid: str
    name: str


class CheckHealth(TypedDict):
    op: Literal["check_health"]
    dcgm: str
    gpus: list[GpuName]


class Health(TypedDict):
    verdicts: dict[str, list[str]]  # UUID -> "Warning" or "Failure", and the reason


class Taken(TypedDict):
    taken: bool


class GiveBack(TypedDict):
    op: Literal["give_back"]


class Settle(TypedDict):
    op: Literal["settle"]
    dry_run: bool
    gpus: list[GpuName]
    daemons: list[tuple[str, list[str]]]
    dcgm: str | None
    cpus: list[int]
    memory: int
    allowance: str  # the memory limit in words


class Settled(TypedDict):
    pipes: list[str]  # the folders of the MPS daemons


class HoldPort(TypedDict):
    op: Literal["hold_port"]
    port: int | None


class Port(TypedDict):
    port: int


class Probe(TypedDict):
    op: Literal["probe"]
    targets: list[tuple[str, int, str]]  # an address, a port, and the nonce that should answer
    timeout: float
    linger: float


class Probed(TypedDict):
    results: list[dict[str, str]]  # "source" and "reached", or else "problem"


class PeerLink(TypedDict):
    address: str
    port: int  # 0 lets the hub choose
    secret: str
    node: int
    nnodes: int
    timeout: float


class OpenHub(TypedDict):
    op: Literal["open_hub"]
    link: PeerLink


class Process(TypedDict):
    rank: int
    env: dict[str, str]
    stdin: bool


class Warm(TypedDict):
    holder: str  # the holder's folder
    preload: list[str]
    python: str | None  # the job's Python, if it has torch


class Start(TypedDict):
    op: Literal["start"]
    attempt: int
    node: int
    argv: list[str]
    defaults: dict[str, str]
    env: dict[str, str]
    unset: list[str]
    processes: list[Process]
    per_rank: bool
    torchrun: bool
    hook: bool
    allow: list[str]  # the checks that do not apply
    has_unsent_input: bool
    warm: Warm | None
    grace: float
    timeout: float | None
    hang_timeout: float | None
    has_spares: bool  # the job has spare nodes, and a restart may use them
    detached: bool
    spool_cap: int | None
    link: PeerLink | None
    neighbours: list[tuple[int, str, int]]  # a node's rank, its address, and a port to try
    handover: str  # what a new coordinator needs for a restart, in hex. Kept only in memory
    data: bytes  # the manifest


# Requests to a holder.


class AskHolder(TypedDict):
    """`cool` ends all warm processes. The holder itself stays until `bye`."""

    op: Literal["list_parents", "check_login", "cool"]


class Parent(TypedDict):
    """A process that has imported torch."""

    pid: int
    python: str
    preload: list[str]
    is_ready: bool
    memory: int


class HolderFacts(TypedDict, total=False):
    parents: list[Parent]
    is_current: bool  # a new login would have the same groups, limits and variables


# Requests at any time.


class Ping(TypedDict):
    op: Literal["ping"]
    collected: int


class HoldOutput(TypedDict):
    op: Literal["hold_output"]
    held: bool


class Steer(TypedDict):
    op: Literal["steer"]
    epoch: Epoch


class Handover(TypedDict):
    data: bytes


class Mark(TypedDict):
    op: Literal["mark"]
    marks: Marks


class StopJob(TypedDict):
    op: Literal["stop"]
    cause: Stop
    cancel: bool  # the user asked for the stop, so the sender need not be steering
    hurry: bool


class _Conclude(TypedDict):
    op: Literal["conclude", "release"]  # release also says that the output is stored
    result: Result
    everyone: bool  # all nodes have finished


class Conclude(_Conclude, total=False):
    is_replaced: bool  # a spare replaces this node, so no later attempt will clean up here


class ReadStacks(TypedDict):
    op: Literal["stacks"]


class Stacks(TypedDict):
    stacks: list[Stack]


class Input(TypedDict):
    op: Literal["input"]
    token: str  # stays the same if the request is sent again
    debugger: int | None
    data: bytes


class Bye(TypedDict):
    op: Literal["bye"]


Order = Start | Ping | HoldOutput | Steer | Mark | StopJob | Conclude | Bye  # nobody awaits a reply

# From a command to a coordinator on the same machine.


class ControlStop(TypedDict):
    op: Literal["stop"]
    code: int
    hurry: bool


class ControlInput(TypedDict):
    op: Literal["input"]
    hex: str
    debugger: tuple[int, int] | None  # a node and a rank


class ControlQuery(TypedDict):
    op: Literal["ping", "catch_up", "stacks"]


class ControlReply(Failure, total=False):
    stacks: str


Control = ControlStop | ControlInput | ControlQuery
