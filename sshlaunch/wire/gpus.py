"""The requests about GPUs, CPUs and memory, and the rules that both ends apply to them."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def visible_uuids(gpus: list[dict[str, Any]], setting: str | None) -> list[str]:
    """Return the UUIDs that CUDA_VISIBLE_DEVICES selects. CUDA stops at the first bad entry."""
    if setting is None:
        return [gpu["uuid"] for gpu in gpus]
    found: list[str] = []
    for entry in (word.strip() for word in setting.split(",")):
        if entry.startswith("MIG-"):
            return found + [gpu["uuid"] for gpu in gpus if gpu["mig"]]
        named = [
            gpu["uuid"]
            for gpu in gpus
            if entry == str(gpu["index"])
            or (entry[:4] == "GPU-" and gpu["uuid"].replace("GPU-", "").startswith(entry[4:]))
        ]
        if len(named) != 1:
            break
        found += named
    return found


IDLE_MEMORY = 1 << 30  # more unexplained memory means that a container hides a process
