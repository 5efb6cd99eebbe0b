"""The launcher's stdout and stderr: colour, and unfinished lines that update in place."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import stat
import sys
from collections.abc import Callable, Sequence
from typing import ClassVar

from sshlaunch.files.disk import enlarge_pipe
from sshlaunch.notice import Notice

BUSY_BYTES = 1 << 20
_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_PALETTE = (36, 32, 35, 34, 33, 96, 92, 95, 94, 93)
_LABELS = {
    "verbose": ("sshlaunch:", 2),
    "info": ("sshlaunch:", 1),
    "warning": ("warning:", 33),
    "error": ("error:", 31),
}
_NO_WRAP, _WRAP, _ERASE_BELOW, _PLAIN = b"\x1b[?7l", b"\x1b[?7h", b"\r\x1b[J", b"\x1b[0m"


def for_terminal(text: str) -> bytes:
    """What the terminal's encoding cannot show becomes an escape, such as \\u4e2d."""
    return text.encode(sys.getfilesystemencoding(), "backslashreplace")


class Outlet:
    """A descriptor that may stall or close. Writing blocks, so keep it off the event loop."""

    loss: ClassVar[str | None] = None  # why this process has lost output, if it has

    @classmethod
    def note_failure(cls, fd: int, error: Exception) -> None:
        """A reader that has left, or a terminal that has hung up, wants no more output."""
        with contextlib.suppress(OSError):
            is_file = stat.S_ISREG(os.fstat(fd).st_mode)
            if isinstance(error, OSError) and (is_file or error.errno in _FULL):
                cls.loss = f"cannot write to {'stdout' if fd == 1 else 'stderr'} ({error.strerror})"

    def __init__(self, fd: int, on_closed: Callable[[], None] = lambda: None) -> None:
        self.fd = fd
        self.is_terminal = os.isatty(fd) and os.environ.get("TERM") != "dumb"
        self.coloured = self.is_terminal and not os.environ.get("NO_COLOR")
        self.written = 0
        self._is_enlarged = False
        self.closed = False
        self.on_full: Callable[[OSError], None] = lambda error: None
        self._on_closed = on_closed
        self._gap_notice = b""

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        views = [memoryview(piece) for piece in (self._gap_notice, *pieces) if piece]
        self._gap_notice = b""
        while views and not self.closed:
            try:
                size = os.writev(self.fd, views)
            except BlockingIOError:  # another program has made our pipe non-blocking
                select.select([], [self.fd], [])
                continue
            except BrokenPipeError:
                self.closed = True
                self._on_closed()
                return
            except OSError as error:  # a full disk, or a terminal that has hung up: the job goes on
                self.note_failure(self.fd, error)
                if error.errno in _FULL:
                    self._gap_notice = (
                        f"\n# gap: output was dropped here ({error.strerror})\n".encode()
                    )
                    self.on_full(error)
                return
            self.written += size
            if self.written > BUSY_BYTES and not self._is_enlarged:
                self._is_enlarged = True
                enlarge_pipe(self.fd)
            while views and size >= len(views[0]):
                size -= len(views.pop(0))
            if size:
                views[0] = views[0][size:]

    def paint(self, text: str, colour: int) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self.coloured else text

    def prefix(self, host: str, label: int) -> str:
        return self.paint(f"[{host}:{label}]", _PALETTE[label % len(_PALETTE)]) + " "

    def tell(self, notice: Notice) -> None:
        lines = [notice.text]
        if notice.level in _LABELS:
            lines = [f"{self.paint(*_LABELS[notice.level])} {notice.text}"]
        if notice.hint:
            lines.append(f"{self.paint('hint:', 36)} {notice.hint}")
        self.write([for_terminal("\n".join(lines) + "\n")])


class LiveRows:
    """Rows below the finished lines, which are erased before any more of those are printed."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._rows: list[bytes] = []

    def show(self, rows: list[bytes]) -> None:
        if rows == self._rows:
            return
        # With wrapping off a row is one line on the screen, whatever its width.
        drawn = [_NO_WRAP, (_PLAIN + b"\n").join(rows), _PLAIN, _WRAP] if rows else []
        self._outlet.write([self._erasure(), *drawn])
        self._rows = rows

    def room(self) -> int:
        try:
            return max(1, (os.get_terminal_size(self._outlet.fd).lines or 24) // 2)
        except OSError:
            return 1

    def forget(self) -> None:
        """Do not erase the rows: the user has pressed Enter, so they have scrolled up."""
        self._rows = []

    def _erasure(self) -> bytes:
        above = b"\x1b[%dA" % (len(self._rows) - 1) if len(self._rows) > 1 else b""
        return above + _ERASE_BELOW if self._rows else b""
