"""Whether this rank is waiting for the others.

NCCL's collectives are asynchronous. A rank that waits for one is blocked later, in its own code, at
the first line that needs a result from the GPU. So its stack alone makes it look like a straggler.
"""

from __future__ import annotations

import json
import linecache
import re
import sys

NEEDS_RESULT = ("item", "tolist", "cpu", "synchronize")


def is_waiting(frames: list[tuple[str, int, str]]) -> bool | None:
    """None if nothing shows it either way. Frames come outermost first."""
    if unfinished := _unfinished():
        return any(unfinished)
    file, line, _ = frames[-1]
    calls = re.findall(r"\.(\w+)\(", linecache.getline(file, line))
    return any(name in NEEDS_RESULT for name in (*calls, *(one[2] for one in frames))) or None


def _unfinished() -> list[bool]:
    """For each NCCL group, whether torch's flight recorder has a collective under way."""
    try:
        text = sys.modules["torch"]._C._distributed_c10d._dump_nccl_trace_json(False)
        return [
            int(group["last_enqueued_collective"]) > int(group["last_completed_collective"])
            for group in json.loads(text)["pg_status"].values()
        ]
    except (AttributeError, KeyError, TypeError, RuntimeError):  # no NCCL, or an older torch
        return []
