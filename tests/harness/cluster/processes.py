"""A host's processes, as seen from outside."""

import contextlib
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

SSHD_NAMES = ("sshd", "sshd-session", "sshd-auth")  # newer OpenSSH splits a session up


@dataclass(frozen=True)
class Process:
    pid: int  # good for os.kill from the test
    ppid: int
    name: str  # the kernel's
    argv: tuple[str, ...]
    host_pid: int  # what the process itself gets from getpid()


def processes_beside(init_pid):
    """Live processes in the pid table of `init_pid`, other than itself."""
    table = os.readlink(f"/proc/{init_pid}/ns/pid")
    found = []
    for pid in sorted(int(entry) for entry in os.listdir("/proc") if entry.isdigit()):
        try:
            if pid == init_pid or os.readlink(f"/proc/{pid}/ns/pid") != table:
                continue
            command_line = Path(f"/proc/{pid}/cmdline").read_bytes()
            lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
        except OSError:
            continue
        status = {line.partition(":")[0]: line.split()[1:] for line in lines}
        if status["State"][0] not in "ZX":
            argv = tuple(map(os.fsdecode, command_line.removesuffix(b"\0").split(b"\0")))
            parent, name = int(status["PPid"][0]), " ".join(status["Name"])
            found.append(Process(pid, parent, name, argv, int(status["NSpid"][-1])))
    return found


def signal_all(pids, number):
    """A process may have ended since it was listed, as a child does when its parent is killed."""
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def wait_until(condition, what, timeout=60):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(0.005)
    return value


def let_children_get_signals() -> None:
    """For a run that was started with nohup or `&`.

    A child inherits an ignored signal, but not a handler that does nothing.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
