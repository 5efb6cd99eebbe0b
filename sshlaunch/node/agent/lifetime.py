"""When an agent stops its job by itself, and when it may exit. These rules do no I/O."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

    from ...wire.status import Status, Stop

CLOSED_LINK_SECONDS = 10.0
STEERING_SECONDS = 20.0
BROKE_BEFORE_START = "its link broke just before the start"


class Sight:
    """What an agent sees of the coordinators. All values are in seconds."""

    def __init__(
        self, orphan_timeout: float, silences: list[float], steering: list[float], unsteered: float
    ) -> None:
        self.orphan_timeout = orphan_timeout
        self.silences = silences  # for each that is connected
        self.steering = steering  # the same, for those that steer the job
        self.unsteered = unsteered  # since the link of one that steered has last closed


def is_steered(sight: Sight) -> bool:
    return any(silence < STEERING_SECONDS for silence in sight.steering)


def reason_to_stop(status: Status, sight: Sight) -> Stop | None:
    """For an attempt that has not finished."""
    is_silent = bool(sight.steering) and min(sight.steering) > sight.orphan_timeout
    if status.get("detached"):
        return None
    if status["phase"] == "preparing":
        is_lost = is_silent or not sight.steering
        return {"reason": "lost", "detail": BROKE_BEFORE_START} if is_lost else None
    if is_silent:
        return {"reason": "orphaned", "detail": "the launcher fell silent"}
    if not sight.steering and sight.unsteered > CLOSED_LINK_SECONDS:
        detail = f"the link to the launcher closed, and stayed so for {CLOSED_LINK_SECONDS:g}s"
        return {"reason": "orphaned", "detail": detail}
    return None


def is_needed(status: Status, sight: Sight, has_record: bool, is_safe: Callable[[], bool]) -> bool:
    """For a finished attempt. `is_safe` tells whether its result would outlast this agent."""
    if any(silence < sight.orphan_timeout for silence in sight.silences):
        return True
    # Without a record, no later command can ask for the result, so only a reconnect is awaited.
    patience = sight.orphan_timeout if has_record else CLOSED_LINK_SECONDS
    is_awaited = status.get("detached") or sight.unsteered < patience
    return bool(is_awaited and status.get("started") and not is_safe())
