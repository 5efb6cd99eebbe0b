"""The hook's own threads.

A thread that wakes while the interpreter shuts down is ended with pthread_exit. That aborts the
process if the thread is inside torch, or if libgcc_s is missing. So ours end before the shutdown.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import os
import time

from .process import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

PATIENCE_SECONDS = 1.0

must_end = False
_ids: list[int] = []  # the kernel's id of each thread, or 0 until it has returned


def start(action: Callable[..., object], *arguments: Any) -> None:
    number = len(_ids)
    _ids.append(0)

    def run() -> None:
        quietly(action, *arguments)
        _ids[number] = _thread.get_native_id()

    # The thread inherits this mask, so signals still interrupt the job's own threads.
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _signal.valid_signals())
    try:
        _thread.start_new_thread(run, ())
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def forget() -> None:
    """After a fork, which has none of the threads."""
    _ids.clear()


def wait() -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    for number in range(len(_ids)):
        while not _has_ended(_ids[number]) and time.monotonic() < deadline:
            time.sleep(0.0002)


def _has_ended(thread: int) -> bool:
    return thread != 0 and not os.path.exists(f"/proc/self/task/{thread}")
