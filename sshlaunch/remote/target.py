"""The folder that `pull` writes into, and the rule of what may be replaced there."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from typing import Literal

from sshlaunch.files.disk import lock_or_close, make_private
from sshlaunch.files.pulled import Pulled, PulledFiles
from sshlaunch.paths import pulled_path
from sshlaunch.wire.copy import UNFINISHED, Entry
from sshlaunch.wire.errors import InputError

Stamp = tuple[int, int, int]
Verdict = Literal["same", "compare", "write", "conflict"]


class Target:
    def __init__(self, folder: str, overwrite: bool, series: str) -> None:
        """A pull replaces only what was pulled from the same `series` of jobs."""
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            why = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise InputError(f"--to {folder}: {why}") from None
        self.folder = os.path.realpath(folder)
        self.pulled = PulledFiles(self.folder, pulled_path(self.folder))
        self.only_longer: set[str] = set()  # files that are open there, and may be half rewritten
        self._overwrite, self._series = overwrite, series
        self._lock: int | None = None
        self._seen: dict[str, Stamp] = {}  # each file's stamp when `judge` saw it
        self._folders: dict[str, str | None] = {"": None}
        self._new_folders: set[str] = set()

    def try_lock(self) -> bool:
        """Take turns with other pulls into this folder. With no place for a lock, just go on."""
        path = pulled_path(self.folder) + ".lock"
        with contextlib.suppress(OSError):
            make_private(os.path.dirname(path))
            fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
            self._lock = lock_or_close(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return self._lock is not None
        return True

    def load(self) -> None:
        self.pulled.load()
        self.pulled.compact()

    def close(self) -> None:
        self.pulled.save()
        if self._lock is not None:
            os.close(self._lock)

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
        path = f"{self.folder}/{name}"
        if obstacle := self.make_folder(folder):
            return ("same", "") if _is_the_very_file(path, entry) else ("conflict", obstacle)
        if entry.is_folder:
            return "same", ""
        if folder in self._new_folders:
            return "write", ""
        try:
            info = os.lstat(path)
        except FileNotFoundError:
            return "write", ""
        self._seen[name] = _stamp(info)
        if stat.S_ISDIR(info.st_mode):
            return "conflict", "a folder of that name is here"
        if stat.S_ISLNK(info.st_mode) and os.readlink(path) == entry.link:
            return "same", ""
        is_pulled, row = self.pulled.is_unchanged(name, info), self.pulled.rows.get(name)
        is_ours = is_pulled and row and row.series in (None, self._series)
        if entry.is_file and stat.S_ISREG(info.st_mode) and info.st_size == entry.size:
            if is_ours and row and row.mtime_there == entry.mtime:
                return "same", ""
            if not differs:
                return "compare", ""
        if is_ours or self._overwrite:
            return "write", ""
        if is_pulled:
            return "conflict", "the file of that name is from a pull of another job"
        if row:
            return "conflict", "changed here since it was pulled"
        return "conflict", "another file of that name is here"

    def objection(self, name: str, draft: str) -> str | None:
        """Return why a file that has arrived may not take its name."""
        try:
            info = os.lstat(f"{self.folder}/{name}")
        except FileNotFoundError:
            return None
        if _stamp(info) != self._seen.get(name):
            return "it was changed here while the copy ran"
        is_doubtful = name in self.only_longer and name in self.pulled.rows and not self._overwrite
        return UNFINISHED if is_doubtful and not self.pulled.is_start_of(name, draft) else None

    def note_written(
        self, name: str, crc: int, mtime: int, info: os.stat_result | None = None
    ) -> None:
        stamp = _stamp(info or os.lstat(f"{self.folder}/{name}"))
        self.pulled.add(name, Pulled(*stamp, crc, mtime, self._series))


def _stamp(info: os.stat_result) -> Stamp:
    return info.st_size, info.st_mtime_ns, info.st_ctime_ns


def _is_the_very_file(path: str, entry: Entry) -> bool:
    """A link here may lead to the same shared disk as the job's link does."""
    with contextlib.suppress(OSError):
        info = os.lstat(path)
        is_alike = not entry.is_file or (info.st_size, info.st_mtime_ns) == entry[2:4]
        return is_alike and info.st_ino == entry.inode
    return False
