"""The requests with which a launch learns about a node. They all come before the start."""

from __future__ import annotations

from .link import Request, TypedDict
from .session import Clock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Sequence

    from .folder import Looked  # noqa: F401
    from .status import Objection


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
    only_looks: bool  # no image is pulled, and no container is kept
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


class CodeRequest(TypedDict):
    """Asks for checksums of the files that the command uses, and of these."""

    tracked: list[str] | None  # None stands for what the node's own git tracks
    stamp: str  # where `tracked` have this stamp, they are the launcher's very files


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


class Survey(Request[SurveyFacts]):
    container: ContainerRequest | None
    workdirs: list[str]
    to_make: list[str]  # if none of `workdirs` exists, one of these is made
    forwarded: dict[str, str]
    paths: dict[str, list[PathNeeds]]
    explicit: dict[str, str]
    setup: str | None
    python: str | None
    pythons: list[str]
    environment: str | None = None  # of --deps. It is built on `python`, if that is set
    environments_root: str | None = None
    import_paths: Sequence[str] = ()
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
    job: str | None  # None for work that keeps no other code out of a job folder, such as `exec`
    is_restart: bool
    notes_setup: bool = False  # so that the exchange of outputs leaves out what the setup writes
    may_restart: bool
    has_hook: bool
    links: list[str]  # symbolic links in the copy whose targets exist on the launcher
    code: CodeRequest | None
    counts_devices: bool
    ports: list[int]  # the ports that --forward leads to
    holds_port: bool  # any node may turn out to be rank 0, so each holds a master port


class LookAtWorkdir(Request["Looked"]):
    """Asks what the node remembers of a folder that is no job folder."""

    workdirs: list[str]
    seeks_outputs: bool  # that may take a search of the whole folder
    age: float | None  # if set, all that is younger than this counts as an output


class EnterContainer(Request[JobFacts]):
    gpus: list[tuple[int, str]]  # each GPU's index and UUID


class FirstProcess(TypedDict, total=False):
    container: bool
    lacking: dict[str, str | None]


class Inspection(TypedDict):
    """`check.findings.model.Details` explains the fields."""

    user: str
    versions: dict[str, str | None]
    mtus: dict[str, str]
    rdma_ports: list[dict[str, str]]
    rdma_usable: bool
    memlock: int | None
    rooms: dict[str, tuple[str, int, bool, str, str] | None]
    logind: list[str]
    process_1: FirstProcess


class Inspect(Request[Inspection]):
    python: str | None


class ReadClock(Request[Clock]):
    """The answer has the node's time of day."""


class Port(TypedDict):
    port: int


class HoldPort(Request[Port]):
    port: int | None


class Probed(TypedDict):
    results: list[dict[str, str]]  # "source" and "reached", or else "problem"


class Probe(Request[Probed]):
    targets: list[tuple[str, int, str]]  # an address, a port, and the nonce that should answer
    timeout: float
    linger: float
