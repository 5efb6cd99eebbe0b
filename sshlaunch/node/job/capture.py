"""Drains the job's pipes into the spool."""

from __future__ import annotations

import os
import re
import time

from ...files.disk import enlarge_pipe
from ...wire.frames import NO_RANK, STDERR, STDOUT
from ..loop import Loop
from .spool import MAX_CHUNK, Spool

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

TAIL_SIZE = 4096
# The cause of an abort follows one of these texts. We save it separately, because the many KB of
# stack frames after it push it out of the tail.
ALARMS = (b"what():", b"Watchdog caught", b"terminated with exception")
ALARM_SIZE = 1500
# How programs complain of a stdin that cannot be read.
FAILED_READ = rb"(?i)(std(in|ard input)|read error|reading input|: -: ).{0,200}Bad file descriptor"
SMALL_READ = 1 << 15
BATCH_SECONDS = 0.005
# Only a few pipes are enlarged: once a user has 64 MiB of pipe buffers, every new pipe is tiny.
LARGE_PIPES = 4


class Capture:
    def __init__(self, loop: Loop, spool: Spool) -> None:
        self.label_by_rank = False
        self.has_failed_read = False
        self._loop = loop
        self._spool = spool
        self._sources: dict[int, tuple[int, int]] = {}
        self._tails: dict[int, bytes] = {}
        self._latest: tuple[int, float] | None = None  # who printed last, and when
        self._alarms: dict[int, bytes] = {}
        self.on_alarm: Callable[[int], object] = lambda rank: None

    def add(self, fd: int, rank: int, stream: int) -> None:
        os.set_blocking(fd, False)
        if stream == STDOUT and len(self._sources) < 2 * LARGE_PIPES:
            enlarge_pipe(fd)
        self._sources[fd] = (rank, stream)
        self._listen(fd)

    def emit(self, rank: int, stream: int, data: bytes) -> None:
        label = rank if self.label_by_rank and rank != NO_RANK else self._spool.node
        self._spool.append(label, rank, stream, data)
        if stream in (STDOUT, STDERR):
            if stream == STDERR or len(data) < SMALL_READ:
                self._look_for_alarm(rank, data)
            self._tails[rank] = (self._tails.get(rank, b"") + data[-TAIL_SIZE:])[-TAIL_SIZE:]
            if data:
                self._latest = rank, time.monotonic()

    def latest(self) -> tuple[str, float | None]:
        """The end of the latest output, and how long ago that came."""
        if self._latest is None:
            return "", None
        rank, when = self._latest
        return self.tail(rank).rstrip()[-1000:], time.monotonic() - when

    def tail(self, rank: int) -> str:
        return self._tails.get(rank, b"").decode(errors="replace")

    def alarm(self, rank: int) -> str:
        return self._alarms.get(rank, b"").decode(errors="replace")

    def forget(self, rank: int) -> None:
        self._tails.pop(rank, None)
        self._alarms.pop(rank, None)

    def drain(self) -> None:
        """Read what the pipes still hold. Never wait: a surviving process may keep one open."""
        for fd in list(self._sources):
            for _ in range(16):
                if not self._read(fd):
                    break
            if fd in self._sources:
                self._close(fd)

    def _look_for_alarm(self, rank: int, data: bytes) -> None:
        # An alarm text may be split between two reads.
        before = self._tails.get(rank, b"")[-max(map(len, ALARMS)) :]
        text, earlier = before + data, self._alarms.get(rank)
        if b"Bad file descriptor" in text and re.search(
            FAILED_READ, self._tails.get(rank, b"") + data
        ):
            self.has_failed_read = True
        start = max(text.rfind(mark, max(0, len(before) - len(mark) + 1)) for mark in ALARMS)
        if start >= 0:
            self._alarms[rank] = text[start : start + ALARM_SIZE]
            if earlier is None:
                self.on_alarm(rank)
        elif earlier and len(earlier) < ALARM_SIZE:
            self._alarms[rank] = (earlier + data)[:ALARM_SIZE]

    def _listen(self, fd: int) -> None:
        if fd in self._sources:
            self._loop.on_readable(fd, lambda: self._on_readable(fd))

    def _on_readable(self, fd: int) -> None:
        if 0 < self._read(fd) < SMALL_READ:
            # Unbuffered Python makes two writes for each line. Pause, to read many at once.
            self._loop.on_readable(fd, None)
            self._loop.later(BATCH_SECONDS, lambda: self._listen(fd))

    def _read(self, fd: int) -> int:
        try:
            data = os.read(fd, MAX_CHUNK)
        except BlockingIOError:
            return 0
        if data:
            self.emit(*self._sources[fd], data)
        else:
            self._close(fd)
        return len(data)

    def _close(self, fd: int) -> None:
        self._loop.on_readable(fd, None)
        os.close(fd)
        self.emit(*self._sources.pop(fd), b"")
