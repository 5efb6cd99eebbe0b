"""A link over descriptors, which never blocks its event loop."""

from __future__ import annotations

import os
import sys
from collections import deque

from . import frames, local
from .errors import Unreachable
from .link import Link

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from typing import Callable, Protocol, Sequence

    class EventLoop(Protocol):
        """Calls `callback` whenever the descriptor is ready. None ends that."""

        def on_readable(self, fd: int, callback: Callable[[], object] | None) -> None: ...

        def on_writable(self, fd: int, callback: Callable[[], object] | None) -> None: ...


class Channel(Link):
    """A channel owns its descriptors."""

    def __init__(self, loop: EventLoop, read_fd: int, write_fd: int) -> None:
        super().__init__()
        self.on_close: Callable[[], object] = lambda: None
        self.more: Callable[[], bytes] = lambda: b""  # called when all queued data has been sent
        self._loop = loop
        self._read_fd, self._write_fd = read_fd, write_fd
        self._unsent: deque[tuple[memoryview, list[int]]] = deque()
        os.set_blocking(read_fd, False)
        os.set_blocking(write_fd, False)
        loop.on_readable(read_fd, self._read)

    def flush(self) -> None:
        """Write what fits. Call `more` only once, so that the event loop is not starved."""
        if self.closed:
            return
        if not self._unsent and (block := self.more()):
            self._unsent.append((memoryview(block), []))
        busy = bool(self._unsent)
        try:
            while self._unsent:
                data, fds = self._unsent[0]
                rest = data[self._write_some(data, fds) :]
                self._drop_first()
                if rest:
                    self._unsent.appendleft((rest, []))
        except BlockingIOError:
            pass
        except OSError:
            # Do not close yet: `_read` closes after it has read the peer's last messages.
            self._drop_all()
            busy = False
        self._loop.on_writable(self._write_fd, self.flush if busy else None)

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.on_readable(self._read_fd, None)
        self._loop.on_writable(self._write_fd, None)
        self._drop_all()
        self._release()
        self.fail_calls(Unreachable("the connection closed"))
        self.on_close()

    def _write(self, data: bytes, fds: Sequence[int]) -> None:
        self._unsent.append((memoryview(data), [os.dup(fd) for fd in fds]))
        self.flush()

    def _drop_first(self) -> None:
        for fd in self._unsent.popleft()[1]:
            os.close(fd)

    def _drop_all(self) -> None:
        while self._unsent:
            self._drop_first()

    def _read(self) -> None:
        try:
            data, fds = self._read_some()
            self.feed(data, fds)
        except BlockingIOError:
            return
        except (OSError, frames.ProtocolError):
            data = b""
        except (LookupError, TypeError, ValueError):  # a malformed reply never ends this process
            sys.excepthook(*sys.exc_info())
            data = b""
        if not data:
            self.close()

    def _read_some(self) -> tuple[bytes, list[int]]:
        return os.read(self._read_fd, 1 << 20), []

    def _write_some(self, data: memoryview, fds: list[int]) -> int:
        return os.write(self._write_fd, data)

    def _release(self) -> None:
        os.close(self._read_fd)
        os.close(self._write_fd)


class LocalChannel(Channel):
    """A channel on a Unix socket, which can also carry descriptors."""

    def __init__(self, loop: EventLoop, connection: socket.socket) -> None:
        self.socket = connection
        connection.setblocking(False)
        super().__init__(loop, connection.fileno(), connection.fileno())

    def _read_some(self) -> tuple[bytes, list[int]]:
        return local.receive_some(self.socket)

    def _write_some(self, data: memoryview, fds: list[int]) -> int:
        return local.send_some(self.socket, data, fds)

    def _release(self) -> None:
        self.socket.close()
