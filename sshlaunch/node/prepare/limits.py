"""Gives the job the umask, limits, CPU affinity and niceness that --setup has set."""

from __future__ import annotations

import contextlib
import os
import re
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

# The letters of bash's ulimit, each with its limit and unit.
LIMITS = {
    "c": ("CORE", 1024),
    "d": ("DATA", 1024),
    "e": ("NICE", 1),
    "f": ("FSIZE", 1024),
    "i": ("SIGPENDING", 1),
    "l": ("MEMLOCK", 1024),
    "m": ("RSS", 1024),
    "n": ("NOFILE", 1),
    "q": ("MSGQUEUE", 1),
    "r": ("RTPRIO", 1),
    "s": ("STACK", 1024),
    "t": ("CPU", 1),
    "u": ("NPROC", 1),
    "v": ("AS", 1024),
}
# Only the soft limit of these is lowered. A hard limit cannot be raised again, and a low one could
# stop the agent itself.
SOFT_ONLY = "dfntuv"


class Limits:
    def __init__(self, umask: str, soft: str, hard: str, process: str) -> None:
        """Take the setup shell's output. `process` is its /proc status and stat, if any."""
        self._umask = int(umask, 8)
        self._limits = _changed_limits(soft, hard)
        self._process = process

    def adopt(self) -> Callable[[], None]:
        """Apply the settings to the agent just before it starts the job, which inherits them.

        Return a function that undoes the settings that could harm the agent.
        """
        if allowed := re.search(r"Cpus_allowed:\s*(\S+)", self._process):
            mask = int(allowed[1].replace(",", ""), 16)
            niceness = int(self._process.rpartition(")")[2].split()[16])
            with contextlib.suppress(OSError):  # the setup may have used sudo to set these
                os.sched_setaffinity(0, [n for n in range(mask.bit_length()) if mask >> n & 1])
                os.setpriority(os.PRIO_PROCESS, 0, niceness)
        own_umask = os.umask(self._umask)
        own = {number: resource.getrlimit(number)[0] for number in self._limits}
        for number, limit in self._limits.items():
            with contextlib.suppress(ValueError):
                resource.setrlimit(number, limit)

        def undo() -> None:
            os.umask(own_umask)
            for number, soft in own.items():
                with contextlib.suppress(ValueError):  # the hard limit may now be lower
                    resource.setrlimit(number, (soft, self._limits[number][1]))

        return undo


def _changed_limits(soft: str, hard: str) -> dict[int, tuple[int, int]]:
    """From `ulimit -Sa` and `ulimit -Ha`, return the limits that differ from the agent's."""
    changed = {}
    softs, hards = _by_letter(soft), _by_letter(hard)
    for letter, (name, unit) in LIMITS.items():
        number = getattr(resource, f"RLIMIT_{name}", None)
        if number is None or letter not in softs or letter not in hards:
            continue
        own = resource.getrlimit(number)
        new_soft, new_hard = _size(softs[letter], unit, own[0]), _size(hards[letter], unit, own[1])
        if letter in SOFT_ONLY and 0 <= new_hard <= (own[1] if own[1] >= 0 else new_hard):
            new_hard = own[1]
        if (new_soft, new_hard) != own:
            changed[number] = new_soft, new_hard
    return changed


def _by_letter(listing: str) -> dict[str, str]:
    """Read lines such as `open files  (-n) 1024`."""
    pairs = (line.rpartition(")") for line in listing.splitlines())
    return {label[-1:]: value.strip() for label, _, value in pairs}


def _size(text: str, unit: int, own: int) -> int:
    if not text.isdigit():
        return resource.RLIM_INFINITY
    return own if own // unit == int(text) else int(text) * unit  # bash rounds down
