"""Time limits and queues for logins."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager


class Deadline:
    """A time limit whose clock stops while the delay is not the host's fault."""

    def __init__(self, seconds: float) -> None:
        self._loop = asyncio.get_running_loop()
        self.expired: asyncio.Future[None] = self._loop.create_future()
        self.seconds = self._left = seconds
        self._pauses = 0
        self._start()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if not self._pauses:
            self._timer.cancel()
            self._left = self._timer.when() - self._loop.time()
        self._pauses += 1
        try:
            yield
        finally:
            self._pauses -= 1
            if not self._pauses and not self.expired.done():
                self._start()

    def cancel(self) -> None:
        self._timer.cancel()
        self.expired.cancel()

    def _start(self) -> None:
        self._timer = self._loop.call_later(self._left, self.expired.set_result, None)


class ConcurrencyLimit:
    """Lets `width` logins run at once. One that takes over `lease` seconds stops counting."""

    def __init__(self, width: int, lease: float | None = None) -> None:
        self._slots = asyncio.Semaphore(width)
        self._lease = lease

    @asynccontextmanager
    async def slot(self, deadline: Deadline) -> AsyncIterator[None]:
        with deadline.paused():
            await self._slots.acquire()
        with ExitStack() as held:
            held.callback(self._slots.release)
            if self._lease:
                held.callback(asyncio.get_running_loop().call_later(self._lease, held.close).cancel)
            yield


def login_limits() -> defaultdict[object, ConcurrencyLimit]:
    """One limit for each sshd, which by default starts to drop clients at 10 unfinished logins."""
    return defaultdict(lambda: ConcurrencyLimit(8))
