"""Reads the file of --deps, and what it says beside the packages: a Python, hashes and logins."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from sshlaunch.spec.files.textfile import decode
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.secrets import is_secret
from sshlaunch.ssh.caller import caller
from sshlaunch.wire.errors import InputError
from sshlaunch.wire.folder import Platform

MOST_BYTES = 64 << 20
# For a project that accepts no Python of the nodes, in the order in which we like to bring them.
_PYTHONS = ("3.12", "3.13", "3.11", "3.14", "3.10", "3.9", "3.8")
_PATCHES = range(30)
_INCLUDED = re.compile(r"(?m)^\s*(?:-[rc]|--requirement|--constraint)[\s=]*([^\s#]+)")
_VARIABLE = re.compile(r"\$\{(\w+)\}")

Toml = dict[str, Any]


def read_text(path: Path) -> str:
    hint = "to launch without an environment, give --deps none"
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"--deps: {path} is larger than {MOST_BYTES >> 20} MiB")
        return decode(path.read_bytes())
    except OSError as error:
        raise InputError(f"--deps: {path}: {error.strerror}", hint) from None


def parse(path: Path, text: str) -> Toml:
    import tomli

    try:
        return tomli.loads(text)
    except tomli.TOMLDecodeError as error:
        raise InputError(f"--deps: {path}: {error}") from None


class Inputs:
    """The file, and those that change its meaning."""

    def __init__(self, spec: JobSpec) -> None:
        file = Path(spec.deps or "")
        if file.name == "pyproject.toml" and file.with_name("uv.lock").exists():
            file = file.with_name("uv.lock")
        self.file, self.texts = file, dict[Path, str]()
        beside = ("pyproject.toml", "uv.toml", ".python-version")
        paths = [file, *map(file.with_name, beside), Path(spec.origin.folder, ".python-version")]
        for path in paths:
            if path not in self.texts and (path == file or path.is_file()):
                self.texts[path] = read_text(path)
                included = _INCLUDED.findall(self.texts[path])
                paths += [Path(os.path.normpath(path.parent / one)) for one in included]

    def variables(self) -> dict[str, str]:
        """Return the user's variables that uv will put into the files."""
        names = {name for line in self._lines() for name in _VARIABLE.findall(line)}
        return {name: caller().env[name] for name in sorted(names & caller().env.keys())}

    def secret_variables(self) -> list[str]:
        return [name for name, value in self.variables().items() if is_secret(name, value)]

    def logins(self) -> Iterator[tuple[str, bool]]:
        """Yield each URL that has a login in it, and whether it is that of an index."""
        values = self.variables()
        for line in self._lines():
            line = _VARIABLE.sub(lambda found: values.get(found[1], found[0]), line)
            for url in re.findall(r"""https?://[^/\s@]+@[^\s"']+""", line):
                yield url, bool(re.match(r"\s*(-i|--(extra-)?index-url)", line))

    def hashes(self) -> dict[str, set[str]]:
        """Return what --hash allows for each package."""
        allowed: dict[str, set[str]] = {}
        for line in self._lines():
            pins = re.findall(r"--hash[= ]+(\w+:\w+)", line)
            if pins and (name := re.match(r"\s*([\w.-]+)", line)):
                key = re.sub(r"[-_.]+", "-", name[1]).lower()
                allowed.setdefault(key, set()).update(map(str.lower, pins))
        return allowed

    def _lines(self) -> Iterator[str]:
        for text in (text for path, text in self.texts.items() if path.suffix != ".lock"):
            for line in re.sub(r"\\\r?\n", " ", text).splitlines():
                yield re.sub(r"(^|\s)#.*", "", line)

    def choose_python(self, platforms: Sequence[Platform]) -> str:
        """Take what the project asks for, and within that what most nodes have."""
        had = [one["pythons"] for one in platforms]
        wishes = (text for path, text in self.texts.items() if path.name == ".python-version")
        pinned = re.findall(r"(?m)^[^#\d]*(3\.\d+)", "\n".join(wishes))
        named = [one["named"] for one in platforms if one["named"]]
        common = Counter(version for one in had for version in one if version.count(".") == 1)
        minors = named[:1] or pinned[:1] or [*(one for one, _ in common.most_common()), *_PYTHONS]
        asked = re.search(r"""(?m)^requires-python *= *["'](.*?)["']""", self.texts[self.file])
        if not asked:
            return minors[0]
        if version := _first_that_fits(asked[1], minors, had, can_bring=not named):
            return version
        source = "--python" if named else ".python-version" if pinned else "any that we know"
        raise InputError(f"--deps: {self.file} needs Python {asked[1]}, which is not {source}")


def _first_that_fits(
    asked: str, minors: list[str], had: list[dict[str, str]], *, can_bring: bool
) -> str | None:
    """Return a version such as 3.11, or 3.11.5 if some node's own 3.11 does not fit."""
    from packaging.specifiers import InvalidSpecifier, SpecifierSet

    try:
        wanted = SpecifierSet(asked)
    except InvalidSpecifier:
        raise InputError(f"--deps: requires-python = {asked!r} is no range of versions") from None
    for minor in minors:
        brought = f"{minor}.{_PATCHES[-1]}"  # uv fetches the newest
        if all(one.get(minor, brought) in wanted for one in had):
            return minor
    exact = [version for one in had for version in one.values()]
    exact += [f"{minor}.{patch}" for minor in minors for patch in _PATCHES if can_bring]
    return next((one for one in exact if one.rpartition(".")[0] in minors and one in wanted), None)
