"""The launcher's copy of a job's output and events. One process appends, and many may read."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Literal

from sshlaunch.files.disk import touch
from sshlaunch.output.entries import Chunk, Entry, encode_entry, gap, is_whole
from sshlaunch.wire import frames

BLOCK = 1 << 20
OVERLAP = 32  # more bytes than are needed to recognise a frame

# On a full disk the journal cannot record that output is missing. An empty file beside it does.
Shortfall = Literal["lost", "behind"]
_SHORTFALLS: dict[Shortfall, str] = {
    "lost": "the launcher could not store all of it",
    "behind": "the launcher has no room for the rest; the nodes keep it until there is",
}


def read_shortfall(journal: Path) -> Shortfall | None:
    return next((one for one in _SHORTFALLS if os.path.exists(f"{journal}.{one}")), None)


def open_at(path: Path, size: int) -> int:
    """Open a private file for appending, and truncate it to `size`."""
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
    if os.fstat(fd).st_size > size:  # after any truncation, ext4 flushes the file at its close
        os.ftruncate(fd, size)
    return fd


def append_whole(fd: int, size: int, pieces: Sequence[bytes | memoryview]) -> int:
    """Add all of `pieces` to a file of `size` bytes, or none of them. Returns the new size."""
    total = sum(map(len, pieces))
    try:
        if os.writev(fd, pieces) != total:
            raise OSError(28, os.strerror(28))
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(fd, size)
        raise
    return size + total


class JournalWriter:
    def __init__(self, path: Path, size: int = 0) -> None:
        """`size` is where the last whole entry ends; a writer that was killed may leave more."""
        self.size = size
        self._path = path
        self._fd: int | None = None

    def append(self, entry: Entry) -> None:
        """Raises OSError on a full disk."""
        if self._fd is None:
            self._fd = open_at(self._path, self.size)
        self.size = append_whole(self._fd, self.size, encode_entry(entry))

    def mark_shortfall(self, shortfall: Shortfall | None) -> None:
        """Create the marker file early and rename it later, as a quota may refuse new files."""
        names = [f"{self._path}.{one}" for one in ("whole", *_SHORTFALLS)]
        wanted = f"{self._path}.{shortfall or 'whole'}"
        for name in filter(os.path.exists, names):
            with contextlib.suppress(OSError):
                os.replace(name, wanted)
        with contextlib.suppress(OSError):
            touch(wanted)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(f"{self._path}.whole")
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None


class JournalReader:
    """A reader skips only the damaged entries, and yields a gap that names the file."""

    def __init__(self, path: Path, position: int = 0) -> None:
        self.path = path
        self.position = position
        self.final_size: int | None = None  # the minimum size of the file, once the job has ended
        self._shortfall: Shortfall | None = None
        self._is_unreadable = False

    def read(self, until: int | None = None) -> Iterator[Entry]:
        """The whole entries from here to `until`, or to the end of the file as it is now."""
        end = 0
        try:
            with self.path.open("rb", buffering=BLOCK) as file:
                size = os.fstat(file.fileno()).st_size
                end, self.position = size if until is None else until, self._place_in(size)
                yield from self._entries(file, end)
        except FileNotFoundError:
            pass
        except OSError as error:
            if not self._is_unreadable:
                yield gap(None, f"cannot read {self.path}: {error.strerror}")
            self._is_unreadable = True
            return
        if until is not None:
            return
        if self.final_size is not None and self.position < max(end, self.final_size):
            self.final_size = None
            yield gap(None, f"{self.path} is damaged: its end is missing")
        earlier, self._shortfall = self._shortfall, read_shortfall(self.path)
        if self._shortfall and not earlier:
            yield {**gap(None, _SHORTFALLS[self._shortfall]), "may_close": True}

    def _place_in(self, size: int) -> int:
        """A job that is queued again gets a new journal."""
        return 0 if size < self.position and self.final_size is None else self.position

    def skip_to(self, position: int) -> None:
        """Go to the first entry that begins at `position` or later."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            end = os.fstat(file.fileno()).st_size
            self.position = position and (_find_entry(file, position, end) or end)

    def _entries(self, file: IO[bytes], end: int) -> Iterator[Entry]:
        file.seek(self.position)
        while self.position + frames.HEADER.size <= end:
            size, kind = frames.HEADER.unpack(
                file.read(frames.HEADER.size).ljust(frames.HEADER.size, b"\0")
            )
            following = self.position + frames.HEADER.size + size
            is_frame = frames.is_header(size, kind)
            if is_frame and following <= end and (entry := _parse(kind, size, file.read(size))):
                self.position = following
                yield entry
                continue
            found = _find_entry(file, self.position + 1, end)
            if found is None and is_frame and following > end:
                return  # the entry is still being written, or a crash has cut it short
            start, self.position = self.position, found or end
            yield gap(None, f"{self.path} is damaged from byte {start} to {self.position}")
            file.seek(self.position)


def _parse(kind: int, size: int, payload: bytes) -> Entry | None:
    if len(payload) == size and kind == frames.OUTPUT:
        return Chunk.parse(payload)
    with contextlib.suppress(frames.ProtocolError, KeyError, TypeError):
        entry: Entry = frames.decode(payload)
        return entry if is_whole(entry) else None
    return None


def _find_entry(file: IO[bytes], position: int, end: int) -> int | None:
    while position < end:
        file.seek(position)
        if (
            found := frames.find_frame(file.read(min(BLOCK + OVERLAP, end - position)))
        ) is not None:
            return position + found
        position += BLOCK
    return None
