"""`sshlaunch exec`."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Mapping
from dataclasses import replace
from typing import NoReturn

from sshlaunch.cli.keyboard import Keyboard
from sshlaunch.cli.render.screen import Screen, leave, on_stop_signals, teller, until_signal
from sshlaunch.cli.unsent_input import note_unsent_input
from sshlaunch.jobs.placed import find_placed
from sshlaunch.notice import Notice, Say
from sshlaunch.output.backlog import Backlog
from sshlaunch.output.printer import View
from sshlaunch.plan.folders import shared_roots
from sshlaunch.remote.ending import summarise
from sshlaunch.remote.execute import Exec
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.options.table import EXEC_OPTIONS
from sshlaunch.spec.units import format_duration
from sshlaunch.wire.errors import LaunchError

ORPHAN_SECONDS = 60.0  # shorter than a job's: somebody is waiting at the terminal


def execute(options: Mapping[str, object]) -> NoReturn:
    spec = build_spec(options, find_placed, EXEC_OPTIONS)
    if "orphan_timeout" not in options:
        spec = replace(spec, orphan_timeout=ORPHAN_SECONDS)
    if spec.deps:
        spec = with_environment(spec, teller(spec.quiet, spec.verbose))
    if spec.in_job and spec.continues and shared_roots(spec):
        _exchange_outputs(spec)
    leave(asyncio.run(_watch(note_unsent_input(spec))), may_lose_output="lost-output" in spec.allow)


def with_environment(spec: JobSpec, say: Say) -> JobSpec:
    from sshlaunch.deps.provide import provide_on_hosts

    provided = asyncio.run(until_signal(provide_on_hosts(spec, say)))
    if isinstance(provided, int):
        leave(128 + provided)
    return provided


def _exchange_outputs(spec: JobSpec) -> None:
    """The command runs even if this fails, since it may be the one that makes room."""
    from sshlaunch.remote.outputs import exchange_in_job

    say = teller(spec.quiet, spec.verbose)
    try:
        if stopped := asyncio.run(until_signal(exchange_in_job(spec, say))):
            leave(128 + stopped)
    except LaunchError as error:
        say(Notice("warning", f"some outputs may be old or missing: {error.message}", error.hint))


async def _watch(spec: JobSpec) -> int:
    loop, backlog, only = asyncio.get_running_loop(), Backlog(), spec.only
    command = Exec(spec, backlog.add)
    backlog.hold = command.context.hold_output
    backlog.on_room = lambda: loop.call_soon_threadsafe(backlog.review)
    view = View(lambda chunk: only is None or chunk.label in only, spec.timestamps, spec.quiet)
    screen = Screen(replace(view, must_be_whole=True, verbose=spec.verbose))
    signals: list[int] = []

    def stop(number: int) -> None:
        hurry = bool(signals) and number == signal.SIGINT
        if signals and not hurry:
            return
        signals.append(number)
        screen.impatient = True
        if hurry or number == signal.SIGPIPE:
            screen.printer.stdout.closed = True
        command.stop(128 + signals[0], hurry=hurry)
        if number == signal.SIGINT and not screen.finishing:
            grace = f"stopping: the command has {format_duration(spec.grace)} to exit"
            screen.tell(
                Notice("info", "killing it" if hurry else f"{grace}; Ctrl-C again kills it")
            )

    on_stop_signals(stop)
    screen.on_closed = lambda: stop(signal.SIGPIPE)
    screen.show(backlog)
    running = asyncio.create_task(command.run())
    if spec.stdin is not None:
        await command.connected.wait()
        Keyboard(command, screen.printer).forward_everything()
    endings = await running
    backlog.close()
    # A host that stopped when it was told to has not failed.
    code, report = summarise(
        [
            (host, one._replace(code=0) if signals and one.code == 128 + signals[0] else one)
            for host, one in endings
        ]
    )
    await screen.finish(report)
    return 128 + signals[0] if signals and code != 255 else code
