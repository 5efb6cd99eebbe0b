"""The validated, frozen description of a job."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple


class InputWarning(NamedTuple):
    """A warning is stored with the job, so it must never hold a variable's value."""

    text: str
    hint: str


class Mount(NamedTuple):
    """A folder or a file of the node, to be shown in the container."""

    source: str  # may start with ~, or be relative to the job's folder
    target: str | None = None  # None means the same path as `source`
    read_only: bool = False


@dataclass(frozen=True)
class Host:
    """One node as the user described it. None means that the input did not say."""

    host: str
    user: str | None = None
    port: int | None = None
    slots: int | None = None
    slots_from_repeats: bool = False  # counted from repeated lines, so the node's GPUs cap them
    addr: str | None = None
    gpus: tuple[int, ...] | None = None
    python: str | None = None
    workdir: str | None = None
    setup: str | None = None
    sync_root: str | None = None
    env: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    aliases: tuple[str, ...] = ()  # its name and groups in an Ansible inventory
    unread: tuple[str, ...] = ()  # that inventory's settings for reaching it, which we ignore
    unread_keys: tuple[str, ...] = ()  # the same for keys and passwords
    # The settings that came from `defaults`, which a flag overrides. A variable is `env.NAME`.
    defaulted: tuple[str, ...] = field(default=(), compare=False)

    @property
    def login(self) -> str:
        return f"{self.user or ''}@{self.host}:{self.port or ''}"


@dataclass(frozen=True)
class SshOptions:
    """How to log in. A host's own user and port win over these. Paths are absolute."""

    user: str | None = None
    port: int | None = None
    identity: str | None = None
    config: str | None = None
    transport: Literal["auto", "asyncssh", "openssh"] = "auto"
    host_keys: Literal["strict", "accept-new"] | None = None  # None follows the ssh config
    connect_timeout: float = 20.0


@dataclass(frozen=True)
class Command:
    """What to run.

    kind      argv
    script    the .py file and its arguments
    module    the module and its arguments
    bash      the .sh file and its arguments
    text      the shell text of -c, then its $1, $2, ...
    program   any other program and its arguments
    function  the name of the function that `sshlaunch.call` was given
    """

    kind: Literal["script", "module", "bash", "text", "program", "function"]
    argv: tuple[str, ...]
    python_flags: tuple[str, ...] = ()  # as in `python -O train.py`


@dataclass(frozen=True)
class Function:
    """What `sshlaunch.call` sends. It is never stored, since the arguments may hold secrets."""

    archive: bytes = field(repr=False)
    python: str  # the only version that can run it, such as 3.11
    files: tuple[str, ...]  # of the user's modules that it names, from the job's workdir


@dataclass(frozen=True)
class Environment:
    """Variables for the job. Their values are never shown, and only `kept` may store some."""

    explicit: Mapping[str, str] = field(default_factory=dict, repr=False)  # env files, then -x
    # NCCL_* and the like, and those that the project mentions.
    forwarded: Mapping[str, str] = field(default_factory=dict, repr=False)
    withheld: Mapping[str, str] = field(default_factory=dict)  # name -> why it is not sent
    # For the nodes that are the launcher's own machine: CUDA_VISIBLE_DEVICES and the like.
    this_machine: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Variables that stay here unless a script that only the nodes have mentions them.
    unsent: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    # Secrets, library paths and proxies that stay here. A job that misses one gets a hint.
    private: tuple[str, ...] = field(default=(), compare=False)
    # Where the values came from, so that `rerun` and a resumed queue can find them again.
    files: tuple[str, ...] = field(default=(), compare=False)
    job_file: str | None = field(default=None, compare=False)
    hostfile: str | None = field(default=None, compare=False)
    named: tuple[str, ...] = field(default=(), compare=False)  # from -x, which overrides files
    written: tuple[str, ...] = field(default=(), compare=False)  # as NAME=VALUE, or in a job file
    lacking: tuple[str, ...] = field(default=(), compare=False)  # of a stored job, and not found


@dataclass(frozen=True)
class Origin:
    """Where the job was launched from."""

    folder: str
    home: str
    pythons: tuple[str, ...]  # the active venv or conda environment, then our own interpreter


