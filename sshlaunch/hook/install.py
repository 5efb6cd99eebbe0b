"""Decides which role this interpreter has in the job, and installs only what that role needs."""

from __future__ import annotations

import os
import sys

from ..files import editable
from .joining import fall_back_on_own_copy, join_job, own_rank
from .process import claimed_by_ancestor, has_claimed, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any, Callable

PATCHED = ("torch", "accelerate", "cmd")  # the table of patches is loaded only for these packages


def install(warm: list[str], path: list[str]) -> Callable[[], None] | None:
    """`warm` has the warm server's folder and the preloads. `path` is the job's sys.path.

    Return what this process has to do once it has that path again.
    """
    quietly(editable.redirect, path)
    if "_SSHLAUNCH_PARENT" in os.environ:
        sys.meta_path.insert(0, _ImportWatcher())
        from ..warm.node.parent import serve

        return serve
    if "_SSHLAUNCH_SOCKET" not in os.environ:
        return None
    claimed = claimed_by_ancestor()
    is_new = claimed is None or (not claimed and bool(own_rank()))
    reason = _try_warm(warm, path) if warm and is_new and not has_claimed() else None
    sys.meta_path.insert(0, _ImportWatcher())
    if is_new:
        join_job(reason)
    return None


def _try_warm(warm: list[str], path: list[str]) -> str | None:
    """Hand over to a warm process. This returns only on a cold start, with any reason to show."""
    folder, *preload = warm
    try:
        from ..warm.node.standin import run_in_fork

        return run_in_fork(folder, preload, path)
    except Exception as error:
        return f"it cannot use the warm process ({error!r})" if os.path.isdir(folder) else None
    finally:
        fall_back_on_own_copy()


class _ImportWatcher:
    """Patches a few modules just after the job has imported them."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] not in PATCHED:
            return None
        try:
            from . import patches
        except Exception:  # the job may have removed our files
            return None
        if name not in patches.waiting:
            return None
        others = (one for one in sys.meta_path if one is not self and hasattr(one, "find_spec"))
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        if spec is None or not hasattr(spec.loader, "exec_module") or isinstance(spec.loader, type):
            return spec
        execute = spec.loader.exec_module  # type: ignore[union-attr]

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            if module.__name__ in patches.waiting:
                patches.apply(module)

        quietly(setattr, spec.loader, "exec_module", execute_and_patch)
        return spec
