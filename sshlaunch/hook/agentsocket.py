"""A connection to the agent, in a process whose descriptors belong to the job.

The job may close any descriptor at any time, and its next file may get the same number. So the hook
checks before each use that the number still refers to the file that it opened. Another thread can
run between the check and the use, so the hook also uses high numbers, which new files do not get.
"""

from __future__ import annotations

import _socket  # which gevent and the like do not replace
import _thread
import fcntl
import os
from contextlib import suppress

from ..wire.local import BlockingLink, send_some

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence

HIGH_NUMBER = 4096

path = os.environ.get("_SSHLAUNCH_SOCKET", "")  # the job may clear its variables later


class Descriptor:
    """Takes over an open descriptor, and moves it to a high number."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._opened = os.fstat(number)
        with suppress(OSError):  # all high numbers may be taken
            lowest = min(HIGH_NUMBER, os.sysconf("SC_OPEN_MAX") - 16)
            self.number = fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, lowest)
            os.close(number)

    def is_ours(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self.number), self._opened)
        except OSError:
            return False

    def close(self) -> None:
        if self.is_ours():
            os.close(self.number)
        self.number = -1


class _BorrowedSocket(_socket.socket):
    def __del__(self) -> None:
        """Do not close the descriptor, because the job may have reused its number."""


class AgentSocket(BlockingLink):
    """Raises OSError once the job has closed or reused the descriptor.

    Waiting for a message raises EOFError when the agent is gone.
    """

    def __init__(self) -> None:
        self._lock = _thread.RLock()
        self.descriptor = Descriptor(_socket.socket(_socket.AF_UNIX).detach())
        borrowed: Any = _BorrowedSocket(fileno=self.descriptor.number)
        try:
            super().__init__(borrowed)  # which overrides any default timeout of the job
            self.socket.connect(path)
        except OSError:
            self.descriptor.close()
            raise

    def _write(self, data: bytes, fds: Sequence[int]) -> None:
        with self._lock:
            while data:
                data, fds = data[send_some(self._checked(), data, fds) :], ()

    def _read(self) -> tuple[bytes, list[int]]:
        data = b""
        with suppress(ConnectionResetError):
            # The job may reuse the number during a long wait, so only peek while waiting.
            self._checked().recv(1, _socket.MSG_PEEK)
            data = self._checked().recv(1 << 16)
        if not data:
            self._checked()  # EOF on a socket of the job does not mean that the agent is gone
            raise EOFError
        return data, []

    def _checked(self) -> Any:
        if not self.descriptor.is_ours():
            raise OSError("the job has closed the hook's socket")
        return self.socket
