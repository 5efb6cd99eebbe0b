"""Turns the file of --deps into exact versions, once. The result is a pylock.toml (PEP 751).

It is stored under a name made from its content, which is also the environment's name. So a restart,
a spare and a queued job get that very result.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from sshlaunch.deps import projects
from sshlaunch.deps.inputs import Inputs, Toml, parse
from sshlaunch.files.disk import read_json, write_json
from sshlaunch.paths import state_path
from sshlaunch.spec.model import JobSpec
from sshlaunch.ssh.caller import caller
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import InputError, Refused
from sshlaunch.wire.folder import ENVIRONMENT, Platform

# The words for uv that ask for newer versions, and not for other packages.
_ANEW = re.compile(r"\0(?:(?:-P|--(?:upgrade|refresh)-package)\0|-[UP]|--upgrade|--refresh)[^\0]*")
_DESCRIBE_A_PROJECT = ("pyproject.toml", "setup.py", "setup.cfg", "requirements.txt")


class Lock(NamedTuple):
    python: str  # such as 3.11, or 3.11.5
    packages: list[Toml]

    def as_toml(self, packages: Sequence[Toml]) -> str:
        import tomli_w

        return tomli_w.dumps(
            {"lock-version": "1.0", "created-by": "sshlaunch", "packages": packages}
        )


def read_lock(name: str) -> Lock:
    try:
        return Lock(*read_json(state_path("deps", name)))
    except (OSError, ValueError, TypeError):
        text = f"--deps: this machine does not have the versions of {name}, so it cannot build that"
        raise Refused(text, "launch the job again") from None


async def with_lock(spec: JobSpec, platforms: Sequence[Platform]) -> JobSpec:
    """Return the job with its environment's name. Unchanged files keep their earlier result."""
    inputs = await in_thread(lambda: Inputs(spec))
    if not spec.deps_may_build and (names := inputs.secret_variables()):
        raise InputError(
            f"{inputs.file.name} would send your {', '.join(names)}, and you have not named it",
            f"if you trust this file, give --deps {inputs.file.name}",
        )
    python = spec.function.python if spec.function else inputs.choose_python(platforms)
    settings = sorted(one for one in caller().env.items() if re.match("UV_|PIP_.*INDEX", one[0]))
    systems = sorted({(one["arch"], one["glibc"]) for one in platforms})
    choices, is_anew = _ANEW.subn("", "".join(f"\0{word}" for word in spec.deps_arg))
    if is_anew and inputs.file.name == "uv.lock":
        raise InputError("--deps-arg cannot upgrade what uv.lock pins", "run `uv lock --upgrade`")
    files = [(str(path), text) for path, text in inputs.texts.items()]
    key = _hash([files, inputs.variables(), choices, settings, python, systems])
    known = state_path("deps", f"input-{key}")
    with contextlib.suppress(OSError, ValueError):
        name, folders, stamps = read_json(known)
        if not is_anew and stamps == _stamps(stamps) and os.path.exists(state_path("deps", name)):
            return _named(spec, name, folders)
    packages, folders = _without_local_projects(
        await _resolve(spec, inputs, platforms, python), inputs.file
    )
    archives = [one for package in packages for one in sources_of(package) if "path" in one]
    described = (f"{folder}/{one}" for folder in folders for one in _DESCRIBE_A_PROJECT)
    stamps = _stamps([*(one["path"] for one in archives), *described])
    await in_thread(lambda: _add_hashes(archives))
    _keep_pinned_files(packages, inputs)
    name = ENVIRONMENT + _hash([python, packages])
    write_json(state_path("deps", name), [python, packages])
    write_json(known, [name, folders, stamps])
    return _named(spec, name, folders)


