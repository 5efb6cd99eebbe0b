"""Makes an editable install of the project lead to the job's snapshot, and not to the original.

Such an install is a .pth file with the source folder, or a module that finds each package by a map.
Every Python of a synced job runs this at its start, so it imports little.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterable, Iterator, Mapping

# The job folder, and then the paths at which a node may have the project itself, a line each.
VARIABLE = "_SSHLAUNCH_PROJECT"
FINDERS = ("__editable__", "_editable_impl_")


def in_snapshot(path: str, env: Mapping[str, str]) -> str | None:
    """Return the job's own version of a path of the project, if the snapshot has it."""
    folder, *origins = env[VARIABLE].split("\n")
    top, inside = os.path.normpath(path), ""
    while top not in (folder, os.path.dirname(top)):
        if _is_project(top, folder, origins):
            moved = os.path.normpath(os.path.join(folder, inside))
            return moved if os.path.exists(moved) or os.path.exists(moved + ".py") else None
        top, last = os.path.split(top)
        inside = os.path.join(last, inside)
    return None


def _is_project(top: str, folder: str, origins: list[str]) -> bool:
    """A clone of the same name counts, and so does another job's folder of the same project."""
    name = os.path.basename(top)
    if top in origins or os.path.realpath(top) in origins:
        return True
    if os.path.dirname(top) == os.path.dirname(folder):
        return name.startswith(_project(folder))
    is_package = any(
        os.path.exists(f"{top}/{one}") and os.path.exists(f"{folder}/{one}")
        for one in ("pyproject.toml", "setup.py")
    )
    return is_package and name == os.path.basename(origins[0])


def _project(folder: str) -> str:
    """A job folder's name is the project's name and hash, and then perhaps the job's id."""
    parts = os.path.basename(folder).split("-")
    has_job = parts[2:] and len(parts[-2]) == 8 and not parts[-2].strip("0123456789abcdef")
    return "-".join(parts[:-1] if has_job else parts)


def _listed(sites: Iterable[str], is_wanted: tuple[str, ...]) -> Iterator[tuple[str, list[str]]]:
    for site in filter(os.path.isdir, sites):
        for name in sorted(os.listdir(site)):
            if name.endswith(is_wanted) and (name.endswith(".pth") or name.startswith(FINDERS)):
                try:
                    with open(f"{site}/{name}", errors="surrogateescape") as file:
                        yield site, file.read().splitlines()
                except OSError:
                    continue


def moved_paths(sites: Iterable[str], env: Mapping[str, str]) -> dict[str, str]:
    """Map each folder of the project that a .pth file names to the job's own."""
    lines = (
        os.path.abspath(os.path.join(site, line.rstrip()))
        for site, lines in _listed(sites, (".pth",))
        for line in lines
        if line.strip() and not line.startswith(("#", "import ", "import\t"))
    )
    return {path: moved for path in lines if (moved := in_snapshot(path, env))}


def redirect(path: list[str]) -> None:
    """Change this interpreter's finders, and `path`, which is to be its sys.path."""
    if VARIABLE not in os.environ:
        return
    sites = [one for one in path if one.endswith(("site-packages", "dist-packages"))]
    for original, moved in moved_paths(sites, os.environ).items():
        if original in path:
            path[path.index(original)] = moved
        elif moved not in path:
            path.append(moved)
    modules = [module for name, module in sys.modules.items() if name.startswith(FINDERS)]
    maps = [getattr(one, "MAPPING", {}) for one in modules]  # setuptools
    maps += [getattr(getattr(one, "F", None), "_redirections", {}) for one in modules]  # editables
    for packages in maps:
        for name, original in packages.items():
            packages[name] = in_snapshot(original, os.environ) or original


def python_path(python: str, env: Mapping[str, str]) -> list[str]:
    """For a Python that runs without the hook: what to add to its PYTHONPATH instead."""
    import glob
    import re

    prefixes = (os.path.dirname(os.path.dirname(python)), os.path.expanduser("~/.local"))
    patterns = (glob.escape(prefix) + "/lib/python*/*-packages" for prefix in prefixes)
    sites = [site for pattern in patterns for site in glob.glob(pattern)]
    found = list(moved_paths(sites, env).values())
    for _, lines in _listed(sites, (".py",)):
        for original in re.findall(r"'\w+'[:,] '(/[^']+?)(?:/__init__.py)?'", "\n".join(lines)):
            if moved := in_snapshot(original, env):
                found.append(os.path.dirname(moved))
    return list(dict.fromkeys(found))
