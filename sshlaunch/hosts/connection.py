"""The link to a node through one pipe: its start, its calls, and its heartbeat."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from sshlaunch.hosts import bootstrap
from sshlaunch.spec.units import format_duration
from sshlaunch.ssh.base import Pipe, Receiver
from sshlaunch.tasks import ask
from sshlaunch.wire import frames
from sshlaunch.wire.errors import LaunchError, LoginRefused, Refused, Unreachable
from sshlaunch.wire.link import Link, Request
from sshlaunch.wire.session import Bye, Clock, Ping

R = TypeVar("R")
Dial = Callable[[str, Receiver], Awaitable[Pipe]]  # runs a command on the host

HEARTBEAT_SECONDS = 2.0
REQUEST_PATIENCE = 60.0  # seconds of silence, not of work: a busy node still answers pings


class Connection(Link):
    """Requests that are made before `open` go with the bundle, which saves each a round trip."""

    def __init__(self, patience: float, part: bootstrap.Part | None = None) -> None:
        super().__init__()
        self.on_close: Callable[[], None] = lambda: None
        self.on_clock: Callable[[float], None] = lambda now: None
        self.collected: Callable[[], int] = lambda: 0
        self.ended = asyncio.Event()
        # Silence is counted in heartbeats, not by the clock, so a suspend here does not count.
        self.silence = 0.0
        self._part = part
        self._patience = min(REQUEST_PATIENCE, patience)
        self._beat = min(HEARTBEAT_SECONDS, self._patience / 5)
        self._loop = asyncio.get_running_loop()
        self.dispatcher.on_bug = lambda error: self._loop.call_exception_handler(
            {"message": "a handler failed", "exception": error}
        )
        self._pipe: Pipe | None = None
        self._banner: bytes | None = b""  # what the login has printed; None once Python runs
        self._early: list[bytes] = []
        self._ahead: list[tuple[Request[Any], asyncio.Future[Any]]] = []
        self._timer: asyncio.TimerHandle | None = None

    async def open(
        self, dial: Dial, pythons: Sequence[str], patience: float, first: asyncio.Future[R]
    ) -> R:
        """Start our code on the host, and return the answer to a request that was already made."""
        try:
            self._pipe = await dial(bootstrap.COMMAND, self)
            self._pipe.write(bootstrap.opening(pythons))
            bootstrap.bundle_for(bootstrap.OWN_MAGIC, self._part)  # while Python starts there
            await asyncio.wait([first], timeout=patience)
            if not first.done():
                raise Unreachable(
                    f"logged in, but nothing ran within {format_duration(patience)}",
                    "see whether the shell's start-up files hang there, or raise --connect-timeout",
                )
            answer = first.result()
        except BaseException:
            self.close()
            raise
        self._timer = self._loop.call_later(self._beat, self._heartbeat)
        return answer

    def call(self, request: Request[R]) -> asyncio.Future[R]:
        """Send the request at once. Calls arrive in the order in which they were made."""
        for position, (sent, _) in enumerate(self._ahead):
            if sent == request:
                return self._ahead.pop(position)[1]
        return ask(self, request)

    def call_ahead(self, request: Request[Any]) -> None:
        """Send a request now, for a later `call` with an equal one."""
        self._ahead.append((request, ask(self, request)))

    def ping(self) -> asyncio.Future[Clock]:
        return self.call(Ping(patience=self._patience, collected=self.collected()))

    async def leave(self, patience: float) -> None:
        """Disconnect, and give the other side this long to clean up and exit."""
        try:
            self.send(Bye())
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.ended.wait(), patience)
        finally:
            self.close()

    def close(self) -> None:
        if self._pipe:
            self._pipe.close()
        self.pipe_closed("")

    # These two methods implement the transport's Receiver.

    def received(self, data: bytes) -> None:
        if self.closed:
            return
        self.silence = 0.0
        if self._banner is not None:
            self._look_for_marker(self._banner + data)
            return
        try:
            self.feed(data)
        except frames.ProtocolError:
            hint = (
                "see whether the shell's start-up files leave something printing in the background"
            )
            self._fail(Unreachable("something else on the node prints into the connection", hint))

    def pipe_closed(self, stderr_tail: str) -> None:
        if not self.closed:
            self.closed = True
            self.ended.set()
            said = (stderr_tail or (self._banner or b"").decode(errors="replace")).strip()
            last = f": {said.splitlines()[-1]}" if said and not self._timer else ""
            if self._timer:
                self._timer.cancel()
            error = Unreachable(f"the connection closed{last}")
            if "client doesn't support PTY" in stderr_tail + (self._banner or b"").decode(
                "latin-1"
            ):
                error = LoginRefused(
                    "this is a cloud's ssh proxy, which offers a terminal but runs no commands",
                    "use the machine's own address and port (on RunPod: SSH over exposed TCP)",
                )
            self.fail_calls(error)
            self.on_close()

    def _look_for_marker(self, text: bytes) -> None:
        _, marker, rest = text.partition(bootstrap.MARKER)
        magic, newline, _ = rest.partition(b"\n")
        self._banner = None if newline else text[-1024:]
        if not (marker and newline and self._pipe):
            return
        if magic == bootstrap.NO_PYTHON:
            hint = "install one there, or give its path on the node with --python"
            self._fail(Refused("found no Python 3.8 or later", hint))
        else:
            self._pipe.write(b"".join([bootstrap.bundle_for(magic, self._part), *self._early]))
            self._early = []

    def _write(self, data: bytes, fds: Sequence[int]) -> None:
        if self._pipe and self._banner is None:
            self._pipe.write(data)
        else:
            self._early.append(data)

    def _fail(self, error: LaunchError) -> None:
        self.fail_calls(error)
        self.close()

    def _heartbeat(self) -> None:
        def answered(clock: Clock | Exception) -> None:
            if not isinstance(clock, Exception):
                self.on_clock(clock["time"])

        self.silence += self._beat
        if self.silence > self._patience:
            self.fail_calls(Unreachable(f"silent for {format_duration(self.silence)}"))
        self.ask(Ping(patience=self._patience, collected=self.collected()), answered)
        self._timer = self._loop.call_later(self._beat, self._heartbeat)
