"""Waits until the driver has freed the GPU memory of an attempt that is about to be restarted.

A restart already waits for exclusive GPUs. On shared GPUs it would start at once, and run out of
memory.
"""

from __future__ import annotations

import os
import time

from . import nvidia

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

    from ..job.work import Work
    from ..loop import Loop

SLACK = 1 << 30
REMARK_SECONDS, PATIENCE = 5.0, 120.0


def await_free_memory(
    loop: Loop, work: Work, tool: str, env: dict[str, str], before: list[dict[str, Any]]
) -> Iterator[float]:
    """`before` describes the job's GPUs at the time when the job leased them."""
    began = time.monotonic()
    while not work.status.get("cancelled"):
        answers: list[list[int] | Exception] = []
        loop.in_thread(lambda: _still_held(tool, env, before), answers.append)
        while not (answers or work.status.get("cancelled")):
            yield 0.01
        if not (answers and isinstance(held := answers[0], list) and held):
            return
        waited, gpus = time.monotonic() - began, ",".join(map(str, held))
        if waited > PATIENCE:
            work.warn(f"the memory of GPU {gpus} is still in use; restarting anyway")
            return
        if waited > REMARK_SECONDS:
            work.warn(f"the restart waits until the driver has freed the memory of GPU {gpus}")
        yield 0.5


def _still_held(tool: str, env: dict[str, str], before: list[dict[str, Any]]) -> list[int]:
    """Return the GPUs that use more memory than before, not counting other live processes."""
    now = {gpu["uuid"]: gpu["memory_used"] or 0 for gpu in nvidia.read_gpus(tool, env)}
    running, held = nvidia.read_processes(tool, env), []
    for gpu in before:
        earlier = {one["pid"]: one["memory"] or 0 for one in (*gpu["processes"], *gpu["desktop"])}
        others = sum(
            one["memory"] or 0
            for one in running
            if one["uuid"] == gpu["uuid"]
            if one["pid"] in earlier or os.path.exists(f"/proc/{one['pid']}")
        )
        unexplained = max(0, (gpu["memory_used"] or 0) - sum(earlier.values()))
        if now.get(gpu["uuid"], 0) - others > unexplained + SLACK:
            held.append(gpu["index"])
    return held
