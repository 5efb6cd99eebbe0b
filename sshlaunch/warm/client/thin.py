"""Hands `sshlaunch run --warm` to the daemon, which has already imported its modules."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

from sshlaunch.files import proc
from sshlaunch.paths import PACKAGE, daemon_path
from sshlaunch.warm import forking
from sshlaunch.wire import Refusal


def hand_over() -> None:
    """Returns only if this process has to run the command itself."""
    try:
        connection = forking.connect(daemon_path("run"))
    except (OSError, Refusal):
        return
    tty = proc.open_terminal()
    terminal = [] if tty is None else [tty]
    server = forking.peer_of(connection)
    kind = [PACKAGE, sys.executable, sys.getfilesystemencoding(), *forking.surroundings("self")]
    try:
        answer = forking.ask_for_fork(
            connection, server, {"argv": sys.argv, "kind": kind}, terminal
        )
        if "pid" in answer:
            forking.stand_in_for(connection, answer["pid"])
    except TimeoutError:
        os.kill(server, _signal.SIGKILL)  # the daemon is stuck, and would delay every launch
    except OSError:
        return
    finally:
        connection.close()
        for fd in terminal:
            os.close(fd)
