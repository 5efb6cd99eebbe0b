"""The one copier. Batches go from a source to a sink, and each is this machine or a host."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TypeVar

from sshlaunch.files.reader import read_batches
from sshlaunch.files.tree import PAGE
from sshlaunch.files.writer import Writer
from sshlaunch.hosts.connection import Connection
from sshlaunch.notice import Notice, Say
from sshlaunch.spec.units import format_size
from sshlaunch.tasks import in_thread
from sshlaunch.wire.copy import Batch, Problem, Read, Wanted, Write, Written, with_names
from sshlaunch.wire.errors import Refused
from sshlaunch.wire.link import Request

T = TypeVar("T")
Source = Callable[[Sequence[Wanted]], AsyncGenerator[Batch, None]]
Sink = Callable[[Batch], Awaitable[Written]]

PROGRESS_SECONDS = 2.0
WINDOW = 4  # unanswered batches for one host, which bounds the launcher's memory
TRIES = 3  # for a file that changes while it is read, or that arrives damaged


class Progress:
    """Says every few seconds how far the copies of a launch have come."""

    def __init__(self, what: str, say: Say) -> None:
        self.total = self._done = 0
        self._what, self._say = what, say
        self._reported: float | None = None

    def note(self, batch: Batch) -> None:
        self.add(sum(piece.length for piece in batch["pieces"] if not piece.is_kept))

    def add(self, size: int) -> None:
        self._done, now = min(self._done + size, self.total), time.monotonic()
        self._reported = self._reported or now
        if now - self._reported > PROGRESS_SECONDS:
            self._reported = now
            text = f"{self._what}: {format_size(self._done)} of {format_size(self.total)}"
            self._say(Notice("info", text))


async def copy(
    wanted: Sequence[Wanted],
    source: Source,
    sink: Sink,
    on_copied: Callable[[Batch], object] = lambda batch: None,
) -> dict[str, str]:
    """Copy these files. Return why each of those that have not arrived has failed."""
    failed: dict[str, Problem] = {}
    writing: deque[tuple[Batch, Awaitable[Written]]] = deque()

    async def await_oldest() -> None:
        batch, written = writing.popleft()
        for problem in (*batch["problems"], *map(Problem._make, (await written)["problems"])):
            failed[problem.name] = problem
        on_copied(batch)

    for _ in range(TRIES):
        for one in wanted:
            failed.pop(one.name, None)
        async with contextlib.aclosing(source(wanted)) as batches:
            async for batch in batches:
                writing.append((batch, sink(batch)))
                if len(writing) >= WINDOW:
                    await await_oldest()
        while writing:
            await await_oldest()
        wanted = [Wanted(name) for name, problem in failed.items() if problem.is_temporary]
        if not wanted:
            break
    return {name: problem.why for name, problem in failed.items()}


def read_here(path_of: Callable[[str], str]) -> Source:
    return source_of(lambda wanted: read_batches(wanted, path_of))


def source_of(make_batches: Callable[[Sequence[Wanted]], Iterator[Batch]]) -> Source:
    async def read(wanted: Sequence[Wanted]) -> AsyncGenerator[Batch, None]:
        batches = make_batches(wanted)
        while batch := await in_thread(lambda: next(batches, None)):
            yield batch

    return read


def read_from(
    link: Connection,
    folder: str,
    name_there: Callable[[str], str] = str,
    *,
    only_as_listed: bool = False,
) -> Source:
    async def read(wanted: Sequence[Wanted]) -> AsyncGenerator[Batch, None]:
        ours = {name_there(one.name): one.name for one in wanted}
        theirs = [one._replace(name=name_there(one.name)) for one in wanted]
        reads = (
            Read(folder=folder, wanted=page, only_as_listed=only_as_listed)
            for page in pages(theirs)
        )
        async for batch in answers(link, reads, then=Read(folder=folder, wanted=[])):
            if not (batch["pieces"] or batch["problems"]):
                return
            yield _renamed(with_names(batch), ours)

    return read


def write_here(writer: Writer) -> Sink:
    def write(batch: Batch) -> Awaitable[Written]:
        written: asyncio.Future[Written] = asyncio.get_running_loop().create_future()
        written.set_result({"problems": writer.write(batch)})
        return written

    return write


def write_to(link: Connection, folder: str) -> Sink:
    return lambda batch: link.call(Write(folder=folder, **batch))


async def answers(
    link: Connection, requests: Iterable[Request[T]], then: Request[T]
) -> AsyncGenerator[T, None]:
    """Yield the answers to these requests, and to `then` for ever, with WINDOW under way."""
    asked: deque[asyncio.Future[T]] = deque()
    unasked = iter(requests)
    while True:
        while len(asked) < WINDOW:
            asked.append(link.call(next(unasked, then)))
        yield await asked.popleft()


def pages(items: Sequence[T]) -> Iterable[list[T]]:
    return (list(items[start : start + PAGE]) for start in range(0, len(items), PAGE))


def _renamed(batch: Batch, names: dict[str, str]) -> Batch:
    try:
        pieces = [one._replace(name=names[one.name]) for one in batch["pieces"]]
        problems = [one._replace(name=names[one.name]) for one in batch["problems"]]
    except KeyError:
        raise Refused("it sent a file that was not asked for") from None
    return {"pieces": pieces, "problems": problems, "data": batch["data"]}
