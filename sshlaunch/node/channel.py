"""Messages over descriptors that never block the loop."""

from __future__ import annotations

import os
import socket
import struct
import sys

from ..wire import frames
from .loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Mapping

READ_SIZE = 1 << 18
DESCRIPTOR = struct.Struct("i")


class Channel:
    """A channel owns its descriptors. Set the `on_*` callbacks to receive its events."""

    def __init__(self, loop: Loop, read_fd: int, write_fd: int) -> None:
        self.on_message: Callable[[Any], object] = lambda message: None
        self.on_close: Callable[[], object] = lambda: None
        self.more: Callable[[], bytes] = lambda: b""  # called when all queued data has been sent
        self.closed = False
        self._loop = loop
        self._read_fd, self._write_fd = read_fd, write_fd
        self._decoder = frames.Decoder()
        self._unsent: list[memoryview] = []
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        loop.on_readable(read_fd, self._read)

    def send(self, message: Mapping[str, object]) -> None:
        self._unsent.append(memoryview(frames.encode(message)))
        self.flush()

    def flush(self) -> None:
        """Write what fits. Call `more` only once, so that the event loop is not starved."""
        if self.closed:
            return
        block = b"" if self._unsent else self.more()
        if block:
            self._unsent.append(memoryview(block))
        busy = bool(self._unsent)
        try:
            while self._unsent:
                rest = self._unsent[0][os.write(self._write_fd, self._unsent[0]) :]
                self._unsent[:1] = [rest] if rest else []
        except BlockingIOError:
            pass
        except OSError:
            # Do not close yet: `_read` closes after it has read the peer's last messages.
            self._unsent.clear()
            busy = False
        self._loop.on_writable(self._write_fd, self.flush if busy else None)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.on_readable(self._read_fd, None)
        self._loop.on_writable(self._write_fd, None)
        self._release()
        self.on_close()

    def _release(self) -> None:
        os.close(self._read_fd)
        os.close(self._write_fd)

    def _receive(self) -> bytes:
        return os.read(self._read_fd, READ_SIZE)

    def _read(self) -> None:
        try:
            data = self._receive()
            messages = [frames.decode(payload) for _, payload in self._decoder.feed(data)]
        except BlockingIOError:
            return
        except (OSError, frames.ProtocolError):
            data, messages = b"", []
        for message in messages:
            try:
                if not self.closed:
                    self.on_message(message)
            except (LookupError, TypeError, ValueError):  # a malformed message never ends the job
                sys.excepthook(*sys.exc_info())
        if not data:
            self.close()


class LocalChannel(Channel):
    """A connection to the agent's Unix socket, which may also carry descriptors."""

    def __init__(self, loop: Loop, connection: socket.socket) -> None:
        super().__init__(loop, connection.fileno(), connection.fileno())
        self.descriptors: list[int] = []
        self._connection = connection

    def _release(self) -> None:
        self._connection.close()

    def _receive(self) -> bytes:
        room = socket.CMSG_SPACE(2 * DESCRIPTOR.size)
        data, attachments, _, _ = self._connection.recvmsg(READ_SIZE, room)
        for _, _, packed in attachments:
            for (fd,) in DESCRIPTOR.iter_unpack(packed):
                os.set_inheritable(fd, False)
                self.descriptors.append(fd)
        return data
