"""Which variables travel to the nodes. No error here ever shows a value."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace

from sshlaunch.spec.checks import Objection
from sshlaunch.spec.files.envfile import VARIABLE_NAME, read_env_file
from sshlaunch.spec.given import Given, suggest
from sshlaunch.spec.model import Environment, JobSpec
from sshlaunch.spec.options.mentions import mentioned
from sshlaunch.spec.options.slips import about_variable
from sshlaunch.spec.secrets import is_secret

# Libraries read these, so they are sent whether or not the project mentions them.
_FORWARDED = re.compile(
    r"(NCCL|RCCL|GLOO|UCX|UCC|FI|OFI_NCCL|NVSHMEM|CUDA|CUBLAS|CUDNN|NVTE|TRITON|OMP"
    r"|HSA|HIP|ROCR|MIOPEN|CCL|ZE|HCCL|ASCEND"
    r"|TORCH|PYTORCH|TORCHDYNAMO|TORCHINDUCTOR|HF|WANDB|MLFLOW|NVIDIA_TF32)_\w+|PYTHONPATH"
)
# These describe a login or a machine, or we set them ourselves.
_ORDINARY = re.compile(
    r"_.*|HOME|USER(NAME)?|LOGNAME|HOST(NAME)?|SHELL|SHLVL|(OLD)?PWD|MAIL|TZ|LANG|TE?MPDIR|KRB5.*"
    r"|(MAN|INFO|C|LIBRARY_|PKG_CONFIG_|MODULE|GO)?PATH|EDITOR|VISUAL|PAGER|BROWSER"
    r"|(COLOR)?TERM|(WAYLAND_)?DISPLAY|COLUMNS|LINES|PS[1-4]|STY|TMUX|E?UID|(NO|FORCE)_COLOR"
    r"|(LC|SSH|XDG|DBUS|TERM|TMUX|BASH|MAMBA|PYENV|LMOD|SLURM|PBS|LSB|SSHLAUNCH|PET)_.*"
    r"|CONDA_(?!ENV(_NAME)?$).*|NVIDIA_(?!TF32).*"
    r"|(DYLD|HOMEBREW|NVM|VSCODE|WSL|JPY)_.*|(JAVA|CARGO|RUSTUP|ROCM|MPI)_HOME|ROCM_PATH"
    r"|TORCHELASTIC_.*|PYTHON(UNBUFFERED|HOME|STARTUP|USERBASE)|FORCE_TORCHRUN|RDZV_ID|XAUTHORITY"
    r"|VIRTUAL_ENV.*|LOADEDMODULES.*|MODULES(HOME|_.*)"
    r"|nnodes|nproc_per_node|node_rank|master_addr|master_port"
)
# These describe this machine too, but a job may fail for want of them.
_MAY_BE_MISSED = re.compile(
    r"LD_LIBRARY_PATH|LD_PRELOAD|(?i:(https?|ftp|all|no)_proxy)"
    r"|SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE"
)
_OF_ANOTHER_JOB = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?RANK|(LOCAL_|GROUP_|ROLE_)?WORLD_SIZE|MASTER_(ADDR|PORT)"
    r"|NNODES|NPROC_PER_NODE|NCCL_COMM_ID"
)
_CHOOSES_DEVICES = re.compile(
    r"(CUDA|HIP|ROCR|ASCEND|ASCEND_RT)_VISIBLE_DEVICES|ZE_AFFINITY_MASK|ONEAPI_DEVICE_SELECTOR"
    r"|GPU_DEVICE_ORDINAL"
)
_OF_THIS_MACHINE = re.compile(r"CUDA_VISIBLE_DEVICES[0-9]+|NCCL_HOSTID|WANDB_SERVICE")


def build_environment(
    files: Sequence[Given], variables: Sequence[Given]
) -> tuple[Environment, list[Objection]]:
    """Read what --env-file and -x set. `add_own_variables` adds the rest."""
    sources = [*map(read_env_file, files), *map(_read_and_check, variables)]
    explicit: dict[str, str] = {}
    objections: dict[str, Objection] = {}
    for values, found in sources:
        explicit |= values
        objections = {name: one for name, one in objections.items() if name not in values} | found
    is_written = {name: one.value is not None for x in variables for name, one in _pairs(x)}
    environment = Environment(
        explicit,
        files=tuple(os.path.abspath(file.path()) for file in files),
        named=tuple(name for one in variables if not one.file for name in read_variables(one)),
        written=tuple(name for name in is_written if is_written[name]),
    )
    return environment, list(objections.values())


def joined(earlier: Environment, new: Environment) -> Environment:
    """Return a stored job's variables, with what -x and --env-file have now given on top."""

    def kept(names: Iterable[str]) -> list[str]:
        return [name for name in names if name not in new.explicit]

    return replace(
        earlier,
        explicit={**earlier.explicit, **new.explicit},
        forwarded={name: earlier.forwarded[name] for name in kept(earlier.forwarded)},
        this_machine={name: earlier.this_machine[name] for name in kept(earlier.this_machine)},
        files=tuple(dict.fromkeys([*earlier.files, *new.files])),
        job_file=new.job_file or earlier.job_file,
        named=(*kept(earlier.named), *new.named),
        written=(*kept(earlier.written), *new.written),
        lacking=tuple(kept(earlier.lacking)),
    )


