"""Runs a function as a job, from the caller's thread."""

from __future__ import annotations

import contextlib
import inspect
import io
import pickle
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TextIO

from sshlaunch.diagnose.model import Outcome
from sshlaunch.diagnose.symptoms import is_communication_error
from sshlaunch.function.packing import with_function
from sshlaunch.jobs import background
from sshlaunch.jobs.launching import Foreground, launch_job
from sshlaunch.jobs.placed import find_placed
from sshlaunch.output.printer import Printer, View
from sshlaunch.output.terminal import Outlet
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.model import JobSpec
from sshlaunch.wire.errors import InputError, LaunchError, RankError

_COMMANDS = ("command", "module", "shell")


class _Stream(Outlet):
    """Writes through sys.stdout or sys.stderr, since a notebook shows only those."""

    def __init__(self, fd: int, stream: TextIO) -> None:
        super().__init__(fd)
        self.is_terminal &= stream.isatty()
        self.coloured &= self.is_terminal
        self._stream = stream

    def write(self, pieces: Sequence[bytes | memoryview]) -> None:
        self._stream.write(b"".join(pieces).decode(errors="replace"))
        self._stream.flush()


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: bytes, sent: Sequence[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._sent = sent

    def persistent_load(self, position: int) -> object:
        return self._sent[position]


def call(
    function: Callable[..., object], arguments: Sequence[object], options: Mapping[str, object]
) -> list[Any]:
    if not callable(function):
        raise InputError("call needs a function", "write call(train, config), not train(config)")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        hint = "call a plain function that runs it, as with asyncio.run() or list()"
        raise InputError("call cannot run an async function or a generator", hint)
    spec, sent = with_function(_build_spec(options), function, arguments)
    job, outcome = _run(spec)
    if outcome.exit_code:
        raise _failure(outcome, job.returned, sent)
    values = []
    for rank in sorted(job.returned):
        try:
            values.append(_Unpickler(job.returned.pop(rank), sent).load())
        except Exception as error:
            text = f"the result of rank {rank} cannot be unpickled here: {error!r}"
            raise LaunchError(text, "return plain values, or install what it needs") from error
    return values


def _build_spec(options: Mapping[str, object]) -> JobSpec:
    if key := next((one for one in _COMMANDS if options.get(one)), None):
        raise InputError(f"call runs a function, so it takes no {key}")
    try:
        spec = build_spec({**options, "command": ["function.py"]}, find_placed)
    except InputError as error:
        if "unknown option" not in error.message:
            raise
        hint = f"{error.hint}. To give the function a keyword, use functools.partial"
        raise InputError(error.message, hint) from None
    if spec.detach or spec.dry_run or spec.stdin is not None or spec.end_with_master:
        raise InputError(
            "call waits for every rank's result, so it takes no detach, dry_run, stdin or"
            " end_with_master",
            "for these, put the function into a script, and launch that",
        )
    return spec


def _run(spec: JobSpec) -> tuple[Foreground, Outcome]:
    view = View(
        wanted=lambda chunk: spec.only is None or chunk.label in spec.only,
        timestamps=spec.timestamps,
        quiet=spec.quiet,
        verbose=spec.verbose,
        is_consequence=is_communication_error,
    )
    printer = Printer(view, outlets=(_Stream(1, sys.stdout), _Stream(2, sys.stderr)))
    launching = background.submit(_launch(spec))
    try:
        job = launching.result()
        assert job.feed
        printer.print_all(job.feed)
        outcome = background.submit(job.wait()).result()
    except BaseException:
        _stop(launching, printer)
        raise
    # An exception will have the verdict and the traceback.
    is_told = (one for one in outcome.report[:-1] if one.level != "detail")
    printer.tell_report(outcome.report, only=list(is_told) if outcome.exit_code else None)
    return job, outcome


async def _launch(spec: JobSpec) -> Foreground:
    job = await launch_job(spec, with_feed=True)
    assert isinstance(job, Foreground)
    background.own(job)
    return job


def _stop(launching: Future[Foreground], printer: Printer) -> None:
    """Return when nothing of the job is left. A second interrupt kills it."""
    if launching.exception():
        return
    job, code = launching.result(), 128 + signal.SIGINT
    try:
        stopping = background.submit(job.stop(code))
        with contextlib.suppress(Exception):  # the stream may be what has failed
            printer.print_all(job.feed or ())
        printer.tell_report(stopping.result().report)
    except KeyboardInterrupt:
        background.submit(job.stop(code, hurry=True)).result()


def _failure(outcome: Outcome, returned: Mapping[int, bytes], sent: list[object]) -> LaunchError:
    verdict, culprit = outcome.report[-1], outcome.culprit
    error = (RankError if culprit else LaunchError)(verdict.text, verdict.hint)
    error.exit_code = outcome.exit_code
    details = [one.text for one in outcome.report if one.level == "detail"]
    if culprit and isinstance(error, RankError):
        error.rank, error.host, error.traceback = culprit
        if error.rank in returned:
            error.traceback, pickled = pickle.loads(returned[error.rank])
            details = ["", error.traceback]
            with contextlib.suppress(Exception):  # its class may be installed only on the nodes
                error.__cause__ = _Unpickler(pickled, sent).load()
    error.args = ("\n".join([error.message, *details]).rstrip(),)
    return error
