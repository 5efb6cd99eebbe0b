"""Decides what this interpreter is to the job, and does no more than that needs."""

from __future__ import annotations

import os
import sys

from .process import claim, claimed_by_ancestor, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# A module of the job's -> our module, and its function that adapts the job's.
WATCHED = {
    "bdb": ("debugger", "watch"),
    "torch.cuda": ("workers", "watch_cuda"),
    "torch.compiler": ("training", "watch_compiler"),
    "torch.optim.optimizer": ("training", "watch_optimizers"),
    "torch.multiprocessing.spawn": ("workers", "watch_spawn"),
    "torch.distributed.distributed_c10d": ("workers", "watch_process_group"),
    "torch.distributed.argparse_util": ("wiring", "watch_torchrun_flags"),
    "torch.distributed.launcher.api": ("torchrun", "watch"),
    "accelerate.commands.utils": ("accelerate_launch", "watch_flags"),
    "accelerate.utils.launch": ("accelerate_launch", "watch_single_process"),
}


def install() -> None:
    if "_SSHLAUNCH_SOCKET" not in os.environ:
        return
    sys.meta_path.insert(0, _ImportWatcher())
    rank = os.environ.get("RANK", "") if "LOCAL_RANK" in os.environ else ""
    claimed = claimed_by_ancestor()
    if claimed is not None and (claimed or not rank):
        return
    claim(rank)
    from . import reporter

    reporter.connect(int(rank) if rank.isdigit() else None)


class _ImportWatcher:
    """Adapts a few modules just after the job has imported them."""

    def __init__(self) -> None:
        self._waiting = dict(WATCHED)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is None or not hasattr(spec.loader, "exec_module") or isinstance(spec.loader, type):
            return spec
        execute = spec.loader.exec_module  # type: ignore[union-attr]

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and name in self._waiting:
                adapter, function = self._waiting.pop(name)
                quietly(lambda: getattr(__import__(adapter, globals(), level=1), function)(module))

        quietly(setattr, spec.loader, "exec_module", execute_and_adapt)
        return spec