def about_lacking(environment: Environment) -> list[Objection]:
    names, flags = environment.lacking, " ".join(f"-x {name}" for name in environment.lacking)
    text = f"the job had {', '.join(names)}, and neither this shell nor its files have that value"
    fix = f"give it anew with {flags} (this shell's value) or -x NAME=VALUE"
    return [Objection("lost-variable", text, fix)] if names else []


def _read_and_check(given: Given) -> tuple[dict[str, str], dict[str, Objection]]:
    values = read_variables(given)
    return values, {
        name: objection
        for name, value in values.items()
        if value != os.environ.get(name)  # a shell has read our own values already
        for objection in about_variable(name, value, is_from_file=bool(given.file))
    }


def add_own_variables(spec: JobSpec) -> JobSpec:
    """Sort this process's variables into those that the job gets, and those that stay here."""
    own = {
        name: value
        for name, value in sorted(os.environ.items())
        if name not in spec.environment.explicit
        and VARIABLE_NAME.fullmatch(name)
        and not _ORDINARY.fullmatch(name)
        and not (name in ("TMP", "TEMP") and os.path.isabs(value))  # or else a temperature
    }
    withheld, this_machine, private, others = {}, {}, [], {}
    for name, value in own.items():
        if _OF_ANOTHER_JOB.fullmatch(name):
            withheld[name] = "left from another job"
        elif chooses_devices(name):
            withheld[name], this_machine[name] = "describes this machine", value
        elif _OF_THIS_MACHINE.fullmatch(name):
            withheld[name] = "describes this machine"
        elif _MAY_BE_MISSED.fullmatch(name):
            private.append(name)
        else:
            others[name] = value
    wanted = {name for name in others if _FORWARDED.fullmatch(name)}
    texts = [*spec.command.argv, spec.setup or "", *{host.setup or "" for host in spec.hosts}]
    wanted |= mentioned(others.keys() - wanted, texts, spec.origin.folder)
    secrets = [name for name, value in others.items() if is_secret(name, value)]
    harmless = {name: value for name, value in others.items() if name not in secrets}
    environment = replace(
        spec.environment,
        forwarded={name: value for name, value in harmless.items() if name in wanted},
        unsent={name: value for name, value in harmless.items() if name not in wanted},
        withheld=withheld | {name: "looks like a secret" for name in secrets if name in wanted},
        this_machine=this_machine,
        private=(*private, *secrets),
    )
    return replace(spec, environment=environment)


def add_beside_earlier(spec: JobSpec) -> JobSpec:
    """For --in: as in any launch, this shell's variables go too, and before the earlier job's."""
    earlier, here = spec.environment, add_own_variables(spec).environment
    anew = {name: here.unsent[name] for name in earlier.forwarded if name in here.unsent}
    environment = replace(
        here,
        forwarded={**earlier.forwarded, **anew, **here.forwarded},
        this_machine={**earlier.this_machine, **here.this_machine},
        lacking=(),
    )
    return replace(spec, environment=environment)


def forward_too(spec: JobSpec, names: Collection[str]) -> JobSpec:
    """Forward the unsent variables that the nodes' own scripts mention, and forget the others."""
    was = spec.environment
    forwarded = {**was.forwarded, **{name: was.unsent[name] for name in names}}
    return replace(spec, environment=replace(was, forwarded=forwarded, unsent={}))


def chooses_devices(name: str) -> bool:
    return _CHOOSES_DEVICES.fullmatch(name) is not None


def is_for_libraries(name: str) -> bool:
    return _FORWARDED.fullmatch(name) is not None


def read_variables(given: Given) -> dict[str, str]:
    """Read `NAME=VALUE`, `NAME` (the launcher's value), a mapping, or a list of these."""
    return {name: _value(name, value) for name, value in _pairs(given)}


def _pairs(given: Given) -> Iterator[tuple[str, Given]]:
    for item in given.items():
        if item.is_mapping:
            for name, value in item.mapping().items():
                yield name, value.part(value.value, given.label)
        else:
            name, equals, text = item.raw().partition("=")
            yield name, item.part(text if equals else None)


def _value(name: str, given: Given) -> str:
    if not VARIABLE_NAME.fullmatch(name):
        raise given.error(
            "a variable's name is not valid",
            "write NAME or NAME=VALUE, one at a time; a name has letters, digits and underscores",
        )
    if isinstance(given.value, bool):
        return str(int(given.value))
    if given.value is not None:
        return given.raw()
    if name in os.environ:
        return os.environ[name]
    if len(name) >= 20 and not ("_" in name and name.isupper()):
        # Do not print the name: with `-x $HF_TOKEN`, it is the secret itself.
        raise given.error("no variable of that name is set here", "write the name without a $")
    hint = f"export it first, or give it a value: {name}=VALUE"
    raise given.error(f"{name} is not set here", suggest(name, os.environ, hint))
