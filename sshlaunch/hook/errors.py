"""Finds and describes the job's exceptions."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.status import Error

MAX_TRACEBACK = 16000


def describe(error: BaseException) -> Error:
    text = ""
    # An import may call `eval`, after which Python would exit with 1, and not by SIGINT.
    if not isinstance(error, KeyboardInterrupt):
        import traceback

        text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    described: Error = {
        "type": type(error).__name__,
        "message": str(error)[:2000],
        "traceback": text[-MAX_TRACEBACK:],
    }
    if isinstance(error, SystemExit):
        described["code"] = error.code if isinstance(error.code, int) else int(bool(error.code))
    return described


def in_flight(thread: int) -> BaseException | None:
    error: Any = getattr(sys, "last_value", None)
    if error is None and hasattr(sys, "_current_exceptions"):  # new in Python 3.10
        error = sys._current_exceptions().get(thread)
    error = error[1] if isinstance(error, tuple) else error  # a tuple before Python 3.12
    return error if isinstance(error, BaseException) else None
