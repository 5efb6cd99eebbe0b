"""The public API: launch or submit a spec, follow the job, or call a function on every rank."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from sshlaunch.diagnose.model import Outcome
from sshlaunch.jobs import background
from sshlaunch.jobs.catalogue import Catalogue, find_job
from sshlaunch.jobs.handle import Handle
from sshlaunch.jobs.launching import launch_job
from sshlaunch.jobs.placed import as_placed, find_placed, jobs_since
from sshlaunch.jobs.record import Record, Stored
from sshlaunch.output.entries import Chunk, Entry
from sshlaunch.output.lines import Multiplexer
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import InputError, LaunchError, RankError
from sshlaunch.wire.frames import STDOUT

__all__ = ["JobSpec", "LaunchError", "RankError"]

T = TypeVar("T")
Path = str | os.PathLike[str]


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
    with _showing_hint():
        return build_spec(options, lambda job: find_placed(job, may_be_queued=True))


def call(function: Callable[..., T], /, *args: object, **options: object) -> list[T]:
    """Run `function(*args)` on every rank, and return the values in rank order.

    The options are those of `make_spec`. If a rank fails, this raises RankError.
    """
    from sshlaunch.function import calling

    with _showing_hint():
        return calling.call(function, args, options)


class _Job:
    def __init__(self, handle: Handle) -> None:
        self._handle = handle

    @property
    def id(self) -> str:
        return self._handle.id

    def __repr__(self) -> str:
        """Show the job's record, and ask no node."""
        words = [type(self).__name__, self.id]
        with contextlib.suppress(LaunchError):  # the job may have been removed
            stored = self._handle.in_this_process().read_record()
            name, hosts = stored.manifest.name, _hosts(stored)
            words += [f"({name})" if name else "", stored.state, fold_names(hosts) and "on"]
            words.append(fold_names(hosts))
        return f"<{' '.join(filter(None, words))}>"


class Job(_Job):
    """Get one from `launch`, `submit` or `find`."""

    async def state(self) -> str:
        """The state that `sshlaunch ps` shows, such as "queued" or "running"."""
        return (await _await(self._handle.in_this_process().describe())).state

    async def hosts(self) -> list[str]:
        """The job's hosts in rank order, or none before it has started."""
        return _hosts(await _await(self._handle.in_this_process().describe()))

    async def pull(self, *paths: Path, to: Path = ".", overwrite: bool = False) -> None:
        """Copy the job's outputs here. Raises LaunchError where `sshlaunch pull` would fail."""
        await _await(_pull(self._handle.in_this_process(), paths, to, overwrite))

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


class BlockingJob(_Job):
    """A Job for code with no event loop. Get one from `launch_blocking` and the like."""

    def state(self) -> str:
        return _block(self._handle.in_this_process().describe()).state

    def hosts(self) -> list[str]:
        return _hosts(_block(self._handle.in_this_process().describe()))

    def pull(self, *paths: Path, to: Path = ".", overwrite: bool = False) -> None:
        _block(_pull(self._handle.in_this_process(), paths, to, overwrite))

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


async def submit(spec: JobSpec) -> list[Job]:
    """Put the job, or each job of its sweep, into the queue. They outlive this program."""
    return [Job(handle) for handle in await _await(_submit(spec))]


def submit_blocking(spec: JobSpec) -> list[BlockingJob]:
    return [BlockingJob(handle) for handle in _block(_submit(spec))]


async def find(job: str, **options: object) -> Job:
    """The job with this id, id prefix or name. With `hostfile` or `hosts`, the nodes are asked."""
    return Job(await _await(find_job(job, options)))


def find_blocking(job: str, **options: object) -> BlockingJob:
    return BlockingJob(_block(find_job(job, options)))


async def _launch(spec: JobSpec) -> Handle:
    _refuse_terminal_options(spec)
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


async def _submit(spec: JobSpec) -> list[Handle]:
    from sshlaunch.queue import intake

    _refuse_terminal_options(spec)
    # Queueing waits for the disk and the daemon, which must not stall this program's other jobs.
    work = intake.submit([intake.as_part(spec)], lambda notice: None)
    (part,), _ = await in_thread(lambda: asyncio.run(work))
    return [Handle(Record(job)) for job in part.jobs]


def _refuse_terminal_options(spec: JobSpec) -> None:
    if spec.dry_run or spec.stdin is not None:
        raise InputError("dry_run and stdin are for the command line only")


def _hosts(stored: Stored) -> list[str]:
    plan = stored.manifest.plan
    return [node.host for node in plan.nodes] if plan and plan.attempt >= 0 else []


async def _pull(handle: Handle, paths: Sequence[Path], to: Path, overwrite: bool) -> None:
    from sshlaunch.remote.pull import Pull

    manifest = (await handle.load()).manifest
    placed = as_placed(manifest, handle.read_spec(manifest))
    others = jobs_since(manifest, await in_thread(Catalogue.of_this_machine))
    names = [os.fspath(path) for path in paths]
    code, report = await Pull(placed, others, names, os.fspath(to), overwrite, lambda _: None).run()
    if code:
        problems = [one for one in report if one.level != "info"]
        hints = dict.fromkeys(one.hint for one in problems if one.hint)
        error = LaunchError("\n".join(one.text for one in problems), "\n".join(hints) or None)
        error.exit_code = code
        raise error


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
    with _showing_hint():
        return await asyncio.wrap_future(background.submit(work))


def _block(work: Coroutine[Any, Any, T]) -> T:
    future = background.submit(work)
    try:
        with _showing_hint():
            return future.result()
    finally:
        future.cancel()


@contextlib.contextmanager
def _showing_hint() -> Iterator[None]:
    """An error that nobody catches must show the way out too."""
    try:
        yield
    except LaunchError as error:
        if error.hint and error.hint not in str(error):
            error.args = (f"{error}\nhint: {error.hint}",)
        raise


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
