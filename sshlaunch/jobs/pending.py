"""What this machine still has to do for its jobs, as empty files that outlast a reboot.

    jobs/ID      a submitted job that has not ended
    on-end/ID    a job whose --on-end has not run
    code/BATCH   what --sync kept at `submit`
    holds/BATCH  the job folders that a `submit` holds on the nodes. This one is not empty
    unsaved/ID   a job of a `submit` that has not yet stored all its jobs
    varying/NAME a variable that has had different values in the queued jobs

The records hold all the rest. Every command looks here first, so this must import quickly.
"""

from __future__ import annotations

import contextlib
import fcntl
import os

from sshlaunch.files.disk import flush_to_disk, is_locked, lock_or_close, remove_tree, touch
from sshlaunch.paths import queue_path


def listed(kind: str, machine: str | None = None) -> list[str]:
    try:
        return os.listdir(queue_path(kind, machine))
    except OSError:
        return []


def add(kind: str, job_ids: list[str]) -> None:
    """Raises OSError."""
    os.makedirs(queue_path(kind), 0o700, exist_ok=True)
    for job_id in job_ids:
        touch(f"{queue_path(kind)}/{job_id}")
    flush_to_disk(queue_path(kind))


def remove(kind: str, job_id: str, machine: str | None = None) -> bool:
    """Remove an entry. If several callers try, only the one that removed it gets True."""
    with contextlib.suppress(OSError):
        os.unlink(f"{queue_path(kind, machine)}/{job_id}")
        return True
    return False


def clear(kind: str) -> None:
    """Remove all entries of this kind atomically, even if we are killed. Raises OSError."""
    remove_tree(queue_path("cleared"))
    with contextlib.suppress(FileNotFoundError):
        os.rename(queue_path(kind), queue_path("cleared"))
        flush_to_disk(queue_path(""))
    remove_tree(queue_path("cleared"))


def take_lock(name: str, *, wait: bool) -> int | None:
    """Take a lock. The daemon holds `daemon`. A process that changes pending work holds `turn`."""
    os.makedirs(queue_path(""), 0o700, exist_ok=True)
    fd = os.open(queue_path(f"{name}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    return lock_or_close(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def has_daemon() -> bool:
    return is_locked(queue_path("daemon.lock"))


def may_need_daemon() -> bool:
    return not has_daemon() and any(map(listed, ("jobs", "on-end", "code", "holds")))
