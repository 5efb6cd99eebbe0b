"""The job's output on the node: numbered bytes that any coordinator can resume from.

The spool is a series of segment files, each named after the offset where it starts. When the spool
exceeds its cap, the oldest segment is deleted. On a full disk, segments stay in memory, with a much
smaller cap. Writing never waits. Segments stay open, so a deleted file can be written again.
"""

from __future__ import annotations

import os
import time

from ...files import disk
from ...wire import frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

DEFAULT_CAP = 1 << 30
MEMORY_CAP = 16 << 20
SEGMENTS = 64
MAX_CHUNK = 1 << 18
BLOCK = MAX_CHUNK + 4096  # holds the largest frame


class _Segment:
    def __init__(self, start: int, path: str | None) -> None:
        self.start = start
        self.path = path
        self._memory = bytearray()
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600) if path else -1
        self.size = os.fstat(self._fd).st_size if path else 0

    def append(self, head: bytes, data: bytes) -> None:
        if not self.path:
            self._memory += head + data
        elif os.writev(self._fd, [head, data]) != len(head) + len(data):
            os.ftruncate(self._fd, self.size)
            raise OSError(28, os.strerror(28))
        self.size += len(head) + len(data)

    def read(self, offset: int) -> bytes:
        position = offset - self.start
        size = min(BLOCK, self.size - position)
        if self.path:
            return os.pread(self._fd, size, position)
        return bytes(self._memory[position : position + size])

    def is_at(self, path: str) -> bool:
        return self.path == path and disk.is_open_as(path, self._fd)

    def copy_to(self, path: str) -> _Segment:
        disk.write_atomically(path, os.pread(self._fd, self.size, 0) if self.path else self._memory)
        copy = _Segment(self.start, path)
        if self.path:
            os.close(self._fd)
        return copy

    def discard(self) -> None:
        if self.path:
            os.close(self._fd)
            disk.remove_tree(self.path)


class Spool:
    def __init__(self, folder: str, warn: Callable[[str], object]) -> None:
        self.cap = DEFAULT_CAP
        self.attempt = 0
        self.node = 0
        self.on_append: Callable[[], object] = lambda: None
        self._folder = folder
        self._warn = warn
        names = os.listdir(folder) if os.path.isdir(folder) else []
        starts = sorted(int(name) for name in names if name.isdigit())
        self._segments = [_Segment(start, f"{folder}/{start}") for start in starts]
        self.end = starts[-1] + self._segments[-1].size if starts else 0

    def append(self, label: int, rank: int, stream: int, data: bytes) -> None:
        """Add a chunk of at most MAX_CHUNK bytes. An empty one ends its stream."""
        head = frames.HEADER.pack(frames.CHUNK.size + len(data), frames.OUTPUT)
        head += frames.CHUNK.pack(
            self.end, time.time(), self.attempt, self.node, label, rank, stream
        )
        try:
            if not self._segments or self._is_full(self._segments[-1]):
                self._segments.append(_Segment(self.end, f"{self._folder}/{self.end}"))
            self._segments[-1].append(head, data)
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # a missing folder will soon be restored
                self._warn(
                    f"cannot buffer output on the node's disk ({error.strerror}); the job goes on"
                )
            if self._segments and not self._segments[-1].size:
                self._segments.pop().discard()
            self._segments.append(_Segment(self.end, None))
            self._segments[-1].append(head, data)
        self.end += len(head) + len(data)
        self._enforce_caps()
        self.on_append()

    def read(self, offset: int) -> tuple[int, bytes]:
        """Return an end offset and whole frames, from `offset` or the next frame that is left."""
        for segment in self._segments:
            offset = max(offset, segment.start)
            while offset < segment.start + segment.size:
                block = segment.read(offset)
                size = _whole_chunks(block, offset)
                if size:
                    return offset + size, block[:size]
                found = frames.find_frame(block[1:])  # skip the damage; the reader sees a gap
                offset += MAX_CHUNK if found is None else 1 + found
                offset = min(offset, segment.start + segment.size)
        return max(offset, self.end), b""

    def restore(self, folder: str) -> Iterator[float]:
        """Write to disk the segments that were deleted or did not fit. Yield after each one."""
        self._folder = folder
        for segment in list(self._segments):
            path = f"{folder}/{segment.start}"
            if segment in self._segments and not segment.is_at(path):
                os.makedirs(folder, 0o700, exist_ok=True)
                self._segments[self._segments.index(segment)] = segment.copy_to(path)
                yield 0

    def is_on_disk(self) -> bool:
        return all(one.is_at(f"{self._folder}/{one.start}") for one in self._segments)

    def discard_before(self, offset: int) -> None:
        while len(self._segments) > 1 and self._segments[1].start <= offset:
            self._segments.pop(0).discard()

    def _is_full(self, segment: _Segment) -> bool:
        return segment.size >= (self.cap // SEGMENTS if segment.path else MEMORY_CAP // 8)

    def _enforce_caps(self) -> None:
        while len(self._segments) > 1 and self.end - self._segments[0].start > self.cap:
            self._segments.pop(0).discard()
        in_memory = [segment for segment in self._segments if not segment.path]
        if sum(segment.size for segment in in_memory) > MEMORY_CAP:
            self._segments.remove(in_memory[0])


def _whole_chunks(block: bytes, offset: int) -> int:
    """How many leading bytes of `block` are complete chunks that belong at this offset."""
    end = 0
    while end + frames.HEADER.size + frames.CHUNK.size <= len(block):
        size, kind = frames.HEADER.unpack_from(block, end)
        claimed = frames.CHUNK.unpack_from(block, end + frames.HEADER.size)[0]
        fits = frames.is_header(size, kind) and end + frames.HEADER.size + size <= len(block)
        if kind != frames.OUTPUT or claimed != offset + end or not fits:
            break
        end += frames.HEADER.size + size
    return end
