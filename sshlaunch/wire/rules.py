"""The two rules by which a node overrules a coordinator. They do no I/O."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .status import Epoch, Marks, Result, Stop


def objection_to_start(marks: Marks, attempt: int, epoch: Epoch) -> Stop | None:
    """Return why a coordinator of this epoch may not start this attempt, or None if it may."""
    if "stopped" in marks:
        return {"reason": "user", "code": marks["stopped"]}
    if marks.get("ended", -2) >= attempt - 1 or marks.get("epoch", epoch) > epoch:
        return {"reason": "lost", "detail": "another coordinator has taken the job over"}
    return None


def is_final(result: Result | None) -> bool:
    """A node keeps the first final verdict that it gets, so that all coordinators agree."""
    return result is not None and result["state"] != "restarting" and not result["unreached"]
