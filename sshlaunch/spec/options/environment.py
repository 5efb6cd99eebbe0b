"""Which variables travel to the nodes. No error here ever shows a value."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Sequence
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
    environment = Environment(
        explicit,
        files=tuple(os.path.abspath(file.path()) for file in files),
        named=tuple(name for one in variables if not one.file for name in read_variables(one)),
        differing=tuple(k for k, value in explicit.items() if os.environ.get(k, value) != value),
    )
    return environment, list(objections.values())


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
    variables = {}
    for item in given.items():
        if item.is_mapping:
            pairs = [
                (name, value.part(value.value, given.label))
                for name, value in item.mapping().items()
            ]
        else:
            name, equals, text = item.raw().partition("=")
            pairs = [(name, item.part(text if equals else None))]
        for name, value in pairs:
            variables[name] = _value(name, value)
    return variables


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
