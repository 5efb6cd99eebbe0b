"""Gives every pdb in the job the launcher's terminal, through the agent."""

from __future__ import annotations

import io
import sys
from contextlib import suppress

from ..wire.frames import NO_RANK, PROMPT_MARKER
from ..wire.hook import DebuggerText, OpenDebugger
from . import reporter
from .agentsocket import AgentSocket

TYPE_CHECKING = False
if TYPE_CHECKING:
    import threading
    from pdb import Pdb as Base
    from typing import Any
else:
    Base = object

STEP_SECONDS = 2.0
MAX_WRITE = 1 << 16


class _Terminal(io.TextIOBase):
    """Connects on first use. The launcher holds other output back until `hang_up`."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._agent: AgentSocket | None = None

    def write(self, text: str) -> int:
        data = text.encode(errors="replace")
        with suppress(OSError):
            for start in range(0, len(data), MAX_WRITE):
                self._connected().send(DebuggerText(data=data[start : start + MAX_WRITE]))
        return len(text)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        for _ in range(2):  # another thread of the job may close the socket at the prompt
            with suppress(OSError, EOFError):
                agent = self._connected()
                agent.send(DebuggerText(data=PROMPT_MARKER))
                return agent.expect(DebuggerText)[0].data.decode(errors="replace")
        return ""

    def hang_up(self) -> None:
        if self._agent:
            self._agent.descriptor.close()
        self._agent = None

    def _connected(self) -> AgentSocket:
        if self._agent is None or not self._agent.descriptor.is_ours():
            self._agent = AgentSocket()
            rank = NO_RANK if reporter.rank is None else reporter.rank
            self._agent.send(OpenDebugger(rank=rank))
        return self._agent


_terminal: Any = _Terminal()


class _Remote(Base):
    """Mixed into the job's own class of debugger."""

    use_rawinput = property(lambda self: False, lambda self, value: None)
    nosigint = property(lambda self: True, lambda self, value: None)
    _resumed = False
    _patience: threading.Timer | None = None

    def set_continue(self) -> None:
        self._resumed = True
        super().set_continue()

    def set_quit(self) -> None:
        self._resumed = True
        super().set_quit()

    def setup(self, *arguments: Any) -> None:
        """pdb calls this first at each stop."""
        if self._patience:
            self._patience.cancel()
            self._patience.join()
        super().setup(*arguments)

    def cmdloop(self, intro: Any = None) -> None:
        """Use the plain `cmd` loop, because ipdb's own loop needs a real terminal."""
        sys.modules["cmd"].Cmd.cmdloop(self, intro)

    def postloop(self) -> None:
        """Release the terminal unless a step is short: a long step may wait for another rank."""
        import threading

        if self._resumed:
            self._resumed = False
            _terminal.hang_up()
        else:
            self._patience = threading.Timer(STEP_SECONDS, _terminal.hang_up)
            self._patience.daemon = True
            self._patience.start()

    def do_interact(self, arg: str) -> bool | None:
        usual = sys.stdin, sys.stdout, sys.stderr
        sys.stdin = sys.stdout = sys.stderr = _terminal
        try:
            return super().do_interact(arg)
        finally:
            sys.stdin, sys.stdout, sys.stderr = usual


def has_terminal() -> bool:
    return _terminal._agent is not None


def connect(debugger: Any) -> None:
    debugger.__class__ = type(type(debugger).__name__, (_Remote, type(debugger)), {})
    debugger.stdin = debugger.stdout = _terminal
