"""Rescues what a job has saved into its container, where files are lost when the job ends.

That happens when a config file names a folder that was not mounted. An ordinary user usually may
not write there, but root may, and the job would then succeed and lose its checkpoints.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import time
from typing import Iterator

CLOCK_REALTIME_COARSE = 5  # the clock that the times of files come from
SYSTEM = r"/(usr/(?!src(/|$)).*|var/(cache|lib|log|run|spool|tmp)|etc|run|tmp|s?bin|lib\w*)$"
NOT_OUTPUTS = r"\.|(__pycache__|(site|dist)-packages|node_modules|conda-meta|core(\.\d+)?)$"


class UnsavedFiles:
    def __init__(self, pid: int) -> None:
        """`pid` is a process in the container. Files that exist now belong to the image."""
        self._root = f"/proc/{pid}/root"
        self._since = time.clock_gettime_ns(CLOCK_REALTIME_COARSE)
        self._mounts: set[str] = set()
        with contextlib.suppress(OSError), open(f"/proc/{pid}/mountinfo", "rb") as file:
            self._mounts = {_unescape(line.split()[4]) for line in file}

    def find(self, folder: str = "/") -> Iterator[str]:
        """Yield the files that the job has written. Skip mounts: a network mount may hang."""
        try:
            entries = sorted(os.scandir(self._root + folder), key=lambda entry: entry.name)
        except OSError:
            return
        if any(entry.name in ("conda-meta", "pyvenv.cfg") for entry in entries):
            return  # a Python environment
        for entry in entries:
            path = os.path.join(folder, entry.name)
            if path in self._mounts or re.match(NOT_OUTPUTS, entry.name) or re.match(SYSTEM, path):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from self.find(path)
            elif entry.is_file(follow_symlinks=False):
                info = entry.stat()
                if info.st_size and info.st_ctime_ns >= self._since:
                    yield path

    def rescue(self, paths: list[str], folder: str) -> None:
        """Copy the files into `folder`, under their whole paths. Raises OSError."""
        for path in paths:
            os.makedirs(os.path.dirname(folder + path), exist_ok=True)
            shutil.copy2(self._root + path, folder + path + ".part")
            os.replace(folder + path + ".part", folder + path)


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), field))
