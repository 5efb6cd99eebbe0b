"""Starts the daemon, and serves its socket until nothing is kept any more."""

from __future__ import annotations

import contextlib
import os
import socket

from sshlaunch.paths import code_stamp, daemon_path
from sshlaunch.service import forget_the_first_command, name_process
from sshlaunch.ssh import allow_patching
from sshlaunch.warm import forking


def main() -> None:
    """Fork the daemon. The original process exits as soon as the sockets listen."""
    with contextlib.suppress(OSError):
        forking.connect(daemon_path("socket"))
        return  # another launch was quicker
    allow_patching()
    forget_the_first_command()
    os.umask(0o077)
    is_listening, listens = os.pipe()
    if os.fork():
        os.close(listens)
        os.read(is_listening, 1)
        os._exit(0)
    os.close(is_listening)
    stamp, listener = code_stamp(), listen(daemon_path("socket"))
    lifeline, other_end = socket.socketpair()
    from sshlaunch.warm.daemon import commands, server

    os.close(listens)
    if (runner := os.fork()) == 0:
        listener.close()
        lifeline.close()
        name_process("sshlaunch-run")
        commands.serve(listen(daemon_path("run")), other_end, stamp)
    other_end.close()
    name_process("sshlaunchd")
    server.serve(listener, lifeline, runner, stamp)
    os._exit(0)


def listen(path: str) -> socket.socket:
    """Listen at `path`, atomically replacing any socket that is there."""
    listener, draft = socket.socket(socket.AF_UNIX), f"{path}{os.getpid()}"
    listener.bind(draft)
    listener.listen(128)
    os.replace(draft, path)
    return listener
