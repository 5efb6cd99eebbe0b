"""The record of a synced copy. It is stored beside the copy, so the job never sees it.

The record lists each file that we put in the copy, with its size and mtime. A file that no longer
matches, or was never listed, is somebody else's work. The record's own mtime says when a job last
started in the copy, and is 0 if no job has.
"""

from __future__ import annotations

import hashlib
import json
import os
import stat

from . import disk
from .locations import COPIES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PUSHED = "pushed"  # used as the digest of a file that `push` has written


def digest_of(path: str) -> str:
    """Return a hash of the content, after l for a link, x for a program or f for a plain file.

    If the mode is not the usual one for that kind, it follows in octal, after a colon.
    """
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return digest_of_link(os.readlink(path))
    if not stat.S_ISREG(mode):
        return ""
    content = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            content.update(block)
    digest = ("x" if mode & stat.S_IXUSR else "f") + content.hexdigest()[:32]
    return digest if mode & 0o777 == mode_of(digest) else f"{digest}:{mode & 0o777:o}"


def mode_of(digest: str) -> int:
    return int(digest.partition(":")[2] or ("755" if digest[0] == "x" else "644"), 8)


def has_content(path: str, digest: str) -> bool:
    return digest_of(path).partition(":")[0] == digest.partition(":")[0]


def digest_of_link(target: str) -> str:
    return "l" + hashlib.sha256(os.fsencode(target)).hexdigest()[:32]


def own_file(copy: str, suffix: str) -> str:
    return os.path.join(os.path.dirname(copy), ".sshlaunch", os.path.basename(copy) + suffix)


def lock(copy: str, suffix: str, how: int) -> int | None:
    path = own_file(copy, suffix)
    return disk.lock_or_close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), how)


def copy_around(folder: str) -> str | None:
    """Return the synced copy that is `folder` or contains it, or None."""
    root = os.path.expanduser(COPIES)
    name = os.path.relpath(os.path.realpath(folder), os.path.realpath(root)).partition("/")[0]
    copy = os.path.join(root, name)
    is_copy = name not in (".", "..") and os.path.exists(own_file(copy, ".json"))
    return copy if is_copy else None


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def stamp(path: str) -> list[int]:
    info = os.lstat(path)
    return [info.st_size, info.st_mtime_ns]


def note_pushed(folder: str, names: list[str]) -> None:
    """Record files that `push` wrote in a synced copy, so that they do not count as job output."""
    copy = copy_around(folder) if names else None
    if copy:
        inside = os.path.relpath(os.path.realpath(folder), os.path.realpath(copy))
        stamps = {os.path.normpath(f"{inside}/{one}"): stamp(f"{folder}/{one}") for one in names}
        disk.append_json(own_file(copy, ".pushed"), stamps)


class CopyRecord:
    def __init__(self, copy: str) -> None:
        self.copy = copy
        self._path = own_file(copy, ".json")
        try:
            stored = disk.read_json(self._path)
            stored["files"].keys()
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            stored = {"files": {}}  # then no file counts as ours
        # Path -> [digest, size, mtime] of each version that may be there.
        self.files: dict[str, list[list[Any]]] = stored["files"]
        # Path -> digest of each file that the last sync skipped: a job's folder or link was there.
        self.blocked: dict[str, str] = stored.get("blocked", {})
        self.ignored: list[str] = stored.get("ignored", [])  # what the launcher left out
        self.folders: list[str] = stored.get("folders", [])  # empty folders that were sent
        # Path -> stamp of each file from `push`. A sync may replace these, but not remove them.
        self.pushed: dict[str, list[int]] = {}
        for stamps in disk.read_json_lines(own_file(copy, ".pushed")):
            self.pushed.update(stamps)

    def last_used(self) -> int:
        try:
            return os.stat(self._path).st_mtime_ns
        except FileNotFoundError:  # a folder that has lost its record may still hold outputs
            return int(os.path.isdir(self.copy))

    def note_use(self) -> None:
        os.utime(self._path)

    def save(self) -> None:
        stored = {"files": self.files, "blocked": self.blocked, "ignored": self.ignored}
        stored["folders"] = self.folders
        used = self.last_used()
        disk.write_json(self._path, {"format": 1, **stored})
        os.utime(self._path, ns=(used, used))

    def fingerprint(self) -> str:
        """Return a hash that changes when a sync changes the copy, but not when a job does."""
        digests = sorted((name, [one[0] for one in known]) for name, known in self.files.items())
        return hashlib.sha256(json.dumps(digests).encode()).hexdigest()

    def ours(self, name: str) -> str | None:
        """Return the file's digest if we put the file there and nobody has changed it."""
        path = os.path.join(self.copy, name)
        is_known = name in self.files or name in self.pushed
        if not (is_known and self.is_inside(name) and os.path.lexists(path)):
            return None
        now = stamp(path)
        if self.pushed.get(name) == now:
            return PUSHED
        if name not in self.files:
            return None
        known = [str(version[0]) for version in self.files[name] if version[1:] == now]
        if known or is_folder(path):
            return known[0] if known else None
        digest = digest_of(path)  # perhaps only the mtime has changed
        return digest if any(version[0] == digest for version in self.files[name]) else None

    def is_inside(self, name: str) -> bool:
        """Return False if a parent folder of the file is a symbolic link."""
        parent = os.path.join(os.path.realpath(self.copy), os.path.dirname(name)).rstrip("/")
        return os.path.realpath(parent) == parent
