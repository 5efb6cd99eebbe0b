"""Runs each typed `sshlaunch run --warm` in a fork of a process that has already imported it."""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket
import sys
import time
from typing import Any, NoReturn

from sshlaunch.cli import run_command
from sshlaunch.cli.runwords import HelpWanted, read_run_words
from sshlaunch.diagnose.symptoms import is_communication_error, is_timeout
from sshlaunch.hosts import bootstrap
from sshlaunch.paths import PACKAGE, code_stamp, daemon_socket
from sshlaunch.service import TICK_SECONDS
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.given import Given
from sshlaunch.spec.hosts.entry import parse_line
from sshlaunch.ssh import caller
from sshlaunch.warm import forking
from sshlaunch.wire import local
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.local import Listener

# Launches with these options do not run in a fork. A detached job's coordinator needs its own
# controlling terminal, and a job file may set any option.
NOT_HERE = {"detach", "job"}


def serve(lifeline: socket.socket, stamp: int) -> NoReturn:
    listener = Listener(daemon_socket("run"))
    _import_ahead()
    bootstrap.bundle_for(bootstrap.OWN_MAGIC)
    _compile_patterns()
    code_stamp.cache_clear()  # so that each fork checks the source files again, once
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        ready = select.select([listener.socket, lifeline], [], [], TICK_SECONDS)[0]
        if lifeline in ready:
            os._exit(0)
        if not ready:
            listener = _mended(listener)
            continue
        with listener.socket.accept()[0] as connection:
            if os.fork() == 0:
                listener.socket.close()
                lifeline.close()
                _run(connection, stamp)


def _mended(listener: Listener) -> Listener:
    if not os.path.lexists(listener.path):
        with contextlib.suppress(OSError, LaunchError):
            listener, old = Listener(daemon_socket("run")), listener
            old.socket.close()
    return listener


def _run(connection: socket.socket, stamp: int) -> NoReturn:
    def objection(typed: dict[str, Any]) -> str | None:
        ours = [
            PACKAGE,
            sys.executable,
            sys.getfilesystemencoding(),
            *forking.surroundings("self"),
        ]
        if typed["kind"] != ours or code_stamp() != stamp:
            return "another installation"
        try:
            options = read_run_words(typed["argv"][2:])
        except (LaunchError, HelpWanted):
            options = {}
        is_warm = "warm" in options or (options and os.environ.get("SSHLAUNCH_WARM") == "1")
        return None if is_warm and NOT_HERE.isdisjoint(options) else "another kind of launch"

    status: object = 1
    try:
        local.peer_of(connection)
        forking.fork_under_monitor(connection)
        typed = forking.take_over(connection, objection)
        terminal = next(iter(typed["extra"]), None)
        caller.current.set(caller.Caller(os.environ, None, typed["pid"], terminal))
        if signal.SIGINT not in typed["ignored"]:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        time.tzset()
        sys.argv = typed["argv"]
        run_command()
    except SystemExit as end:
        status = end.code
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(status if isinstance(status, int) else 1)


def _import_ahead() -> None:
    """Load what a launch would import late."""
    import sshlaunch.cli.commands.run
    import sshlaunch.cli.own_words
    import sshlaunch.coordinator.prepare.reserve
    import sshlaunch.coordinator.prepare.sync
    import sshlaunch.ssh.asyncssh.embedded
    import sshlaunch.ssh.dialer
    import sshlaunch.warm.client.dialer  # noqa: F401


def _compile_patterns() -> None:
    """Compile the regular expressions in advance. They are a fifth of a launch's work."""
    with contextlib.suppress(LaunchError):
        build_spec({"hosts": "node[1-2]:1", "command": ["train.py"], "env": "A=b"})
    list(parse_line(Given("node1 slots=1"), inline=False))
    is_communication_error("")
    is_timeout("")
