"""The life of one pipe, whatever carries it.

An open can end at any await, by failure, timeout or cancellation. So the pipe exists before its
connection does, and whatever is acquired for it is handed to it at once: closing it is the only
clean-up there is.
"""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from sshlaunch.errors import Unreachable
from sshlaunch.spec.model import Host
from sshlaunch.transport import reasons
from sshlaunch.transport.base import Pipe, Receiver
from sshlaunch.transport.limits import Deadline

T = TypeVar("T")

STDERR_TAIL_BYTES = 4096


class CommandPipe:
    """A Pipe. Its receiver hears nothing before `open` has returned, nor ever if `open` fails."""

    def __init__(self, timeout: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.deadline = Deadline(timeout)
        self.ended: asyncio.Future[None] = self._loop.create_future()
        self.send: Callable[[bytes], object] = lambda data: None
        self.prompted = False
        self._receiver: Receiver | None = None
        self._early: list[bytes] = []
        self._stderr = b""
        self._cleanups: list[Callable[[], object]] = []
        self._leftovers: list[asyncio.Future[Any]] = []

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
            self._loop.call_soon(self._receiver.closed, self.stderr_tail)

    @property
    def stderr_tail(self) -> str:
        return self._stderr.decode(errors="replace")

    def got_stdout(self, data: bytes) -> None:
        if self.ended.done():
            return
        if not self._receiver:
            self._early.append(data)
            return
        try:
            self._receiver.received(data)
        except Exception as error:  # asyncssh would pass the bug off as a lost connection
            self._loop.call_exception_handler({"message": "a receiver failed", "exception": error})
            self.close()

    def got_stderr(self, data: bytes) -> None:
        self._stderr = (self._stderr + data)[-STDERR_TAIL_BYTES:]

    def drop_stderr_through(self, marker: bytes) -> None:
        self._stderr = self._stderr.rpartition(marker)[2]

    def on_close(self, cleanup: Callable[[], object]) -> None:
        if self.ended.done():
            cleanup()
        else:
            self._cleanups.append(cleanup)

    def clean_up_later(self, work: Coroutine[Any, Any, object]) -> None:
        """Run clean-up that takes time. `gone` waits for it."""
        self._leftovers.append(self._loop.create_task(work))

    async def gone(self) -> None:
        await asyncio.wait([self.ended])
        while waiting := [task for task in self._leftovers if not task.done()]:
            await asyncio.wait(waiting)

    async def establish(self, connect: Coroutine[Any, Any, T], abort: asyncio.Future[None]) -> T:
        """Run `connect` within the deadline, or until `abort`. If it fails, nothing is left."""
        task = self._loop.create_task(connect)
        try:
            outcomes: list[asyncio.Future[Any]] = [task, self.deadline.expired, abort]
            await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
            if abort.done():
                raise Unreachable("the connection was given up")
            if not task.done():
                raise reasons.timed_out(self.deadline.seconds)
            return task.result()
        except BaseException:
            task.cancel()
            self.clean_up_later(self._close_after(task))
            await self.gone()
            raise
        finally:
            self.deadline.cancel()

    def deliver_to(self, receiver: Receiver) -> None:
        self._loop.call_soon(self._catch_up, receiver)

    def _catch_up(self, receiver: Receiver) -> None:
        if self.ended.done():
            self._loop.call_soon(receiver.closed, self.stderr_tail)
        else:
            self._receiver = receiver
        early, self._early = b"".join(self._early), []
        if early:
            receiver.received(early)

    async def _close_after(self, task: asyncio.Task[Any]) -> None:
        await asyncio.gather(task, return_exceptions=True)
        self.close()


class BaseDialer(ABC):
    """The bookkeeping of a Dialer. A subclass says only how to connect a pipe."""

    def __init__(self, timeout: float = 20.0) -> None:
        self._timeout = timeout
        self._pipes: dict[CommandPipe, asyncio.Task[None]] = {}
        self._closing: asyncio.Future[None] | None = None

    async def open(self, host: Host, command: str, receiver: Receiver) -> Pipe:
        pipe = CommandPipe(self._timeout)
        self._pipes[pipe] = watcher = asyncio.create_task(pipe.gone())
        watcher.add_done_callback(lambda _: self._pipes.pop(pipe))
        await pipe.establish(self._connect_or_explain(pipe, host, command), self._closed())
        pipe.deliver_to(receiver)
        return pipe

    def stop_prompting(self) -> None:  # noqa: B027 - most dialers never ask
        pass

    async def close(self) -> None:
        if not self._closed().done():
            self._closed().set_result(None)
        for pipe in list(self._pipes):
            pipe.close()
        if self._pipes:
            await asyncio.wait(self._pipes.values())
        await self._release()
        await asyncio.sleep(0)  # receivers hear of the end before we return

    @abstractmethod
    async def _connect(self, pipe: CommandPipe, host: Host, command: str) -> None:
        """Log in, start the command, and wire `pipe` to it."""

    async def _release(self) -> None:  # noqa: B027
        """Give up whatever the pipes shared."""

    async def _connect_or_explain(self, pipe: CommandPipe, host: Host, command: str) -> None:
        try:
            if not self._closed().done():
                await self._connect(pipe, host, command)
        except OSError as error:
            raise reasons.from_os_error(error) from error

    def _closed(self) -> asyncio.Future[None]:
        if self._closing is None:
            self._closing = asyncio.get_running_loop().create_future()
        return self._closing
