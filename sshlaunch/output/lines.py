"""Keeps one splitter per stream of each rank, and names whose lines they are."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

from sshlaunch.output.entries import Chunk, Entry
from sshlaunch.output.splitter import LineSplitter
from sshlaunch.wire.frames import DEBUGGER, PROMPT_MARKER


class Multiplexer:
    def __init__(self, show_redraws: Callable[[int], bool] = lambda stream: True) -> None:
        self.hosts: list[str] = []
        self._show_redraws = show_redraws
        self._sources: dict[tuple[int, int, int], tuple[Chunk, LineSplitter]] = {}

    def take(self, entry: Entry) -> Iterator[tuple[Chunk, bytes]]:
        """Yield the lines that `entry` completes, in blocks, each with a chunk for its source."""
        if isinstance(entry, Chunk):
            known = self._sources.pop(entry.source, None)
            splitter = (
                known[1] if known else LineSplitter(show_redraws=self._show_redraws(entry.stream))
            )
            if entry.data:
                self._sources[entry.source] = (entry._replace(data=b""), splitter)
            data = (
                entry.data.replace(PROMPT_MARKER, b"\n") if entry.stream == DEBUGGER else entry.data
            )
            if lines := splitter.feed(data, entry.time):
                yield entry, lines
        elif entry["op"] == "gap" and not entry.get("may_close"):
            yield from self.flush(entry["node"])
        elif entry["op"] == "nodes":
            yield from self.flush()
            self.hosts = [node["host"] for node in entry["nodes"]]

    def flush(self, node: int | None = None) -> Iterator[tuple[Chunk, bytes]]:
        for chunk, splitter in self._sources.values():
            if node in (None, chunk.node) and (lines := splitter.flush()):
                yield chunk, lines

    def unfinished(self) -> list[tuple[Chunk, LineSplitter]]:
        waiting = (source for source in self._sources.values() if source[1].pending)
        return sorted(waiting, key=lambda source: source[0].source)

    def host(self, node: int) -> str:
        return self.hosts[node] if node < len(self.hosts) else "?"


def timestamp(seconds: float) -> str:
    whole = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    return f"{whole}.{int(seconds % 1 * 1000):03d}"
