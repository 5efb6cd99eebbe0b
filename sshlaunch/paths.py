"""The launcher's paths. `jobs.record` names the files inside a job's record."""

from __future__ import annotations

import functools
import os
import sys
import zlib

from sshlaunch.files.disk import short_name
from sshlaunch.files.locations import private_root
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.local import versioned

PACKAGE = os.path.dirname(os.path.abspath(__file__))


def state_path(*names: str) -> str:
    base = os.environ.get("XDG_STATE_HOME", "")
    base = base if os.path.isabs(base) else os.path.expanduser("~/.local/state")
    return os.path.join(base, "sshlaunch", *names)


def record_path(job_id: str = "") -> str:
    return state_path("jobs", job_id)


def removed_path(job_id: str = "") -> str:
    """The result of a job that its own --on-end has removed, for a `wait` that is under way."""
    return state_path("removed", job_id)


def orders_path(folder: str) -> str:
    """The rank orders of the launches from this folder."""
    return state_path("orders", f"{zlib.crc32(os.fsencode(folder)):08x}")


def pulled_path(folder: str) -> str:
    """The list of the files that `pull` has written in this folder."""
    return state_path("pulled", short_name(folder))


def pushed_path(source: str, dest: str) -> str:
    """An empty file that says that `push` has made `dest` as a copy of `source`."""
    return state_path("pushed", short_name(f"{source}\0{dest}"))


def control_socket(job_id: str) -> str:
    """It is not in the record's folder, which may be on NFS or have too long a path."""
    record = zlib.crc32(os.fsencode(record_path(job_id)))  # one job may have two on a machine
    return versioned(f"{private_root()}/control-{job_id}-{record:08x}")


def daemon_path(name: str) -> str:
    """A file of this user's daemon. There is one daemon for each folder of job records."""
    return f"{private_root()}/daemon-{zlib.crc32(os.fsencode(state_path())):08x}-{name}"


def daemon_socket(name: str) -> str:
    return versioned(daemon_path(name))


def kept_name_path() -> str | None:
    """A link on this machine's own disk, to the name that it had when its queue got work."""
    try:
        return daemon_path("machine")
    except LaunchError:
        return None


def machine_name() -> str:
    try:
        return os.readlink(kept_name_path() or "")
    except OSError:
        return os.uname().nodename.replace("/", "_")


def queue_name() -> str:
    """Tells this queue from those of other machines, and of other folders of records."""
    return f"{machine_name()}:{short_name(state_path())}"


def queue_path(queue: str, *names: str) -> str:
    """Login nodes may share a home, and each has a queue of its own."""
    return state_path("queue", queue, *names)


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
