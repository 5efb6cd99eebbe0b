"""Runs NVIDIA's programs, which hang when the driver does."""

from __future__ import annotations

import os
import pwd
import re
import signal
import subprocess

from ...wire.errors import Refused
from .. import processes

PATIENCE = 20.0  # eight GPUs without persistence mode take many seconds to wake


def run_tool(
    argv: list[str],
    env: dict[str, str],
    hint: str,
    stdin: str = "",
    output: int = subprocess.PIPE,
) -> tuple[int, str]:
    """Return the tool's exit status and its stdout with stderr. A daemon needs an `output` file."""
    name = os.path.basename(argv[0])
    try:
        tool = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except OSError as error:
        raise Refused(f"cannot run {argv[0]}: {error.strerror}", hint) from None
    try:
        said = tool.communicate(stdin.encode(), PATIENCE)[0] or b""
    except subprocess.TimeoutExpired:
        # Do not wait for the exit: a process that is stuck in the driver may never end.
        processes.send(-tool.pid, signal.SIGKILL)
        raise Refused(f"{name} did not answer within {PATIENCE:g}s", hint, temporary=True) from None
    return tool.returncode, said.decode(errors="replace")


def one_line(text: str, limit: int = 200) -> str:
    """Turn untrusted text into one line that is safe to print on a terminal."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())[:limit]


def number(cell: str) -> float | None:
    """The number that a cell starts with; None for `[N/A]`, `Not Supported` and the like."""
    match = re.match(r"\d+(\.\d+)?", cell.strip())
    return float(match[0]) if match else None


def user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return f"uid {uid}"
