"""The fast path for writing a new small file, with no temporary name and no rename.

The file is opened with no name (Linux's O_TMPFILE), and linked into its folder once it is complete
and checked. A link never replaces a file, so we need not check first that the name is still free.
"""

from __future__ import annotations

import os
import zlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..wire.copy import Piece

# Without O_TMPFILE this opens the folder itself for writing, which fails as it should.
FLAGS = os.O_RDWR | getattr(os, "O_TMPFILE", 0) | getattr(os, "O_NOATIME", 0)


class UnnamedFiles:
    def __init__(self, root: str) -> None:
        self._root = root
        self._folder: str | None = None
        self._opened: list[int] = []  # descriptors of that folder and of /proc/self/fd
        self._failed: set[str] = set()  # folders where this has failed, as on NFS

    def create(self, piece: Piece, data: memoryview) -> os.stat_result | None:
        """Create the file and return its stat. On any failure, leave nothing and return None."""
        name, mode, size, mtime, crc = piece.name, piece.mode, piece.size, piece.mtime, piece.crc
        folder, _, last = name.rpartition("/")
        if folder in self._failed:
            return None
        try:
            if folder != self._folder:
                self._enter(folder)
            folder_fd, descriptors = self._opened
            fd = os.open(".", FLAGS, 0o600, dir_fd=folder_fd)
            try:
                if os.write(fd, data) == size and zlib.crc32(os.pread(fd, size, 0)) == crc:
                    os.fchmod(fd, mode & 0o777)
                    os.utime(fd, ns=(mtime, mtime))
                    os.close(os.dup(fd))  # FUSE may report a full disk only on close
                    os.link(str(fd), last, src_dir_fd=descriptors, dst_dir_fd=folder_fd)
                    return os.fstat(fd)
            finally:
                os.close(fd)
        except OSError:
            pass
        self._failed.add(folder)
        return None

    def close(self) -> None:
        self._folder = None
        while self._opened:
            os.close(self._opened.pop())

    def _enter(self, folder: str) -> None:
        self.close()
        for path in (f"{self._root}/{folder}", "/proc/self/fd"):
            self._opened.append(os.open(path, os.O_RDONLY | os.O_DIRECTORY))
        self._folder = folder
