"""Tasks and threads whose exceptions reach an owner."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from sshlaunch.wire.errors import Unreachable
from sshlaunch.wire.link import Link, Request

T = TypeVar("T")


async def join(task: asyncio.Future[T]) -> T:
    """Wait for `task`. If the caller is cancelled, `task` goes on and its error is not reported.

    asyncio.shield would print that error, from Python 3.14 on.
    """
    task.add_done_callback(lambda _: task.cancelled() or task.exception())
    await asyncio.wait([task])
    return task.result()


def ask(link: Link, request: Request[T]) -> asyncio.Future[T]:
    """Send a request now, and return its answer as a future, which nobody has to await."""
    answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def answered(outcome: T | Exception) -> None:
        if answer.done():
            return
        if isinstance(outcome, Exception):
            answer.set_exception(outcome)
            answer.exception()
        else:
            answer.set_result(outcome)

    link.ask(request, answered)
    if link.closed:
        link.fail_calls(Unreachable("the connection closed"))
    return answer


async def in_thread(work: Callable[[], T]) -> T:
    """Run blocking work. Unlike asyncio.to_thread, this still works while the program exits."""
    outcome: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    threading.Thread(target=settle, args=(outcome, work), daemon=True).start()
    return await outcome


def settle(future: asyncio.Future[T], work: Callable[[], T]) -> None:
    """From another thread, give `future` what `work` returns or raises."""
    deliver: Callable[[], None]
    try:
        deliver = functools.partial(future.set_result, work())
    except Exception as error:
        deliver = functools.partial(future.set_exception, error)
    with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
        future.get_loop().call_soon_threadsafe(lambda: None if future.done() else deliver())


class TaskOwner:
    """Starts tasks, and raises the first of their exceptions from `check`, `wait` or `close`.

    Set `logs` if nobody may be left to call those. The loop's exception handler then gets them.
    """

    def __init__(self, on_failure: Callable[[], object] = lambda: None, logs: bool = False) -> None:
        self._logs = logs
        self._on_failure = on_failure
        self._tasks: set[asyncio.Task[Any]] = set()
        self._failures: list[BaseException] = []

    def start(self, work: Coroutine[Any, Any, T], *expected: type[Exception]) -> asyncio.Task[T]:
        """The `expected` errors matter only to a caller that waits for the task."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(lambda _: self.check_end(task, expected))
        return task

    def check(self) -> None:
        if self._failures:
            raise self._failures.pop(0)

    async def wait(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)
        self.check()

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def close(self) -> None:
        self.cancel()
        await self.wait()

    def check_end(self, task: asyncio.Task[Any], expected: tuple[type[Exception], ...]) -> None:
        """Take note of how a task has ended."""
        self._tasks.discard(task)
        error = None if task.cancelled() else task.exception()
        if error is None or isinstance(error, expected):
            return
        if self._logs:
            task.get_loop().call_exception_handler({"message": "a task failed", "exception": error})
        else:
            self._failures.append(error)
            self._on_failure()
