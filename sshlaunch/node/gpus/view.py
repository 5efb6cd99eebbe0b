"""Reads this node's GPUs, CPUs and memory, and who uses them."""

from __future__ import annotations

import os
import sys

from ...files import proc
from ...wire.gpus import Resources, visible_uuids
from .. import processes
from . import leases, nvidia, occupants, places
from .tools import user_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


HOST_PID_NAMESPACE = 0xEFFFFFFC  # the fixed inode number that the kernel gives it


def look(tool: str | None, env: dict[str, str], with_cpus: bool, with_memory: bool) -> Resources:
    """`tool` is the path of nvidia-smi, or None to skip the GPUs."""
    stamp = leases.stamp()  # read first, so that a change during this call is noticed later
    gpus = nvidia.read_gpus(tool, env) if tool else []
    if tool and gpus:
        _add_occupants(gpus, tool, env)
    near = nvidia.read_near_cpus(tool, env) if tool and gpus and with_cpus else {}
    held: dict[str, Any] = {"jobs": [], "locks": {}, "machine_key": ""}
    waiting = []
    if gpus or with_cpus or with_memory:
        with leases.behind_gate() as folder:
            held = leases.read_leases(folder, [gpu["uuid"] for gpu in gpus])
            waiting = places.read_places(folder)
    jobs, locks = held["jobs"], held["locks"]
    agents = {job["pid"]: job["job"] for job in jobs}
    visible = visible_uuids(gpus, env.get("CUDA_VISIBLE_DEVICES"))
    for gpu in gpus:
        gpu.update(
            visible=gpu["uuid"] in visible,
            lock=locks[gpu["uuid"]],
            near_cpus=near.get(gpu["index"], []),
            processes=[_describe(one, agents) for one in gpu["processes"]],
            desktop=[_describe(one, agents) for one in gpu["desktop"]],
        )
    sizes = proc.read_sizes("/proc/meminfo")
    return {
        "gpus": gpus,
        "jobs": jobs,
        "places": waiting,
        "stamp": stamp,
        "machine_key": held["machine_key"],
        "found_no_devices": bool(tool and not gpus),
        "cpus": _usable_cpus() if with_cpus else [],
        "memory": sizes.get("MemTotal", 0),
        "memory_available": sizes.get("MemAvailable", 0),
    }


def _add_occupants(gpus: list[dict[str, Any]], tool: str, env: dict[str, str]) -> None:
    running = nvidia.read_processes(tool, env)
    pairs = [(gpu, [one for one in running if one["uuid"] == gpu["uuid"]]) for gpu in gpus]
    in_doubt = any(occupants.is_in_doubt(*pair) for pair in pairs)
    details = nvidia.read_details(tool, env) if in_doubt else {}
    contained = _is_in_container()
    for gpu, computing in pairs:
        gpu.update(occupants.sort_out(gpu, computing, details.get(gpu["uuid"], {}), contained))


def _is_in_container() -> bool:
    try:
        return os.stat("/proc/self/ns/pid").st_ino != HOST_PID_NAMESPACE
    except OSError:
        return True


def _describe(process: dict[str, Any], agents: dict[int, str]) -> dict[str, Any]:
    """Describe a process with its user and its job. A container may hide both."""
    pid = process["pid"]
    try:
        user = user_name(os.stat(f"/proc/{pid}").st_uid)
    except OSError:
        user = None
    above = processes.look_up(pid) if pid else None
    passed = set()  # prevents a cycle: another user's process may fake its name and arguments
    while above and above.pid not in agents:
        stand_in = above.name.split(processes.MONITOR_PREFIX)[1:]
        if above.name == processes.INIT_NAME:  # a container's init has its agent's pid
            stand_in = above.words()[-2:-1]
        is_fork = stand_in and stand_in[0].isdigit() and int(stand_in[0]) not in passed
        passed.add(above.pid)
        above = processes.look_up(int(stand_in[0]) if is_fork else above.parent)
    job = agents[above.pid] if above else None
    return {
        "pid": pid,
        "name": process["name"],
        "memory": process["memory"],
        "user": user,
        "job": job,
    }


def _usable_cpus() -> list[int]:
    """List the CPUs with each core's threads side by side, so that jobs get whole cores."""
    if sys.platform != "linux":
        return []

    def core(cpu: int) -> int:
        try:
            with open(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") as file:
                return int(file.read().replace("-", ",").split(",")[0])
        except (OSError, ValueError):
            return cpu

    return sorted(os.sched_getaffinity(0), key=lambda cpu: (core(cpu), cpu))
