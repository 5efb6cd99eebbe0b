"""Reads GPU facts from nvidia-smi. Sizes are in bytes, and unknown values are None."""

from __future__ import annotations

import glob
import os
import re

from ...wire.errors import Refused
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
# nvidia-smi's exit statuses.
INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, NO_DRIVER = 2, 3, 6, 9
NO_LIBRARY, CORRUPT_INFOROM = 12, 14
DRIVER_GPUS = "/proc/driver/nvidia/gpus"
PCI_DEVICES = "/sys/bus/pci/devices"
PCI_VENDOR, PCI_DISPLAY_CLASS = "0x10de", "0x03"
OTHER_DEVICES = ("/dev/dxg", "/dev/nvgpu", "/dev/nvhost-gpu")  # in WSL and on a Jetson
UUID = r"GPU-[\w-]+|[0-9a-fA-F][0-9a-fA-F-]{7,}"  # a Jetson's UUID has no prefix


def read_gpus(tool_path: str, env: dict[str, str]) -> list[dict[str, Any]]:
    """List the GPUs. A broken driver raises Refused: it must not look like a node without GPUs."""
    status, text = run_tool([tool_path, f"--query-gpu={FIELDS},{MIG_FIELD}", CSV], env, HINT)
    if status == INVALID_ARGUMENT:  # the driver is too old to know MIG
        status, text = run_tool([tool_path, f"--query-gpu={FIELDS}", CSV], env, HINT)
    if status == NOT_FOUND and "No devices were found" in text and not _driver_has_gpus():
        return []
    if status in (NO_DRIVER, NO_LIBRARY) and not _may_have_gpus():
        return []  # a CPU node that has the same software as the GPU nodes
    _check(status, text)
    gpus = parse_gpus(text)
    if not gpus or "Unable to determine the device handle" in text:
        raise Refused(f"nvidia-smi did not list every GPU: {_complaint(text)}", HINT)
    return gpus


def read_processes(tool_path: str, env: dict[str, str]) -> list[dict[str, Any]]:
    query = "--query-compute-apps=gpu_uuid,pid,used_gpu_memory,process_name"
    status, text = run_tool([tool_path, query, CSV], env, HINT)
    if status == NOT_SUPPORTED:
        return []
    _check(status, text)
    return parse_processes(text)


def read_details(tool_path: str, env: dict[str, str]) -> dict[str, dict[str, Any]]:
    """Return, by UUID, the facts that only the slow, full report has. Empty if it is missing."""
    return parse_details(run_tool([tool_path, "-q"], env, HINT)[1])


def read_near_cpus(tool_path: str, env: dict[str, str]) -> dict[int, list[int]]:
    """Return the CPUs near each GPU, by index. Empty if that is unknown, as in many VMs."""
    return parse_topology(run_tool([tool_path, "topo", "-m"], env, HINT)[1])


def parse_gpus(text: str) -> list[dict[str, Any]]:
    gpus = []
    for cells in (line.split(", ") for line in text.splitlines()):
        if len(cells) < 9 or not cells[0].isdigit():
            continue  # this line is a warning
        if cells[1] in ("N/A", "[N/A]") and "nvgpu" in cells[2]:
            cells[1] = f"GPU-{cells[0]}"  # a Jetson's GPU is built in, so its index never changes
        if not re.fullmatch(UUID, cells[1]):  # the UUID becomes a file name
            raise Refused(f"nvidia-smi cannot identify GPU {cells[0]}: {one_line(cells[1])}", HINT)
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
            "name": _program(cells[3]),
        }
        for cells in (line.split(", ", 3) for line in text.splitlines())
        if len(cells) == 4 and re.fullmatch(UUID, cells[0])
    ]


def parse_details(text: str) -> dict[str, dict[str, Any]]:
    details = {}
    for section in re.split(r"^GPU \S+$", text, flags=re.MULTILINE)[1:]:
        head, *rest = re.split(r"^(?= +Process ID +:)", section, flags=re.MULTILINE)
        fields = _fields(head)
        details[fields.get("GPU UUID", "")] = {
            "has_display": fields.get("Display Active") == "Enabled",
            "has_system_memory": fields.get("Addressing Mode") == "ATS",
            "processes": [
                {
                    "pid": int(one["Process ID"]),
                    "type": one.get("Type", ""),
                    "name": _program(one.get("Name", "")),
                    "memory": _bytes(one.get("Used GPU Memory", "")),
                }
                for one in map(_fields, rest)
                if one.get("Process ID", "").isdigit()
            ],
        }
    return details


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


def _driver_has_gpus() -> bool:
    """GPUs that failed to initialise are also reported as "No devices were found"."""
    return os.path.isdir(DRIVER_GPUS) and bool(os.listdir(DRIVER_GPUS))


def _may_have_gpus() -> bool:
    """Look for GPUs without calling the driver. If the PCI bus is hidden, assume there are some."""
    if _driver_has_gpus() or any(map(os.path.exists, OTHER_DEVICES)):
        return True
    try:
        for device in glob.glob(f"{PCI_DEVICES}/*"):
            with open(f"{device}/vendor") as vendor, open(f"{device}/class") as kind:
                if vendor.read().strip() == PCI_VENDOR and kind.read(4) == PCI_DISPLAY_CLASS:
                    return True
    except OSError:
        return True
    return not os.path.isdir(PCI_DEVICES)


def _fields(text: str) -> dict[str, str]:
    """Parse lines of `name : value`. If a name is repeated, the first value counts."""
    return dict(reversed(re.findall(r"^ +(\S.*?) +: (.*?) *$", text, re.MULTILINE)))


def _program(command: str) -> str:
    """Return the bare program name. A browser's process name also holds options and paths."""
    path = command.partition(" --")[0]
    return "" if path.startswith("[") else one_line(os.path.basename(path), 40)


def _check(status: int, text: str) -> None:
    if status not in (0, CORRUPT_INFOROM):
        raise Refused(f"nvidia-smi failed with status {status}: {_complaint(text)}", HINT)


def _complaint(text: str) -> str:
    lines = [line for line in text.splitlines() if not re.match(r"\d+, ", line)]
    return one_line(" ".join(lines)) or "it printed nothing"


def _bytes(mebibytes: str) -> int | None:
    value = number(mebibytes)
    return None if value is None else int(value) << 20
