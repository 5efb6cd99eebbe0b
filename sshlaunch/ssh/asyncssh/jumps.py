"""One connection to a jump host, shared by all the hosts behind it."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

import asyncssh

from sshlaunch.ssh.pipe import LOGIN_ERRORS, CommandPipe
from sshlaunch.tasks import TaskOwner, join
from sshlaunch.wire.errors import LoginRefused

LogIn = Callable[[CommandPipe], Coroutine[Any, Any, asyncssh.SSHClientConnection]]


class Tunnel:
    """One login to the jump host."""

    def __init__(self, log_in: LogIn, timeout: float) -> None:
        self.pipe = CommandPipe(timeout)
        self.users = 0
        self.suspect = False  # a handshake through it hung, so it may be dead
        self._abort: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._tasks = TaskOwner(logs=True)
        login = self.pipe.establish(log_in(self.pipe), self._abort)
        self.login = self._tasks.start(login, *LOGIN_ERRORS)
        self._tasks.start(self.pipe.gone())

    @property
    def alive(self) -> bool:
        return not self._abort.done() and not self.pipe.ended.done()

    async def connect(self, options: dict[str, Any]) -> asyncssh.SSHClientConnection:
        try:
            return await asyncssh.connect(tunnel=self.login.result(), **options)
        except asyncio.CancelledError:
            self.suspect = True
            raise

    def close(self) -> Coroutine[Any, Any, None]:
        """Close the tunnel at once. Await the result to wait until it is gone."""
        if not self._abort.done():
            self._abort.set_result(None)
        if self.login.done():
            self.pipe.close()
        return self._tasks.wait()


class JumpHost:
    """Replaces a suspect tunnel. The old one stays open while in use, or until it is replaced."""

    def __init__(self, log_in: LogIn) -> None:
        self._log_in = log_in
        self._current: Tunnel | None = None
        self._pending: Tunnel | None = None
        self._refusal: LoginRefused | None = None

    async def tunnel_for(self, pipe: CommandPipe) -> Tunnel:
        current = self._current
        if current and current.alive and (self._refusal or not current.suspect):
            return self._lend(current, pipe)
        if self._refusal:
            raise self._refusal
        if not (self._pending and self._pending.alive):
            self._pending = Tunnel(self._log_in, pipe.deadline.seconds)
        tunnel = self._lend(self._pending, pipe)
        try:
            with pipe.deadline.paused():  # the tunnel has a deadline of its own
                await join(tunnel.login)
        except LoginRefused as refusal:
            self._refusal = refusal
            return await self.tunnel_for(pipe)
        if self._pending is tunnel:
            old, self._current, self._pending = self._current, tunnel, None
            if old and not old.users:
                pipe.tasks.start(old.close())
        return tunnel

    async def close(self) -> None:
        for tunnel in (self._current, self._pending):
            if tunnel:
                await tunnel.close()

    def _lend(self, tunnel: Tunnel, pipe: CommandPipe) -> Tunnel:
        def give_back() -> None:
            tunnel.users -= 1
            if not tunnel.users and tunnel is not self._current:
                pipe.tasks.start(tunnel.close())

        tunnel.users += 1
        pipe.on_close(give_back)
        return tunnel
