"""The list of the files that `pull` has written in one folder of the launcher.

A file that is not in it, or that no longer matches, is the user's own.
"""

from __future__ import annotations

import contextlib
import os
import stat
from typing import NamedTuple

from .disk import append_json, read_json_lines, write_json
from .reader import checksum


class Pulled(NamedTuple):
    size: int
    mtime: int
    ctime: int
    crc: int
    mtime_there: int
    series: str | None = None  # of the job that was pulled. The first format had none


class PulledFiles:
    def __init__(self, folder: str, path: str) -> None:
        self.rows: dict[str, Pulled] = {}
        self.save_error: OSError | None = None
        self._folder, self._path = folder, path
        self._unsaved: list[tuple[str, Pulled]] = []
        self._lines = 0

    def load(self) -> None:
        with contextlib.suppress(OSError):
            for rows in read_json_lines(self._path):
                with contextlib.suppress(ValueError, TypeError):
                    self.rows.update((name, Pulled(*row)) for name, row in rows)
                    self._lines += len(rows)

    def compact(self) -> None:
        if self._lines > 2 * len(self.rows) + 1000:
            with contextlib.suppress(OSError):
                write_json(self._path, list(self.rows.items()))

    def add(self, name: str, row: Pulled) -> None:
        self._unsaved.append((name, row))

    def save(self) -> None:
        if self._unsaved:
            try:
                append_json(self._path, self._unsaved)
            except OSError as error:
                self.save_error = error
            self._unsaved = []

    def is_unchanged(self, name: str, info: os.stat_result | None = None) -> bool:
        """Whether a pull wrote what is here, and it has not changed since."""
        row, path = self.rows.get(name), f"{self._folder}/{name}"
        if row is None:
            return False
        with contextlib.suppress(OSError):
            info = info or os.lstat(path)
            if info.st_size == row.size:
                if (row.mtime, row.ctime) == (info.st_mtime_ns, info.st_ctime_ns):
                    return True
                return stat.S_ISREG(info.st_mode) and self.is_start_of(name, path)
        return False

    def is_start_of(self, name: str, path: str) -> bool:
        """Whether the file at `path` begins with all that was pulled under this name."""
        with open(path, "rb") as file:
            return checksum(file.fileno(), 0, self.rows[name].size) == self.rows[name].crc
