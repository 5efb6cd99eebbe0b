"""Hands `sshlaunch run --warm` to the daemon, which has already imported its modules."""

from __future__ import annotations

import os
import signal
import sys

from sshlaunch.files import proc
from sshlaunch.paths import PACKAGE, daemon_socket
from sshlaunch.warm import forking
from sshlaunch.wire import local
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.local import BlockingLink


def run_in_fork() -> None:
    """Returns only if this process has to run the command itself."""
    try:
        link = BlockingLink(local.connect(daemon_socket("run")), forking.PATIENCE)
    except (OSError, LaunchError):
        return
    tty = proc.open_terminal()
    terminal = [] if tty is None else [tty]
    kind = [PACKAGE, sys.executable, sys.getfilesystemencoding(), *forking.surroundings("self")]
    try:
        forking.be_replaced(link, {"argv": sys.argv, "kind": kind}, terminal)
    except local.Frozen:  # the daemon would delay every launch
        os.kill(local.peer_of(link.socket), signal.SIGKILL)
    except (OSError, LaunchError):
        return
    finally:
        link.socket.close()
        for fd in terminal:
            os.close(fd)
