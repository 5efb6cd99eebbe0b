"""The keeper: a fork of the agent that cleans up however the job ends.

An MPS daemon must be told to quit and a DCGM group must be deleted, and a killed agent can do
neither. So the keeper both creates and removes them. The keeper is not killed with the job's
processes. When its link to the agent closes, it treats the job as ended.
"""

from __future__ import annotations

import contextlib
import gc
import json
import os
import signal
import socket
import time

from ...wire import Refusal
from .. import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, Sequence

    from ..loop import Loop

ENDING_PATIENCE = 60.0


class Duty:
    """The keeper's end of the link."""

    def __init__(self, link: socket.socket, ancestors: tuple[int, int]) -> None:
        self.afterwards: Callable[[], object] = lambda: None  # the agent does not wait for this
        self._link = link
        self._ancestors = ancestors

    def send(self, **message: Any) -> None:
        """Send a message. `answer` replies to the request; a later `error` is a warning."""
        with contextlib.suppress(OSError):
            self._link.sendall(json.dumps(message).encode() + b"\n")

    def job_ends_within(self, seconds: float | None) -> bool:
        self._link.settimeout(seconds)
        try:
            if self._link.recv(1):
                return True
        except socket.timeout:
            return False
        except OSError:
            pass  # the agent exited without reading our messages
        # The agent was killed. Its guardian adopts us, and exits once the job is gone.
        while os.getppid() in self._ancestors:
            time.sleep(0.02)
        return True


class Keeper:
    """The agent's end. `task` runs in the fork, which keeps `held` open until the task ends."""

    def __init__(
        self,
        loop: Loop,
        task: Callable[[Duty], object],
        held: Sequence[int],
        reply: Callable[[Any], object],
        hear: Callable[[dict[str, Any]], object],
    ) -> None:
        self.ended = False
        self._loop = loop
        self._reply: Callable[[Any], object] | None = reply
        self._hear = hear
        self._unread = b""
        self._link, theirs = socket.socketpair()
        parent = processes.look_up(os.getppid())
        guardian = parent.pid if parent and parent.name == processes.GUARDIAN_NAME else os.getpid()
        ancestors = os.getpid(), guardian
        if os.fork() == 0:
            try:
                _break_away([theirs.fileno(), *held])
                theirs.sendall(b"\n")
                _keep(task, Duty(theirs, ancestors), held)
            finally:
                os._exit(0)
        theirs.close()
        # Wait until the keeper has taken the process name that protects it from being killed.
        self._link.recv(1)
        loop.on_readable(self._link.fileno(), self._read)

    def dismiss(self) -> Iterator[float]:
        with contextlib.suppress(OSError):
            self._link.send(b"\n")
        deadline = time.monotonic() + ENDING_PATIENCE
        while not self.ended and time.monotonic() < deadline:
            yield 0.005

    def _read(self) -> None:
        try:
            block = self._link.recv(1 << 16)
        except OSError:
            block = b""
        *lines, self._unread = (self._unread + block).split(b"\n")
        messages = [json.loads(line) for line in lines]
        for message in messages:
            if "answer" in message:
                self._answer(message["answer"])
            elif "error" in message and self._reply:
                self._answer(
                    Refusal(message["error"], message["hint"], message.get("temporary", False))
                )
            else:
                self._hear(message)
        if not block or any("ended" in message for message in messages):
            self.ended = True
            self._loop.on_readable(self._link.fileno(), None)
            self._link.close()
            self._answer(Refusal("its helper process sshlaunch-keep was killed"))

    def _answer(self, outcome: Any) -> None:
        reply, self._reply = self._reply, None
        if reply:
            reply(outcome)


def _break_away(kept: list[int]) -> None:
    # Never collect the agent's objects: they could close a descriptor number that we reuse.
    gc.freeze()
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, lambda *_: None)  # the daemons would inherit SIG_IGN
    os.setsid()
    os.chdir("/")
    processes.become_subreaper(processes.KEEPER_NAME)
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2 and fd not in kept:
            with contextlib.suppress(OSError):
                os.close(fd)


def _keep(task: Callable[[Duty], object], duty: Duty, held: Sequence[int]) -> None:
    try:
        task(duty)
    except Refusal as refusal:
        duty.send(error=refusal.message, hint=refusal.hint, temporary=refusal.temporary)
    except Exception as error:
        duty.send(error=f"{type(error).__name__}: {error}", hint=None)
    for fd in held:
        os.close(fd)
    duty.send(ended=True)
    duty.afterwards()
