"""Finds the folder that matches the launch folder. `exec` and `push` make it if it is missing."""

from __future__ import annotations

import os

from ..wire.errors import Refused

_made: list[str] = []  # the folders that this process has made, parents first


def find_workdir(candidates: list[str], to_make: list[str]) -> str:
    """Return the first candidate that exists, or else the first of `to_make` that can be made."""
    paths = [absolute(one) for one in candidates]
    for path in paths:
        if os.path.isdir(path):
            if not os.access(path, os.X_OK):
                raise Refused(
                    f"you have no permission to enter {path}",
                    "name another folder with --workdir",
                    about="closed folder",
                )
            return path
    for path in map(absolute, to_make):
        if _make(path):
            return path
    raise Refused(
        f"{paths[0]} does not exist" + ", and cannot be made" * bool(to_make),
        "copy this folder to the nodes with --sync, or name another with --workdir",
        about="missing folder",
    )


def has_made_any() -> bool:
    return bool(_made)


def remove_if_empty() -> None:
    """Remove the folders that we made, unless they have files or another process works there."""
    if not _made:
        return
    os.chdir("/")
    pids = os.listdir("/proc") if os.path.isdir("/proc") else []
    in_use = {_working_folder(pid) for pid in pids if pid.isdigit()}
    try:
        while _made and os.path.realpath(_made[-1]) not in in_use:
            os.rmdir(_made.pop())
    except OSError:
        return


def _working_folder(pid: str) -> str | None:
    try:
        return os.readlink(f"/proc/{pid}/cwd")
    except OSError:
        return None


def absolute(path: str) -> str:
    return os.path.normpath(os.path.join(os.path.expanduser("~"), os.path.expanduser(path)))


def _make(path: str) -> bool:
    if not (os.path.isdir(os.path.dirname(path)) or _make(os.path.dirname(path))):
        return False
    try:
        os.mkdir(path)
        _made.append(path)
    except OSError:
        return os.path.isdir(path)  # a host that shares the disk may have been quicker
    return True
