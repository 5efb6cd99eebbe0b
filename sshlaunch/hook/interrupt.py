"""Passes Ctrl-C on to the main thread, and finds out whether that thread has received it.

Python runs a signal handler only when the main thread returns from native code. It then also runs
any pending calls, so a pending call serves as a receipt, and the job's own handler stays in place.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys
import time

from . import errors, threads
from .process import quietly

PATIENCE_SECONDS = 4.0  # a little longer than the agent waits

_receipt = [False, True]  # the pending call reverses this list


def deliver(main_thread: int, must_send: bool) -> bool:
    """Return whether the main thread got SIGINT. Without `must_send`, the agent has sent it."""
    debugger = sys.modules.get(f"{__package__}.debugger")
    if debugger and debugger.has_terminal():  # pdb would only show its prompt again
        os.kill(os.getpid(), _signal.SIGTERM)
        return True
    quietly(_ask_for_receipt)
    if must_send:
        _signal.pthread_kill(main_thread, _signal.SIGINT)
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.01)
        error = errors.in_flight(main_thread)
        if _receipt[0] or threads.must_end or isinstance(error, KeyboardInterrupt):
            return True
    return False


def _ask_for_receipt() -> None:
    """Schedule a C function, because KeyboardInterrupt could be raised inside a Python one."""
    import ctypes

    api = ctypes.pythonapi
    api.Py_AddPendingCall(api.PyList_Reverse, ctypes.py_object(_receipt))
