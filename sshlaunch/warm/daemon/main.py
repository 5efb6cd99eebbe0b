"""Starts the daemon's two processes: one keeps the connections, and one runs typed commands."""

from __future__ import annotations

import asyncio
import os
import socket

from sshlaunch.files import proc
from sshlaunch.paths import code_stamp
from sshlaunch.service import forget_the_first_command
from sshlaunch.warm.daemon import commands, server


def main(lock: int, first_link: socket.socket) -> None:
    forget_the_first_command("sshlaunchd")
    os.umask(0o077)
    stamp, (lifeline, other_end) = code_stamp(), socket.socketpair()
    if (runner := os.fork()) == 0:
        os.close(lock)
        first_link.close()
        lifeline.close()
        proc.name_process("sshlaunch-run")
        commands.serve(other_end, stamp)
    other_end.close()
    asyncio.run(server.serve(lock, first_link, lifeline, runner, stamp))
