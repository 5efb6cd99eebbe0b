"""Which files are open for writing on this node. Half of such a file may be all that is there."""

from __future__ import annotations

import contextlib
import os
import stat

from ...files.tree import may_grow


class OpenFiles:
    """This sees the user's own processes. Make it after looking at the files, never before."""

    def __init__(self) -> None:
        self._is_stream: dict[tuple[int, int], bool] = {}  # by device and inode
        for pid in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
            with contextlib.suppress(OSError):
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    with contextlib.suppress(OSError):
                        self._note(pid, fd)
        self.inodes = {inode for _, inode in self._is_stream}

    def is_growing(self, name: str, info: os.stat_result) -> bool | None:
        """True for a log, False for any other file that is being written, and else None."""
        is_stream = self._is_stream.get((info.st_dev, info.st_ino))
        return is_stream if is_stream is None else is_stream or may_grow(name)

    def _note(self, pid: str, fd: str) -> None:
        path = f"/proc/{pid}/fd/{fd}"
        if os.lstat(path).st_mode & stat.S_IWUSR and stat.S_ISREG((info := os.stat(path)).st_mode):
            with open(f"/proc/{pid}/fdinfo/{fd}") as file:
                flags = int(file.read().partition("flags:")[2].split()[0], 8)
            key = info.st_dev, info.st_ino
            self._is_stream[key] = (
                self._is_stream.get(key) or bool(flags & os.O_APPEND) or fd == "2"
            )
