"""How Docker, Podman and Apptainer differ, and the command lines for each."""

from __future__ import annotations

import re
from typing import Mapping, NamedTuple, Sequence

from .mounts import Bind


class Runtime(NamedTuple):
    """Each text is a list of words, separated by spaces. Names in braces are filled in later."""

    name: str
    run: str
    pull: str
    inspect: str = ""  # empty if the runtime's images are files, which we store ourselves
    remove: str = ""  # empty if nothing is left of a container once its processes end
    user: str = ""  # makes the user the owner of the job's files
    rootless_user: str = ""  # the same, for a rootless runtime
    group: str = ""  # repeated for each of the user's other groups
    shared_memory: str = ""
    memlock: str = ""
    infiniband: str = ""
    all_gpus: str = ""  # given once, if the job has GPUs
    each_gpu: str = ""
    no_gpus: str = ""
    hides_gpus: bool = True  # the container sees only the GPUs that we name, numbered from 0
    last: str = ""  # comes after the user's --runtime-arg values
    # Text in a start's error -> fields to retry with. Only trying shows what a node allows.
    fallbacks: Mapping[str, Mapping[str, str]] = {}


_ENGINE = (
    "run --rm --name={name} --label=sshlaunch.job={job} --network=host --pid=host"
    " --security-opt=label=disable --entrypoint= --env=LD_PRELOAD= --workdir={folder}"
)
DOCKER = Runtime(
    "docker",
    run=_ENGINE + " --userns=host",
    pull="pull {image}",
    inspect="image inspect {image}",
    remove="rm --force --volumes {name}",
    user="--user={uid}:{gid}",
    rootless_user="--user=0:0",
    group="--group-add={gid}",
    shared_memory="--ipc=host",
    memlock="--ulimit=memlock=-1:-1",
    infiniband="--device=/dev/infiniband",
    all_gpus='--gpus "device={uuids}"',  # without the quotes, a comma would end the list
    no_gpus="--env=NVIDIA_VISIBLE_DEVICES=void",  # NVIDIA's images ask for all GPUs
    fallbacks={"rlimit": {"memlock": ""}},
)
PODMAN = DOCKER._replace(
    name="podman",
    run=_ENGINE + " --pids-limit=-1",
    rootless_user="--userns=keep-id --user={uid}:{gid} --group-add=keep-groups",
    all_gpus=DOCKER.no_gpus,  # so that NVIDIA's older hook adds no GPUs
    each_gpu="--device=nvidia.com/gpu={uuid}",
    fallbacks={
        "rlimit": {"memlock": "--ulimit=host"},
        "unresolvable cdi": {"each_gpu": "--device=nvidia.com/gpu={index}"},
        "/dev/mqueue": {"shared_memory": "--volume=/dev/shm:/dev/shm"},
        # Podman allows --pid=host only with cgroups on. These flags still create no cgroup.
        "not creating cgroups": {
            "last": "--cgroups=no-conmon --runtime-flag=cgroup-manager=disabled"
        },
    },
)
APPTAINER = Runtime(
    "apptainer",
    run="exec --cleanenv --no-eval --no-mount=home,cwd --pwd={folder}",
    pull="pull {file} {image}",
    all_gpus="--nv",
    hides_gpus=False,
)
RUNTIMES = (DOCKER, PODMAN, APPTAINER)  # in order of preference


class Setting(NamedTuple):
    """How one container is to run."""

    job: str
    folder: str
    binds: Sequence[Bind]
    uid: int
    gids: Sequence[int]  # the user's own group comes first
    is_rootless: bool = False
    has_infiniband: bool = False
    gpus: Sequence[tuple[int, str]] = ()  # each GPU's index and UUID
    arguments: Sequence[str] = ()  # from --runtime-arg


def fill(template: str, **values: object) -> list[str]:
    return [word.format(**values) for word in template.split()]


def run_words(runtime: Runtime, setting: Setting, name: str) -> list[str]:
    """Return the arguments between the program and the image. The user's override ours."""
    words = fill(runtime.run, name=name, job=setting.job, folder=setting.folder)
    gid, *others = setting.gids
    user = runtime.rootless_user if setting.is_rootless else runtime.user
    words += fill(user, uid=setting.uid, gid=gid)
    for other in () if setting.is_rootless else others:
        words += fill(runtime.group, gid=other)
    words += fill(runtime.shared_memory) + fill(runtime.memlock)
    if setting.has_infiniband:
        words += fill(runtime.infiniband)
    uuids = ",".join(uuid for _, uuid in setting.gpus)
    words += fill(runtime.all_gpus if uuids else runtime.no_gpus, uuids=uuids)
    for index, uuid in setting.gpus:
        words += fill(runtime.each_gpu, index=index, uuid=uuid)
    return [*words, *map(_mount_word, setting.binds), *setting.arguments, *fill(runtime.last)]


def fall_back(runtime: Runtime, complaint: str) -> Runtime | None:
    """After a failed start, what to try next. None if there is nothing new."""
    changed = runtime
    for clue, fields in runtime.fallbacks.items():
        if clue in complaint.lower():
            changed = changed._replace(**fields)  # type: ignore[arg-type]
    return None if changed == runtime else changed


def _mount_word(bind: Bind) -> str:
    """All three runtimes read --mount as a line of CSV, which can hold any path."""
    fields = ["type=bind", f"src={bind.source}", f"dst={bind.target}", *["ro"] * bind.read_only]
    quoted = (
        '"' + one.replace('"', '""') + '"' if re.search('[,"\n]', one) else one for one in fields
    )
    return "--mount=" + ",".join(quoted)
