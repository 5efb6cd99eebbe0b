"""Where on a node a path of the launcher may be."""

from __future__ import annotations

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple

from sshlaunch.files.locations import STAND_INS
from sshlaunch.spec.model import Host, JobSpec

# For a launch folder outside the home, on a node where the user may not make that path.


def relative(path: str, folder: str) -> str | None:
    inside = PurePosixPath(path).is_relative_to(folder)
    return str(PurePosixPath(path).relative_to(folder)) if inside else None


def python_paths(spec: JobSpec, python: str) -> list[str]:
    """Return the paths where a node may have this Python.

    Only symlinks to folders are resolved. A venv's `python` is a symlink too, but must stay one.
    """
    real = os.path.join(os.path.realpath(os.path.dirname(python)), os.path.basename(python))
    return [one for path in dict.fromkeys([python, real]) for one in _here_or_at_home(spec, path)]


def workdirs(spec: JobSpec, host: Host, copy: str | None = None) -> list[str]:
    """Return the folders in which the host may run the job, best first."""
    named = host.workdir or spec.workdir or "."
    if named.startswith("~"):
        return [named]
    path = os.path.normpath(os.path.join(copy or spec.origin.folder, named))
    if copy:
        return [path]
    # The launch folder may be reached through a link that only the launcher has.
    real = os.path.normpath(os.path.join(os.path.realpath(spec.origin.folder), named))
    locations = [location for one in (path, real) for location in _here_or_at_home(spec, one)]
    return list(dict.fromkeys([*locations, *folders_to_make(spec, host)]))


def folders_to_make(spec: JobSpec, host: Host) -> list[str]:
    """Return the folders that `exec` and `push` try to make where the launch folder is missing."""
    if host.workdir or spec.workdir:
        return []
    path, *at_home = _here_or_at_home(spec, spec.origin.folder)
    return at_home or [path, STAND_INS + path]


class SharedRoot(NamedTuple):
    path: str | None  # None for the job folder, or else the workdir
    patterns: tuple[str, ...]  # none stands for all that is there


def has_job_folder(spec: JobSpec) -> bool:
    return spec.sync or bool(spec.continues and spec.continues.folder)


def shares_all(spec: JobSpec) -> bool:
    """Nodes that each train a model of their own must not resume from each other's."""
    return has_job_folder(spec) and not (spec.share or spec.independent)


def shared_roots(spec: JobSpec) -> list[SharedRoot]:
    """Return the folders whose files the nodes exchange before a start."""
    if shares_all(spec):
        return [SharedRoot(None, ())]
    roots: dict[str | None, list[str]] = {}
    for given in (one for one in spec.share if one != "none"):
        path = os.path.normpath(given)
        if spec.sync and (inside := relative(path, spec.origin.folder)):
            path = os.path.relpath(inside, spec.workdir or ".")
        path = _here_or_at_home(spec, path)[-1]
        if path[0] not in "/~" and (has_job_folder(spec) or not path.startswith("..")):
            roots.setdefault(None, []).append(path)
        else:
            root = os.path.dirname(re.split(r"[*?[]", path)[0])
            roots.setdefault(root, []).append(os.path.relpath(path, root))
    return [SharedRoot(root, tuple(patterns)) for root, patterns in roots.items()]


def project_paths(spec: JobSpec) -> list[str]:
    """Return the paths at which a node may have the launch folder itself."""
    forms = (spec.origin.folder, os.path.realpath(spec.origin.folder))
    return list(dict.fromkeys(path for one in forms for path in _here_or_at_home(spec, one)))


def _here_or_at_home(spec: JobSpec, path: str) -> list[str]:
    """A node's home may have another path than the launcher's."""
    inside = relative(path, spec.origin.home)
    return [path] if inside is None else [path, f"~/{inside}"]
