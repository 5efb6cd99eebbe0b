"""One connection to one agent: the handshake, requests and replies, and the heartbeat."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from sshlaunch.agent import protocol
from sshlaunch.agent.protocol import Message
from sshlaunch.coordinator import bootstrap
from sshlaunch.errors import LaunchError, Refused, Unreachable
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.units import format_duration
from sshlaunch.transport.base import Dialer, Pipe

HEARTBEAT_SECONDS = 2.0
REQUEST_PATIENCE = 60.0  # of silence, not of work: a busy agent still answers pings


def make_job_dialer(spec: JobSpec, *, own: bool) -> Dialer:
    """Only the launcher that `own`s embedded servers can log in to them, but others need not."""
    if spec.local and own:
        from sshlaunch.transport.asyncssh.embedded import EmbeddedDialer

        return EmbeddedDialer()
    if spec.local:
        from sshlaunch.transport.local import LocalDialer

        return LocalDialer()
    from sshlaunch.transport.dialer import make_dialer

    return make_dialer(spec.ssh)


class Link:
    def __init__(self, request: Message) -> None:
        self.on_message: Callable[[Message], None] = lambda message: None
        self.on_output: Callable[[bytes], None] = lambda payload: None
        self.collected: Callable[[], int] = lambda: 0
        self.ended = asyncio.Event()
        # Counted in beats rather than read off the clock, so that our own sleep is no silence.
        self.silence = 0.0
        self._request = request
        self._beat = min(HEARTBEAT_SECONDS, request.get("orphan_timeout", 60) / 5)
        self._loop = asyncio.get_running_loop()
        self._pipe: Pipe | None = None
        self._banner: bytes | None = b""
        self._decoder = protocol.Decoder()
        self._hello: asyncio.Future[Message] = self._loop.create_future()
        self._calls: dict[int, asyncio.Future[Message]] = {}
        self._numbers = itertools.count()
        self._timer: asyncio.TimerHandle | None = None

    async def open(
        self, dialer: Dialer, host: Host, pythons: Sequence[str], patience: float
    ) -> Message:
        """The agent's hello."""
        try:
            self._pipe = await dialer.open(host, bootstrap.COMMAND, self)
            self._pipe.write(bootstrap.opening(pythons))
            bootstrap.bundle_for(bootstrap.OWN_MAGIC)  # ready by the time that Python is up there
            await asyncio.wait([self._hello], timeout=patience)
            if not self._hello.done():
                raise Unreachable(
                    f"logged in, but nothing ran within {format_duration(patience)}",
                    "see whether the shell's start-up files hang there, or raise --connect-timeout",
                )
            hello = _unless_refused(self._hello.result())
            if hello["version"] != protocol.VERSION:
                raise Refused(
                    f"its agent speaks protocol {hello['version']}, not {protocol.VERSION}",
                    "use the release of sshlaunch that started the job",
                )
        except BaseException:
            self._hello.cancel()
            self.close()
            raise
        self._timer = self._loop.call_later(self._beat, self._heartbeat)
        return hello

    def send(self, op: str, **fields: Any) -> None:
        if self._pipe and not self.ended.is_set():
            self._pipe.write(protocol.encode({"op": op, **fields}))

    async def call(self, op: str, **fields: Any) -> Message:
        if self.ended.is_set():
            raise Unreachable("the connection closed")
        number = next(self._numbers)
        self._calls[number] = self._loop.create_future()
        try:
            self.send(op, id=number, **fields)
            return _unless_refused(await self._calls[number])
        finally:
            del self._calls[number]

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._pipe:
            self._pipe.close()
        self.closed("")

    # The transport's Receiver.

    def received(self, data: bytes) -> None:
        if self.ended.is_set():
            return
        self.silence = 0.0
        if self._banner is not None:
            self._look_for_marker(self._banner + data)
            return
        try:
            for kind, payload in self._decoder.feed(data):
                if kind == protocol.OUTPUT:
                    self.on_output(payload)
                else:
                    self._dispatch(protocol.decode(payload))
        except protocol.ProtocolError:
            hint = (
                "see whether the shell's start-up files leave something printing in the background"
            )
            self._fail(Unreachable("the connection carries bytes that are not the agent's", hint))
            self.close()

    def closed(self, stderr_tail: str) -> None:
        if not self.ended.is_set():
            self.ended.set()
            said = (stderr_tail or (self._banner or b"").decode(errors="replace")).strip()
            last = f": {said.splitlines()[-1]}" if said and not self._hello.done() else ""
            self._fail(Unreachable(f"the connection closed{last}"))
            self.on_message({"op": "closed"})

    def _look_for_marker(self, text: bytes) -> None:
        _, marker, rest = text.partition(bootstrap.MARKER)
        magic, newline, _ = rest.partition(b"\n")
        self._banner = None if newline else text[-1024:]
        if not (marker and newline and self._pipe):
            return
        if magic == bootstrap.NO_PYTHON:
            hint = "name one with --python, as the node sees it"
            self._fail(Refused("found no Python 3.8 or later", hint))
        else:
            self._pipe.write(bootstrap.bundle_for(magic) + protocol.encode(self._request))

    def _dispatch(self, message: Message) -> None:
        if message["op"] == "reply":
            call = self._calls.get(message["id"])
            if call and not call.done():
                call.set_result(message)
            return
        if message["op"] == "hello" and not self._hello.done():
            self._hello.set_result(message)
        self.on_message(message)

    def _fail(self, error: LaunchError) -> None:
        for waiter in (self._hello, *self._calls.values()):
            if not waiter.done():
                waiter.set_exception(error)
                waiter.exception()  # its caller may have been cancelled

    def _heartbeat(self) -> None:
        self.silence += self._beat
        self.send("ping", collected=self.collected())
        if self.silence > min(REQUEST_PATIENCE, self._request.get("orphan_timeout", 60)):
            self._fail(Unreachable(f"silent for {format_duration(self.silence)}"))
        self._timer = self._loop.call_later(self._beat, self._heartbeat)


def _unless_refused(message: Message) -> Message:
    if "error" in message:
        raise Refused(message["error"], message.get("hint"))
    return message
