"""The one way to be a daemon: for a detached job, for the queue, and for --warm.

A daemon holds a lock for as long as it is in charge, and listens on a socket in the user's private
folder. Each has the same answer to these three troubles:

- Its socket is deleted. It listens again within a second, and `ask` waits for that.
- It is frozen. `ask` raises Frozen when it is stopped or silent. A busy daemon sends heartbeats.
- It is of another version. Its socket has another name, so `ask` raises OtherVersion.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Literal, NamedTuple, TypeVar

from sshlaunch.files import proc
from sshlaunch.paths import PACKAGE
from sshlaunch.tasks import TaskOwner
from sshlaunch.wire import local
from sshlaunch.wire.channel import LocalChannel
from sshlaunch.wire.errors import LaunchError, Refused
from sshlaunch.wire.link import Busy, Request
from sshlaunch.wire.local import BlockingLink, Listener

Q = TypeVar("Q")
R = TypeVar("R")

TICK_SECONDS = 1.0
MENDING_SECONDS = 3.0


class Service(NamedTuple):
    """How a command reaches a daemon. These methods block."""

    socket: Callable[[], str]
    is_running: Callable[[], bool]
    patience: float  # how long the daemon may be silent

    def connect(self) -> BlockingLink:
        """Raises OSError if there is no daemon on this machine."""
        deadline = time.monotonic() + MENDING_SECONDS
        while True:
            try:
                return BlockingLink(local.connect(self.socket()), self.patience)
            except OSError:
                if time.monotonic() > deadline or not self.is_running():
                    raise
            time.sleep(0.02)

    def ask(self, request: Request[R]) -> R:
        with self.connect() as link:
            return link.call(request)


def start(kind: Literal["job", "queue", "warm"], lock: int, log: str, *words: str) -> socket.socket:
    """Hand the lock to a new daemon, and return the first link to it. This blocks briefly.

    A job's daemon keeps our variables and our terminal, since a login may ask for a passphrase. The
    others serve many commands, and so get few of the variables of the one that has started them.
    """
    ours, theirs = socket.socketpair()
    with theirs, contextlib.ExitStack() as opened:
        opened.callback(os.close, lock)
        errors = subprocess.DEVNULL
        with contextlib.suppress(OSError):
            errors = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            opened.callback(os.close, errors)
        fds = [lock, theirs.fileno()]
        subprocess.run(
            [sys.executable, f"{PACKAGE}/daemon_main.py", kind, *map(str, fds), *words],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=errors,
            pass_fds=fds,
            env=None if kind == "job" else _few_variables(),
            cwd=None if kind == "job" else "/",
            start_new_session=kind != "job",
        )
    return ours


def _few_variables() -> dict[str, str]:
    names, starts = ("HOME", "PATH", "LANG", "XDG_STATE_HOME"), ("LC_", "PYTHON", "LD_")
    return {k: value for k, value in os.environ.items() if k in names or k.startswith(starts)}


def forget_the_first_command(name: str) -> None:
    """Reset the inherited signal settings and file limit, which must not affect later commands."""
    kept = {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}
    for number in signal.valid_signals() - kept:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with contextlib.suppress(ValueError, OSError):  # macOS refuses "unlimited"
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    with contextlib.suppress(OSError):  # only Linux has that name
        proc.name_process(name)


class _AsyncioLoop:
    """Lets a channel run on asyncio's loop."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()

    def on_readable(self, fd: int, callback: Callable[[], object] | None) -> None:
        self._loop.add_reader(fd, callback) if callback else self._loop.remove_reader(fd)

    def on_writable(self, fd: int, callback: Callable[[], object] | None) -> None:
        self._loop.add_writer(fd, callback) if callback else self._loop.remove_writer(fd)


def channel_on(connection: socket.socket) -> LocalChannel:
    return LocalChannel(_AsyncioLoop(), connection)


class Server:
    """The daemon's end. `welcome` gives each new link its routes."""

    def __init__(self, path: Callable[[], str], welcome: Callable[[LocalChannel], object]) -> None:
        self._path = path
        self._welcome = welcome
        self._listener: Listener | None = None
        self._is_wanted = True
        self._links: set[LocalChannel] = set()
        self._tasks = TaskOwner(logs=True)
        self._loop = asyncio.get_running_loop()

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        self._listen()
        self._tasks.start(self._tick())
        try:
            yield
        finally:
            self.stop_listening()
            for link in self._links:
                link.close()
            await self._tasks.close()

    def adopt(self, connection: socket.socket) -> None:
        link = channel_on(connection)
        self._links = {link, *(one for one in self._links if not one.closed)}
        self._welcome(link)

    def in_task(
        self, answer: Callable[[Q], Awaitable[R]]
    ) -> Callable[[Q, Callable[[R | Exception], object]], object]:
        """Make a handler from a coroutine function."""

        async def handle(request: Q, reply: Callable[[R | Exception], object]) -> None:
            try:
                reply(await answer(request))
            except Exception as error:
                reply(error)
                if not isinstance(error, LaunchError):
                    raise

        return lambda request, reply: self._tasks.start(handle(request, reply))

    def stop_listening(self) -> None:
        """Take no more links. Those that are open stay."""
        self._is_wanted = False
        self._drop_listener()

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if self._is_wanted and not (self._listener and self._listener.is_in_place()):
                self._listen()
            for link in [link for link in self._links if link.unanswered]:
                link.send(Busy())

    def _listen(self) -> None:
        self._drop_listener()
        with contextlib.suppress(OSError, Refused):  # the next tick tries again
            self._listener = listener = Listener(self._path())
            listener.socket.setblocking(False)
            self._loop.add_reader(listener, self._accept, listener)

    def _drop_listener(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            self._loop.remove_reader(listener)
            with contextlib.suppress(OSError):
                listener.remove()

    def _accept(self, listener: Listener) -> None:
        with contextlib.suppress(OSError):
            self.adopt(listener.socket.accept()[0])
