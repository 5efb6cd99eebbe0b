"""Notices when a job selects GPUs that it was not given, and that others are using."""

from __future__ import annotations

from ...wire.gpus import IDLE_MEMORY, visible_uuids
from . import view

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...wire.status import Objection


def object_to_strays(
    tool: str,
    env: dict[str, str],
    job: str,
    earlier: list[dict[str, Any]],
    choice: tuple[str, str | None],
) -> Objection | None:
    """`choice` has two values of CUDA_VISIBLE_DEVICES: ours, and the job's own.

    `earlier` are the GPUs as they were before the job started.
    """
    given, visible = choice
    if visible is not None and set(visible.split(",")) <= {*given.split(","), ""}:
        return None
    gpus = view.look(tool, env, with_cpus=False, with_memory=False)["gpus"]
    uuids = set(visible_uuids(gpus, visible)) - set(visible_uuids(gpus, given))
    were_used = {gpu["uuid"] for gpu in earlier if _is_used(gpu)}

    def is_others(gpu: dict[str, Any]) -> bool:
        # A process that we cannot see may be the job's own, unless it was there first.
        seen = any(one["user"] and one["job"] != job for one in gpu["processes"])
        return bool(gpu["lock"] or seen or (gpu["uuid"] in were_used and _is_used(gpu)))

    busy = ",".join(str(gpu["index"]) for gpu in gpus if gpu["uuid"] in uuids and is_others(gpu))
    if not busy:
        return None
    change = "unsets" if visible is None else "sets"
    setting = "CUDA_VISIBLE_DEVICES" + ("" if visible is None else f"={visible}")
    return (
        "busy-gpu",
        f"the job was given GPU {given}, but it {change} {setting}, and so would use GPU {busy},"
        " which someone else has",
        "leave that variable alone and choose GPUs with --gpu or --include",
    )


def _is_used(gpu: dict[str, Any]) -> bool:
    unexplained = (gpu["memory_used"] or 0) - gpu["desktop_memory"] - gpu["cached_memory"]
    return bool(gpu["processes"] or gpu["hidden_load"] or unexplained > IDLE_MEMORY)
