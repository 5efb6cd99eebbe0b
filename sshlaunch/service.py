"""What both daemons do to their own process."""

from __future__ import annotations

import contextlib
import resource
import signal

from sshlaunch.files import proc
from sshlaunch.warm import forking


def forget_the_first_command() -> None:
    """Reset the inherited signal settings and file limit, which must not affect later commands."""
    for number in forking.CATCHABLE - {signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # macOS refuses "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def name_process(name: str) -> None:
    with contextlib.suppress(OSError):  # only Linux has that name
        proc.name_process(name)
