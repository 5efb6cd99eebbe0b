"""Input for the job: the pipe behind --stdin, and the debugger of a rank at a breakpoint."""

from __future__ import annotations

import os

from ...wire.channel import Channel
from ...wire.frames import DEBUGGER
from ...wire.hook import DebuggerText
from ...wire.job import Input
from ..loop import Loop
from .capture import Capture

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable


class Console:
    def __init__(self, loop: Loop, capture: Capture) -> None:
        self._loop = loop
        self._capture = capture
        self._stdin: int | None = None
        self._last_input = ""
        self._debuggers: dict[int, Channel] = {}

    @property
    def has_debugger(self) -> bool:
        return bool(self._debuggers)

    def open_stdin(self) -> int:
        """Open the pipe for --stdin, and return its read end for the job."""
        read_end, self._stdin = os.pipe()
        os.set_blocking(self._stdin, False)
        return read_end

    def add_debugger(self, channel: Channel, rank: int) -> None:
        """Send the debugger's text to the spool. An empty chunk there ends the session."""

        def ended() -> None:
            if self._debuggers.get(rank) is channel:
                del self._debuggers[rank]
            self._capture.emit(rank, DEBUGGER, b"")

        self._debuggers[rank] = channel
        channel.dispatcher.add(
            DebuggerText.heard_by(lambda text: self._capture.emit(rank, DEBUGGER, text.data))
        )
        channel.on_close = ended

    def write(self, request: Input, done: Callable[[], object]) -> None:
        """Deliver input. Empty data means EOF. A request repeated after a reconnect is dropped."""
        repeated, self._last_input = request.token == self._last_input, request.token
        if repeated:
            done()
        elif request.debugger is None:
            self._feed_stdin(request.data, done)
        else:
            if request.debugger in self._debuggers:
                self._debuggers[request.debugger].send(DebuggerText(data=request.data))
            done()

    def _feed_stdin(self, data: bytes, done: Callable[[], object]) -> None:
        if self._stdin is not None:
            self._loop.on_writable(self._stdin, None)
            try:
                rest = data[os.write(self._stdin, data) :]
            except BlockingIOError:
                rest = data
            except BrokenPipeError:
                data = rest = b""
            if rest:
                self._loop.on_writable(self._stdin, lambda: self._feed_stdin(rest, done))
                return
            if not data:
                os.close(self._stdin)
                self._stdin = None
        done()
