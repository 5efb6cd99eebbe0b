"""Turns a fork of the parent into the process that the job has started."""

from __future__ import annotations

import os
import runpy
import socket
import sys
import time
from importlib.machinery import SourceFileLoader
from types import ModuleType

from ...files import editable, proc
from ...hook import joining
from ...hook.process import quietly
from .. import forking
from .retreat import Retreat
from .standin import sets_too_early

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

    from .imports import Imports

_real_parent = os.getppid
_process: dict[str, Any] = {}


def find_read(imports: Imports, names: Iterable[str]) -> list[str]:
    """Return those of the variables that an import after torch's own may have read."""
    later = imports.hidden.stages[1:]
    return [name for name in names if any(stage.may_have_read(name) for stage in later)]


def become_program(connection: socket.socket, imports: Imports) -> None:
    def prepare(process: dict[str, Any]) -> str | None:
        for name in find_read(imports, process["late"]):
            return sets_too_early(name, process["late"][name])
        _take_identity(process)
        _renew_module_state(imports)
        return None

    _process.update(forking.take_over(connection, prepare))
    quietly(editable.redirect, [])  # the kept process may have been another job folder's
    quietly(
        joining.join_job,
        _process["reason"],
        {"stand_in": _process["pid"], "monitor": _real_parent()},
    )
    imports.hidden.expect(_process["first"] + _process["path"], Retreat(_process).leave)
    usual = sys.excepthook

    def excepthook(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        if trace and trace.tb_next and trace.tb_next.tb_frame.f_code is run.__code__:
            trace = error.__traceback__ = trace.tb_next.tb_next
        usual(kind, error, trace)

    sys.excepthook = excepthook


def run() -> None:
    """Run the program as Python would. This is the parent's command, which only forks reach."""
    kind, target = _process["program"]["kind"], _process["program"]["target"]
    sys.path[: len(_process["first"])] = _process["first"]
    # The garbage collector skips the parent's `__main__`, and would never free what is in it.
    old, main = sys.modules["__main__"], ModuleType("__main__")
    vars(main).update({name: value for name, value in vars(old).items() if name[:2] == "__"})
    sys.modules.update({name: main for name in ("__main__", "__mp_main__") if name in sys.modules})
    if kind == "-m":
        vars(runpy)["_run_module_as_main"](target)
    elif kind == "-c":
        exec(compile(target, "<string>", "exec", dont_inherit=True), vars(main))
    else:
        file = os.path.join(os.getcwd(), target) if sys.version_info >= (3, 9) else target
        loader = SourceFileLoader("__main__", file)
        vars(main).update(__file__=file, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))


def _take_identity(process: dict[str, Any]) -> None:
    pid, stand_in = os.getpid(), process["pid"]

    def getppid() -> int:
        """Return the parent's process id."""
        return int(proc.stat_of(stand_in)[4]) if os.getpid() == pid else _real_parent()

    os.getppid = getppid  # a node's ranks may name a shared file by it
    proc.name_process(process["name"])
    sys.executable, sys.argv[:], sys.path[:] = process["python"], process["argv"], process["path"]
    if hasattr(sys, "orig_argv"):
        sys.orig_argv = process["words"]
    sys.path_importer_cache.clear()
    joining.fall_back_on_own_copy()


def _renew_module_state(imports: Imports) -> None:
    """Renew the random seeds, and the state that came from the parent's folder and interpreter."""
    shared = getattr(imports.modules.get("numpy.random.mtrand"), "_rand", None)
    for generator in (*imports.unseeded, imports.modules["torch"].default_generator, shared):
        if generator is not None:
            generator.seed()
    if process := sys.modules.get("multiprocessing.process"):
        vars(process)["ORIGINAL_DIR"] = os.getcwd()
        process.current_process().authkey = os.urandom(32)
    if spawn := sys.modules.get("multiprocessing.spawn"):
        spawn.set_executable(sys.executable)
    if "TORCH_COMPILE_DEBUG_DIR" not in os.environ:
        folder = os.path.join(os.getcwd(), "torch_compile_debug")
        quietly(setattr, imports.modules.get("torch._dynamo.config"), "debug_dir_root", folder)
    started = vars(sys.modules["logging"])  # in nanoseconds from Python 3.13 on
    started["_startTime"] = time.time_ns() if type(started["_startTime"]) is int else time.time()
