"""Every option, declared once. The command line, job files and `make_spec` follow from this table.

To add an option, add an entry with a reader here, and a field of the same name to `JobSpec`, or to
`SshOptions` for the SSH group. An entry without a reader has a meaning only together with others,
and `spec.build` reads it. `--help` imports this module, so it must stay quick to import.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from sshlaunch.spec import values
from sshlaunch.spec.checks import CHECKS
from sshlaunch.spec.given import Given
from sshlaunch.spec.values import MAX_HOSTS, MAX_RANK, MAX_SLOTS, Reader, choice, integer
from sshlaunch.wire.errors import InputError


class Option(NamedTuple):
    key: str  # in a job file and in make_spec
    flags: tuple[str, ...]
    kind: Literal["switch", "value", "repeated", "words"]
    metavar: str | None
    help: str
    read: Reader | None = None
    field: str = ""  # the field's name in the model, if it differs from the key
    group: str | None = None  # the heading in --help
    spellings: tuple[str, ...] = ()  # other launchers' names for it, left out of --help
    label: str = ""  # the name in messages, if not the long flag. It is also accepted as a key
    # What the option gives. As a flag, it overrides all job file keys that give the same thing.
    names: Literal["hosts", "command"] | None = None
    adds: bool = False  # the flag adds to a job file's value instead of replacing it

    @property
    def opposite(self) -> str:
        """The flag that turns a switch off."""
        name = self.flags[-1].removeprefix("--")
        return f"--{name[3:]}" if name.startswith("no-") else f"--no-{name}"


def _option(
    usage: str, help: str, read: Reader | None = None, *, also: str = "", **details: Any
) -> Option:
    """Declare an option from its usage, such as `-H/--hostfile FILE`. With `...` it may repeat."""
    names, _, metavar = usage.removesuffix("...").partition(" ")
    flags = tuple(names.split("/"))
    return Option(
        flags[-1].lstrip("-").replace("-", "_"),
        flags,
        "repeated" if usage.endswith("...") else "value" if metavar else "switch",
        metavar or None,
        help,
        read or (None if metavar else Given.flag),
        spellings=tuple(also.split()),
        **details,
    )


def _gpu_request(given: Given) -> object:
    from sshlaunch.spec.options.gpurequest import parse_gpu_request  # --help does without the model

    return parse_gpu_request(given)


def _sweep(given: Given) -> object:
    from sshlaunch.spec.options.sweep import read_sweep  # --help does without the model

    return read_sweep(given)


def _of_container(reader: str) -> Reader:
    def read(given: Given) -> object:
        from sshlaunch.spec.options import container  # --help does without the model

        return getattr(container, reader)(given)

    return read


def _group(title: str, *options: Option) -> tuple[Option, ...]:
    return tuple(option._replace(group=title) for option in options)


HOST_OPTIONS = _group(
    "Hosts",
    _option(
        "-H/--hostfile FILE",
        "A file that lists the hosts. Default: $SSHLAUNCH_HOSTFILE.",
        names="hosts",
    ),
    _option(
        "-w/--hosts LIST...", "The hosts, such as 'gpu[01-04],big:8'.", also="--host", names="hosts"
    ),
    _option("-i/--include HOSTS...", "Use only these hosts (a,b) or GPUs (a:0,2)."),
    _option("-e/--exclude HOSTS...", "Leave these hosts or GPUs out."),
)
_WHERE = HOST_OPTIONS + _group(
    "Hosts",
    _option("--local N", "Run N nodes on this machine, to try a job out.", names="hosts"),
    _option(
        "--nnodes N",
        "Use only N of the hosts. The rest are spares.",
        integer(1, MAX_HOSTS, "give one number; a job keeps its size, so there is no MIN:MAX"),
        also="--num_nodes --num-nodes",
    ),
    _option(
        "--nproc-per-node N",
        "How many ranks run on each node. Default: the host's slots, its free GPUs, or 1.",
        integer(1, MAX_SLOTS, "give a number of ranks, or leave it out for one rank per free GPU"),
        also="--nproc_per_node --num_gpus --num-gpus",
    ),
)
(_IN,) = _group(
    "Hosts",
    _option("--in JOB", "Use that job's hosts, rank order and folder.", names="hosts"),
)
_WIRING = _group(
    "Network",
    _option(
        "--rank-order ORDER",
        "Number the nodes as they connect (default), or as in the hostfile.",
        choice("connect", "hostfile"),
    ),
    _option(
        "--master-addr ADDR",
        "Rank 0's address. Default: one that all nodes can reach.",
        values.address,
        also="--master_addr",
    ),
    _option(
        "--master-port PORT",
        "Rank 0's port. Default: a free one.",
        integer(1, 65535, "give a port, or leave it out and a free one is picked"),
        also="--master_port",
    ),
    _option(
        "--network NET", "Train on this network (192.0.2.0/24) or interface (ib0).", values.network
    ),
)
_WHAT = _group(
    "Command",
    _option("-m/--module MODULE", "Run a module, as python -m does.", label="-m", names="command"),
    _option("-c/--shell TEXT", "Run shell text once on each node.", label="-c", names="command"),
    _option("--per-rank", "Start each rank directly, without torchrun."),
    _option("--independent", "Each node is meant to train a model of its own."),
    _option(
        "--allow CHECK...",
        "Go on in spite of this check, which an error has named.",
        lambda given: tuple(one.choice(*CHECKS) for one in given.items()),
        adds=True,
    ),
    _option(
        "--no-hook",
        "Load no code of sshlaunch into the job. Failure reports are then less exact.",
        lambda given: not given.flag(),
        field="hook",
    ),
    _option("-f/--job FILE", "Read options from a YAML file, or none. Default: sshlaunch.yaml."),
)
_ENVIRONMENT = _group(
    "Environment",
    _option(
        "-x/--env NAME[=VALUE]...",
        "Set a variable. With no value, the job gets this shell's.",
        adds=True,
    ),
    _option("--env-file FILE...", "Read variables from a file of NAME=VALUE lines.", adds=True),
    _option(
        "--workdir DIR", "The folder to run in on the nodes. Default: the current one.", Given.text
    ),
    _option("--python PATH", "The Python to use on the nodes.", Given.text),
    _option(
        "--setup TEXT",
        "Shell text to run first on each node, such as 'conda activate ml'.",
        Given.text,
    ),
    _option(
        "--deps FILE",
        "Build the job's Python environment on the nodes from uv.lock, pylock.toml, pyproject.toml"
        " or a requirements file.",
        values.deps_file,
    ),
    _option(
        "--deps-arg ARG...",
        "One more word for uv, such as --extra=train.",
        lambda given: tuple(one.text() for one in given.items()),
        adds=True,
    ),
    _option("--sync", "Copy the current folder to the nodes, and run in the copy."),
    _option(
        "--sync-root DIR",
        "Where the nodes keep job folders. Default: ~/.local/share/sshlaunch/sync.",
        Given.text,
    ),
)
_OUTPUTS = _group(
    "Environment",
    _option("--fresh", "Start in a new folder, with no outputs."),
    _option(
        "--share PATH...",
        "At each start, give every node only these outputs of the others, or none.",
        values.shared_paths,
    ),
)
_CONTAINER = _group(
    "Container",
    _option("--image IMAGE", "Run in this container image.", _of_container("read_image")),
    _option(
        "--runtime NAME",
        "docker, podman or apptainer. Default: one that works.",
        choice("docker", "podman", "apptainer"),
    ),
    _option(
        "--mount SRC[:DEST][:ro]...",
        "Show this folder of the node in the container.",
        _of_container("read_mounts"),
        adds=True,
    ),
    _option(
        "--runtime-arg ARG...",
        "An extra argument for the runtime, such as --cap-add=SYS_PTRACE.",
        _of_container("read_runtime_arguments"),
        adds=True,
    ),
)
SSH_OPTIONS = _group(
    "SSH",
    _option("--user NAME", "Log in as this user.", values.user_name),
    _option(
        "--ssh-port PORT", "Connect to this port.", Given.port, field="port", also="--ssh_port"
    ),
    _option("--identity FILE", "Log in with this private key.", values.existing_file),
    _option(
        "--ssh-config FILE",
        "Read this in place of ~/.ssh/config.",
        values.ssh_config,
        field="config",
    ),
    _option(
        "--transport KIND",
        "The SSH client: auto (default), asyncssh or openssh.",
        choice("auto", "asyncssh", "openssh"),
    ),
    _option(
        "--host-keys POLICY",
        "What to do with unknown host keys: strict or accept-new. Default: as ssh does.",
        choice("strict", "accept-new"),
    ),
    _option(
        "--connect-timeout TIME",
        "How long a host may take to connect. Default: 20s.",
        values.time_limit,
    ),
)
_LIFE = _group(
    "Starting and stopping",
    _option("-d/--detach", "Print the job's id, and leave it running in the background."),
    _option("--name NAME", "A name that other commands take in place of the id.", values.job_name),
    _option(
        "--grace TIME",
        "How long a stopped job has to exit before it is killed. Default: 30s.",
        Given.duration,
    ),
    _option(
        "--orphan-timeout TIME",
        "Stop the job if a node is out of reach for this long. Default: 5m.",
        values.time_limit,
    ),
    _option("--timeout TIME", "Stop the job after this long.", values.time_limit),
    _option(
        "--hang-timeout TIME", "Fail if no rank makes progress for this long.", values.hang_limit
    ),
    _option(
        "--max-restarts N",
        "After a failure, start the whole job again, up to N times.",
        integer(0, 1_000_000),
        also="--max_restarts",
    ),
    _option("--end-with-master", "When node 0's command ends, stop the other nodes."),
    _option("--wait", "Wait in the queue until enough GPUs are free."),
    _option(
        "--on-end TEXT", "Shell text to run on this machine when the job has ended.", Given.text
    ),
)
QUEUE_OPTIONS = _group(
    "Queue",
    _option(
        "--sweep NAME=V1,V2...",
        "Make one job for each value, which replaces {NAME} in the command.",
        _sweep,
        adds=True,
    ),
    _option("--max-running N", "Run at most N of the sweep's jobs at once.", integer(1, 10_000)),
    _option(
        "--after JOB...",
        "Start once that job or sweep has succeeded.",
        lambda given: tuple(one.text() for one in given.items()),
    ),
)
_WARM = _group(
    "Relaunching",
    _option(
        "--warm", "Keep the connections open and torch imported, so that the next launch is quick."
    ),
    _option(
        "--warm-for TIME",
        "How long --warm keeps them after their last use. Default: 30m.",
        values.time_limit,
    ),
    _option(
        "--preload MODULE...",
        "With --warm, keep this module imported too.",
        values.modules,
        adds=True,
    ),
)
_RESOURCES = _group(
    "GPUs, CPUs and memory",
    _option(
        "--gpu REQUEST",
        "How many free GPUs to take on each host, or none, or a request as in LSF: num=2:gmem=8G.",
        _gpu_request,
    ),
    _option("--cpus-per-gpu N", "Pin the job to N CPUs for each GPU.", integer(1, 4096)),
    _option(
        "--mem-per-gpu SIZE",
        "Limit the job's RAM to this for each GPU, such as 200G.",
        values.memory,
    ),
    _option("--dcgm [HOST:]PORT", "Check and measure GPUs with DCGM.", values.dcgm_address),
)
_OUTPUT = _group(
    "Output",
    _option("--log-dir DIR", "Where each node's log file goes.", values.new_or_existing_folder),
    _option("--only RANKS", "Show only the output of these ranks, such as 0,2-3.", values.ranks),
    _option("--timestamps", "Put the time before each line."),
    _option(
        "--stdin RANK",
        "Send your input to this rank.",
        integer(0, MAX_RANK, "give the rank that gets the input"),
    ),
    _option(
        "--idle-warning TIME",
        "Show the ranks' stacks if the job prints nothing for this long. Default: 10m.",
        Given.duration,
    ),
    _option("--dry-run", "Print the plan and run nothing."),
    _option("-q/--quiet", "Of sshlaunch's own messages, print only warnings and errors."),
    _option("-v/--verbose", "Also print each step of the launch, and the table of nodes."),
)
(FORWARD,) = _group(
    "Output",
    _option(
        "--forward [LOCAL:]PORT...",
        "Make this port of the first node reachable at localhost.",
        values.forwarded_ports,
    ),
)
_COMMAND = Option(
    "command",
    (),
    "words",
    "COMMAND",
    "train.py, job.sh or any program, with its arguments.",
    label="command",
    names="command",
)

RUN_OPTIONS = (
    *(*_WHERE, _IN, *_WIRING, *_WHAT, *_ENVIRONMENT, *_OUTPUTS, *_CONTAINER, *SSH_OPTIONS, *_LIFE),
    *(*_WARM, *_RESOURCES, *_OUTPUT, FORWARD, _COMMAND),
)

SUBMIT_OPTIONS = (*QUEUE_OPTIONS, *RUN_OPTIONS)
_NOT_OF_RERUN = ("job", "in", "sweep", "stdin", "forward")
RERUN_OPTIONS = (
    _option("--failed", "Take only those of the jobs that did not succeed."),
    *(one for one in SUBMIT_OPTIONS if one.names != "command" and one.key not in _NOT_OF_RERUN),
)


def _of_run(keys: str, **other_help: str) -> tuple[Option, ...]:
    by_key = {option.key: option for option in RUN_OPTIONS}
    same = (by_key[key] for key in keys.split())
    return (*same, *(by_key[key]._replace(help=text) for key, text in other_help.items()))


CHECK_OPTIONS = (
    *(*_WHERE, *_WIRING, *_ENVIRONMENT, *_CONTAINER, *SSH_OPTIONS),
    *_of_run("job gpu allow"),
)
EXEC_OPTIONS = (
    *HOST_OPTIONS,
    *_of_run("local in module shell job allow env env_file workdir python setup deps deps_arg"),
    *_CONTAINER,
    *SSH_OPTIONS,
    *_of_run(
        "grace warm timestamps quiet verbose forward",
        orphan_timeout="Give up on a host that is out of reach for this long. Default: 1m.",
        timeout="Stop the command after this long.",
        only="Show only these hosts' output, by number: 0,2-3.",
        stdin="Send your input to the host with this number.",
        command="A program or a script, with its arguments. Put the options before it.",
    ),
)
PUSH_OPTIONS = (
    *HOST_OPTIONS,
    *_of_run(
        "local in job allow",
        workdir="The folder that a relative DEST is in. Default: the current one.",
    ),
    _option("--overwrite", "Also replace files that are newer there, or that a job wrote."),
    *SSH_OPTIONS,
    *_of_run("quiet", python="The Python to use on the nodes, if none is found."),
)
FOLDERS_OPTIONS = (*HOST_OPTIONS, *_of_run("local sync_root"), *SSH_OPTIONS)
PULL_OPTIONS = (
    _option("--to DIR", "The folder to copy into. Default: the current one."),
    _option("--overwrite", "Also replace files that were made or changed here."),
    *(*HOST_OPTIONS, *SSH_OPTIONS, *_of_run("quiet")),
)


def needs_the_queue(option: str) -> InputError:
    return InputError(f"{option} needs the queue", "use `sshlaunch submit` for this job")
