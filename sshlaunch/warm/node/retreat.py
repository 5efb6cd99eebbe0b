"""What a fork does when it learns that an import has missed one of the program's settings."""

from __future__ import annotations

import os
from contextlib import suppress
from importlib.machinery import SourceFileLoader

from ...hook import reporter, training
from ...hook.agentsocket import AgentSocket
from ...hook.process import OWNER, quietly, surround
from ...wire.hook import RunsCold, TooLate

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, NoReturn


class Retreat:
    def __init__(self, process: dict[str, Any]) -> None:
        self._process = process
        self._pid = os.getpid()
        self._env = {**process["first_env"], OWNER: os.environ.get(OWNER, "")}
        self._excused = [0, 0]  # our own writes so far, and the .pyc files that Python writes
        quietly(self._excuse, 1)
        SourceFileLoader.set_data = surround(  # type: ignore[method-assign]
            SourceFileLoader.set_data, lambda *_, **__: self._excuse(-1), lambda _: self._excuse(1)
        )

    def leave(self, what: str) -> NoReturn:
        """Start the program again, cold. If it has done what must not happen twice, fail."""
        can_repeat = False
        with suppress(OSError):
            can_repeat = self._can_repeat()
        with suppress(OSError), open(self._process["memos"][not can_repeat], "wb") as memo:
            memo.write(os.fsencode(f"the program {what}"))
        with suppress(OSError, EOFError):
            if can_repeat:
                reporter.tell(RunsCold(reason=f"the program {what}, so it starts again"))
                os.chdir(self._process["folder"])
                os.execve(self._process["python"], self._process["words"], self._env)
            AgentSocket().call(TooLate(what=what))
        os._exit(1)

    def _can_repeat(self) -> bool:
        with suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return False  # it has a child
        has_no_input = os.path.samestat(os.fstat(0), os.stat(os.devnull))
        is_alone = os.getpid() == self._pid and not training.is_grouped()
        has_written = all(now > old for now, old in zip(_count_writes(), self._excused))
        return has_no_input and is_alone and not has_written

    def _excuse(self, sign: int) -> None:
        self._excused = [old + sign * now for now, old in zip(_count_writes(), self._excused)]


def _count_writes() -> tuple[int, int]:
    """Return the bytes that were written anywhere, and those that are to go to a disk.

    The first alone would count what is printed, and the second a file's time of access.
    """
    with open("/proc/self/io") as file:
        counts = {name: int(count) for name, count in (line.split(":") for line in file)}
    return counts["wchar"], counts["write_bytes"] - counts["cancelled_write_bytes"]
