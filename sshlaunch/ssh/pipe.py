"""The part of a pipe and of a dialer that all transports share.

Opening a pipe can end at any await: by an error, a timeout or a cancellation. So the pipe is made
first, and each socket or process is registered with it at once. Closing the pipe frees them all.
"""

from __future__ import annotations

import asyncio
import functools
import random
import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from sshlaunch.notice import Say
from sshlaunch.spec.model import Host
from sshlaunch.ssh import reasons
from sshlaunch.ssh.base import Receiver
from sshlaunch.ssh.limits import Deadline
from sshlaunch.tasks import TaskOwner
from sshlaunch.wire.errors import Unreachable

T = TypeVar("T")

STDERR_TAIL_BYTES = 4096
LOGIN_ERRORS = (Unreachable, OSError, reasons.NeedsOpenssh)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 2.0


class CommandPipe:
    """A Pipe. Its receiver is not called before `open` has returned, and never if `open` fails."""

    def __init__(self, timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.deadline = Deadline(timeout)
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.send: Callable[[bytes], object] = lambda data: None
        self.hold: Callable[[bool], object] = lambda held: None  # pauses or resumes the output
        # Starts a command for another pipe on the same connection, if the transport can.
        self.start_beside: Callable[[CommandPipe, str], Coroutine[Any, Any, None]] | None = None
        self.prompted = False
        self.banner = ""  # what the server has said during a login that is not finished
        self.turned_away: reasons.TurnedAway | None = None  # set while the login is being retried
        self._receiver: Receiver | None = None
        self._early: list[bytes] = []
        self.stderr = b""
        self._cleanups: list[Callable[[], object]] = []
        self.tasks = TaskOwner(logs=True)  # clean-up that takes time; `gone` waits for it

    def write(self, data: bytes) -> None:
        if not self.ended.done():
            self.send(data)

    def close(self) -> None:
        if self.ended.done():
            return
        self.ended.set_result(None)
        while self._cleanups:
            self._cleanups.pop()()
        if self._receiver:
            self._loop.call_soon(self._receiver.pipe_closed, self.stderr.decode(errors="replace"))

    def got_stdout(self, data: bytes) -> None:
        if self.ended.done():
            return
        if not self._receiver:
            self._early.append(data)
            return
        try:
            self._receiver.received(data)
        except Exception as error:  # asyncssh would report this bug as a lost connection
            self._loop.call_exception_handler({"message": "a receiver failed", "exception": error})
            self.close()

    def got_stderr(self, data: bytes) -> None:
        self.stderr = (self.stderr + data)[-STDERR_TAIL_BYTES:]

    def on_close(self, cleanup: Callable[[], object]) -> None:
        if self.ended.done():
            cleanup()
        else:
            self._cleanups.append(cleanup)

    async def gone(self) -> None:
        await asyncio.wait([self.ended])
        await self.tasks.wait()

    async def retry_while_turned_away(self, log_in: Callable[[], Awaitable[T]]) -> T:
        """Retry after random pauses, so that clients dropped together do not return together."""
        pause = _FIRST_PAUSE
        while True:
            # If this attempt hangs, the last one no longer explains a timeout.
            forget = self._loop.call_later(3.0, setattr, self, "turned_away", None)
            try:
                result, self.turned_away = await log_in(), None
                return result
            except reasons.TurnedAway as error:
                self.turned_away = error
            finally:
                forget.cancel()
            await asyncio.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(pause * 2, _LONGEST_PAUSE)

    def timed_out(self) -> Unreachable:
        if self.banner and not self.turned_away:
            return reasons.timed_out_after_banner(self.deadline.seconds, self.banner)
        explain = self.turned_away.timed_out if self.turned_away else reasons.timed_out
        return explain(self.deadline.seconds)

    async def establish(self, connect: Coroutine[Any, Any, T], abort: asyncio.Future[None]) -> T:
        """Run `connect` within the deadline, or until `abort`. If it fails, nothing is left."""
        task = self._loop.create_task(connect)
        try:
            outcomes: list[asyncio.Future[Any]] = [task, self.deadline.expired, abort]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if abort.done():
                raise Unreachable("the connection was cancelled")
            if not task.done():
                raise self.timed_out()
            return task.result()
        except BaseException as error:
            task.cancel()
            self.tasks.start(self._close_after(task, error))
            await self.gone()
            raise
        finally:
            self.deadline.cancel()

    def deliver_to(self, receiver: Receiver) -> None:
        if self.ended.done():
            self._loop.call_soon(receiver.pipe_closed, self.stderr.decode(errors="replace"))
        else:
            self._receiver = receiver
        early, self._early = b"".join(self._early), []
        if early:
            receiver.received(early)

    async def _close_after(self, task: asyncio.Task[Any], raised: BaseException) -> None:
        await asyncio.wait([task])
        if not task.cancelled() and task.exception() is not raised:
            self.tasks.check_end(task, LOGIN_ERRORS)
        self.close()


class BaseDialer(ABC):
    """The bookkeeping of a Dialer. A subclass says only how to connect a pipe."""

    def __init__(self, timeout: float = 20.0) -> None:
        self.say: Say = lambda notice: print(notice.text, file=sys.stderr, flush=True)
        self._timeout = timeout
        self._pipes: set[CommandPipe] = set()
        self._tasks = TaskOwner(logs=True)

    async def open(self, host: Host, command: str, receiver: Receiver) -> CommandPipe:
        pipe = CommandPipe(self._timeout)
        return await self._open(pipe, self.connect(pipe, host, command), receiver)

    async def open_beside(
        self, first: CommandPipe, command: str, receiver: Receiver, timeout: float
    ) -> CommandPipe | None:
        """Open another pipe on the connection of `first`. The new pipe ends when `first` does."""
        if first.start_beside is None:
            return None
        pipe = CommandPipe(timeout)
        return await self._open(pipe, first.start_beside(pipe, command), receiver)

    async def connect(self, pipe: CommandPipe, host: Host, command: str) -> None:
        """Connect a pipe, which may belong to another dialer."""
        try:
            if not self._closed.done():
                await self._connect(pipe, host, command)
        except OSError as error:
            raise reasons.from_os_error(error) from error

    def warm_server_of(self, host: Host) -> str | None:
        return None

    def has_asked_for_secret(self) -> bool:
        return False

    @property
    def is_asking(self) -> bool:
        return False

    def stop_prompting(self) -> None:  # noqa: B027 - most dialers never ask
        pass

    async def close(self) -> None:
        if not self._closed.done():
            self._closed.set_result(None)
        for pipe in list(self._pipes):
            pipe.close()
        await self._tasks.wait()
        await self._release()
        await asyncio.sleep(0)  # let the receivers' `closed` callbacks run before we return

    @abstractmethod
    async def _connect(self, pipe: CommandPipe, host: Host, command: str) -> None:
        """Log in, start the command, and wire `pipe` to it."""

    async def _release(self) -> None:  # noqa: B027
        """Free the resources that the pipes shared."""

    async def _open(
        self, pipe: CommandPipe, connect: Coroutine[Any, Any, None], receiver: Receiver
    ) -> CommandPipe:
        self._pipes.add(pipe)
        self._tasks.start(pipe.gone()).add_done_callback(lambda _: self._pipes.remove(pipe))
        await pipe.establish(connect, self._closed)
        asyncio.get_running_loop().call_soon(pipe.deliver_to, receiver)
        return pipe

    @functools.cached_property
    def _closed(self) -> asyncio.Future[None]:
        return asyncio.get_running_loop().create_future()
