"""The node's part in `pull`: which files of a job's folder are the job's own work."""

from __future__ import annotations

import glob
import itertools
import os
import stat
import time
from typing import Iterator

from ...files.tree import PAGE, walk
from ...wire.copy import Entry, Listed, ListFiles, Problem
from .sync import sent_files

CLOCK_SLACK = 0.05  # files get their times from a coarse clock


class Outputs:
    def __init__(self, request: ListFiles) -> None:
        self._folder, self._marker = request.folder, request.marker
        self._since = time.time() - request.age - CLOCK_SLACK
        self._sent = sent_files(self._folder)
        self._only_new = self._sent is None and not request.paths
        self._found: list[str] = []
        self._older = 0
        self._problems: list[Problem] = []
        self._entries = self._walk(request.paths or ["."])

    def next_page(self) -> Listed:
        entries = list(itertools.islice(self._entries, PAGE))
        problems, self._problems[:] = self._problems[:], []
        return {
            "entries": entries,
            "found": self._found,
            "older": self._older,
            "problems": problems,
        }

    def _walk(self, paths: list[str]) -> Iterator[Entry]:
        for path in paths:
            whole = os.path.join(self._folder, path)
            pattern = os.path.join(glob.escape(self._folder), path)
            for match in [whole] if os.path.exists(whole) else sorted(glob.glob(pattern)):
                name = os.path.relpath(match, self._folder)
                if not os.path.exists(match):
                    continue
                if path not in self._found:
                    self._found.append(path)
                for entry in walk(
                    match, "" if name == "." else name, self._problems, self._is_work
                ):
                    if not entry.is_folder or self._is_new_and_empty(entry.name):
                        yield entry

    def _is_work(self, name: str, info: os.stat_result) -> bool:
        if stat.S_ISDIR(info.st_mode):
            is_target = os.path.lexists(f"{self._folder}/{name}/{self._marker}")
            return not is_target and os.path.basename(name) != "__pycache__"
        if self._only_new and info.st_ctime < self._since:
            self._older += 1
            return False
        return not self._sent or name not in self._sent

    def _is_new_and_empty(self, name: str) -> bool:
        """Only an empty folder needs an entry. Other folders are created with their files."""
        path = f"{self._folder}/{name}"
        try:
            return os.stat(path).st_ctime >= self._since and not os.listdir(path)
        except OSError:
            return False
