"""Registers this interpreter with the agent, whether it is new or a fork of a warm process."""

from __future__ import annotations

import os
import sys

from .process import claim

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.hook import Fork


def join_job(why_cold: str | None, fork: Fork | None = None) -> None:
    """For a fork of a warm process, `fork` has the pids of its stand-in and its monitor."""
    from ..wire.hook import RunsCold
    from . import agentsocket, reporter

    agentsocket.path = os.environ["_SSHLAUNCH_SOCKET"]
    rank = own_rank()
    claim(rank)
    reporter.connect(int(rank) if rank.isdigit() else None, fork)
    if why_cold:
        reporter.tell(RunsCold(reason=why_cold))
    for text in reporter.early_notes:
        reporter.note(text)


def fall_back_on_own_copy() -> None:
    """Also import from the job's copy of the hook: the warm server's goes when it exits."""
    own = f"{os.environ['_SSHLAUNCH_SCRATCH']}/hook/"
    root = __name__.partition(".")[0]
    for package in filter(sys.modules.__contains__, (root, f"{root}.hook", f"{root}.wire")):
        sys.modules[package].__path__.append(own + package.replace(".", "/"))


def own_rank() -> str:
    return os.environ.get("RANK", "") if "LOCAL_RANK" in os.environ else ""
