"""Collects this node's data for `top` from the agents of this user's jobs. It changes nothing."""

from __future__ import annotations

import contextlib
import os
import time

from ...wire import local
from ...wire.errors import LaunchError, Refused
from ...wire.host import NodeOverview, Summarise, Summary
from ...wire.local import BlockingLink
from .. import paths
from ..gpus import leases, nvidia, view
from ..gpus.tools import number, run_tool
from ..prepare.survey import Workspace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.gpus import Resources

SUMMARY_SECONDS = 2.0


def read_overview() -> NodeOverview:
    workspace = Workspace()
    overview: NodeOverview = {
        "resources": None,
        "problem": None,
        "temperatures": {},
        "ages": {},
        "jobs": [],
        "summaries": {},
    }
    tool = workspace.find_tool("nvidia-smi")
    try:
        # Ask for memory too, so that the leases and the queue are read even without GPUs.
        overview["resources"] = resources = view.look(tool, workspace.env, False, True)
        overview["ages"] = _read_ages(resources)
        if tool and resources["gpus"]:
            overview["temperatures"] = _read_temperatures(tool, workspace.env)
    except Refused as refusal:
        overview["problem"] = refusal.message
    for folder in map(paths.AttemptFolder, sorted(paths.live_folders())):
        if listing := folder.listing():
            overview["jobs"].append(listing)
            status = listing["status"]
            if status and status["phase"] != "finished":
                with contextlib.suppress(OSError, LaunchError):
                    overview["summaries"][folder.name] = _summary(folder)
    return overview


def _summary(folder: paths.AttemptFolder) -> Summary:
    with BlockingLink(local.connect(folder.socket), SUMMARY_SECONDS) as agent:
        return agent.call(Summarise())


def _read_temperatures(tool: str, env: dict[str, str]) -> dict[str, float]:
    _, text = run_tool([tool, "--query-gpu=uuid,temperature.gpu", nvidia.CSV], env, nvidia.HINT)
    rows = (line.partition(", ") for line in text.splitlines())
    read = {uuid: number(cell) for uuid, _, cell in rows}
    return {uuid: degrees for uuid, degrees in read.items() if degrees is not None}


def _read_ages(resources: Resources) -> dict[str, float]:
    ages = {}
    for job in resources["jobs"]:
        with contextlib.suppress(OSError):
            ages[job["file"]] = time.time() - os.lstat(f"{leases.FOLDER}/{job['file']}").st_mtime
    for pid in (one["pid"] for gpu in resources["gpus"] for one in gpu["processes"]):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/stat", "rb") as file:
            began = int(file.read().rpartition(b")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
            ages[str(pid)] = time.clock_gettime(time.CLOCK_BOOTTIME) - began
    return ages
