"""Puts batches together again. A file gets its real name only when it is whole and checked.

A large file is written under a hidden name that identifies the file and its version. After an
interruption that file stays, and the next copy resumes from its end if the checksums agree.
"""

from __future__ import annotations

import contextlib
import errno
import os
from typing import TYPE_CHECKING, Callable

from ..wire.copy import Problem
from ..wire.errors import DiskFull
from .disk import OURS, lack_of_room, remove_tree, short_name
from .reader import checksum
from .tree import BLOCK
from .unnamed import UnnamedFiles

if TYPE_CHECKING:
    from ..wire.copy import Batch, Piece

FULL = (errno.ENOSPC, errno.EDQUOT)


class Writer:
    """`objection` may refuse a rename, which would replace a file. It gets the name and the draft.

    `on_placed` gets the last piece, with the file's CRC-32, and the file's stat if that is known.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.objection: Callable[[str, str], str | None] = lambda name, draft: None
        self.on_placed: Callable[[Piece, os.stat_result | None], object] = lambda piece, info: None
        self._unnamed = UnnamedFiles(folder)
        self._own = f"/{OURS}{os.urandom(4).hex()}"  # the temporary name for small files
        self._drafts: dict[str, list[str]] = {}  # by folder: partial files from earlier copies
        self._name = self._draft = ""  # the file that is being written
        self._fd = -1
        self._offset = self._crc = 0

    def kept(self, name: str, size: int, mtime: int) -> int:
        """Return how many bytes of this version of the file an earlier copy has written."""
        if size <= BLOCK:
            return 0
        try:
            return min(size, os.lstat(self._draft_of(name, size, mtime)).st_size)
        except OSError:
            return 0

    def write(self, batch: Batch) -> list[Problem]:
        """Raises DiskFull if the disk is full."""
        problems: list[Problem] = []
        data, start = memoryview(batch["data"]), 0
        with contextlib.closing(self._unnamed) as unnamed:
            for piece in batch["pieces"]:
                part = data[start : start + (0 if piece.is_kept else piece.length)]
                start += len(part)
                try:
                    if len(part) == piece.size and (info := unnamed.create(piece, part)):
                        self.on_placed(piece, info)
                    elif problem := self._take(piece, part):
                        self._discard()
                        problems.append(problem)
                except OSError as error:
                    self._discard()
                    problems.append(self.problem(piece.name, error))
        if any(problem.name == self._name for problem in batch["problems"]):
            self._discard()
        return problems

    def make_link(self, name: str, target: str) -> None:
        draft = self._draft_of(name, 0, 0)
        os.symlink(target, draft)
        try:
            os.replace(draft, f"{self.folder}/{name}")
        except OSError:
            remove_tree(draft)
            raise

    def problem(self, name: str, error: OSError) -> Problem:
        if error.errno in FULL:
            raise self._full(name, error.strerror or "")
        return Problem(name, f"cannot write it: {error.strerror}")

    def close(self) -> None:
        fd, self._fd, self._name = self._fd, -1, ""
        if fd >= 0:
            os.close(fd)

    def _take(self, piece: Piece, data: memoryview) -> Problem | None:
        name, size, offset, length = piece.name, piece.size, piece.offset, piece.length
        if offset == 0:
            self._begin(name, size, piece.mtime)
        elif (name, offset) != (self._name, self._offset):
            return None  # the rest of a file that has failed
        done = 0
        while done < len(data):
            done += os.pwrite(self._fd, data[done:], offset + done)
        self._offset, self._crc = offset + length, checksum(self._fd, offset, length, self._crc)
        if self._crc != piece.crc:
            return Problem(name, "what was written differs from what was read", is_temporary=True)
        return self._finish(piece) if self._offset == size else None

    def _begin(self, name: str, size: int, mtime: int) -> None:
        draft = self._draft_of(name, size, mtime)
        if draft == self._draft and size > BLOCK:  # the copy resumes
            self.close()
        self._discard()
        if size > BLOCK:
            self._remove_other_versions(draft)
            self._require_room(name, draft, size - self.kept(name, size, mtime))
        self._name, self._draft, self._offset, self._crc = name, draft, 0, 0
        self._fd = os.open(draft, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def _finish(self, piece: Piece) -> Problem | None:
        name, mode, size, mtime = piece.name, piece.mode, piece.size, piece.mtime
        if size > BLOCK:
            os.ftruncate(self._fd, size)
        try:
            os.fchmod(self._fd, mode & 0o777)
            os.utime(self._fd, ns=(mtime, mtime))
        except PermissionError:  # some file systems store neither mode nor times
            pass
        fd, self._fd = self._fd, -1
        os.close(fd)  # NFS may report a full disk only now
        if why := self.objection(name, self._draft):
            return Problem(name, why)
        try:
            os.replace(self._draft, f"{self.folder}/{name}")
        except FileNotFoundError:
            return Problem(name, "another copy is writing it too", is_temporary=True)
        self._name = ""
        self.on_placed(piece, None)
        return None

    def _discard(self) -> None:
        if self._name:
            remove_tree(self._draft)
            try:
                self.close()
            except OSError:
                return

    def _draft_of(self, name: str, size: int, mtime: int) -> str:
        folder, _, last = f"{self.folder}/{name}".rpartition("/")
        if size <= BLOCK:
            return folder + self._own
        return f"{folder}/{OURS}{short_name(last)}.{size}-{mtime}"

    def _remove_other_versions(self, draft: str) -> None:
        folder, _, own = draft.rpartition("/")
        if folder not in self._drafts:
            self._drafts[folder] = [one for one in os.listdir(folder or "/") if OURS in one]
        for other in self._drafts[folder]:
            if other != own and other.startswith(own.rpartition(".")[0] + "."):
                remove_tree(f"{folder}/{other}")

    def _require_room(self, name: str, draft: str, size: int) -> None:
        """Check the free space first: a full disk could make a running job lose its checkpoint."""
        if lack := lack_of_room(os.path.dirname(draft), size):
            raise self._full(name, lack)

    def _full(self, name: str, why: str) -> DiskFull:
        return DiskFull(
            f"the disk is full: no space for {self.folder}/{name} ({why})",
            "make room, and run the same command again to resume the copy",
        )
