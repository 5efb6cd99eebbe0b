"""A ProxyCommand, run as ssh runs it: by the user's shell, with stderr kept apart."""

from __future__ import annotations

import os
import socket

from sshlaunch.errors import Unreachable
from sshlaunch.transport import reasons
from sshlaunch.transport.child import Child
from sshlaunch.transport.openssh.askpass import Asker
from sshlaunch.transport.pipe import STDERR_TAIL_BYTES


class Proxy:
    """`socket` leads to the host. The command is often ssh itself, so it may ask questions."""

    def __init__(self, command: str, asker: Asker) -> None:
        pipe, settings = asker.pipe, asker.settings
        self._pipe = pipe
        self._stderr = b""
        self._asker = asker
        argv = [os.environ.get("SHELL") or "/bin/sh", "-c", f"exec {settings.expand(command)}"]
        self.socket, theirs = socket.socketpair()
        with theirs:
            try:
                self._child = Child(argv, self, self._asker.env, over=theirs)
            except OSError:
                self.socket.close()
                raise
        self._asker.refusal.add_done_callback(lambda _: self._child.kill(group=True))
        pipe.on_close(self.close)

    def failure(self) -> Unreachable:
        self._child.read_stderr()
        return reasons.at(
            "ProxyCommand", self._asker.explain(self._stderr.decode(errors="replace"))
        )

    def got_stdout(self, data: bytes) -> None:
        """Never called: asyncssh reads the socket."""

    def got_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-STDERR_TAIL_BYTES:]

    def close(self) -> None:
        self._child.kill(group=True)
        self._child.close_pipes()
        self._pipe.clean_up_later(self._child.reap(5.0))
