"""Starts the daemon, and serves its socket until nothing is kept any more."""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import socket

from sshlaunch.hook.warm import handover
from sshlaunch.places import code_stamp, daemon_path
from sshlaunch.transport import allow_patching


def main() -> None:
    """The process that was started ends as soon as the sockets listen."""
    with contextlib.suppress(OSError):
        handover.connect(daemon_path("socket"))
        return  # another launch was quicker
    allow_patching()
    _forget_the_first_launch()
    is_listening, listens = os.pipe()
    if os.fork():
        os.close(listens)
        os.read(is_listening, 1)
        os._exit(0)
    os.close(is_listening)
    stamp, listener = code_stamp(), listen(daemon_path("socket"))
    lifeline, other_end = socket.socketpair()
    from sshlaunch.daemon import commands, server

    os.close(listens)
    if (runner := os.fork()) == 0:
        listener.close()
        lifeline.close()
        _name_process("sshlaunch-run")
        commands.serve(listen(daemon_path("run")), other_end, stamp)
    other_end.close()
    _name_process("sshlaunchd")
    server.serve(listener, lifeline, runner, stamp)
    os._exit(0)


def listen(path: str) -> socket.socket:
    """Takes the place of any socket that is there, in one step."""
    listener, draft = socket.socket(socket.AF_UNIX), f"{path}{os.getpid()}"
    listener.bind(draft)
    listener.listen(128)
    os.replace(draft, path)
    return listener


def _forget_the_first_launch() -> None:
    """Later launches get their own signals and limits, but only by going down from ours."""
    for number in handover.CATCHABLE - {signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    os.umask(0o077)


def _name_process(name: str) -> None:
    with contextlib.suppress(OSError), open("/proc/self/comm", "w") as file:
        file.write(name)
