"""Watches the job's processes through /proc, to find the processes that have no hook."""

from __future__ import annotations

from .. import processes
from .ranks import Ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0


class UnhookedScan:
    def __init__(
        self,
        ranks: Ranks,
        env: dict[str, str],
        warn: Callable[[str], object],
    ) -> None:
        self._ranks = ranks
        self._hook = env["_SSHLAUNCH_SCRATCH"] + "/hook"
        self._gpus = env.get("_SSHLAUNCH_GPUS")
        self._warn = warn
        self._unhooked: dict[int, str] = {}

    def why_blind(self) -> list[str]:
        """Describe each process that runs torch without the hook."""
        return [text for pid, text in self._unhooked.items() if processes.look_up(pid)]

    def scan(self) -> Iterator[float]:
        """Scan less and less often, because launchers start early and reading /proc is slow."""
        pause = FIRST_PAUSE
        while True:
            yield pause
            pause = min(pause * 1.3, LONGEST_PAUSE)
            tree = processes.descendants()
            ranks = {one.pid for one in self._ranks.interpreters if one.rank is not None}
            self._unhooked = {}
            for pid, process in tree.items():
                above = processes.ancestors(tree, pid)
                if pid in self._ranks.hooked or above & ranks:
                    continue
                if self._gpus and (visible := process.variable("CUDA_VISIBLE_DEVICES")):
                    self._ranks.on_gpus(self._gpus, visible)
                if above.isdisjoint(self._unhooked) and (why := self._why_unhooked(process)):
                    self._unhooked[pid] = f"`{process.title()}` lacks the hook, since {why}"
                    self._warn(
                        f"cannot see into `{process.title()}`, since {why}. Stacks, pdb and the"
                        " check that the nodes train together do not work for it"
                    )

    def _why_unhooked(self, process: processes.Process) -> str | None:
        if not (process.is_python() and process.uses_torch()) or process.is_subshell():
            return None
        flag = next((word for word in process.words()[1:3] if word in ("-I", "-E", "-S")), None)
        if flag:
            return f"it runs with {flag}"
        if process.variable("_SSHLAUNCH_SOCKET") is None:
            # A program that sets its own title has overwritten its copy of the variables.
            is_retitled = "python" not in process.words()[0]
            return None if is_retitled else "its variables were cleared"
        if self._hook not in (process.variable("PYTHONPATH") or ""):
            return "PYTHONPATH was replaced (add to it instead: PYTHONPATH=$PYTHONPATH:FOLDER)"
        return None
