"""How fast a job makes progress, and whether one rank slows the others down.

Ranks that exchange gradients all take equally long for a step. But the slowest rank never has to
wait for the others, so it is the rank that is least often found in a collective.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import mean
from typing import Literal

from sshlaunch.spec.units import format_duration
from sshlaunch.wire.status import Pace, Span

LEAST_LEAD = 0.1  # all other ranks must wait longer than the slowest by this share of their time
LEAST_SIGMAS = 4.0  # the lead must also exceed the sampling noise
LEAST_LOOKS = 8  # samples needed in each part of a window
LEAST_EVENTS = 3  # events needed to compute a rate
STALL_SECONDS, STALL_PERIODS = 10.0, 5


def find_slowest(paces: Sequence[Pace]) -> int | None:
    """`paces` has all ranks of the job."""
    by_rank = {pace["rank"]: pace["windows"] for pace in paces if pace["rank"] is not None}
    if len(by_rank) < max(2, sum(pace["rank"] is not None for pace in paces)):
        return None  # one rank, or several worlds
    windows = (dict(zip(by_rank, one, strict=True)) for one in zip(*by_rank.values(), strict=True))
    return next((rank for rank in map(_slowest_in, windows) if rank is not None), None)


def describe_rate(paces: Sequence[Pace]) -> str:
    """Describe the rate of optimizer steps, or else of collectives. Empty if there are too few."""
    period, noun = _period(paces, "steps"), "step"
    between = _period(paces, "collectives")
    quiet = min((pace["quiet"] for pace in paces if pace["quiet"] is not None), default=0.0)
    if quiet > max(STALL_SECONDS, STALL_PERIODS * (between or 0.0)):
        return f"none for {format_duration(round(quiet))}"
    if period is None:
        period, noun = between, "collective"
    if period is None:
        return ""
    if period > 1:
        return f"{format_duration(period)}/{noun}"
    return f"{1 / period:,.{1 if period > 0.1 else 0}f} {noun}s/s"


def _slowest_in(window: dict[int, list[Span]]) -> int | None:
    """Return a rank that is slow in every part of the window, not just during a checkpoint."""
    spans = [span for parts in window.values() for span in parts]
    if any(span["looks"] < LEAST_LOOKS or not span["collectives"] for span in spans):
        return None
    rank, runner_up = sorted(window, key=lambda one: _share(window[one]))[:2]
    lead = _share(window[runner_up]) - _share(window[rank])
    both = _share([*window[rank], *window[runner_up]])
    weight = sum(1 / sum(span["looks"] for span in window[one]) for one in (rank, runner_up))
    if lead < max(LEAST_LEAD, LEAST_SIGMAS * math.sqrt(both * (1 - both) * weight)):
        return None
    for part, own in enumerate(window[rank]):
        others = mean(_share([parts[part]]) for other, parts in window.items() if other != rank)
        if others - _share([own]) < lead / 2:
            return None
    return rank


def _share(spans: Sequence[Span]) -> float:
    return sum(span["waits"] for span in spans) / sum(span["looks"] for span in spans)


def _period(paces: Sequence[Pace], what: Literal["steps", "collectives"]) -> float | None:
    """Return the busiest rank's seconds per event, in the shortest window with enough events."""
    for window in zip(*(pace["windows"] for pace in paces), strict=True):
        events, seconds = max(
            (sum(span[what] for span in spans), sum(span["seconds"] for span in spans))
            for spans in window
        )
        if events >= LEAST_EVENTS:
            return seconds / events
    return None
