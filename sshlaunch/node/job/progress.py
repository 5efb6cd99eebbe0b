"""Keeps what the hooks report of their ranks' progress, for --hang-timeout and for `top`."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from ...wire.hook import Progressed
    from ...wire.status import Pace, Span

WINDOWS = (15.0, 120.0)  # seconds; the longer one is for slow steps
PARTS = 3
BEAT_SECONDS = 10.0
TEARDOWN_SECONDS = 60.0  # how long an interpreter may take to exit before it counts as hung


class ProgressWatch:
    def __init__(self, changed: Callable[[], object] = lambda: None) -> None:
        self.has_moved = False  # whether any rank made progress since the last reset
        self.latest: dict[int, Progressed] = {}  # by pid
        self.beats = 0  # rises now and then while the job trains
        self._beat_at = time.monotonic()
        self._changed = changed
        self._ranks: dict[int, int | None] = {}
        self._history: dict[int, list[tuple[float, Progressed]]] = {}
        self._moved_at: dict[int, float] = {}
        self._exit_at: dict[int, float] = {}

    @property
    def is_due(self) -> bool:
        """Whether progress is expected: some process here has begun to train."""
        lately = time.monotonic() - TEARDOWN_SECONDS
        return any(
            report.has_begun and self._exit_at.get(pid, lately) <= lately
            for pid, report in self.latest.items()
        )

    def steps(self) -> int:
        return sum(report.steps for report in self.latest.values())

    def note_exit(self, pid: int) -> None:
        self._exit_at[pid] = time.monotonic()

    def take(self, pid: int, rank: int | None, report: Progressed) -> None:
        now, history = time.monotonic(), self._history.setdefault(pid, [])
        self.has_moved = self.has_moved or report.has_moved
        if report.has_moved and now > self._beat_at + BEAT_SECONDS:
            self.beats, self._beat_at = self.beats + 1, now
            self._changed()
        self.latest[pid], self._ranks[pid] = report, rank
        if report.has_moved:
            self._moved_at[pid] = now
        history.append((now, report))
        while len(history) > 2 and history[1][0] < now - WINDOWS[-1]:
            del history[0]

    def remove(self, pid: int) -> None:
        for table in (self.latest, self._ranks, self._history, self._moved_at, self._exit_at):
            table.pop(pid, None)

    def paces(self) -> list[Pace]:
        now = time.monotonic()
        return [
            {
                "rank": self._ranks[pid],
                "quiet": now - self._moved_at[pid] if pid in self._moved_at else None,
                "windows": [divide(history, now, seconds) for seconds in WINDOWS],
            }
            for pid, history in self._history.items()
        ]


def divide(history: list[tuple[float, Progressed]], now: float, seconds: float) -> list[Span]:
    """Split the last `seconds` of history, or all of it, into equal parts, oldest first."""
    start = max(now - seconds, history[0][0])
    length = max(now - start, 1e-3) / PARTS
    spans: list[Span] = [
        {"seconds": length, "looks": 0, "waits": 0, "collectives": 0, "steps": 0}
        for _ in range(PARTS)
    ]
    for (_, before), (when, report) in zip(history, history[1:]):
        if when > start:
            span = spans[min(int((when - start) / length), PARTS - 1)]
            span["looks"] += report.looks
            span["waits"] += report.waits
            span["collectives"] += report.collectives - before.collectives
            span["steps"] += report.steps - before.steps
    return spans
