"""Warns when the job slips away from the hook, or from the GPUs that it was given."""

from __future__ import annotations

from . import processes
from .loop import Loop
from .ranks import Ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from .survey import Workplace

FIRST_PAUSE, LONGEST_PAUSE = 0.5, 30.0


class Lookout:
    def __init__(
        self,
        loop: Loop,
        ranks: Ranks,
        place: Workplace,
        env: dict[str, str],
        warn: Callable[[str], object],
    ) -> None:
        self._loop = loop
        self._ranks = ranks
        self._place = place
        self._hook = env["_SSHLAUNCH_SCRATCH"] + "/hook"
        self._gpus = env.get("_SSHLAUNCH_GPUS")
        self._warn = warn
        self._judged: set[str | None] = {self._gpus}

    def begin(self) -> None:
        self._ranks.on_other_gpus = self._judge_gpus
        self._loop.drive(self._scan())

    def _scan(self) -> Iterator[float]:
        """Ever more rarely, since launchers start early, and reading /proc has its cost."""
        pause = FIRST_PAUSE
        while True:
            yield pause
            pause = min(pause * 1.3, LONGEST_PAUSE)
            tree = processes.descendants()
            ranks = {one.pid for one in self._ranks.interpreters if one.rank is not None}
            blind: set[int] = set()
            for pid, process in tree.items():
                above = set(processes.ancestors(tree, pid))
                if pid in self._ranks.hooked or above & ranks:
                    continue
                if self._gpus and (visible := process.variable("CUDA_VISIBLE_DEVICES")):
                    self._judge_gpus(visible)
                if not above & blind and (why := self._why_unhooked(process)):
                    blind.add(pid)
                    self._warn(
                        f"cannot see into `{process.title()}`, since {why}. So we cannot tell"
                        " whether the nodes train together, and it has no stacks and no debugger"
                    )

    def _why_unhooked(self, process: processes.Process) -> str | None:
        if not (process.is_python() and process.uses_torch()):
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

    def _judge_gpus(self, visible: str | None) -> None:
        """A list may be wider than ours and still harmless, if the node has no further GPUs."""
        if visible in self._judged or not self._gpus:
            return
        self._judged.add(visible)
        if visible is not None and set(visible.split(",")) <= {*self._gpus.split(","), ""}:
            return
        from .resources import nvidia

        def find_strays() -> list[str]:
            gpus = nvidia.read_gpus(self._place.find_tool("nvidia-smi") or "", self._place.env)
            strays = set(nvidia.visible_uuids(gpus, visible))
            strays -= set(nvidia.visible_uuids(gpus, self._gpus))
            return [str(gpu["index"]) for gpu in gpus if gpu["uuid"] in strays]

        def tell(strays: list[str] | Exception) -> None:
            if strays and isinstance(strays, list):
                change = "unsets it" if visible is None else f"sets CUDA_VISIBLE_DEVICES={visible}"
                self._warn(
                    f"we gave the job GPU {self._gpus} in CUDA_VISIBLE_DEVICES, but it {change},"
                    f" and so uses GPU {','.join(strays)}, which may be someone else's. Leave the"
                    " variable as it is, and choose GPUs with --gpu or --include"
                )

        self._loop.in_thread(find_strays, tell)
