"""Reads and checks --image and its related options, and inherits them for --in.

The paths here are paths on the nodes, so nothing is looked up on this machine.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from sshlaunch.spec.given import Given
from sshlaunch.spec.model import JobSpec, Mount
from sshlaunch.spec.secrets import is_secret

_COMPANIONS = ("runtime", "mount", "runtime_arg")
_ENV_HINT = "pass variables with -x NAME or --env-file, which keep values out of command lines"
# Runtime flags that would conflict with how we run the job, each with a hint.
_OURS = {
    r"--name|--rm|--replace|--restart": "sshlaunch names and removes the container itself",
    r"--detach|-[it]*d[it]*": "to leave the job running, use sshlaunch's own --detach",
    r"--tty|--interactive|-[it]+": "a job has no terminal; --stdin RANK sends it your input",
    r"--pid|--containall|-C|--compat": "the job must share the node's process ids",
    r"--net|--network": "the job uses the node's network; sshlaunch's --network picks one",
    r"--entrypoint": "give the program as the job's command, or run it first with --setup",
    r"--workdir|-w|--pwd|--cwd": "name the folder with sshlaunch's own --workdir",
    r"--env|-e.*|--env-file|--env-host": _ENV_HINT,
}


def read_image(given: Given) -> str | None:
    """`none` runs the job outside a container, even if a job file or --in names an image."""
    image = given.text()
    if re.match(r"(\w+://)?[^/@]*:[^/@]*@(?!sha\d+:)", image):  # a secret, so do not show it
        hint = "log in on each node first, as with `docker login`"
        raise given.error("the name holds a password", hint)
    is_path = image.startswith(("/", ".", "~")) or image.endswith(".sif")
    if not is_path and not re.fullmatch(r"\w[\w.:/@+\[\]-]*", image):
        raise given.error(
            f"{image!r} is not an image's name",
            "give a name such as pytorch/pytorch:latest, or a path such as ./train.sif",
        )
    return None if image == "none" else image


def read_mounts(given: Given) -> tuple[Mount, ...]:
    mounts: dict[str, Mount] = {}
    for item in given.items():
        mount = _read_mount(item)
        location = mount.target or mount.source
        if mounts.setdefault(location, mount) != mount:
            raise item.error(
                f"two mounts lead to {location}", "mount each at a path of its own, as in /mnt/a:/a"
            )
    return tuple(mounts.values())


def _read_mount(item: Given) -> Mount:
    text = item.text()
    source, *rest = text.split(":")
    mode = rest.pop() if rest[-1:] in (["ro"], ["rw"]) else "rw"
    if not source or len(rest) > 1 or re.match(r"(type|source|src)=", text):
        hint = "write /data, /data:ro or /mnt/big:/data"
        raise item.error(f"{text!r} is not SRC[:DEST][:ro]", hint)
    target = rest[0].rstrip("/") if rest else None
    if target is not None and not target.startswith("/"):
        hint = "give the whole path of a folder in the container, such as /data"
        raise item.error(f"{rest[0]!r} cannot be a DEST", hint)
    return Mount(source, target, mode == "ro")


def read_runtime_arguments(given: Given) -> tuple[str, ...]:
    words: list[str] = []
    for item in given.items():
        word = item.text()
        flag, _, value = word.partition("=")
        for pattern, hint in _OURS.items():
            if re.fullmatch(pattern, flag.split()[0] if flag.strip() else "", re.DOTALL):
                shown = "-e" if flag.startswith("-e") else flag.split()[0]
                raise item.error(f"{shown} cannot be passed on", hint)
        if is_secret(flag.lstrip("-").replace("-", "_"), value) or is_secret("", word):
            raise item.error(
                "it looks like a secret, which others on the node could read", _ENV_HINT
            )
        if re.match(r"-[\w-]+\s", word):
            name = word.split()[0]
            hint = f"write {name}=VALUE, or give each word its own --runtime-arg"
            raise item.error(f"{name} and its value are one word with a space in it", hint)
        if not words and not word.startswith("-"):
            hint = "start with a flag, as in --runtime-arg=--cap-add=SYS_PTRACE"
            raise item.error(
                "the first one is not a flag, so it would be taken for the image", hint
            )
        words.append(word)
    return tuple(words)


def settle(spec: JobSpec, given: Mapping[str, Given], earlier: JobSpec | None) -> JobSpec:
    """Take from the job of --in whatever was not given, and refuse options that need an image."""
    if earlier:
        keys = [key for key in ("image", *_COMPANIONS) if key not in given]
        spec = replace(spec, **{key: getattr(earlier, key) for key in keys})
        if bool(earlier.image) != bool(spec.image):  # Python and setup differ inside a container
            python = spec.python if spec.python != earlier.python or "python" in given else None
            setup = spec.setup if "setup" in given else None
            hosts = tuple(replace(host, python=None, setup=None) for host in spec.hosts)
            spec = replace(spec, python=python, setup=setup, hosts=hosts)
    if spec.image:
        return spec
    for key in _COMPANIONS:
        if key in given and "image" not in given:
            raise given[key].error("there is no container to apply it to", "add --image IMAGE")
    return replace(spec, runtime=None, mount=(), runtime_arg=())
