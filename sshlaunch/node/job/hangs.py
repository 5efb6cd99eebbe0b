"""--hang-timeout: stops the job when no rank on any node has made progress for that long.

Every node keeps its own clock, so it depends on no coordinator and on no single other node. The
nodes send each other three messages:

    moved     a rank here has made progress, or none can be expected: start your clock again
    stalled   half the limit has passed: save your ranks' stacks, for a warning
    hung      the whole limit has passed: save your ranks' stacks, and stop

When a node stops, the ranks on other nodes fail too. So it first lets them save their stacks.
"""

from __future__ import annotations

import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ...wire.status import Stack
    from ..loop import Loop
    from .peers import Peers
    from .work import Work

TICK_SECONDS = 0.25
NEWS_SECONDS = 0.5  # how long a hook may take to report progress
NOTES_SECONDS = 2.0  # time for the message to reach all nodes, and for their ranks to answer
CHECK = "unguarded"


class HangWatch:
    def __init__(
        self,
        loop: Loop,
        work: Work,
        peers: Peers | None,
        limit: float,
        changed: Callable[[], object],
    ) -> None:
        self._loop = loop
        self._work = work
        self._peers = peers
        self._limit = limit
        self._changed = changed
        self._quiet = 0.0
        self._stage = "moved"
        if peers:
            peers.on_news = self._reach

    def steps(self) -> Iterator[float]:
        then = time.monotonic()
        while self._work.status["phase"] == "running" and self._stage != "hung":
            now = time.monotonic()
            elapsed, then = min(now - then, 1.0), now  # a longer gap means that we were frozen
            if self._peers:
                ranks = self._work.ranks
                self._peers.set_resting(bool(ranks.records) and not ranks.at_work())
            if (word := self._advance(elapsed)) and self._reach(word) and self._peers:
                self._peers.share(word)
            yield TICK_SECONDS

    def _advance(self, elapsed: float) -> str | None:
        progress = self._work.ranks.progress
        has_moved, progress.has_moved = progress.has_moved, False
        blind = self._why_blind()
        is_excused = self._work.console.has_debugger or self._is_last_rank()
        if has_moved or is_excused or (blind and not self._work.applies(CHECK)):
            return "moved"
        self._quiet = self._quiet + elapsed if progress.is_due or blind else 0.0
        if self._quiet < self._limit + NEWS_SECONDS:
            is_late = self._quiet >= self._limit / 2 + NEWS_SECONDS
            return "stalled" if is_late and not blind else None
        if not blind:
            return "hung"
        text = f"--hang-timeout cannot see progress, so it has stopped the job: {blind[0]}"
        self._work.object(CHECK, text, "mend that, limit the whole job with --timeout instead")
        self._work.stop({"reason": "objection"})
        return None

    def _why_blind(self) -> list[str]:
        if self._work.unhooked is None:
            return ["the job runs without the hook"]
        reports = self._work.ranks.progress.latest.values()
        return [*self._work.unhooked.why_blind(), *filter(None, (r.why_blind for r in reports))]

    def _is_last_rank(self) -> bool:
        """Whether one rank goes on alone, as with an upload, so that no collective can be due."""
        ranks = self._work.ranks
        working = ranks.at_work()
        if len(working) != 1 or (self._peers and not self._peers.are_others_resting()):
            return False
        report = ranks.progress.latest.get(working[0].pid)
        # gloo raises an error when a peer has gone. NCCL would wait for it.
        return bool(report and report.has_peers and not report.is_nccl_busy)

    def _reach(self, stage: str) -> bool:
        """Enter this stage, and return whether the other nodes need to be told."""
        status = self._work.status
        if status["phase"] != "running" or self._stage == "hung":
            return False
        is_new, self._stage = stage != self._stage, stage
        if stage == "moved":
            self._quiet = 0.0
            if status.pop("stall", None) is not None:
                self._changed()
        elif is_new:
            collect = self._work.ranks.collect_stacks
            self._loop.drive(collect(self._note, "ending" if stage == "hung" else "stall"))
            if stage == "hung":
                self._loop.later(NOTES_SECONDS, lambda: self._work.stop({"reason": "hang"}))
        return is_new or stage == "moved"

    def _note(self, stacks: list[Stack]) -> None:
        if self._stage != "moved":
            self._work.status["stall"] = stacks
            self._changed()
