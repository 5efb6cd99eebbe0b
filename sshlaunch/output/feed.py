"""Carries entries from the event loop to a thread that writes them out. The loop never waits.

While the thread keeps up, entries go through memory. When it stalls, the feed remembers only
where they lie in the journal, so memory stays flat and nothing is lost.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from sshlaunch.output.entries import Chunk, Entry, gap, weight_of
from sshlaunch.output.journal import JournalReader

MEMORY_LIMIT = 8 << 20
IDLE_SECONDS = 0.1
_DROPPED = gap(None, "the reader is too slow, and the launcher's disk is full")


class Feed:
    def __init__(self, journal: Path) -> None:
        self._journal = journal
        self._queue: deque[Entry | range] = deque()
        self._size = 0
        self._awaited = 0  # entries that were offered, and will come through `put`
        self._closed = False
        self._ready = threading.Condition()

    def offer(self, entry: Entry) -> bool:
        """Take the entry before the slow journal has it. On False, `put` it once it is stored."""
        with self._ready:
            if self._awaited or self._size >= MEMORY_LIMIT:
                self._awaited += 1
                return False
            self.put(entry, None)
            return True

    def put_stored(self, stored: range) -> None:
        with self._ready:
            self._queue.append(stored)
            self._ready.notify()

    def put(self, entry: Entry, stored: range | None) -> None:
        """`stored` is the entry's place in the journal, if it got there."""
        with self._ready:
            self._awaited = max(0, self._awaited - 1)
            last = self._queue[-1] if self._queue else None
            if not isinstance(entry, Chunk) or self._size < MEMORY_LIMIT:
                self._queue.append(entry)
                self._size += weight_of(entry)
            elif stored is None:
                if last is not _DROPPED:
                    self._queue.append(_DROPPED)
            elif isinstance(last, range) and last.stop == stored.start:
                self._queue[-1] = range(last.start, stored.stop)
            else:
                self._queue.append(stored)
            self._ready.notify()

    def close(self) -> None:
        with self._ready:
            self._closed = True
            self._ready.notify()

    def __iter__(self) -> Iterator[Entry | None]:
        """Yield the entries, and None when there is a pause."""
        paused = False
        while True:
            with self._ready:
                self._ready.wait_for(
                    lambda: self._queue or self._closed, None if paused else IDLE_SECONDS
                )
                if self._closed and not self._queue:
                    return
                item = self._queue.popleft() if self._queue else None
                self._size -= weight_of(item)
            paused = item is None
            if isinstance(item, range):
                yield from JournalReader(self._journal, item.start).read(item.stop)
            else:
                yield item
