"""Carries entries from the event loop to the printer's thread, for a command with no journal."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator

from sshlaunch.output.entries import Entry, weight_of
from sshlaunch.output.feed import IDLE_SECONDS, MEMORY_LIMIT


class Backlog:
    """While the printer is behind, the nodes are asked to keep their output."""

    def __init__(self) -> None:
        self.hold: Callable[[bool], None] = lambda held: None
        # Called in the thread; must schedule `review`.
        self.on_room: Callable[[], object] = lambda: None
        self._queue: queue.SimpleQueue[Entry | None] = queue.SimpleQueue()
        self._added = self._taken = 0  # in bytes; only one thread writes each counter
        self._is_holding = False

    def add(self, entry: Entry) -> None:
        self._added += weight_of(entry)
        self.review()
        self._queue.put(entry)

    def review(self) -> None:
        limit = MEMORY_LIMIT // 2 if self._is_holding else MEMORY_LIMIT
        if self._is_holding != (self._added - self._taken > limit):
            self._is_holding = not self._is_holding
            self.hold(self._is_holding)

    def close(self) -> None:
        self._queue.put(None)

    def __iter__(self) -> Iterator[Entry | None]:
        """Yield the entries, and None when there is a pause."""
        while True:
            try:
                entry = self._queue.get(timeout=IDLE_SECONDS)
            except queue.Empty:
                yield None
                entry = self._queue.get()
            if entry is None:
                return
            self._taken += weight_of(entry)
            if self._is_holding and self._added - self._taken <= MEMORY_LIMIT // 2:
                self.on_room()
            yield entry
