"""Runs commands on this machine, started as sshd would start them."""

from __future__ import annotations

import contextlib
import os
import re

from sshlaunch.spec.model import Host
from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.child import Child, Sink
from sshlaunch.ssh.pipe import BaseDialer, CommandPipe
from sshlaunch.ssh.settings import account

_LOGIN_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# The command may go on after its pipes close, so we do not kill it, and wait only briefly.
EXIT_PATIENCE = 0.25


class LocalDialer(BaseDialer):
    """Treats every host as this machine."""

    async def _connect(self, pipe: CommandPipe, host: Host, command: str) -> None:
        run_here(pipe, command)


def run_here(pipe: CommandPipe, command: str) -> None:
    shell = account().shell
    usable = os.access(shell, os.X_OK) and os.path.basename(shell) not in ("nologin", "false")
    child = start_like_sshd(shell if usable else "/bin/sh", command, pipe)
    pipe.send, pipe.hold = child.write, child.hold
    pipe.on_close(lambda: pipe.tasks.start(child.reap(EXIT_PATIENCE)))
    pipe.on_close(child.close_pipes)


def start_like_sshd(shell: str, command: str, sink: Sink, path: str | None = None) -> Child:
    """Start a command as sshd would.

    Of the launcher's variables only the locale is passed on: the rest may be secret or stale.
    """
    home = caller().env.get("HOME") or account().home
    env = {"PATH": _LOGIN_PATH, **_site_variables()}
    env.update((key, value) for key, value in caller().env.items() if re.match("LANG$|LC_", key))
    env.update(HOME=home, USER=account().name, LOGNAME=account().name, SHELL=account().shell)
    if path:
        env["PATH"] = path
    return Child([shell, "-c", command], sink, env, home if os.access(home, os.X_OK) else "/")


def _site_variables() -> dict[str, str]:
    """What PAM gives every login. Sites put NCCL's settings there."""
    with contextlib.suppress(OSError), open("/etc/environment", errors="surrogateescape") as file:
        lines = (re.fullmatch(r"""(?:export )?(\w+)=(["']?)(.*?)\2""", it.strip()) for it in file)
        return {line[1]: line[3] for line in lines if line}
    return {}
