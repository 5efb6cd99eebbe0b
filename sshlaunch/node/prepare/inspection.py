"""Collects the facts that `sshlaunch check` needs beyond the survey. It does not import torch."""

from __future__ import annotations

import glob
import os
import pwd
import re
import resource
import subprocess

from ...files import locations
from ...wire.prepare import FirstProcess, Inspect, Inspection
from .. import programs
from ..settings import logind_hazards, read_settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .survey import Workspace

PATH_LISTS = ("PATH", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")
NETWORK_SETTINGS = ("NCCL_", "GLOO_", "UCX_", "FI_")
SYSTEM_FOLDERS = "/sbin:/usr/sbin:/usr/local/sbin"


def inspect(request: Inspect, workspace: Workspace) -> Inspection:
    if workspace.container:
        of_node = {"logind": logind_hazards(), "process_1": {"container": False}}
        return {**workspace.container.inspect(request), **of_node}  # type: ignore[typeddict-item]
    try:
        user = pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        user = f"uid {os.getuid()}"
    memlock = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]  # already raised for the job
    python = request.python
    paths = {"shm": "/dev/shm", "folder": workspace.workdir, "spool": locations.private_root()}
    return {
        "user": user,
        "versions": read_python(python, workspace.env, workspace.workdir) if python else {},
        "mtus": {path.split("/")[-2]: _read(path) for path in glob.glob("/sys/class/net/*/mtu")},
        "rdma_ports": read_rdma_ports("/sys/class/infiniband"),
        "rdma_usable": any(os.access(one, os.W_OK) for one in glob.glob("/dev/infiniband/uverbs*")),
        "memlock": None if memlock == resource.RLIM_INFINITY else memlock,
        "rooms": {name: _room(path) for name, path in paths.items()},
        "logind": logind_hazards(),
        "process_1": read_container("/proc/1", workspace.env),
    }


def read_python(python: str, env: dict[str, str], workdir: str) -> dict[str, str | None]:
    try:
        said = subprocess.run([python, "-V"], env=env, capture_output=True, timeout=60).stdout
    except (OSError, subprocess.TimeoutExpired):
        said = b""
    version = re.search(r"Python (\S+)", said.decode(errors="replace"))
    found = {"python_version": version[1] if version else None}
    torch = programs.find_torch(python, env, workdir)
    if torch:
        for name, value in read_settings(f"{torch}/version.py").items():
            if name.partition(":")[0] == "cuda" and value != "None":
                found["cuda"] = value.strip("'\"")
        for wheel in glob.glob(glob.escape(os.path.dirname(torch)) + "/nvidia_nccl_*.dist-info"):
            found["nccl"] = wheel[: -len(".dist-info")].rpartition("-")[2]
    return found


def read_rdma_ports(root: str) -> list[dict[str, str]]:
    return [
        {
            "name": "{0}:{2}".format(*port.split("/")[-3:]),
            "state": _read(f"{port}/state").rpartition(" ")[2],  # 4: ACTIVE
            "rate": _read(f"{port}/rate").partition(" ")[0],  # 200 Gb/sec (4X HDR)
            "layer": _read(f"{port}/link_layer"),
        }
        for port in sorted(glob.glob(f"{root}/*/ports/*"))
    ]


def read_container(first: str, env: dict[str, str]) -> FirstProcess:
    """An image's ENV lines reach process 1, but sshd gives its sessions a fresh environment."""
    marked = os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv")
    if not marked and _read(f"{first}/comm") in ("systemd", "init", ""):
        return {"container": False}
    pairs = [pair.partition("=") for pair in _read(f"{first}/environ").split("\0")]
    theirs = {name: value for name, _, value in pairs}
    if "PATH" not in theirs:  # process 1 is another user's, or its title overwrote its variables
        return {"container": True}
    lacking: dict[str, str | None] = {}
    for name, value in sorted(theirs.items()):
        if name in PATH_LISTS:
            ours = set(map(os.path.realpath, f"{env.get(name, '')}:{SYSTEM_FOLDERS}".split(":")))
            real = [one for one in value.split(":") if os.path.isabs(one) and os.path.exists(one)]
            missing = [one for one in dict.fromkeys(real) if os.path.realpath(one) not in ours]
            if missing:
                lacking[name] = ":".join(missing)
        elif name.startswith(NETWORK_SETTINGS) and name not in env and "VERSION" not in name:
            lacking[name] = value if name.startswith("NCCL_") else None
    return {"container": True, "lacking": lacking}


def _room(path: str) -> tuple[str, int, bool, str, str] | None:
    try:
        info = os.statvfs(path)
    except OSError:
        return None
    inside = os.path.realpath(path) + "/"
    source = kind = longest = ""
    for line in _read("/proc/self/mounts").split("\n"):
        fields = line.split(" ")
        point = fields[1].replace("\\040", " ").rstrip("/") + "/" if fields[2:] else ""
        if point and inside.startswith(point) and len(point) >= len(longest):
            source, longest, kind = fields[0], point, fields[2]
    return path, info.f_bavail * info.f_frsize, os.access(path, os.W_OK), kind, source


def _read(path: str) -> str:
    try:
        with open(path, errors="replace") as file:
            return file.read().strip()
    except OSError:
        return ""
