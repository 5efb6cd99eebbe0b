"""The local projects of a --deps file. They are imported from the job's folder, not installed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sshlaunch.deps.inputs import Toml, parse, read_text
from sshlaunch.wire.errors import InputError

_LOCAL = ("editable", "virtual", "directory")
_WITHOUT_VERSION = {"git", "url", "path", *_LOCAL}
# Where build backends are told the folder that holds the packages. A step "*" takes each item.
_ROOT_SETTINGS = (
    ("setuptools", "package-dir", ""),
    ("setuptools", "packages", "find", "where", "*"),
    ("uv", "build-backend", "module-root"),
    ("maturin", "python-source"),
    ("pdm", "build", "package-dir"),
    ("poetry", "packages", "*", "from"),
)
_PACKAGE_SETTING = ("hatch", "build", "targets", "wheel", "packages", "*")


def import_roots(folder: str) -> list[str]:
    """Return what an editable install of the project would put on the path."""
    settings = _settings(Path(folder))
    tools = settings.get("tool", {})
    roots = [root for steps in _ROOT_SETTINGS for root in _at(tools, steps)]
    roots += map(os.path.dirname, _at(tools, _PACKAGE_SETTING))
    if not roots:
        source = Path(folder, "src")
        name = re.sub(r"[-.]", "_", settings.get("project", {}).get("name", "")).lower()
        is_flat = (source / "__init__.py").exists() or not any(source.rglob("*.py"))
        is_beside = name and Path(folder, name, "__init__.py").exists()
        roots = ["."] if is_flat else [".", "src"] if is_beside else ["src"]
    return [os.path.normpath(os.path.join(folder, root)) for root in dict.fromkeys(roots)]


def refuse_if_outdated(file: Path, text: str) -> None:
    """Compare uv.lock with its projects. uv's own check needs the indexes that made the lock."""
    from packaging.requirements import InvalidRequirement, Requirement
    from packaging.specifiers import SpecifierSet
    from packaging.utils import canonicalize_name

    def is_locked(wanted: Requirement, one: Toml) -> bool:
        has_version = one.keys() & _WITHOUT_VERSION or wanted.specifier == SpecifierSet(
            one.get("specifier", "")
        )
        has_extras = {*map(canonicalize_name, wanted.extras)} <= {*one.get("extras", ())}
        return bool(one["name"] == canonicalize_name(wanted.name) and has_version and has_extras)

    for package in parse(file, text).get("package", []):
        for folder in (one for kind in _LOCAL for one in _at(package, ("source", kind))):
            for line, locked in _needs(_settings(file.parent / folder), package):
                where = os.path.normpath(f"{folder}/pyproject.toml")
                try:
                    wanted = Requirement(line)
                except InvalidRequirement:
                    raise InputError(f"--deps: {where}: {line!r} is no requirement") from None
                if not any(is_locked(wanted, one) for one in locked):
                    raise InputError(
                        f"--deps: {file} is older than {line} in {where}", "run `uv lock`"
                    )


def _needs(settings: Toml, package: Toml) -> Iterator[tuple[str, list[Toml]]]:
    """Yield each requirement of a project, with the entries of the lock that should have it."""
    from packaging.utils import canonicalize_name

    project, metadata = settings.get("project", {}), package.get("metadata", {})
    for extra, lines in {
        "": project.get("dependencies", []),
        **project.get("optional-dependencies", {}),
    }.items():
        locked = [
            one
            for one in metadata.get("requires-dist", [])
            if canonicalize_name(extra)
            in (re.findall(r"extra == '(.*?)'", one.get("marker", "")) or [""])
        ]
        yield from ((line, locked) for line in lines)
    for group, lines in settings.get("dependency-groups", {}).items():
        locked = metadata.get("requires-dev", {}).get(canonicalize_name(group), [])
        yield from ((line, locked) for line in lines if isinstance(line, str))


def _settings(folder: Path) -> Toml:
    path = folder / "pyproject.toml"
    return parse(path, read_text(path)) if path.is_file() else {}


def _at(value: Any, steps: tuple[str, ...]) -> list[str]:
    if not steps:
        return [value] if isinstance(value, str) else []
    if isinstance(value, list):
        return [found for one in value if steps[0] == "*" for found in _at(one, steps[1:])]
    return _at(value.get(steps[0]), steps[1:]) if isinstance(value, dict) else []
