"""Which rank this process is, and how the hook keeps out of its way. Every interpreter loads it."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_OWNER = "_SSHLAUNCH_OWNER"  # PID:RANK


def quietly(action: Callable[..., object], *arguments: Any) -> None:
    """The job must never fail because of the hook."""
    try:
        action(*arguments)
    except Exception:
        return


def claim(rank: str) -> None:
    """Children inherit RANK, so the first interpreter to have it marks it as its own."""
    os.environ[_OWNER] = f"{os.getpid()}:{rank}"


def claimed_by_ancestor() -> str | None:
    """Return the rank that an ancestor has claimed, which is empty if that one is no rank."""
    owner, _, rank = os.environ.get(_OWNER, "").partition(":")
    return rank if owner and owner != str(os.getpid()) else None
