"""The typed command on whose behalf we log in. We use its variables, folder and terminal.

Usually that is this process. The daemon of --warm serves many, each in a context of its own.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass

from sshlaunch.files.proc import open_terminal, stat_of


@dataclass
class Caller:
    env: Mapping[str, str]
    folder: str | None = None  # None means the current folder
    pid: int | None = None  # None means this process
    terminal: int | None = None  # another process's /dev/tty

    def which(self, program: str) -> str | None:
        return shutil.which(program, path=self.env.get("PATH"))

    def open_terminal(self) -> int | None:
        """A new descriptor for its terminal, if it has one."""
        if self.pid is not None:
            return None if self.terminal is None else os.dup(self.terminal)
        return open_terminal()

    def is_in_foreground(self, terminal: int) -> bool:
        try:
            if self.pid is None:
                return os.tcgetpgrp(terminal) == os.getpgrp()
            fields = stat_of(self.pid)  # tcgetpgrp works only on our own terminal
            return fields[5] == fields[8]
        except OSError:
            return False


_THIS_PROCESS = Caller(os.environ)
current: ContextVar[Caller] = ContextVar("caller", default=_THIS_PROCESS)


def caller() -> Caller:
    return current.get()
