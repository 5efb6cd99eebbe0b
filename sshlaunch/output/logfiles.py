"""One timestamped text file per node."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from sshlaunch.output.entries import Chunk, Entry
from sshlaunch.output.journal import append_whole, open_at
from sshlaunch.output.lines import Multiplexer, timestamp
from sshlaunch.output.splitter import prefix_lines
from sshlaunch.wire.frames import NO_RANK, STDERR, STDOUT

_STREAMS = {STDOUT: "out", STDERR: "err"}


class _LogFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None
        self._size = 0
        self._mark: list[bytes] = []

    def write(self, pieces: list[bytes | memoryview]) -> None:
        try:
            if self._fd is None:
                self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._fd = open_at(self._path, 0)
            self._size = append_whole(self._fd, self._size, [*self._mark, *pieces])
        except OSError as error:
            self._mark = [f"# gap: output was dropped here ({error.strerror})\n".encode()]
            raise
        self._mark = []

    def close(self) -> None:
        if self._fd is not None:
            if self._mark:  # the disk is still full, so the last lines make room for the mark
                with contextlib.suppress(OSError), self._path.open("rb") as file:
                    start = file.seek(max(0, self._size - 4096))
                    self._size = start + file.read()[: -len(self._mark[0])].rfind(b"\n") + 1
                    os.ftruncate(self._fd, self._size)
                    self.write([])
            os.close(self._fd)


class LogFiles:
    """Each file is written from its start, so a new coordinator must replay the journal."""

    def __init__(self, on_error: Callable[[OSError], object]) -> None:
        self._on_error = on_error
        self._lines = Multiplexer()
        self._files: dict[int, _LogFile] = {}  # by node, in this attempt
        self._by_path: dict[str, _LogFile] = {}  # a spare has a file of its own

    def write_all(self, entries: Iterable[Entry | None]) -> None:
        for entry in entries:
            if entry is not None:
                self._take(entry)
        self._close()

    def _take(self, entry: Entry) -> None:
        for chunk, lines in self._lines.take(entry):
            self._write_lines(chunk, lines)
        if isinstance(entry, Chunk):
            return
        if entry["op"] == "nodes":
            for rank, node in enumerate(entry["nodes"]):
                path = node["log"]
                self._files[rank] = self._by_path.setdefault(path, _LogFile(Path(path)))
                self._write(rank, [node["header"].encode(errors="surrogateescape")])
        elif entry["op"] == "gap":
            for rank in self._files if entry["node"] is None else [entry["node"]]:
                self._write(rank, [f"# gap: output was dropped here ({entry['why']})\n".encode()])

    def _close(self) -> None:
        for chunk, lines in self._lines.flush():
            self._write_lines(chunk, lines)
        for rank in self._files:
            self._write(rank, [b""])  # a last chance to mark a gap
        for file in self._by_path.values():
            file.close()

    def _write_lines(self, chunk: Chunk, lines: bytes) -> None:
        rank = "" if chunk.rank == NO_RANK else f":{chunk.rank}"
        prefix = f"{timestamp(chunk.time)} {_STREAMS.get(chunk.stream, 'pdb')}{rank} "
        self._write(chunk.node, prefix_lines(prefix.encode(), lines))

    def _write(self, node: int, pieces: list[bytes | memoryview]) -> None:
        try:
            if node in self._files:
                self._files[node].write(pieces)
        except OSError as error:
            self._on_error(error)
