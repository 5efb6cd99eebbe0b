"""Collects what the node's processes do about working together. The coordinator judges it."""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from ..protocol.hook import HookReport
    from ..protocol.status import Meeting, Trainer, World

MOST_KEPT = 256


class WorldWatch:
    def __init__(self, changed: Callable[[], object]) -> None:
        self._changed = changed
        self._flags = ""  # of the torchrun that runs now
        self._torchrun = 0
        self._impossible: Meeting | None = None
        self._alive: set[int] = set()
        self._members: set[int] = set()
        self._waiting: dict[int, Meeting] = {}
        self._joined: dict[tuple[int, int], Trainer] = {}
        self._trainers: dict[int, Trainer] = {}

    def snapshot(self) -> World:
        return {
            "waiting": list(self._waiting.values()),
            "others": len(self._alive - self._waiting.keys() - {self._torchrun}),
            "joined": list(self._joined.values())[:MOST_KEPT],
            "trainers": list(self._trainers.values())[-MOST_KEPT:],
            "impossible": self._impossible,
        }

    def has_joined(self, pid: int) -> bool:
        return pid in self._members

    def add(self, pid: int) -> None:
        self._alive.add(pid)
        if self._waiting:
            self._changed()

    def remove(self, pid: int) -> None:
        if self._waiting:
            self._changed()
        self._alive.discard(pid)
        self._members.discard(pid)
        self._waiting.pop(pid, None)
        if pid == self._torchrun:
            self._flags = ""

    def take(self, pid: int, report: HookReport, is_rank: bool) -> None:
        if report["op"] == "torchrun":
            self._torchrun, self._flags = pid, report["flags"]
        elif report["op"] == "waiting":
            report.update({"flags": self._flags, "since": time.monotonic()})
            self._waiting[pid] = report
            if (report["rank"] or 0) >= report["sizes"][1]:
                self._impossible = report
        elif report["op"] == "met":
            self._waiting.pop(pid, None)
        elif report["op"] == "world":
            self._members.add(pid)
            asked = self._waiting.get(pid, {})
            self._joined[report["rank"], report["size"]] = {
                "rank": report["rank"],
                "size": report["size"],
                "is_grouped": True,
                "flags": self._flags,
                "program": asked.get("program", ""),
                "library": asked.get("library", ""),
            }
        elif report["op"] == "stepped":
            if self._alive.isdisjoint(self._trainers):
                self._trainers = {}  # a later step of the script
            report.update({"flags": self._flags, "is_rank": is_rank})
            self._trainers[pid] = report
        else:
            return
        self._changed()
