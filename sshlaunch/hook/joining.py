"""Registers this interpreter with the agent, whether it is new or a fork of a warm process."""

from __future__ import annotations

import os
import sys

from .process import claim


def join_job(why_cold: str | None, fork: dict[str, int] | None = None) -> None:
    """For a fork of a warm process, `fork` has the pids of its stand-in and its monitor."""
    from . import agentsocket, reporter

    agentsocket.path = os.environ["_SSHLAUNCH_SOCKET"]
    rank = own_rank()
    claim(rank)
    reporter.connect(int(rank) if rank.isdigit() else None, fork)
    if why_cold:
        reporter.tell("cold", reason=why_cold)
    for text in reporter.early_notes:
        reporter.note(text)


def fall_back_on_own_copy() -> None:
    """Also import from the job's copy of the hook: the holder's copy is removed when it exits."""
    own = f"{os.environ['_SSHLAUNCH_SCRATCH']}/hook/"
    for package in (__package__, __package__.partition(".")[0]):
        sys.modules[package].__path__.append(own + package.replace(".", "/"))


def own_rank() -> str:
    return os.environ.get("RANK", "") if "LOCAL_RANK" in os.environ else ""
