"""Tells the agent whether this rank makes progress, and how much it waits for the other ranks.

The hook's thread looks at torch's flight recorders about ten times a second, at random moments.
The share of looks that find a collective under way is the share of time that the rank waits.
"""

from __future__ import annotations

import os
import select
import time
from contextlib import suppress

from ..wire.hook import Progressed, Watch
from . import collectives, reporter, threads, training

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .agentsocket import AgentSocket

LOOK_SECONDS, REPORT_SECONDS = 0.1, 0.5
MOST_CPU = 0.004  # the share of CPU time for sampling; with many groups we sample less often

# The counts when the default process group last changed. A recorder keeps those of earlier groups.
_before_group: dict[tuple[str, str], int] = {}
_steps_before_group = 0
_has_left = False


def watch() -> None:
    reporter.meter = reporter.meter or Meter().run


reporter.orders.add(Watch.heard_by(lambda _: watch()))


def begin_anew(has_left: bool) -> None:
    """Start counting again, because the default process group has changed."""
    global _before_group, _steps_before_group, _has_left
    _steps_before_group, _has_left = training.count_work(), has_left
    _before_group = _completed(collectives.read_recorders())


class Meter:
    def __init__(self) -> None:
        self._looks = self._waits = 0
        self._reported = time.monotonic()
        self._completed = dict(_before_group)
        self._work = 0, 0
        self._total = 0

    def run(self, agent: AgentSocket) -> None:
        """Sample and report until the agent sends a request."""
        poll, pause = select.poll(), LOOK_SECONDS
        poll.register(agent.descriptor.number, select.POLLIN)
        while not (poll.poll(pause * 1000 * (0.5 + os.urandom(1)[0] / 255)) or threads.must_end):
            began = time.thread_time()
            recorders = self._look()
            cost = time.thread_time() - began
            pause = min(max(LOOK_SECONDS, cost / MOST_CPU), REPORT_SECONDS)
            if time.monotonic() + pause / 2 >= self._reported + REPORT_SECONDS:
                with suppress(KeyError, ValueError, RuntimeError):  # its group is gone
                    agent.send(self._report(recorders))
                self._looks, self._waits, self._reported = 0, 0, time.monotonic()

    def _look(self) -> dict[str, Any]:
        try:
            recorders = collectives.read_recorders()
            enqueued, started, completed = (
                collectives.count(recorders, stage)
                for stage in ("enqueued", "started", "completed")
            )
        except (KeyError, TypeError, ValueError, RuntimeError):  # another torch version's format
            return {}
        # Only with TORCH_NCCL_ENABLE_TIMING does torch know when a GPU has reached a collective.
        reached = {key: enqueued[key] if at < 0 else at for key, at in started.items()}
        self._looks += 1
        self._waits += any(reached[group] != completed[group] for group in reached)
        return recorders

    def _report(self, recorders: dict[str, Any]) -> Progressed:
        completed, is_grouped = _completed(recorders), training.is_grouped()
        calls = _count_calls() if is_grouped else {}
        # torch records neither gloo's send and recv, nor what a CUDA graph replays.
        work = training.count_work(), sum(filter(None, calls.values()))
        has_completed = completed != self._completed
        has_moved = has_completed or work != self._work
        self._completed, self._work = completed, work
        self._total = max(self._total + has_completed, sum(completed.values()))
        # The first call may wait for a rank that still loads. A second shows that it has returned.
        has_exchanged = completed != _before_group or any((n or 0) > 1 for n in calls.values())
        has_stepped = work[0] > _steps_before_group and not _has_left
        return Progressed(
            looks=self._looks,
            waits=self._waits,
            collectives=self._total,
            steps=training.all_steps,
            has_moved=has_moved,
            has_begun=has_stepped or (is_grouped and has_exchanged),
            has_peers=is_grouped and training.world_size() > 1,
            is_nccl_busy=collectives.is_nccl_busy(recorders),
            why_blind=_why_blind(recorders, calls) if is_grouped else None,
        )


def _completed(recorders: dict[str, Any]) -> dict[tuple[str, str], int]:
    return {group: n for group, n in collectives.count(recorders, "completed").items() if n >= 0}


def _count_calls() -> dict[str, int | None]:
    """Return the number of calls for each kind of backend, or None if it does not count them."""
    calls: dict[str, int | None] = {}
    for backend in set(training.backends()):
        kind = backend.name().lower()
        try:
            calls[kind] = (calls.get(kind) or 0) + backend._get_sequence_number_for_group()
        except (AttributeError, RuntimeError):
            calls[kind] = None
    return calls


def _why_blind(recorders: dict[str, Any], calls: dict[str, int | None]) -> str | None:
    if not recorders:
        return "this torch is too old to record its collectives"
    recorded = {kind for (kind, _), n in collectives.count(recorders, "enqueued").items() if n >= 0}
    if not calls and not any(one.get("pg_config") for one in recorders.values()):
        return _is_off("")  # the process group is implemented in Python
    for kind, number in calls.items():
        # NCCL counts its first call before the ranks have met, and records it afterwards.
        if kind in recorded or (number is not None and number < 1 + (kind == "nccl")):
            continue
        if kind not in collectives.RECORDERS:
            return f"torch does not record the collectives of the backend {kind}"
        if kind not in recorders:
            return f"this torch is too old to record the collectives of {kind}"
        if kind == "nccl" or not recorders[kind].get("pg_config"):
            return _is_off(f" for {kind}")
    return None


def _is_off(where: str) -> str:
    return (
        f"torch's flight recorder is off{where} (it needs TORCH_FR_BUFFER_SIZE and"
        " TORCH_NCCL_TRACE_BUFFER_SIZE above 0, and no TORCH_NCCL_BLOCKING_WAIT)"
    )
