"""The public API: launch a spec, get a job, stream its lines, wait, stop."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from sshlaunch.diagnose.model import Outcome
from sshlaunch.jobs import background
from sshlaunch.jobs.catalogue import find_job
from sshlaunch.jobs.handle import Handle
from sshlaunch.jobs.launching import launch_job
from sshlaunch.jobs.placed import find_placed
from sshlaunch.output.entries import Chunk, Entry
from sshlaunch.output.lines import Multiplexer
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.model import JobSpec
from sshlaunch.wire.errors import InputError, LaunchError
from sshlaunch.wire.frames import STDOUT

__all__ = ["JobSpec", "LaunchError"]

T = TypeVar("T")


@dataclass(frozen=True)
class Line:
    """One line of the job's output, without its newline."""

    host: str
    rank: int  # the number in the prefix: the node rank, or the global rank with per_rank
    stream: Literal["stdout", "stderr"]
    text: str
    time: float


@dataclass(frozen=True)
class Result:
    """How a job ended. `exit_code` is what `sshlaunch run` would have exited with."""

    state: str
    exit_code: int
    message: str


def make_spec(**options: object) -> JobSpec:
    """Takes the keys of a job file. Raises LaunchError for a mistake in them."""
    return build_spec(options, find_placed)


class Job:
    """A job that has started. Get one from `launch` or `find`."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def id(self) -> str:
        return self._handle.id

    async def lines(self) -> AsyncIterator[Line]:
        """All of the job's output from its start, until it ends."""
        batches = _batches(self._handle.in_this_process())
        while (batch := await _await(_next(batches))) is not None:
            for line in batch:
                yield line

    async def wait(self) -> Result:
        """Cancelling this leaves the job running."""
        return _result(await _await(_collect(self._handle.in_this_process())))

    async def stop(self) -> Result:
        """Stop the job, and return when nothing of it is left on the reachable nodes."""
        return _result(await _await(self._handle.in_this_process().stop()))


class BlockingJob:
    """A Job for code with no event loop. Get one from `launch_blocking` or `find_blocking`."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def id(self) -> str:
        return self._handle.id

    def lines(self) -> Iterator[Line]:
        batches = _batches(self._handle.in_this_process())
        while (batch := _block(_next(batches))) is not None:
            yield from batch

    def wait(self) -> Result:
        return _result(_block(_collect(self._handle.in_this_process())))

    def stop(self) -> Result:
        return _result(_block(self._handle.in_this_process().stop()))


async def launch(spec: JobSpec) -> Job:
    """Return once the job has started on every node, or raise LaunchError.

    Unless the spec says `detach`, the job stops when this program ends.
    """
    return Job(await _await(_launch(spec)))


def launch_blocking(spec: JobSpec) -> BlockingJob:
    return BlockingJob(_block(_launch(spec)))


async def find(job: str, **options: object) -> Job:
    """The job with this id, id prefix or name. With `hostfile` or `hosts`, the nodes are asked."""
    return Job(await _await(find_job(job, options)))


def find_blocking(job: str, **options: object) -> BlockingJob:
    return BlockingJob(_block(find_job(job, options)))


async def _launch(spec: JobSpec) -> Handle:
    if spec.dry_run or spec.stdin is not None:
        raise InputError("dry_run and stdin are for the command line only")
    handle = await launch_job(spec)
    if not spec.detach:
        background.own(handle)
    try:
        started = await handle.until_underway()
    except asyncio.CancelledError:
        await handle.stop()
        raise
    if not started:
        outcome = await _collect(handle)
        error = LaunchError(outcome.report[-1].text, outcome.report[-1].hint)
        error.exit_code = outcome.exit_code
        raise error
    return handle


async def _collect(handle: Handle) -> Outcome:
    outcome = await handle.wait()
    if outcome.exit_code:
        await handle.note_collected()
    return outcome


async def _batches(handle: Handle) -> AsyncIterator[list[Line]]:
    lines = Multiplexer()
    async for entries in handle.entries():
        yield [line for entry in entries for line in _lines_of(lines, entry)]
    yield [line for run in lines.flush() for line in _split(lines, *run)]


async def _next(batches: AsyncIterator[list[Line]]) -> list[Line] | None:
    return await anext(batches, None)


async def _await(work: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(background.submit(work))


def _block(work: Coroutine[Any, Any, T]) -> T:
    future = background.submit(work)
    try:
        return future.result()
    finally:
        future.cancel()


def _result(outcome: Outcome) -> Result:
    return Result(outcome.state, outcome.exit_code, outcome.report[-1].text)


def _lines_of(lines: Multiplexer, entry: Entry) -> Iterator[Line]:
    for run in lines.take(entry):
        yield from _split(lines, *run)
    if not isinstance(entry, Chunk) and entry["op"] == "gap":
        node = entry["node"] or 0
        yield Line(
            lines.host(node),
            node,
            "stderr",
            f"sshlaunch: gap in the output: {entry['why']}",
            time.time(),
        )


def _split(lines: Multiplexer, chunk: Chunk, text: bytes) -> Iterator[Line]:
    stream: Literal["stdout", "stderr"] = "stdout" if chunk.stream == STDOUT else "stderr"
    for line in text.decode(errors="replace").split("\n")[:-1]:
        yield Line(lines.host(chunk.node), chunk.label, stream, line, chunk.time)
