"""Cuts files into batches of about a block. A small file is never split."""

from __future__ import annotations

import os
import stat
import zlib
from typing import TYPE_CHECKING, Callable, Collection, Iterable, Iterator

from ..wire.copy import Piece, Problem
from .tree import BLOCK, may_grow

if TYPE_CHECKING:
    from ..wire.copy import Batch, Wanted

MOST_PIECES = 500
KEPT_STEP = 32 * BLOCK  # a partial copy is verified in steps, so that neither end stalls


class _Changed(Exception):
    pass


class _Withheld(Exception):
    pass


def read_batches(
    wanted: Iterable[Wanted],
    path_of: Callable[[str], str],
    objection: Callable[[str, os.stat_result], str | None] = lambda name, info: None,
) -> Iterator[Batch]:
    """`objection` may withhold a file that has changed since it was listed."""

    def parts() -> Iterator[tuple[Piece, bytes] | Problem]:
        for one in wanted:
            try:
                path = path_of(one.name)
                yield from _read_as_listed(path, one) or _read(path, one, objection)
            except _Changed:
                yield Problem(one.name, "it keeps changing while it is read", is_temporary=True)
            except _Withheld as why:
                yield Problem(one.name, str(why))
            except OSError as error:
                yield Problem(one.name, f"cannot read it: {error.strerror}")

    return in_batches(parts())


def in_batches(parts: Iterable[tuple[Piece, bytes] | Problem]) -> Iterator[Batch]:
    pieces: list[Piece] = []
    problems: list[Problem] = []
    blocks: list[bytes] = []
    size = 0
    for part in parts:
        if isinstance(part, Problem):
            problems.append(part)
            continue
        pieces.append(part[0])
        blocks.append(part[1])
        size += part[0].length
        if size >= BLOCK or len(pieces) >= MOST_PIECES:
            yield {"pieces": pieces, "problems": problems, "data": b"".join(blocks)}
            pieces, problems, blocks, size = [], [], [], 0
    if pieces or problems:
        yield {"pieces": pieces, "problems": problems, "data": b"".join(blocks)}


def without(batch: Batch, names: Collection[str]) -> Batch:
    """Return the batch without the pieces of these files."""
    if not names:
        return batch
    pieces, blocks, start = [], [], 0
    for piece in batch["pieces"]:
        end = start + (0 if piece.is_kept else piece.length)
        if piece.name not in names:
            pieces.append(piece)
            blocks.append(batch["data"][start:end])
        start = end
    return {**batch, "pieces": pieces, "data": b"".join(blocks)}


def _read_as_listed(path: str, wanted: Wanted) -> list[tuple[Piece, bytes]] | None:
    """The fast path, for a small file that has not changed since it was listed."""
    name, size, mtime, _ = wanted
    if size > BLOCK:
        return None
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        block, info = os.pread(fd, size, 0), os.fstat(fd)
    finally:
        os.close(fd)
    if len(block) == size == info.st_size and info.st_mtime_ns == mtime:
        return [(Piece(name, info.st_mode, size, mtime, 0, size, False, zlib.crc32(block)), block)]
    return None


def _read(
    path: str, wanted: Wanted, objection: Callable[[str, os.stat_result], str | None]
) -> Iterator[tuple[Piece, bytes]]:
    """Yield the file's pieces. If the file has changed, raise _Changed before the last piece."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # it may have become a pipe
    try:
        info = os.fstat(fd)
        name, size, mtime = wanted.name, info.st_size, info.st_mtime_ns
        if not stat.S_ISREG(info.st_mode):
            raise _Changed
        is_as_listed = (size, mtime) == (wanted.size, wanted.mtime)
        if not is_as_listed and (why := objection(name, info)):
            raise _Withheld(why)
        kept = wanted.kept if is_as_listed else 0
        offset = crc = 0
        while True:
            is_kept = offset < kept
            if is_kept:
                block, length = b"", min(KEPT_STEP, kept - offset)
                crc = checksum(fd, offset, length, crc)
            else:
                length = min(BLOCK, size - offset)
                block = os.pread(fd, length, offset)
                crc = zlib.crc32(block, crc)
                if len(block) != length:
                    raise _Changed
            is_last = offset + length == size
            if is_last and ((after := os.fstat(fd)).st_size, after.st_mtime_ns) != (size, mtime):
                # A log that was written anew meanwhile would arrive as a mix of two versions.
                has_grown = (
                    may_grow(name) and after.st_size >= size and checksum(fd, 0, size) == crc
                )
                if not has_grown:
                    raise _Changed
            yield Piece(name, info.st_mode, size, mtime, offset, length, is_kept, crc), block
            if is_last:
                return
            offset += length
    finally:
        os.close(fd)


def checksum(fd: int, offset: int, length: int, crc: int = 0) -> int:
    step, end = BLOCK // 4, offset + length  # small enough to stay in the processor's cache
    if length <= step:
        return zlib.crc32(os.pread(fd, length, offset), crc)
    for start in range(offset, end, step):
        crc = zlib.crc32(os.pread(fd, min(step, end - start), start), crc)
    return crc
