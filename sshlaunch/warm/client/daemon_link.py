"""Finds the daemon of --warm, and starts it if need be. All of this blocks."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import time
from typing import TypeVar

from sshlaunch import service
from sshlaunch.files.disk import is_locked, lock_or_close
from sshlaunch.files.proc import stat_of
from sshlaunch.paths import daemon_path, daemon_socket
from sshlaunch.warm.forking import PATIENCE
from sshlaunch.wire.errors import OtherVersion
from sshlaunch.wire.link import Busy, Request
from sshlaunch.wire.local import BlockingLink, Frozen, peer_of
from sshlaunch.wire.warm import Kept, ListKept, Retire, Retired

R = TypeVar("R")

EXIT_SECONDS = 5.0
DAEMON = service.Service(
    lambda: daemon_socket("socket"), lambda: is_locked(daemon_path("lock")), PATIENCE
)


def ask_daemon(request: Request[R], *, may_start: bool = False) -> tuple[BlockingLink, R] | None:
    """Return the link and the answer, or None if no daemon has answered.

    The daemon controls no job, so one that is frozen or of another version is ended. Its warm
    processes end with it, and running jobs log in again by themselves.
    """
    try:
        link = _connect(may_start)
    except OSError:
        return None
    try:
        return link, link.call(request)
    except OSError as error:
        if isinstance(error, Frozen):
            kill_daemon(link.socket)
        link.socket.close()
        return None


def list_kept() -> Kept | None:
    if found := ask_daemon(ListKept()):
        with found[0]:
            return found[1]
    return None


def retire() -> Retired | None:
    """End all that is kept. Unless a job still needs the daemon, wait until it has exited."""
    if (found := ask_daemon(Retire())) is None:
        return None
    link, retired = found
    deadline = time.monotonic() + EXIT_SECONDS
    with link, contextlib.suppress(OSError):
        while not retired["jobs"] and stat_of(peer_of(link.socket))[3] != "Z":
            if time.monotonic() > deadline:
                break
            time.sleep(0.01)
    return retired


def kill_daemon(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        os.kill(peer_of(connection), signal.SIGKILL)


def _connect(may_start: bool) -> BlockingLink:
    try:
        return DAEMON.connect()
    except OtherVersion as error:
        os.kill(error.pid, signal.SIGTERM)
    except OSError:
        pass
    lock = os.open(daemon_path("lock"), os.O_RDWR | os.O_CREAT, 0o600) if may_start else None
    if lock is not None and lock_or_close(lock, fcntl.LOCK_EX | fcntl.LOCK_NB) is not None:
        with BlockingLink(service.start("warm", lock, daemon_path("log")), 6 * PATIENCE) as first:
            first.call(Busy())  # it answers once it listens
    return DAEMON.connect()