def _named(spec: JobSpec, name: str, folders: list[str]) -> JobSpec:
    paths = []
    for root in (root for folder in folders for root in projects.import_roots(folder)):
        inside = os.path.relpath(os.path.realpath(root), os.path.realpath(spec.origin.folder))
        if inside.split("/")[0] == ".." and spec.sync:
            raise Refused(
                f"--deps: the package in {root} is outside the folder that --sync copies",
                "launch from a folder above both, or name a wheel of it",
            )
        paths.append(inside)
    return replace(spec, deps_name=name, import_paths=tuple(paths))


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _stamps(paths: Iterable[str]) -> dict[str, int]:
    return {path: os.stat(path).st_mtime_ns if os.path.exists(path) else 0 for path in paths}


def _add_hashes(archives: list[Toml]) -> None:
    """A wheel that was built again has its old name, and must make another environment."""
    for source in (one for one in archives if not one.get("hashes")):
        digest = hashlib.sha256()
        with contextlib.suppress(OSError), open(source["path"], "rb") as file:  # uv will name it
            while block := file.read(1 << 20):
                digest.update(block)
            source["hashes"] = {"sha256": digest.hexdigest()}


def _keep_pinned_files(packages: list[Toml], inputs: Inputs) -> None:
    """uv takes the hashes that the index gives, whatever --hash says."""
    allowed = inputs.hashes()
    for package in (one for one in packages if one["name"] in allowed):
        pins = allowed[package["name"]]
        pinned = [
            one
            for one in sources_of(package)
            if pins & {f"{kind}:{value}" for kind, value in one.get("hashes", {}).items()}
        ]
        if not pinned:
            raise Refused(
                f"--deps: no file of {package['name']} has a hash that {inputs.file.name} allows",
                "the package has changed since it was pinned, or comes from another index",
            )
        if wheels := [one for one in package.pop("wheels", ()) if one in pinned]:
            package["wheels"] = wheels
        if package.get("sdist") not in pinned:
            package.pop("sdist", None)


async def _resolve(
    spec: JobSpec, inputs: Inputs, platforms: Sequence[Platform], python: str
) -> list[Toml]:
    from sshlaunch.deps.uv import for_nodes, run_uv, run_uv_without_builds, without_passwords

    file, text = inputs.file, inputs.texts[inputs.file]
    if re.fullmatch(r"pylock(\..+)?\.toml", file.name):
        if spec.deps_arg:
            raise InputError(f"--deps-arg has no effect on {file.name}, whose choices are made")
    else:
        words = ["pip", "compile", file.name, *for_nodes(platforms, python)]
        if file.name == "uv.lock":
            projects.refuse_if_outdated(file, text)
            words = ["export", "--frozen"]
        words += ["--format", "pylock.toml", "--no-header", *spec.deps_arg]
        what = f"resolve {file.name} for Python {python}"
        run = run_uv if spec.deps_may_build else run_uv_without_builds
        text = await run(str(file.parent), words, what)
    lock = parse(file, without_passwords(text))
    packages = lock.get("packages", [])
    are_named = isinstance(packages, list) and all(
        isinstance(one, dict) and "name" in one for one in packages
    )
    if "lock-version" not in lock or not are_named:
        hint = "write it with `uv export -o pylock.toml`"
        raise InputError(f"--deps: {file} needs a lock-version and a list of named packages", hint)
    return list(json.loads(json.dumps(packages, default=str), object_hook=_without_times))


def _without_times(table: Toml) -> Toml:
    return {key: value for key, value in table.items() if key != "upload-time"}


def _without_local_projects(packages: list[Toml], file: Path) -> tuple[list[Toml], list[str]]:
    """Return the packages to install, with absolute paths, and the folders to import from."""
    folders = [str(file.parent)] * (file.name in ("uv.lock", "pyproject.toml"))
    for package in packages:
        for source in sources_of(package):
            if "path" in source:
                source["path"] = os.path.normpath(file.parent / source["path"])
    folders += [one["directory"]["path"] for one in packages if "directory" in one]
    return [one for one in packages if "directory" not in one], list(dict.fromkeys(folders))


def sources_of(package: Toml) -> list[Toml]:
    others = (package.get(kind) for kind in ("sdist", "archive", "vcs", "directory"))
    return [*package.get("wheels", ()), *filter(None, others)]
