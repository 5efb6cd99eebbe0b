"""One connection to one agent: the handshake, requests and replies, and the heartbeat."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from sshlaunch.errors import LaunchError, Refused, Unreachable
from sshlaunch.hosts import bootstrap
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.units import format_duration
from sshlaunch.ssh.base import Dialer, Pipe
from sshlaunch.ssh.pipe import BaseDialer
from sshlaunch.wire import VERSION, frames, healing, messages, queue

HEARTBEAT_SECONDS = 2.0
STEERING = -1  # the id of every request to steer
REQUEST_PATIENCE = 60.0  # seconds of silence, not of work: a busy agent still answers pings


def make_job_dialer(spec: JobSpec, *, own: bool) -> Dialer:
    """Make a dialer. Only the job's `own` launcher uses kept connections and embedded servers."""
    if spec.warm and own and not spec.dry_run:
        from sshlaunch.warm.client.dialer import KeptDialer

        return KeptDialer(spec, lambda: _direct_dialer(spec, own))
    return _direct_dialer(spec, own)


def _direct_dialer(spec: JobSpec, own: bool) -> BaseDialer:
    if spec.local and own:
        from sshlaunch.ssh.asyncssh.embedded import EmbeddedDialer

        return EmbeddedDialer()
    if spec.local:
        from sshlaunch.ssh.local import LocalDialer

        return LocalDialer()
    from sshlaunch.ssh.dialer import make_dialer

    return make_dialer(spec.ssh)


