"""`sshlaunch run`."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Mapping
from typing import NoReturn

from sshlaunch.cli.keyboard import Keyboard
from sshlaunch.cli.render.screen import Screen, leave, on_stop_signals
from sshlaunch.cli.unsent_input import note_unsent_input
from sshlaunch.diagnose.symptoms import is_communication_error
from sshlaunch.jobs.launching import Launched, launch_job
from sshlaunch.jobs.placed import find_placed
from sshlaunch.jobs.record import new_job_id, standing
from sshlaunch.notice import Notice
from sshlaunch.output.printer import Printer, View
from sshlaunch.output.terminal import for_terminal
from sshlaunch.spec.build import build_spec, refuse_queue_options
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.units import format_duration
from sshlaunch.tasks import TaskOwner

RECORD_SECONDS = 2.0  # how long a signal waits for the job's record, since a disk may stall


def run_job(options: Mapping[str, object]) -> NoReturn:
    spec = build_spec(options, find_placed)
    refuse_queue_options(spec)
    spec = note_unsent_input(spec)
    mode = _dry_run if spec.dry_run else _detach if spec.detach else _stay
    leave(asyncio.run(mode(spec)), may_lose_output="lost-output" in spec.allow)


class _Stopper:
    """Turns signals into a stop, and a second Ctrl-C into a kill."""

    def __init__(self, spec: JobSpec, screen: Screen) -> None:
        self._spec = spec
        self._handle: Launched | None = None
        self._early: list[int] = []
        self._screen = screen
        self.stopping = False
        self.tasks = TaskOwner()
        on_stop_signals(self.stop)

    async def launch(self, *, with_feed: bool = False) -> Launched:
        """A signal that comes while the record is made waits, so that the record shows the stop."""
        self._handle = await launch_job(self._spec, with_feed=with_feed)
        for number in self._early:
            self.stop(number)
        return self._handle

    def stop(self, number: int) -> None:
        if self._handle is None:
            self._early.append(number)
            loop = asyncio.get_running_loop()
            loop.call_later(RECORD_SECONDS, lambda: self._handle or leave(128 + number))
            return
        hurry = self.stopping and number == signal.SIGINT
        if number != signal.SIGPIPE and (self.stopping or self._screen.finishing):
            self._screen.cut_short()
        if self._screen.finishing or (self.stopping and not hurry):
            return
        self._screen.impatient = True
        self.stopping = True
        self.tasks.start(self._handle.stop(128 + number, hurry=hurry))
        if hurry:
            self._screen.tell(Notice("info", "killing the job"))
        elif number != signal.SIGPIPE:
            again = "; Ctrl-C again kills them" if number == signal.SIGINT else ""
            grace = format_duration(self._spec.grace)
            self._screen.tell(
                Notice("info", f"stopping: running ranks have {grace} to exit{again}")
            )


async def _stay(spec: JobSpec) -> int:
    only = spec.only
    view = View(
        wanted=lambda chunk: only is None or chunk.label in only,
        timestamps=spec.timestamps,
        quiet=spec.quiet,
        verbose=spec.verbose,
        interactive=True,
        must_be_whole=True,
        is_consequence=is_communication_error,
    )
    screen = Screen(view)
    stopper = _Stopper(spec, screen)
    handle = await stopper.launch(with_feed=True)
    assert handle.feed is not None
    screen.on_closed = lambda: stopper.stop(signal.SIGPIPE)
    keyboard = Keyboard(handle, screen.printer)
    screen.show(handle.feed)
    if await handle.until_underway() and spec.stdin is not None:
        keyboard.forward_everything()
    outcome = await handle.wait()
    stopper.tasks.check()
    await screen.finish(outcome.report)
    return outcome.exit_code


async def _detach(spec: JobSpec) -> int:
    screen = Screen(View(wanted=lambda chunk: False, quiet=spec.quiet, verbose=spec.verbose))
    stopper = _Stopper(spec, screen)
    handle = await stopper.launch()
    if spec.wait and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # the job keeps its place
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, leave, 128 + signal.SIGHUP)
    screen.follow(*await handle.read_output())
    if not await handle.until_underway() or stopper.stopping:
        outcome = await handle.wait()
        stopper.tasks.check()
        await handle.note_collected()
        await screen.finish(outcome.report)
        return outcome.exit_code
    job = spec.name or handle.id
    await screen.finish([Notice("info", f"detached; follow it with `sshlaunch logs -f {job}`")])
    screen.printer.stdout.write([f"{handle.id}\n".encode()])
    return 0


async def _dry_run(spec: JobSpec) -> int:
    from sshlaunch.coordinator.prepare.steps import dry_run

    printer = Printer(View(quiet=spec.quiet, verbose=True))
    plan = await dry_run(spec, new_job_id(), printer.tell, standing=standing)
    printer.stdout.write([for_terminal(plan + "\n")])
    return 0
