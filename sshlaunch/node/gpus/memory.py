"""Enforces a job's memory limit, without cgroups.

Adding up RSS would count a page once for each forked DataLoader worker that shares it, and would
count mapped files, which the kernel can drop. So we add up the PSS of anonymous and shared memory.
The kernel must walk page tables to compute PSS, so we read it only when the RSS sum is too high.
"""

from __future__ import annotations

import time

from ...files.proc import read_sizes
from .. import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

    from ..job.work import Work
    from ..loop import Loop

SAMPLE_SECONDS, LONGEST_PAUSE = 1.0, 30.0
SAMPLES_OVER = 2  # processes are read one by one, so a single sum may count a page twice


class MemoryWatch:
    def __init__(self, loop: Loop, work: Work, limit: int, allowance: str) -> None:
        """`allowance` is the limit in words."""
        self._loop = loop
        self._work = work
        self._limit = limit
        self._allowance = allowance
        self._over = 0
        self._began = 0.0

    def sample(self) -> None:
        self._began = time.monotonic()
        self._loop.in_thread(self._measure, self._judge)

    def _measure(self) -> int:
        return measure((one.real_pid for one in processes.descendants().values()), self._limit)

    def _judge(self, used: Any) -> None:
        if self._work.status["phase"] != "running":
            return
        self._over = self._over + 1 if isinstance(used, int) and used > self._limit else 0
        if self._over < SAMPLES_OVER:
            # Walking the page tables of a huge job takes seconds, and slows it meanwhile.
            pause = min(max(SAMPLE_SECONDS, 10 * (time.monotonic() - self._began)), LONGEST_PAUSE)
            self._loop.later(SAMPLE_SECONDS / 4 if self._over else pause, self.sample)
            return
        size = f"{used / 2**30:.1f} GiB" if used >= 2**30 else f"{used >> 20} MiB"
        self._work.stop(
            {
                "reason": "limit",
                "detail": f"the job used {size} of memory, over its limit of {self._allowance}",
                "hint": "raise --mem-per-gpu, or use fewer DataLoader workers",
            }
        )


def measure(pids: Iterable[int], limit: int) -> int:
    """Return the bytes that these processes use. A result up to `limit` is only an upper bound."""
    statuses = {pid: read_sizes(f"/proc/{pid}/status") for pid in pids}
    bound = sum(_sum(one, "VmRSS", "VmSwap") - _sum(one, "RssFile") for one in statuses.values())
    if bound <= limit:
        return bound
    return sum(_share(pid, status) for pid, status in statuses.items())


def _share(pid: int, status: dict[str, int]) -> int:
    shares = read_sizes(f"/proc/{pid}/smaps_rollup") or read_sizes(f"/proc/{pid}/smaps")
    if "Pss_Anon" in shares:
        return _sum(shares, "Pss_Anon", "Pss_Shmem", "SwapPss")
    # Before Linux 5.3, PSS is not split by kind. This estimate may be too low, never too high.
    return max(0, _sum(shares, "Pss", "SwapPss") - status.get("RssFile", 0))


def _sum(sizes: dict[str, int], *names: str) -> int:
    return sum(sizes.get(name, 0) for name in names)