@dataclass(frozen=True)
class GpuRequest:
    """A request in LSF's syntax, with LSF's defaults. Sizes are bytes."""

    num: int = 1
    per_task: bool = False
    rank_each: bool = False  # --gpu N: one rank for each GPU, whatever the host's slots
    mode: Literal["shared", "exclusive_process"] = "shared"
    j_exclusive: bool = False
    gmodel: str | None = None
    gmodel_memory: int | None = None
    gmem: int | None = None
    aff: bool = False
    block: bool = False
    gpack: bool = False
    mps: Literal["no", "yes", "per_gpu"] = "no"
    mps_shared: bool = False
    nocvd: bool = False
    # mode=shared was typed, so the job may join other people's processes. The repr must stay the
    # same, since leases store a hash of it.
    joins_others: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Queued:
    """What `submit` adds to a job."""

    batch: str  # the id of the job's sweep, or else the job's own id
    machine: str  # the name of the queue that holds the job, which starts with its machine's
    values: tuple[tuple[str, str], ...]  # this job's values of the sweep's parameters
    command: tuple[str, ...]  # the command and the name still have their placeholders
    name: str | None
    time: float = 0.0  # of the `submit`
    group: str | None = None  # the id of the sweep, if that has several batches, as with --in
    repeats: str | None = None  # the job of which this is a `rerun`


@dataclass(frozen=True)
class Continued:
    """The job whose folder a `rerun` or a job with --in takes over. Hosts are named by login."""

    job: str
    series: str  # the id of the first job that these continue
    began: float  # when that one was launched
    folder: str | None  # the name of its job folder, if it has one
    logins: tuple[str, ...] = ()  # by rank
    writers: tuple[int, ...] = ()  # the ranks whose hosts have outputs, or may have
    hosts: tuple[str, ...] = ()  # if not empty, the queue gives the job only these


@dataclass(frozen=True)
class JobSpec:
    """Everything about a job that is known before any host is contacted. Durations are seconds."""

    command: Command
    hosts: tuple[Host, ...]  # after --include and --exclude, spares included
    origin: Origin
    function: Function | None = None
    local: bool = False  # the hosts are embedded servers, named local0, local1, ...
    in_job: str | None = None  # the id of the job whose hosts and folder these are
    awaits_place: bool = False  # `in_job` has not started, so these are only its possible hosts
    continues: Continued | None = None
    nnodes: int | None = None
    nproc_per_node: int | None = None

    rank_order: Literal["connect", "hostfile"] = "connect"
    keeps_order: bool = True  # no --rank-order was given, so a relaunch may keep its earlier order
    master_addr: str | None = None
    master_port: int | None = None
    network: str | None = None

    per_rank: bool = False
    independent: bool = False
    end_with_master: bool = False
    hook: bool = True
    allow: tuple[str, ...] = ()  # names from `spec.checks`

    environment: Environment = field(default_factory=Environment)
    workdir: str | None = None
    python: str | None = None
    setup: str | None = None
    deps: str | None = None  # an absolute path
    deps_arg: tuple[str, ...] = ()
    deps_may_build: bool = True  # the user has named the file, so its packages may run code here
    deps_name: str | None = None  # the environment's, once its versions are settled
    import_paths: tuple[str, ...] = ()  # the project's own packages, from the launch folder
    sync: bool = False
    sync_root: str | None = None
    fresh: bool = False
    share: tuple[str, ...] = ()  # paths and patterns, or "none". Empty means a whole job folder

    image: str | None = None
    runtime: Literal["docker", "podman", "apptainer"] | None = None
    mount: tuple[Mount, ...] = ()
    runtime_arg: tuple[str, ...] = ()

    ssh: SshOptions = field(default_factory=SshOptions)

    detach: bool = False
    name: str | None = None
    grace: float = 30.0
    orphan_timeout: float = 300.0
    timeout: float | None = None
    hang_timeout: float | None = None
    max_restarts: int = 0
    wait: bool = False
    on_end: str | None = None

    sweep: tuple[tuple[str, tuple[str, ...]], ...] = ()
    max_running: int | None = None
    after: tuple[str, ...] = ()
    queued: Queued | None = None

    warm: bool = False
    warm_for: float = 1800.0
    preload: tuple[str, ...] = ()

    gpu: GpuRequest | Literal["auto", "none"] = "auto"
    cpus_per_gpu: int | None = None
    mem_per_gpu: int | None = None
    dcgm: str | None = None  # HOST:PORT

    log_dir: str | None = None
    only: frozenset[int] | None = None
    timestamps: bool = False
    stdin: int | None = None
    has_unsent_input: bool = False  # the launcher was given input, and there is no --stdin
    idle_warning: float = 600.0  # 0 turns it off
    dry_run: bool = False
    quiet: bool = False
    verbose: bool = False
    forward: tuple[tuple[int, int], ...] = ()  # the launcher's port, and the first node's

    warnings: tuple[InputWarning, ...] = ()

    @property
    def has_setup(self) -> bool:
        return bool(self.setup or any(host.setup for host in self.hosts))

    def agent_pythons(self, host: Host) -> list[str]:
        """Return other Pythons to try for the agent, on a node that has none on its PATH."""
        path = {**self.environment.explicit, **host.env}.get("PATH", "")
        on_path = [os.path.join(folder, "python3") for folder in path.split(":") if folder]
        return [host.python or self.python or "", *self.origin.pythons, *on_path]
