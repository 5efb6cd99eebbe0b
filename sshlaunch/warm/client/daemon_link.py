"""Finds the daemon of --warm, and starts it if need be. All of this blocks."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

from sshlaunch.paths import PACKAGE, daemon_environment, daemon_path
from sshlaunch.warm import forking

# The daemon must import this same copy of sshlaunch, and nothing from the user's folder.
_START = (
    "import sys; sys.path[0] = sys.argv[1]; from sshlaunch.warm.daemon.main import main; main()"
)
START_SECONDS = 60.0


def ask_daemon(
    request: dict[str, Any], fds: Sequence[int] = ()
) -> tuple[socket.socket, dict[str, Any]] | None:
    """Return the connection and the answer, or None without a daemon. Kill a frozen daemon."""
    try:
        connection = socket.socket(fileno=forking.connect(daemon_path("socket")).detach())
    except OSError:
        return None
    try:
        connection.settimeout(forking.PATIENCE)
        forking.send(connection, request, fds)
        answer = None
        while answer is None:  # None means that the daemon is still working
            forking.wait_for_answer(connection, forking.peer_of(connection))
            answer = forking.receive(connection)[0]
        return connection, answer
    except OSError as error:
        if isinstance(error, TimeoutError):
            kill_daemon(connection)
        connection.close()
        return None


def kill_daemon(connection: socket.socket) -> None:
    """Kill the daemon. This ends the warm processes on the nodes, and running jobs reconnect."""
    with contextlib.suppress(OSError):
        os.kill(forking.peer_of(connection), signal.SIGKILL)


def start_daemon() -> None:
    """Returns once a daemon listens, which may be one that another launch has started."""
    with open(daemon_path("log"), "wb") as log:
        subprocess.run(
            [sys.executable, "-c", _START, os.path.dirname(PACKAGE)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
            env=daemon_environment(),
            cwd="/",
            start_new_session=True,
            timeout=START_SECONDS,
        )
