"""Collects how this node's processes join process groups and train. The coordinator judges it."""

from __future__ import annotations

import signal
import time

from .. import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from ...wire.status import Meeting, Trainer, World

MOST_KEPT = 256
LASTING_SECONDS = 60.0  # a shorter run may be a small fit before the real training


class WorldWatch:
    def __init__(self, changed: Callable[[], object]) -> None:
        self._changed = changed
        self._flags = ""  # the flags of the torchrun that runs now
        self._torchrun = 0
        self._impossible: Meeting | None = None
        self._is_stuck = False
        self._alive: set[int] = set()
        self._members: set[int] = set()
        self._waiting: dict[int, Meeting] = {}
        self._joined: dict[tuple[int, int], Trainer] = {}
        self._trainers: dict[int, Trainer] = {}
        self._steps: dict[int, int] = {}

    @property
    def trainers(self) -> set[int]:
        """The live processes that have stepped an optimizer."""
        return self._alive & self._trainers.keys()

    def snapshot(self) -> World:
        return {
            "waiting": list(self._waiting.values()),
            "is_stuck": self._is_stuck,
            "joined": list(self._joined.values())[:MOST_KEPT],
            "trainers": list(self._trainers.values())[-MOST_KEPT:],
            "impossible": self._impossible,
        }

    def has_joined(self, pid: int) -> bool:
        return pid in self._members

    def look_for_latecomers(self) -> None:
        is_stuck = bool(self._waiting) and not _may_more_come(self._waiting)
        if is_stuck != self._is_stuck:
            self._is_stuck = is_stuck
            self._changed()

    def add(self, pid: int) -> None:
        self._alive.add(pid)

    def remove(self, pid: int) -> None:
        if pid in self._waiting:
            self._is_stuck = False
            self._changed()
        self._alive.discard(pid)
        self._members.discard(pid)
        self._steps.pop(pid, None)
        self._waiting.pop(pid, None)
        if pid == self._torchrun:
            self._flags = ""

    def note_torchrun(self, pid: int, flags: str) -> None:
        self._torchrun, self._flags = pid, flags
        self._moved()

    def note_waiting(self, pid: int, meeting: Meeting) -> None:
        meeting.update({"flags": self._flags, "since": time.monotonic()})
        self._waiting[pid] = meeting
        # A rendezvous for one node can only be that of the machine which hosts it.
        is_second = meeting["backend"] == "c10d" and not meeting["is_here"]
        if (meeting["rank"] or is_second) >= meeting["sizes"][1]:
            self._impossible = meeting
        self._moved()

    def note_met(self, pid: int) -> None:
        self._waiting.pop(pid, None)
        self._moved()

    def note_joined(self, pid: int, rank: int, size: int) -> None:
        self._members.add(pid)
        asked, earlier = self._waiting.get(pid, {}), self._joined.get((rank, size), {})
        self._joined[rank, size] = {
            "since": time.monotonic(),
            "has_trained": earlier.get("has_trained", False),
            "rank": rank,
            "size": size,
            "is_grouped": True,
            "flags": self._flags,
            "program": asked.get("program", ""),
            "library": asked.get("library", ""),
        }
        self._moved()

    def note_stepped(self, pid: int, trainer: Trainer, is_rank: bool) -> None:
        if self._alive.isdisjoint(self._trainers):
            self._trainers = {}  # a later step of the script has begun
        trainer.update({"flags": self._flags, "is_rank": is_rank, "since": time.monotonic()})
        self._trainers[pid] = trainer
        group = self._joined.get((trainer["rank"], trainer["size"]))
        if trainer["is_grouped"] and group:
            group["has_trained"] = True
        self._moved()

    def note_steps(self, pid: int, steps: int) -> None:
        if self._has_lasted(pid, steps):
            self._trainers[pid]["is_lasting"] = True
            self._moved()

    def _moved(self) -> None:
        self._is_stuck = False
        self._changed()

    def _has_lasted(self, pid: int, steps: int) -> bool:
        """A process with no group may yet join one, so it counts only while it goes on stepping."""
        trainer, before, self._steps[pid] = self._trainers.get(pid), self._steps.get(pid), steps
        if trainer is None or trainer.get("is_lasting"):
            return False
        is_training = trainer["is_grouped"] or steps != before
        return is_training and time.monotonic() - trainer["since"] > LASTING_SECONDS


def _may_more_come(waiting: dict[int, Meeting]) -> bool:
    """Return whether another process may yet join a rendezvous.

    A script that waits for its foreground command can start no more processes, although a monitor
    may be running in the background.
    """
    tree = processes.descendants()
    if not waiting.keys() <= tree.keys():
        return True
    above = processes.ancestors(tree, *waiting)
    others = [
        process
        for pid, process in tree.items()
        if pid not in above | waiting.keys() and not (process.pipe(0) and not process.is_python())
    ]
    if not all(tree[pid].catches(signal.SIGINT) for pid in waiting):  # `&` makes them ignore SIGINT
        return bool(others)
    if all(meeting["backend"] != "worker" for meeting in waiting.values()):
        return any(process.is_launcher() for process in others)
    pythons = (" ".join(process.words()) for process in others if process.is_python())
    return any("multiprocessing.resource_tracker" not in words for words in pythons)
