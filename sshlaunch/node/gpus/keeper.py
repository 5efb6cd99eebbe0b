"""The keeper: a fork of the agent that cleans up however the job ends.

An MPS daemon must be told to quit and a DCGM group must be deleted, and a killed agent can do
neither. So the keeper both creates and removes them. The keeper is not killed with the job's
processes. When its link to the agent closes, it treats the job as ended.
"""

from __future__ import annotations

import contextlib
import gc
import os
import select
import signal
import socket
import time

from ...wire import errors
from ...wire.channel import LocalChannel
from ...wire.errors import Refused
from ...wire.gpus import BeginKeeping, EndKeeping, KeeperWarned
from ...wire.link import Busy
from ...wire.local import BlockingLink
from .. import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, Sequence

    from ...wire.link import Reply, Request
    from ..loop import Loop

ENDING_PATIENCE = 60.0


class Keeping:
    """The keeper's end of the link."""

    def __init__(self, link: BlockingLink, ancestors: tuple[int, int]) -> None:
        self.afterwards: Callable[[], object] = lambda: None  # the agent does not wait for this
        self._link = link
        self._ancestors = ancestors
        self._reply: Reply[Any] | None = link.expect(BeginKeeping)[1]

    def answer(self, outcome: object) -> None:
        """Answer the launcher's request. An error that comes after the answer is a warning."""
        reply, self._reply = self._reply, None
        if reply:
            with contextlib.suppress(OSError):
                reply(outcome)
        elif isinstance(outcome, Exception):
            self.tell(KeeperWarned(text=errors.describe(outcome)["message"]))

    def tell(self, report: Request[Any]) -> None:
        with contextlib.suppress(OSError):
            self._link.send(report)

    def job_ends_within(self, seconds: float | None) -> bool:
        if not (self._link.has_unread or select.select([self._link.socket], [], [], seconds)[0]):
            return False
        with contextlib.suppress(OSError):
            self._link.expect(EndKeeping)
            return True
        # The agent was killed. Its guardian adopts us, and exits once the job is gone.
        while os.getppid() in self._ancestors:
            time.sleep(0.02)
        return True


class Keeper:
    """The agent's end. `task` runs in the fork, which keeps `held` open until the task ends."""

    def __init__(
        self, loop: Loop, task: Callable[[Keeping], object], held: Sequence[int], reply: Reply[Any]
    ) -> None:
        ours, theirs = socket.socketpair()
        parent = processes.look_up(os.getppid())
        guardian = parent.pid if parent and parent.name == processes.GUARDIAN_NAME else os.getpid()
        ancestors = os.getpid(), guardian
        if os.fork() == 0:
            try:
                _break_away([theirs.fileno(), *held])
                _keep(task, BlockingLink(theirs), ancestors, held)
            finally:
                os._exit(0)
        theirs.close()
        # Wait until the keeper has taken the process name that protects it from being killed.
        ours.recv(1, socket.MSG_PEEK)
        killed = Refused("its helper process sshlaunch-keep was killed")
        self.channel = LocalChannel(loop, ours)
        self.channel.ask(BeginKeeping(), lambda outcome: reply(killed if self.ended else outcome))

    @property
    def ended(self) -> bool:
        return self.channel.closed

    def dismiss(self) -> Iterator[float]:
        self.channel.send(EndKeeping())
        deadline = time.monotonic() + ENDING_PATIENCE
        while not self.ended and time.monotonic() < deadline:
            yield 0.005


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


def _keep(
    task: Callable[[Keeping], object],
    link: BlockingLink,
    ancestors: tuple[int, int],
    held: Sequence[int],
) -> None:
    with link:
        link.send(Busy())
        keeping = Keeping(link, ancestors)
        try:
            task(keeping)
        except Exception as error:
            keeping.answer(error)
        for fd in held:
            os.close(fd)
    keeping.afterwards()
