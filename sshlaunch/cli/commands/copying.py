"""`sshlaunch push` and `sshlaunch pull`: their progress and their report."""

from __future__ import annotations

import asyncio
import gc
import signal
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from itertools import takewhile
from typing import NoReturn, Protocol

from sshlaunch.cli.render.screen import leave, until_signal
from sshlaunch.jobs.catalogue import read_catalogue
from sshlaunch.jobs.placed import as_placed, find_placed, jobs_since
from sshlaunch.notice import Notice, Say, is_shown
from sshlaunch.output.terminal import LiveRows, Outlet, for_terminal
from sshlaunch.remote.tally import Tally, describe_progress
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.options.table import PUSH_OPTIONS
from sshlaunch.wire.errors import InputError, LaunchError

REDRAW_SECONDS = 0.2
FIRST_LINE_SECONDS, LINE_SECONDS = 1.0, 10.0  # where there is no terminal


class Copy(Protocol):
    tallies: list[Tally]

    async def run(self) -> tuple[int, list[Notice]]: ...


def push(options: Mapping[str, object], paths: Sequence[str]) -> NoReturn:
    from sshlaunch.remote.push import Push

    if len(paths) < 2:
        raise InputError("push needs a SOURCE and a DEST", "for example: sshlaunch push data ./")

    async def begin(say: Say) -> AsyncIterator[tuple[str, Copy]]:
        of_hosts = {key: options[key] for key in options.keys() - {"overwrite"}}
        spec = build_spec({**of_hosts, "command": ["true"]}, find_placed, PUSH_OPTIONS)
        yield "", Push(spec, paths[:-1], paths[-1], bool(options.get("overwrite")), say)

    _carry_out(begin, bool(options.get("quiet")))


def pull(options: Mapping[str, object], words: Sequence[str]) -> NoReturn:
    from sshlaunch.remote.pull import Pull

    if not words:
        raise InputError("pull needs a JOB", "`sshlaunch ps --all` lists the jobs")
    to, overwrite = str(options.get("to", ".")), bool(options.get("overwrite"))
    of_hosts = {key: options[key] for key in options.keys() - {"to", "overwrite", "quiet"}}

    async def begin(say: Say) -> AsyncIterator[tuple[str, Copy]]:
        catalogue = await read_catalogue(of_hosts, words[0])
        wanted = [words[0], *takewhile(catalogue.names_jobs, words[1:])]
        is_one = not (wanted[1:] or catalogue.is_several(words[0]))
        for job, label in catalogue.labels(catalogue.select(wanted)).items():
            handle = await catalogue.open(job)
            manifest = (await handle.load()).manifest
            if not (is_one or manifest.started):
                say(Notice("info", f"{label}: it has not started, so it has no outputs"))
                continue
            placed, paths = as_placed(manifest, handle.read_spec(manifest)), words[len(wanted) :]
            folder, others = to if is_one else f"{to}/{label}", jobs_since(manifest, catalogue)
            yield "" if is_one else label, Pull(placed, others, paths, folder, overwrite, say)

    _carry_out(begin, bool(options.get("quiet")))


def _carry_out(begin: Callable[[Say], AsyncIterator[tuple[str, Copy]]], quiet: bool) -> NoReturn:
    """`begin` yields the copies. If there are several, each comes with a name."""
    gc.set_threshold(1_000_000)  # long lists of files would be searched for cycles again and again
    outlet = Outlet(2)
    live = LiveRows(outlet)

    def say(notice: Notice) -> None:
        live.show([])
        if is_shown(notice, quiet=quiet, verbose=False):
            outlet.tell(notice)

    async def show_progress(tallies: Sequence[Tally]) -> None:
        began, due = time.monotonic(), FIRST_LINE_SECONDS
        while not quiet:
            await asyncio.sleep(REDRAW_SECONDS)
            seconds = time.monotonic() - began
            if not (text := describe_progress(tallies, seconds)):
                began = time.monotonic() - REDRAW_SECONDS
            elif outlet.is_terminal:
                live.show([for_terminal(f"copying: {text}")])
            elif seconds >= due:
                due = seconds + LINE_SECONDS
                say(Notice("info", f"copying: {text}"))

    async def copy_one(copy: Copy) -> tuple[int, list[Notice]]:
        progress = asyncio.create_task(show_progress(copy.tallies))
        try:
            return await copy.run()
        except LaunchError as error:
            return error.exit_code, [Notice("error", error.message, error.hint)]
        finally:
            progress.cancel()
            live.show([])

    async def work() -> int:
        status = 0
        async for name, copy in begin(say):
            code, notices = await copy_one(copy)
            status = status or code
            for notice in notices:
                is_named = name and notice.level != "detail"
                say(notice._replace(text=f"{name}: {notice.text}") if is_named else notice)
        return status

    outcome = asyncio.run(until_signal(work()))
    if isinstance(outcome, signal.Signals):
        say(Notice("info", "stopped; run the same command again to resume the copy"))
        leave(128 + outcome)
    leave(outcome)
