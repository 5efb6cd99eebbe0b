"""The record of the code in a job folder. Whatever else is there is an output.

It lists each file that we have put in the folder, with its size and mtime. A file that no longer
matches, or was never listed, is a job's work. The record's own mtime says when a job last started
there as in the project's folder, and is 0 if none has.
"""

from __future__ import annotations

import contextlib
import os

from ...files import disk
from ...files.digests import digest_of
from .place import JobFolder, folder_around
from .store import Store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

    from ...wire.folder import Code, Kind

PUSHED = "pushed"  # used as the digest of a file that `push` has written


def is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def is_environment(path: str) -> bool:
    """A virtual environment belongs to its node. It is not exchanged, and holds no job there."""
    return os.path.exists(f"{path}/pyvenv.cfg")


def stamp(path: str) -> list[int]:
    info = os.lstat(path)
    return [info.st_size, info.st_mtime_ns]


def note_pushed(path: str, names: list[str]) -> None:
    """Record files that `push` wrote below `path`, so that they do not count as outputs."""
    folder = folder_around(path) if names else None
    if folder:
        inside = folder.inside(path)
        stamps = {os.path.normpath(f"{inside}/{one}"): stamp(f"{path}/{one}") for one in names}
        disk.append_json(folder.file(".pushed"), stamps)


class CodeRecord:
    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        try:
            stored = disk.read_json(folder.file(".json"))
            stored["files"].keys()
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
            stored = {"files": {}}  # then no file counts as ours
        # Path -> [digest, size, mtime] of each version that may be there.
        self.files: dict[str, list[list[Any]]] = stored["files"]
        self.kind: Kind | None = stored.get("kind")  # None in format 1
        self.brought_by: str = stored.get("brought_by", "")
        self.is_stored: bool = stored.get("is_stored", False)  # the store has this code too
        self.is_half_updated: bool = stored.get("is_half_updated", False)
        # While the code is only in the store: its version there, and the files that are not to be
        # put back, since a job has changed or removed them.
        self.packed_as: str | None = stored.get("packed_as")
        self.not_packed: list[str] = stored.get("not_packed", [])
        self.code: Code = (
            stored.get("code")
            or (self.packed_as and Store(folder.root).read_version(self.packed_as))
            or _code_in_format_1(stored)
        )
        # Path -> stamp of each file from `push`. A sync may replace these, but not remove them.
        self.pushed: dict[str, list[int]] = {}
        self.read_pushed()

    def read_pushed(self) -> None:
        for stamps in disk.read_json_lines(self.folder.file(".pushed")):
            self.pushed.update(stamps)

    def last_used(self) -> int:
        try:
            return os.stat(self.folder.file(".json")).st_mtime_ns
        except FileNotFoundError:  # a folder that has lost its record may still hold outputs
            return int(os.path.isdir(self.folder.path))

    def save(self) -> None:
        fields = ("files", "kind", "brought_by", "is_stored", "packed_as", "not_packed")
        stored = {"format": 2, **{name: getattr(self, name) for name in fields}}
        stored["is_half_updated"] = self.is_half_updated
        used = self.last_used()
        disk.write_json(
            self.folder.file(".json"), {**stored, "code": None if self.packed_as else self.code}
        )
        os.utime(self.folder.file(".json"), ns=(used, used))

    def ours(self, name: str) -> str | None:
        """Return the file's digest if we put the file there and nobody has changed it."""
        path = os.path.join(self.folder.path, name)
        is_known = name in self.files or name in self.pushed
        is_there = is_known and self.is_inside(name) and os.path.lexists(path)
        return self._digest_if_ours(name, stamp(path)) if is_there else None

    def is_inside(self, name: str) -> bool:
        """Return False if a parent folder of the file is a symbolic link."""
        top = os.path.realpath(self.folder.path)
        parent = os.path.join(top, os.path.dirname(name)).rstrip("/")
        return os.path.realpath(parent) == parent

    def outputs(self, with_environments: bool = True) -> Iterator[tuple[str, list[int]]]:
        """Yield each output's name and stamp. A running job may remove files meanwhile."""
        prefixes = [""]
        for prefix in prefixes:
            entries: list[os.DirEntry[str]] = []
            with contextlib.suppress(OSError):
                entries = list(os.scandir(f"{self.folder.path}/{prefix}"))
            for entry in entries:
                if entry.name == "__pycache__" or entry.name.startswith(disk.OURS):
                    continue
                with contextlib.suppress(OSError):
                    if entry.is_dir(follow_symlinks=False):
                        if with_environments or not is_environment(entry.path):
                            prefixes.append(f"{prefix}{entry.name}/")
                    elif not self._digest_if_ours(prefix + entry.name, now := stamp(entry.path)):
                        yield prefix + entry.name, now

    def has_outputs(self) -> bool:
        return any(self.outputs())

    def _digest_if_ours(self, name: str, now: list[int]) -> str | None:
        versions = self.files.get(name, [])
        for digest, *known in versions:
            if known == now:
                return str(digest)
        if self.pushed.get(name) == now:
            return PUSHED
        if not any(version[1] == now[0] for version in versions):
            return None
        digest = digest_of(f"{self.folder.path}/{name}")  # perhaps only the mtime has changed
        return digest if any(version[0] == digest for version in versions) else None


def _code_in_format_1(stored: dict[str, Any]) -> Code:
    sent = {name: versions[-1][0] for name, versions in stored["files"].items() if versions}
    return {
        "files": {**sent, **stored.get("blocked", {})},
        "links": {},
        "folders": dict.fromkeys(stored.get("folders", []), 0o755),
        "ignored": stored.get("ignored", []),
        "origins": [],
    }