class Connection:
    def __init__(self, request: messages.Opening, has_image: bool = False) -> None:
        self.on_report: Callable[[messages.Report], None] = lambda report: None
        self.on_close: Callable[[], None] = lambda: None
        self.on_output: Callable[[bytes], None] = lambda payload: None
        self.collected: Callable[[], int] = lambda: 0
        self.ended = asyncio.Event()
        # Silence is counted in heartbeats, not by the clock, so a suspend here does not count.
        self.silence = 0.0
        self._request = request
        self._has_image = has_image
        self.can: Sequence[str] = ()
        self._patience = min(
            REQUEST_PATIENCE, 60 if request["op"] == "list" else request["orphan_timeout"]
        )
        self._beat = min(HEARTBEAT_SECONDS, self._patience / 5)
        self._loop = asyncio.get_running_loop()
        self._pipe: Pipe | None = None
        self._banner: bytes | None = b""
        self._decoder = frames.Decoder()
        self._hello: asyncio.Future[messages.Hello] = self._loop.create_future()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()
        self._ahead: tuple[Mapping[str, object], int] | None = None  # a request, and its id
        self._timer: asyncio.TimerHandle | None = None

    async def open(
        self, dialer: Dialer, host: Host, pythons: Sequence[str], patience: float
    ) -> messages.Hello:
        """Start the agent on the host, and return its hello."""
        try:
            self._pipe = await dialer.open(host, bootstrap.COMMAND, self)
            self._pipe.write(bootstrap.opening(pythons))
            self._bundle(bootstrap.OWN_MAGIC)  # pack now, while Python starts on the node
            await asyncio.wait([self._hello], timeout=patience)
            if not self._hello.done():
                raise Unreachable(
                    f"logged in, but nothing ran within {format_duration(patience)}",
                    "see whether the shell's start-up files hang there, or raise --connect-timeout",
                )
            hello = self._hello.result()
            _raise_any_error(hello)
            if hello["version"] != VERSION:
                raise Refused(
                    f"its agent speaks protocol {hello['version']}, not {VERSION}",
                    "use the release of sshlaunch that started the job",
                )
        except BaseException:
            self._hello.cancel()
            self.close()
            raise
        self._timer = self._loop.call_later(self._beat, self._heartbeat)
        return hello

    def ask_ahead(self, request: messages.Survey) -> None:
        """Have `open` send this request with the bundle, to save an equal `call` its round trip."""
        self._ahead = request, self._expect_reply()

    def send(self, order: messages.Order) -> None:
        self._write(order)

    @overload
    async def call(self, request: messages.ListCopies) -> messages.Copies: ...
    @overload
    async def call(self, request: messages.OfferFiles) -> messages.FilesWanted: ...
    @overload
    async def call(
        self, request: messages.PutFiles | messages.LeaveCopy | messages.GiveBack | messages.Input
    ) -> messages.Done: ...
    @overload
    async def call(self, request: messages.CommitFiles) -> messages.FilesKept: ...
    @overload
    async def call(self, request: healing.ListSent) -> healing.Sent: ...
    @overload
    async def call(self, request: healing.ReadSent) -> healing.SentBlock: ...
    @overload
    async def call(self, request: healing.ReadOverview) -> healing.NodeOverview: ...
    @overload
    async def call(self, request: messages.Survey) -> messages.SurveyFacts: ...
    @overload
    async def call(self, request: messages.EnterContainer) -> messages.JobFacts: ...
    @overload
    async def call(self, request: messages.Inspect) -> messages.Inspection: ...
    @overload
    async def call(self, request: messages.ReadClock) -> messages.Clock: ...
    @overload
    async def call(self, request: messages.Look) -> queue.Resources: ...
    @overload
    async def call(self, request: queue.HoldPlaces | queue.AwaitChange) -> messages.Done: ...
    @overload
    async def call(self, request: queue.Forget) -> queue.Forgotten: ...
    @overload
    async def call(self, request: messages.CheckHealth) -> messages.Health: ...
    @overload
    async def call(self, request: queue.Take) -> messages.Taken: ...
    @overload
    async def call(self, request: queue.Settle) -> messages.Settled: ...
    @overload
    async def call(self, request: messages.HoldPort | messages.OpenHub) -> messages.Port: ...
    @overload
    async def call(self, request: messages.Probe) -> messages.Probed: ...
    @overload
    async def call(self, request: messages.ReadStacks) -> messages.Stacks: ...
    @overload
    async def call(self, request: messages.AskHolder) -> messages.HolderFacts: ...
    async def call(self, request: Mapping[str, object]) -> object:
        if self.ended.is_set():
            raise Unreachable("the connection closed")
        if self._ahead and self._ahead[0] == request:
            number, self._ahead = self._ahead[1], None
        else:
            number = self._expect_reply()
            self._write({**request, "id": number})
        try:
            reply = await self._calls[number]
        finally:
            del self._calls[number]
        _raise_any_error(reply)
        return reply

    def ask_to_steer(self, order: messages.Steer) -> None:
        """Ask to steer the job. The answer comes as a report, in order with the statuses."""
        self._write({**order, "id": STEERING})

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._pipe:
            self._pipe.close()
        self.closed("")

    # These methods implement the transport's Receiver.

    def received(self, data: bytes) -> None:
        if self.ended.is_set():
            return
        self.silence = 0.0
        if self._banner is not None:
            self._look_for_marker(self._banner + data)
            return
        try:
            for kind, payload in self._decoder.feed(data):
                if kind == frames.OUTPUT:
                    self.on_output(payload)
                else:
                    self._dispatch(frames.decode(payload))
        except frames.ProtocolError:
            hint = (
                "see whether the shell's start-up files leave something printing in the background"
            )
            self._fail(Unreachable("something else on the node prints into the connection", hint))
            self.close()

    def closed(self, stderr_tail: str) -> None:
        if not self.ended.is_set():
            self.ended.set()
            said = (stderr_tail or (self._banner or b"").decode(errors="replace")).strip()
            last = f": {said.splitlines()[-1]}" if said and not self._hello.done() else ""
            self._fail(Unreachable(f"the connection closed{last}"))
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
            ahead = frames.encode({**self._ahead[0], "id": self._ahead[1]}) if self._ahead else b""
            self._pipe.write(self._bundle(magic) + frames.encode(self._request) + ahead)

    def _bundle(self, magic: bytes) -> bytes:
        if self._request["op"] == "hold":
            return bootstrap.bundle_for(magic, "warm")
        return bootstrap.bundle_for(magic, "container" if self._has_image else None)

    def _expect_reply(self) -> int:
        number = next(self._numbers)
        self._calls[number] = self._loop.create_future()
        return number

    def _write(self, message: Mapping[str, object]) -> None:
        if self._pipe and not self.ended.is_set():
            self._pipe.write(frames.encode(message))

    def _dispatch(self, report: messages.Report) -> None:
        if report["op"] == "reply" and report["id"] not in (None, STEERING):
            call = self._calls.get(report["id"] or 0)
            if call and not call.done():
                call.set_result(report)
            return
        if report["op"] == "hello" and not self._hello.done():
            self.can = report.get("can", ())
            self._hello.set_result(report)
        self.on_report(report)

    def _fail(self, error: LaunchError) -> None:
        for waiter in (self._hello, *self._calls.values()):
            if not waiter.done():
                waiter.set_exception(error)
                waiter.exception()  # mark it as retrieved: its caller may have been cancelled

    def _heartbeat(self) -> None:
        self.silence += self._beat
        self.send({"op": "ping", "collected": self.collected()})
        if self.silence > self._patience:
            self._fail(Unreachable(f"silent for {format_duration(self.silence)}"))
        self._timer = self._loop.call_later(self._beat, self._heartbeat)


def _raise_any_error(reply: messages.Failure) -> None:
    if reply.get("about") == "lost":
        lost = Unreachable(reply["error"])
        lost.temporary = True
        raise lost
    if "error" in reply:
        error = Refused(reply["error"], reply.get("hint"))
        error.temporary, error.about = reply.get("temporary", False), reply.get("about", "")
        raise error
