"""Which of a folder's synced copies a job runs in, and what that leaves behind on a node."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence

from sshlaunch.notice import Notice
from sshlaunch.wire.sync import CopyState

CARRY_OVER = "to resume from a checkpoint there, give the job the checkpoint's full path"


def choose_copy(nodes: Sequence[Sequence[CopyState]], shunned: Collection[int] = ()) -> int:
    """Choose one copy for all nodes: the most recently used, preferring copies with outputs.

    A copy that is busy on any node is skipped. If all copies are busy, the job gets a new one.
    """
    states = [copy for copies in nodes for copy in copies]
    out = {*shunned, *(copy["number"] for copy in states if copy["busy"])}
    free = [copy for copy in states if copy["number"] not in out and copy["used"]]
    if free:
        return max(free, key=_preference)["number"]
    return next(number for number in itertools.count(1) if number not in out)


def left_behind(copies: Sequence[CopyState], number: int) -> Iterator[Notice]:
    """Yield notices about the outputs on one node that a job in copy `number` cannot see."""
    used = sorted((copy for copy in copies if copy["used"]), key=_preference, reverse=True)
    written = max((copy["outputs"] for copy in used if copy["number"] == number), default=0)
    for copy in used:
        is_usual, folder = copy is used[0], copy["folder"]
        if copy["number"] == number:
            continue
        if is_usual and copy["busy"]:
            text = f"a job is running in the usual copy, {folder}, so this one runs in another copy"
            yield Notice("warning", f"{text}, which lacks that job's outputs", CARRY_OVER)
        elif copy["outputs"] > written or (is_usual and copy["outputs"]):
            text = f"the latest outputs are in {folder}, but this job runs in another copy"
            yield Notice("warning", text, CARRY_OVER)
        elif copy["outputs"]:
            yield Notice("info", f"older outputs are in another copy, {folder}")
        written = max(written, copy["outputs"]) if is_usual else written


def _preference(copy: CopyState) -> tuple[bool, int]:
    return bool(copy["outputs"]), copy["used"]
