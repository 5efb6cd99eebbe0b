"""The folder that `pull` writes into, and the rule of what may be replaced there.

A list in the state folder has a line for each file that a pull wrote. A file that is not in it,
or that no longer matches, is the user's own.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import Literal

from sshlaunch.files.disk import (
    append_json,
    read_json_lines,
    write_json,
)
from sshlaunch.files.reader import checksum
from sshlaunch.paths import pulled_path
from sshlaunch.wire.copy import Entry
from sshlaunch.wire.errors import InputError

Stamp = tuple[int, int, int]
Verdict = Literal["same", "compare", "write", "conflict"]


class Target:
    def __init__(self, folder: str, overwrite: bool) -> None:
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"--to {folder}: {why}") from None
        self.folder = os.path.realpath(folder)
        self.save_error: OSError | None = None
        self._overwrite = overwrite
        self._file = pulled_path(self.folder)
        # By name: the local file's stamp, its CRC-32, and its mtime on the node.
        self._pulled: dict[str, list[int]] = {}
        self._unsaved: list[tuple[str, tuple[int, ...]]] = []
        self._seen: dict[str, Stamp] = {}  # each file's stamp when `judge` saw it
        self._folders: dict[str, str | None] = {"": None}
        self._new_folders: set[str] = set()

    def load(self) -> None:
        lines = 0
        with contextlib.suppress(OSError):
            for rows in read_json_lines(self._file):
                with contextlib.suppress(ValueError, TypeError):
                    self._pulled.update((name, row) for name, row in rows if len(row) == 5)
                    lines += len(rows)
        if lines > 2 * len(self._pulled) + 1000:
            with contextlib.suppress(OSError):
                write_json(self._file, list(self._pulled.items()))

    def make_folder(self, name: str) -> str | None:
        """Make the folder and its parents, or return what is in the way. Follow no link."""
        if name not in self._folders:
            obstacle = self.make_folder(os.path.dirname(name))
            path = f"{self.folder}/{name}"
            if obstacle is None and not os.path.lexists(path):
                os.makedirs(path, exist_ok=True)
                self._new_folders.add(name)
            if obstacle is None and not stat.S_ISDIR(mode := os.lstat(path).st_mode):
                kind = "a link, which pull does not follow" if stat.S_ISLNK(mode) else "no folder"
                obstacle = f"{name} here is {kind}"
            self._folders[name] = obstacle
        return self._folders[name]

    def judge(self, name: str, entry: Entry, differs: bool = False) -> tuple[Verdict, str]:
        """Return a verdict, and a conflict's reason. `differs` means that the contents differ."""
        folder = name if entry.is_folder else name.rpartition("/")[0]
        if obstacle := self.make_folder(folder):
            return "conflict", obstacle
        if entry.is_folder:
            return "same", ""
        if folder in self._new_folders:
            return "write", ""
        path = f"{self.folder}/{name}"
        try:
            info = os.lstat(path)
        except FileNotFoundError:
            return "write", ""
        self._seen[name] = _stamp(info)
        if stat.S_ISDIR(info.st_mode):
            return "conflict", "a folder of that name is here"
        if stat.S_ISLNK(info.st_mode) and os.readlink(path) == entry.link:
            return "same", ""
        is_ours = self._is_ours(name, info)
        if entry.is_file and stat.S_ISREG(info.st_mode) and info.st_size == entry.size:
            if is_ours and self._pulled[name][4] == entry.mtime:
                return "same", ""
            if not differs:
                return "compare", ""
        if is_ours or self._overwrite:
            return "write", ""
        if name in self._pulled:
            return "conflict", "changed here since it was pulled"
        return "conflict", "another file of that name is here"

    def is_pulled(self, name: str) -> bool:
        """Whether an earlier pull wrote what is here, and it has not changed since."""
        with contextlib.suppress(OSError):
            return name in self._pulled and self._is_ours(name, os.lstat(f"{self.folder}/{name}"))
        return False

    def is_as_judged(self, name: str) -> bool:
        try:
            return _stamp(os.lstat(f"{self.folder}/{name}")) == self._seen.get(name)
        except FileNotFoundError:
            return True

    def note_written(
        self, name: str, crc: int, mtime: int, info: os.stat_result | None = None
    ) -> None:
        stamp = _stamp(info or os.lstat(f"{self.folder}/{name}"))
        self._unsaved.append((name, (*stamp, crc, mtime)))

    def save(self) -> None:
        if self._unsaved:
            try:
                append_json(self._file, self._unsaved)
            except OSError as error:
                self.save_error = error
            self._unsaved = []

    def _is_ours(self, name: str, info: os.stat_result) -> bool:
        row = self._pulled.get(name)
        if row is None or row[0] != info.st_size:
            return False
        if tuple(row[:3]) == _stamp(info):
            return True
        with contextlib.suppress(OSError):  # only its times may have changed
            if stat.S_ISREG(info.st_mode):
                with open(f"{self.folder}/{name}", "rb") as file:
                    return checksum(file.fileno(), 0, info.st_size) == row[3]
        return False


def _stamp(info: os.stat_result) -> Stamp:
    return info.st_size, info.st_mtime_ns, info.st_ctime_ns
