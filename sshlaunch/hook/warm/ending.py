"""Lets a fork end as any Python does, but without taking apart what the parent has made.

Threads are joined, exit handlers run, and the program's own modules and files are closed by the
interpreter itself. To free the parent's objects, a fork would first have to copy all their pages.
"""

from __future__ import annotations

import atexit
import gc
import io
import sys
from opcode import opname

from ..process import quietly
from . import linux
from .scan import is_standard

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from .imports import Imports

WRITERS = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)

program: list[FrameType] = []  # its outermost frame, once it has begun


def before_imports(imports: Imports) -> None:
    atexit.register(_leave_modules_alone, imports)  # so it runs after all that they register


def after_imports() -> None:
    """At the exit, torch would take the operators that its own modules define off its lists."""
    for finalizer, details in vars(sys.modules["weakref"].finalize)["_registry"].items():
        if getattr(details.func, "__module__", None) == "torch.library":
            finalizer.atexit = False


def _leave_modules_alone(imports: Imports) -> None:
    """A file that only one of the parent's modules holds then stays open, so it is flushed here."""
    for thing in gc.get_objects():  # which leaves out what the parent has made
        if type(thing) in WRITERS and thing not in (sys.stdout, sys.stderr):
            quietly(thing.flush)
    for name in imports.modules:
        sys.modules.pop(name, None)
    linux.keep_for_ever(imports)
    if program and _has_returned(program.pop()) and not _has_other_extensions(imports):
        quietly(_exit_after_modules)


def _has_returned(frame: FrameType) -> bool:
    """Only then do we know the exit status, which is 0."""
    return opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


def _has_other_extensions(imports: Imports) -> bool:
    """One may have asked to be called at the very end, as mpi4py does."""
    modules = [module for module in sys.modules.values() if type(module) is type(sys)]
    files = (vars(module).get("__file__") for module in modules)
    return any(stage.is_preload for stage in imports.stages) or any(
        str(file).endswith(".so") and not is_standard(str(file)) for file in files
    )


def _exit_after_modules() -> None:
    sys.stdout.flush()  # if this fails, the status is another
    exit_process = linux.libc.exit

    def hear(event: str, _: object) -> None:
        if event == "cpython.PyInterpreterState_Clear":
            exit_process(0)

    sys.addaudithook(hear)
