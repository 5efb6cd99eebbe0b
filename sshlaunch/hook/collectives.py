"""What torch's flight recorders say about this rank's collectives.

NCCL's collectives are asynchronous. A rank that waits for one is blocked later, in its own code, at
the first line that needs a result from the GPU. So its stack alone makes it look like a straggler.
"""

from __future__ import annotations

import json
import linecache
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Collection

NEEDS_RESULT = ("item", "tolist", "cpu", "synchronize")
RECORDERS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}


def read_recorders(with_entries: Collection[str] = ()) -> dict[str, Any]:
    """Return each backend's flight recorder. This takes 0.1 ms, or up to 0.3 s with entries."""
    native = getattr(sys.modules["torch"]._C, "_distributed_c10d", None)
    dumps = {backend: getattr(native, name, None) for backend, name in RECORDERS.items()}
    return {kind: json.loads(dump(kind in with_entries)) for kind, dump in dumps.items() if dump}


def count(recorders: dict[str, Any], stage: str) -> dict[tuple[str, str], int]:
    """Return the number of the last collective that has reached `stage`, by backend and group.

    The stages are enqueued, started and completed. The number is -1 if there is no such collective.
    NCCL numbers its sends and its collectives apart, so a later number may be the smaller one.
    """
    return {
        (backend, name): int(group[f"last_{stage}_collective"])
        for backend, recorder in recorders.items()
        for name, group in recorder.get("pg_status", {}).items()
    }


def is_nccl_busy(recorders: dict[str, Any]) -> bool:
    enqueued, completed = count(recorders, "enqueued"), count(recorders, "completed")
    return any(enqueued[group] != completed[group] for group in enqueued if group[0] == "nccl")


def describe_wait(frames: list[tuple[str, int, str]], is_ending: bool) -> dict[str, Any]:
    """Say whether the rank waits for a collective (None if unknown), and for which one."""
    try:
        # Reading NCCL's entries can spoil the capture of a CUDA graph, so avoid it in a live job.
        may_read = is_ending or is_nccl_busy(read_recorders())
        recorders = read_recorders(with_entries=RECORDERS if may_read else ["gloo"])
        awaited = {kind: _awaited(one.get("entries", [])) for kind, one in recorders.items()}
    except (AttributeError, KeyError, TypeError, RuntimeError):  # an older torch
        recorders, awaited = {}, {}
    if recorders.get("nccl", {}).get("pg_status"):
        is_waiting: bool | None = awaited["nccl"] is not None
    else:
        file, line, _ = frames[-1]
        calls = re.findall(r"\.(\w+)\(", linecache.getline(file, line))
        names = (*calls, *(frame[2] for frame in frames))
        is_waiting = any(name in NEEDS_RESULT for name in names) or None
    return {"is_waiting": is_waiting, "collective": next(filter(None, awaited.values()), None)}


def _awaited(entries: list[dict[str, Any]]) -> str | None:
    """Return the name of the oldest operation that has not completed.

    The sends of a batch stay "scheduled" for ever. A last entry with their numbers has the state.
    """
    batches: dict[str, list[dict[str, Any]]] = {}
    for entry in entries:
        numbers = [entry.get(name) for name in ("pg_id", "collective_seq_id", "p2p_seq_id")]
        batches.setdefault(str(numbers), []).append(entry)
    for batch in batches.values():
        if not batch[-1]["retired"] and batch[-1]["state"] != "completed":
            return str(batch[0]["profiling_name"]).partition(":")[2].partition(" ")[0]
    return None
