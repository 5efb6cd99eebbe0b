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
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sshlaunch.files.disk import read_json, write_json
from sshlaunch.paths import state_path
from sshlaunch.spec.files.textfile import decode
from sshlaunch.spec.model import JobSpec
from sshlaunch.ssh.caller import caller
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import InputError, Refused
from sshlaunch.wire.folder import ENVIRONMENT, Platform

MOST_BYTES = 64 << 20
# For a project that accepts no Python of the nodes, in the order in which we like to bring them.
_PYTHONS = ("3.12", "3.13", "3.11", "3.14", "3.10", "3.9", "3.8")
_INCLUDED = re.compile(r"(?m)^\s*(?:-[rc]|--requirement|--constraint)[\s=]*([^\s#]+)")
_SOURCES = {"git", "url", "path", "directory", "editable", "virtual"}  # these have no version
_ANEW = re.compile(r"-[UP].*|--(upgrade|refresh).*")

Toml = dict[str, Any]


class Lock(NamedTuple):
    python: str  # such as 3.11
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
    file = Path(spec.deps or "")
    if file.name == "pyproject.toml" and file.with_name("uv.lock").exists():
        file = file.with_name("uv.lock")
    files = await in_thread(lambda: dict(_inputs(file)))
    python = spec.function.python if spec.function else _choose_python(file, files, platforms)
    settings = sorted(one for one in caller().env.items() if re.match("UV_|PIP_.*INDEX", one[0]))
    systems = sorted({(one["arch"], one["glibc"]) for one in platforms})
    key = _hash(
        [list(map(str, files)), [*files.values()], spec.deps_arg, settings, python, systems]
    )
    known = state_path("deps", f"input-{key}")
    with contextlib.suppress(OSError, ValueError):
        name, folders = read_json(known)
        if os.path.exists(state_path("deps", name)) and not any(
            map(_ANEW.fullmatch, spec.deps_arg)
        ):
            return _named(spec, name, folders)
    packages, folders = _without_local_projects(
        await _resolve(spec, file, files, platforms, python), file
    )
    name = ENVIRONMENT + _hash([python, packages])
    write_json(state_path("deps", name), [python, packages])
    write_json(known, [name, folders])
    return _named(spec, name, folders)


def index_options(spec: JobSpec) -> Iterator[str]:
    """Yield the URLs of indexes that a requirements file names, which may hold passwords."""
    with contextlib.suppress(InputError):
        for _, text in _inputs(Path(spec.deps)) if spec.deps else ():
            yield from re.findall(r"(?m)^\s*(?:-i|--(?:extra-)?index-url)[\s=]+(\S+@\S+)", text)


def _named(spec: JobSpec, name: str, folders: list[str]) -> JobSpec:
    paths = []
    for folder in folders:
        inside = os.path.relpath(os.path.realpath(folder), os.path.realpath(spec.origin.folder))
        if inside.split("/")[0] == ".." and spec.sync:
            raise Refused(
                f"--deps: the package in {folder} is outside the folder that --sync copies",
                "launch from a folder above both, or name a wheel of it",
            )
        paths.append(f"{inside}/src" if os.path.isdir(f"{folder}/src") else inside)
    return replace(spec, deps_name=name, import_paths=tuple(paths))


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _inputs(file: Path) -> Iterator[tuple[Path, str]]:
    """Yield the file, and those that change its meaning."""
    paths = [file, *map(file.with_name, ("pyproject.toml", "uv.toml", ".python-version"))]
    seen = set()
    for path in paths:
        if path in seen or not (path == file or path.is_file()):
            continue
        seen.add(path)
        try:
            if path.stat().st_size > MOST_BYTES:
                raise InputError(f"--deps: {path} is larger than {MOST_BYTES >> 20} MiB")
            text = decode(path.read_bytes())
        except OSError as error:
            raise InputError(f"--deps: {path}: {error.strerror}") from None
        paths += [Path(os.path.normpath(path.parent / one)) for one in _INCLUDED.findall(text)]
        yield path, text


def _parse(path: Path, text: str) -> Toml:
    import tomli

    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise InputError(f"--deps: {path}: {error}") from None


def _choose_python(file: Path, files: dict[Path, str], platforms: Sequence[Platform]) -> str:
    """Take what the project asks for, and within that what most nodes have."""
    if named := [one["named"] for one in platforms if one["named"]]:
        return named[0]
    if pinned := re.search(
        r"(?m)^[^#\d]*(3\.\d+)", files.get(file.with_name(".python-version"), "")
    ):
        return pinned[1]
    had = Counter(version for one in platforms for version in one["pythons"])
    choices = [*(version for version, _ in had.most_common()), *_PYTHONS]
    asked = re.search(r"""(?m)^requires-python *= *["'](.*?)["']""", files[file])
    if not asked:
        return choices[0]
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    with contextlib.suppress(InvalidSpecifier):
        for version in choices:
            if any(f"{version}.{patch}" in SpecifierSet(asked[1]) for patch in range(30)):
                return version
    raise InputError(f"--deps: {file}: no Python that we know fits {asked[1]}")


async def _resolve(
    spec: JobSpec, file: Path, files: dict[Path, str], platforms: Sequence[Platform], python: str
) -> list[Toml]:
    from sshlaunch.deps.uv import for_nodes, run_uv, without_passwords

    if re.fullmatch(r"pylock(\..+)?\.toml", file.name):
        if spec.deps_arg:
            raise InputError(f"--deps-arg has no effect on {file.name}, whose choices are made")
        text = files[file]
    else:
        words, hint = ["pip", "compile", file.name, *for_nodes(platforms, python)], None
        if file.name == "uv.lock":
            _refuse_if_outdated(file, files)
            words = ["export", "--frozen"]
        elif not spec.deps_may_build:
            words.append("--no-build")
            hint = (
                f"if a package must be built to learn its needs, allow that with --deps {file.name}"
            )
        words += ["--format", "pylock.toml", "--no-header", *spec.deps_arg]
        what = f"resolve {file.name} for Python {python}"
        text = await run_uv(str(file.parent), words, what, hint)
    packages = _parse(file, without_passwords(text)).get("packages", [])
    return list(json.loads(json.dumps(packages, default=str), object_hook=_without_times))


def _without_times(table: Toml) -> Toml:
    return {key: value for key, value in table.items() if key != "upload-time"}


def _refuse_if_outdated(file: Path, files: dict[Path, str]) -> None:
    """uv's own check would need the indexes with which the lock was made."""
    from packaging.requirements import Requirement
    from packaging.specifiers import SpecifierSet
    from packaging.utils import canonicalize_name

    path = file.with_name("pyproject.toml")
    project = _parse(path, files.get(path, "")).get("project", {})
    locked = {
        (one["name"], None if one.keys() & _SOURCES else SpecifierSet(one.get("specifier", "")))
        for package in _parse(file, files[file]).get("package", [])
        for one in package.get("metadata", {}).get("requires-dist", [])
    }
    for wanted in map(Requirement, project.get("dependencies", [])):
        name = canonicalize_name(wanted.name)
        if not locked & {(name, wanted.specifier), (name, None)}:
            raise InputError(
                f"--deps: {file} is older than {wanted} in {path.name}", "run `uv lock`"
            )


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
