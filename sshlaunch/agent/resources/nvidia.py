"""What nvidia-smi says. Sizes are bytes, and what it does not know is None."""

from __future__ import annotations

import os
import re

from ...protocol import Refusal
from .tools import number, one_line, run_tool

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HINT = "have its NVIDIA driver repaired, leave it out with --exclude, or use --gpu none"
FIELDS = (
    "index,uuid,name,memory.total,memory.used,memory.free,utilization.gpu,"
    "driver_version,compute_mode"
)
MIG_FIELD = "mig.mode.current"
CSV = "--format=csv,noheader,nounits"
INVALID_ARGUMENT, NOT_FOUND, CORRUPT_INFOROM = 2, 6, 14
DRIVER_GPUS = "/proc/driver/nvidia/gpus"


def read_gpus(tool_path: str, env: dict[str, str]) -> list[dict[str, Any]]:
    """Raises Refusal for a broken driver, which must never pass for a node without GPUs."""
    status, text = run_tool([tool_path, f"--query-gpu={FIELDS},{MIG_FIELD}", CSV], env, HINT)
    if status == INVALID_ARGUMENT:  # a driver older than MIG
        status, text = run_tool([tool_path, f"--query-gpu={FIELDS}", CSV], env, HINT)
    if status == NOT_FOUND and "No devices were found" in text and not _driver_has_gpus():
        return []
    _check(status, text)
    gpus = parse_gpus(text)
    if not gpus or "Unable to determine the device handle" in text:
        raise Refusal(f"nvidia-smi did not list every GPU: {_complaint(text)}", HINT)
    return gpus


def read_processes(tool_path: str, env: dict[str, str]) -> list[dict[str, Any]]:
    query = "--query-compute-apps=gpu_uuid,pid,used_gpu_memory,process_name"
    status, text = run_tool([tool_path, query, CSV], env, HINT)
    _check(status, text)
    return parse_processes(text)


def read_near_cpus(tool_path: str, env: dict[str, str]) -> dict[int, list[int]]:
    """By GPU index. Empty where the machine does not say, as in many virtual ones."""
    return parse_topology(run_tool([tool_path, "topo", "-m"], env, HINT)[1])


def parse_gpus(text: str) -> list[dict[str, Any]]:
    gpus = []
    for cells in (line.split(", ") for line in text.splitlines()):
        if len(cells) < 9 or not cells[0].isdigit():
            continue  # a warning
        if not re.fullmatch(r"GPU-[\w-]+", cells[1]):  # it will name a file
            raise Refusal(f"nvidia-smi cannot identify GPU {cells[0]}: {one_line(cells[1])}", HINT)
        load = number(cells[6])
        gpus.append(
            {
                "index": int(cells[0]),
                "uuid": cells[1],
                "name": one_line(cells[2]),
                "memory": _bytes(cells[3]),
                "memory_used": _bytes(cells[4]),
                "memory_free": _bytes(cells[5]),
                "utilization": None if load is None else round(load),
                "driver_version": cells[7],
                "compute_mode": cells[8],
                "mig": cells[9:] == ["Enabled"],
                "needs_reset": any("requires reset" in c or "is lost" in c for c in cells),
            }
        )
    return gpus


def parse_processes(text: str) -> list[dict[str, Any]]:
    return [
        {
            "uuid": cells[0],
            "pid": int(cells[1]) if cells[1].isdigit() else None,
            "memory": _bytes(cells[2]),
            "name": "" if cells[3].startswith("[") else one_line(os.path.basename(cells[3]), 40),
        }
        for cells in (line.split(", ", 3) for line in text.splitlines())
        if len(cells) == 4 and cells[0].startswith("GPU-")
    ]


def parse_topology(text: str) -> dict[int, list[int]]:
    """Empty cells shift the columns, but a row's first number is always its CPU affinity."""
    near = {}
    for row in re.finditer(r"^GPU(\d+)\t(.*)", re.sub(r"\x1b\[\d*m", "", text), re.MULTILINE):
        for cell in row[2].split():
            if cell == "N/A":
                break
            if re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", cell):
                spans = [[int(end) for end in span.split("-")] for span in cell.split(",")]
                near[int(row[1])] = [cpu for one in spans for cpu in range(one[0], one[-1] + 1)]
                break
    return near


def visible_uuids(gpus: list[dict[str, Any]], setting: str | None) -> list[str]:
    """Those that CUDA_VISIBLE_DEVICES lets through. CUDA stops at the first invalid entry."""
    if setting is None:
        return [gpu["uuid"] for gpu in gpus]
    found: list[str] = []
    for entry in (word.strip() for word in setting.split(",")):
        if entry.startswith("MIG-"):
            return found + [gpu["uuid"] for gpu in gpus if gpu["mig"]]
        named = [
            gpu["uuid"]
            for gpu in gpus
            if entry == str(gpu["index"]) or (entry[:4] == "GPU-" and gpu["uuid"].startswith(entry))
        ]
        if len(named) != 1:
            break
        found += named
    return found


def _driver_has_gpus() -> bool:
    """GPUs that failed to initialise are also reported as "No devices were found"."""
    return os.path.isdir(DRIVER_GPUS) and bool(os.listdir(DRIVER_GPUS))


def _check(status: int, text: str) -> None:
    if status not in (0, CORRUPT_INFOROM):
        raise Refusal(f"nvidia-smi failed with status {status}: {_complaint(text)}", HINT)


def _complaint(text: str) -> str:
    lines = [line for line in text.splitlines() if not re.match(r"\d+, ", line)]
    return one_line(" ".join(lines)) or "it printed nothing"


def _bytes(mebibytes: str) -> int | None:
    value = number(mebibytes)
    return None if value is None else int(value) << 20
