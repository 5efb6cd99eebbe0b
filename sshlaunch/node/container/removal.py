"""Makes sure that a container is removed. The agent does this, or else its guardian.

A container normally exits by itself as soon as init loses its socket. This module is for a
container that is frozen or only half created. The container's name has the attempt's random part,
so we cannot remove somebody else's container.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import time
from typing import Sequence

from ...files import disk
from ...wire.errors import Refused
from .. import processes
from .images import ask

CLIENT_PATIENCE = 8.0  # longer than init may take to kill the job
GONE = r"(?i)no such container|no container with|already in progress"
# Rootless Podman keeps one such process for all of a user's containers, whoever started it.
PODMANS_OWN = ("catatonit", "podman pause")


def note(record: str, remove: Sequence[str], client: int | None = None) -> None:
    """Record how to remove the container. `client` is the pid of the command that started it."""
    process = processes.look_up(client) if client else None
    details = {"remove": remove, "client": process and process.identity}
    disk.write_atomically(record, json.dumps(details).encode())


def remove(record: str, env: dict[str, str]) -> str | None:
    """Call once init's socket is closed. Return a warning if the container may still be there."""
    try:
        with open(record, "rb") as file:
            details = json.load(file)
    except (OSError, ValueError):
        return None
    problem = None
    if not _ends_within(details["client"], CLIENT_PATIENCE):
        processes.send(-details["client"][0], signal.SIGKILL)
    if details["remove"]:
        try:
            status, _, errors = ask(details["remove"], env)
        except Refused as refusal:
            status, errors = 1, refusal.message
        if status and not re.search(GONE, errors):
            cause = "".join(errors.strip().splitlines()[-1:])
            problem = f"its container may be left ({cause}); run `{' '.join(details['remove'])}`"
    with contextlib.suppress(OSError):
        note(record, [])
    return problem


def remove_after_agent(record: str) -> None:
    """The guardian calls this before it kills its descendants."""
    processes.spare(PODMANS_OWN)
    remove(record, dict(os.environ))


def _ends_within(client: list[object] | None, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while client and (process := processes.look_up(int(str(client[0])))):
        if not process.alive or list(process.identity) != client:
            break
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
