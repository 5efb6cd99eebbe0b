"""A separate SSH connection to one host, for a copy. It reconnects if it breaks."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, cast

from sshlaunch.errors import LoginRefused, Unreachable
from sshlaunch.files.tree import PAGE
from sshlaunch.hosts.connection import Connection, make_job_dialer
from sshlaunch.jobs.local import allow_descriptors
from sshlaunch.notice import Notice, Say
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.ssh.base import Dialer
from sshlaunch.wire.transfer import Request, Transfer

T = TypeVar("T")

WINDOW = 4  # unanswered batches to one host. With BUSY_HOSTS, this bounds the launcher's memory
BUSY_HOSTS = 8
TRIES = 3  # for a file that changes while it is read, or that arrives damaged
SILENCE_SECONDS = 20.0
REDIAL_SECONDS = 30.0
MOST_BREAKS = 3  # in a row, with nothing copied between them
FAREWELL_SECONDS = 2.0


class Link:
    def __init__(self, spec: JobSpec, dialer: Dialer, host: Host, number: int, say: Say) -> None:
        self.host, self.name, self.number = host, host.host, number
        self.moved = 0  # bytes of files, in either direction
        self._spec = spec
        self._dialer = dialer
        self._say = say
        self._connection: Connection | None = None

    async def call(self, request: Request) -> Any:
        assert self._connection is not None
        return await self._connection.call(cast(Any, request))

    async def stream(self, requests: Iterable[Request], take: Callable[[Any, Any], object]) -> None:
        """Keep up to WINDOW requests in flight. Call `take` with each and its answer, in order."""
        waiting: deque[tuple[Request, asyncio.Task[Any]]] = deque()

        async def take_the_oldest() -> None:
            request, call = waiting[0]
            answer = await call
            waiting.popleft()
            take(request, answer)

        try:
            for request in requests:
                waiting.append((request, asyncio.create_task(self.call(request))))
                await (take_the_oldest() if len(waiting) >= WINDOW else asyncio.sleep(0))
            while waiting:
                await take_the_oldest()
        finally:
            for _, call in waiting:
                call.cancel()
            await asyncio.gather(*(call for _, call in waiting), return_exceptions=True)

    async def persist(self, work: Callable[[], Awaitable[T]]) -> T:
        """Connect if needed and run `work`. If the link breaks, reconnect and run it again."""
        if self._connection is None:
            await self._connect()
        breaks, moved = 0, self.moved
        while True:
            try:
                return await work()
            except Unreachable as error:
                breaks, moved = (breaks + 1 if moved == self.moved else 1), self.moved
                if breaks > MOST_BREAKS:
                    raise
                self._say(Notice("info", f"{self.name}: {error.message}; connecting again"))
            await self._redial()

    async def leave(self) -> None:
        """Wait a moment for the node to remove its mark."""
        if connection := self._connection:
            connection.send({"op": "bye"})
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(connection.ended.wait(), FAREWELL_SECONDS)
            connection.close()

    async def _connect(self) -> None:
        greeting: Transfer = {"op": "transfer", "orphan_timeout": SILENCE_SECONDS}
        connection, spec = Connection(cast(Any, greeting)), self._spec
        pythons = spec.agent_pythons(self.host)
        await connection.open(self._dialer, self.host, pythons, spec.ssh.connect_timeout)
        self._connection = connection

    async def _redial(self) -> None:
        if self._connection:
            self._connection.close()
        give_up = time.monotonic() + REDIAL_SECONDS
        while True:
            try:
                return await self._connect()
            except Unreachable as error:
                if isinstance(error, LoginRefused) or time.monotonic() > give_up:
                    hint = "run the same command again to resume the copy"
                    raise Unreachable(f"lost: {error.message}", hint) from None
            await asyncio.sleep(1.0)


@contextlib.asynccontextmanager
async def links_to(spec: JobSpec, say: Say) -> AsyncIterator[list[Link]]:
    """Make links that log in anew. On a kept connection, bulk data would delay job heartbeats."""
    allow_descriptors(len(spec.hosts))
    dialer = make_job_dialer(replace(spec, warm=False), own=True)
    dialer.say = say
    links = [Link(spec, dialer, host, number, say) for number, host in enumerate(spec.hosts)]
    try:
        yield links
    finally:
        await asyncio.gather(*(link.leave() for link in links))
        await dialer.close()


def pages(items: Sequence[T]) -> Iterable[list[T]]:
    return (list(items[start : start + PAGE]) for start in range(0, len(items), PAGE))
