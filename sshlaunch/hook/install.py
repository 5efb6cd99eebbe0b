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

# Module of torch -> our module, and its function that adapts torch's.
WATCHED = {
    "torch.distributed.launcher.api": ("torchrun", "watch"),
    "torch.distributed.distributed_c10d": ("workers", "watch_process_group"),
    "torch.multiprocessing.spawn": ("workers", "watch_spawn"),
}


def install() -> None:
    if "_SSHLAUNCH_SOCKET" not in os.environ:
        return
    sys.meta_path.insert(0, _ImportWatcher())
    if not os.environ.get("PYTHONBREAKPOINT"):
        sys.breakpointhook = _breakpoint
    rank = os.environ.get("RANK", "") if "LOCAL_RANK" in os.environ else ""
    claimed = claimed_by_ancestor()
    if claimed is not None and (claimed or not rank):
        return
    claim(rank)
    from . import reporter

    reporter.connect(int(rank) if rank.isdigit() else None)


def _breakpoint(*arguments: Any, **options: Any) -> None:
    if os.environ.get("PYTHONBREAKPOINT"):
        sys.__breakpointhook__(*arguments, **options)
        return
    from .debugger import set_trace

    set_trace(sys._getframe(1), options.get("header"))


class _ImportWatcher:
    """Adapts a few modules of torch just after the job has imported them."""

    def __init__(self) -> None:
        self._waiting = dict(WATCHED)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._waiting:
            return None
        adapter, function = self._waiting.pop(name)
        from importlib.util import find_spec

        spec = find_spec(name)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_adapt(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name:
                quietly(lambda: getattr(__import__(adapter, globals(), level=1), function)(module))

        quietly(setattr, spec.loader, "exec_module", execute_and_adapt)
        return spec
