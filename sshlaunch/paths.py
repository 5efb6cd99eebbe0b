"""The launcher's paths. A warm launch loads little else, so this must import quickly."""

from __future__ import annotations

import functools
import os
import sys
import zlib

from sshlaunch.files.disk import private_root

PACKAGE = os.path.dirname(os.path.abspath(__file__))


def state_path() -> str:
    base = os.environ.get("XDG_STATE_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.local/state")
    return os.path.join(base, "sshlaunch")


def daemon_path(name: str) -> str:
    """A file of this user's daemon. There is one daemon for each folder of job records."""
    return f"{private_root()}/daemon-{zlib.crc32(os.fsencode(state_path())):08x}-{name}"


def daemon_environment() -> dict[str, str]:
    """A daemon outlives the command that starts it, so it gets few of that command's variables."""
    names, starts = ("HOME", "PATH", "LANG", "XDG_STATE_HOME"), ("LC_", "PYTHON", "LD_")
    return {k: value for k, value in os.environ.items() if k in names or k.startswith(starts)}


def machine_name() -> str:
    return os.uname().nodename.replace("/", "_")


def queue_path(name: str, machine: str | None = None) -> str:
    """Login nodes may share a home, and each has a queue of its own."""
    return os.path.join(state_path(), "queue", machine or machine_name(), name)


@functools.cache
def code_stamp() -> int:
    """Return a stamp that differs between installations, and changes with an upgrade."""
    stamps: list[object] = [PACKAGE, sys.prefix, sys.version]
    folders = [PACKAGE]
    for folder in folders:
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            if entry.name.endswith(".py"):
                stamps.append((entry.name, entry.stat().st_ctime_ns))
            elif entry.name != "__pycache__" and entry.is_dir():
                folders.append(entry.path)
    return zlib.crc32(ascii(stamps).encode())
