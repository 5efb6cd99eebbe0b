"""What is left on the terminal of the tracebacks of a job that is ending."""

import pytest

from sshlaunch.diagnose.symptoms import is_communication_error
from sshlaunch.output.entries import Chunk
from sshlaunch.output.tracebacks import Tracebacks

LOST = "RuntimeError: Connection closed by peer"
LOADING = "RuntimeError: in loading 3 layers:\n\tmissing keys"


def traceback(error, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "t.py", line 1', *error.split("\n")]
    return "".join(f"{prefix}{line}\n" for line in lines)


def chain(first, second, prefix="[rank1]: "):
    link = f"\n{prefix}During handling of the above exception, another exception occurred:\n\n"
    return traceback(first, prefix) + link + traceback(second, prefix)


STOPPED = traceback("KeyboardInterrupt", "[rank0]: ")
NOT_SAVED = chain("KeyboardInterrupt", f"{LOST} in gloo/transport/")
CHAIN = f"{traceback('KeyError: 1')}\nDuring handling of the above exception:\n\n{traceback(LOST)}"


@pytest.mark.parametrize(
    ("texts", "by_user", "left"),
    [
        ([traceback(LOADING) + "saved\n", traceback(LOADING.replace("3", "4"))], False, "saved\n"),
        ([traceback(LOADING, "[rank0]: "), traceback(LOST, "[rank1]: "), CHAIN], False, ""),
        ([traceback("OSError: disk full")] * 2, False, traceback("OSError: disk full")),
        ([traceback(LOST)] * 2, True, traceback(LOST)),
        ([STOPPED, chain(LOST, "KeyboardInterrupt"), traceback(LOST)], True, STOPPED),
        ([STOPPED, NOT_SAVED, NOT_SAVED.replace("closed", "reset")], True, STOPPED + NOT_SAVED),
    ],
)
def test_each_error_that_the_report_lacks_is_shown_once(texts, by_user, left):
    held = Tracebacks(is_communication_error)
    for rank, text in enumerate(texts):
        assert held.take(Chunk(0, 0, 0, 0, 0, rank, 2, b""), f"x\n{text}".encode()) == b"x\n"
    held.note_stop(by_user)
    report = "\n  ".join(["traceback of rank 0:", *traceback(LOADING).splitlines()])
    assert b"".join(text for _, text in held.end_attempt(report)).decode() == left
