"""The variables that a job gets from this node, and the forwarded ones that hold here."""

from __future__ import annotations

import os

from ...wire.prepare import PathNeeds
from ..settings import read_settings

INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


def login_environment() -> dict[str, str]:
    """Return the environment from sshd and the shell. `os.environ` may have an extra LC_CTYPE."""
    try:
        with open("/proc/self/environ", "rb") as file:
            pairs = os.fsdecode(file.read()).split("\0")
    except OSError:
        return dict(os.environ)
    return dict(pair.split("=", 1) for pair in pairs if "=" in pair[1:])


def usable_here(
    forwarded: dict[str, str], paths: dict[str, list[PathNeeds]], workdir: str
) -> tuple[dict[str, str], dict[str, list[int]]]:
    """Drop the entries of forwarded path variables that do not exist on this node."""
    usable = dict(forwarded)
    lacking: dict[str, list[int]] = {}
    for name, entries in paths.items():
        kept = []
        for position, entry in enumerate(entries):
            moved = entry["inside"] is not None and os.path.join(workdir, entry["inside"])
            if moved and os.path.exists(moved):
                kept.append(os.path.normpath(moved))
            elif entry["needs"] is None or os.path.exists(entry["needs"]):
                kept.append(entry["path"])
            else:
                lacking.setdefault(name, []).append(position)
        usable[name] = os.pathsep.join(kept)
        if not kept:
            del usable[name]
    return usable, lacking


def preset_interfaces(env: dict[str, str]) -> dict[str, str]:
    """Use NCCL's order of priority: the environment, the user's file, the site's file."""
    preset = {}
    own_file = env.get("NCCL_CONF_FILE") or os.path.expanduser("~/.nccl.conf")
    for path in ("/etc/nccl.conf", own_file):
        preset.update(read_settings(path))
    from_files = preset.get("NCCL_SOCKET_IFNAME")
    preset = {"NCCL_SOCKET_IFNAME": from_files} if from_files else {}
    preset.update({name: env[name] for name in INTERFACE_VARIABLES if env.get(name)})
    return preset
