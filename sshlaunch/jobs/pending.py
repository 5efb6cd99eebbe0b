"""What this machine still has to do for its jobs, as files that outlast a reboot.

    jobs/ID         a submitted job that has not ended
    on-end/ID       a job whose --on-end has not run
    code/BATCH      what --sync kept at `submit`
    versions/BATCH  the code that a sweep without --sync began with
    holds/BATCH     the job folders that a `submit` holds on the nodes
    unsaved/ID      a job of a `submit` that has not yet stored all its jobs

The records hold all the rest. Every command looks here first, so this must import quickly.

A machine's first queue has the machine's name. A daemon runs only jobs that came with its own code,
so while it lives, another installation submits to the next queue: NAME+1, and so on.
"""

from __future__ import annotations

import contextlib
import fcntl
import os

from sshlaunch.files import disk
from sshlaunch.paths import daemon_socket, kept_name_path, machine_name, queue_path, state_path

MOST_QUEUES = 32


class Queue:
    def __init__(self, name: str | None = None) -> None:
        self.name = name or machine_name()
        self._machine, _, self._number = self.name.partition("+")

    @property
    def is_here(self) -> bool:
        return self._machine == machine_name()

    def path(self, name: str) -> str:
        return queue_path(self.name, name)

    def socket(self) -> str:
        return daemon_socket(f"queue{self._number}")

    def listed(self, kind: str) -> list[str]:
        try:
            return os.listdir(self.path(kind))
        except OSError:
            return []

    def add(self, kind: str, job_ids: list[str]) -> None:
        """Raises OSError."""
        disk.make_private(self.path(kind))
        for job_id in job_ids:
            disk.touch(f"{self.path(kind)}/{job_id}")
        disk.flush_to_disk(self.path(kind))
        self.keep_name()

    def remove(self, kind: str, job_id: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(f"{self.path(kind)}/{job_id}")

    def clear(self, kind: str) -> None:
        """Remove all entries of this kind atomically, even if we are killed. Raises OSError."""
        disk.remove_tree(self.path("cleared"))
        with contextlib.suppress(FileNotFoundError):
            os.rename(self.path(kind), self.path("cleared"))
            disk.flush_to_disk(self.path(""))
        disk.remove_tree(self.path("cleared"))

    def take_lock(self, name: str, *, wait: bool) -> int | None:
        """The daemon holds `daemon`. A process that adds pending work holds `turn`."""
        disk.make_private(self.path(""))
        fd = os.open(self.path(f"{name}.lock"), os.O_RDWR | os.O_CREAT, 0o600)
        return disk.lock_or_close(fd, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))

    def has_daemon(self) -> bool:
        return disk.is_locked(self.path("daemon.lock"))

    def has_entries(self) -> bool:
        return any(map(self.listed, ("jobs", "on-end", "code", "holds")))

    def may_need_daemon(self) -> bool:
        return not self.has_daemon() and self.has_entries()

    def keep_name(self) -> None:
        """While there is work, this machine keeps its name for us, as a laptop does not."""
        if path := kept_name_path():
            with contextlib.suppress(OSError):
                os.symlink(self._machine, path)

    def release_name(self) -> None:
        if path := kept_name_path():
            disk.remove_tree(path)
        if any(Queue(name).has_entries() for name in _names(self._machine)):
            self.keep_name()


def queues() -> list[Queue]:
    """Return this machine's queues."""
    has_any = os.path.isdir(state_path("queue"))
    return list(map(Queue, _names(machine_name()))) if has_any else []


def possible_queues() -> list[Queue]:
    name = machine_name()
    return [Queue(name), *(Queue(f"{name}+{number}") for number in range(1, MOST_QUEUES))]


def _names(machine: str) -> list[str]:
    try:
        names = os.listdir(state_path("queue"))
    except OSError:
        return []
    return sorted(name for name in names if name.partition("+")[0] == machine)
