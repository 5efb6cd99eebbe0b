"""MPS daemons. All of this runs in a keeper.

Each job that uses a daemon holds a shared lock on the daemon's folder, and the last job to leave
stops the daemon. A private daemon is simply a daemon whose name no other job uses.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time

from ...files import disk, locations
from ...wire.errors import Refused
from .. import processes
from .leases import try_lock
from .tools import number, one_line, run_tool

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

PROGRAM = "nvidia-cuda-mps-control"
HINT = f"see whether `{PROGRAM} -d` works there, or drop mps= from --gpu"
PATIENCE = 3.0


def pipe_folder(name: str) -> str:
    return f"{locations.private_root()}/mps-{name}/pipe"


class Daemon:
    def __init__(self, tool: str, env: dict[str, str], name: str, uuids: list[str]) -> None:
        self._tool = tool
        self._folder = os.path.dirname(pipe_folder(name))
        self._use: int | None = None
        self._env = {
            **env,
            "CUDA_VISIBLE_DEVICES": ",".join(uuids),
            "CUDA_MPS_PIPE_DIRECTORY": pipe_folder(name),
            "CUDA_MPS_LOG_DIRECTORY": self._folder,
        }

    def join(self) -> None:
        """Make sure that the daemon answers. Otherwise, clients would silently run without MPS."""
        with _gate():
            os.makedirs(self._env["CUDA_MPS_PIPE_DIRECTORY"], 0o700, exist_ok=True)
            self._use = os.open(self._folder, os.O_RDONLY)
            fcntl.flock(self._use, fcntl.LOCK_SH)
            if not self._answers():
                self._start()

    def leave(self) -> bool:
        """Stop using the daemon. Return True if no job uses it, so it is gone or told to quit."""
        with _gate():
            if self._use is not None:
                os.close(self._use)
                self._use = None
            try:
                folder = os.open(self._folder, os.O_RDONLY)
            except FileNotFoundError:
                return True
            try:
                if not try_lock(folder, fcntl.LOCK_EX):
                    return False
                with contextlib.suppress(Refused):  # the keeper kills a daemon that hangs
                    run_tool([self._tool], self._env, HINT, "quit\n")
                disk.remove_tree(self._folder)
                return True
            finally:
                os.close(folder)

    def _answers(self) -> bool:
        question = "get_default_active_thread_percentage\n"
        status, text = run_tool([self._tool], self._env, HINT, question)
        return status == 0 and (not text.strip() or number(text) is not None)

    def _start(self) -> None:
        with open(self._folder + "/start.log", "wb") as log:
            status = run_tool([self._tool, "-d"], self._env, HINT, output=log.fileno())[0]
        deadline = time.monotonic() + PATIENCE
        while status == 0 and time.monotonic() < deadline:
            if self._answers():
                return
            time.sleep(0.2)
        said: list[str] = []
        for name in ("control.log", "start.log"):
            with contextlib.suppress(OSError), open(f"{self._folder}/{name}", "rb") as file:
                said += file.read().decode(errors="replace").strip().splitlines()
        what = f"failed with status {status}" if status else "does not answer"
        raise Refused(f"its MPS daemon {what}" + (f": {one_line(said[-1])}" if said else ""), HINT)


def leave_all(daemons: list[Daemon]) -> bool:
    """Leave the daemons. If no other job uses any, end those that we started and return True."""
    gone = [daemon.leave() for daemon in daemons]
    if not all(gone):
        return False
    deadline = time.monotonic() + PATIENCE
    while processes.descendants() and time.monotonic() < deadline:
        time.sleep(0.02)
    for pause in processes.kill_descendants([]):
        time.sleep(pause)
    processes.reap()
    return True


def outlast(daemons: list[Daemon]) -> None:
    """Stay alive as the parent of shared daemons. Adopted by the agent, they would die with it."""
    while processes.descendants() and not leave_all(daemons):
        time.sleep(0.5)
    processes.reap()


@contextlib.contextmanager
def _gate() -> Iterator[None]:
    """Take a lock, so that only one of this user's jobs at a time starts or stops a daemon."""
    fd = os.open(f"{locations.private_root()}/mps.lock", os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)
