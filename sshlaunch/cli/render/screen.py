"""Runs the printer in a thread, so that a stalled terminal never stalls the coordinator."""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from itertools import takewhile
from typing import Any, NoReturn, TypeVar

from sshlaunch.cli.keyboard import restore_terminal
from sshlaunch.notice import Notice, Say, is_shown
from sshlaunch.output.entries import Entry
from sshlaunch.output.journal import JournalReader
from sshlaunch.output.printer import Printer, View
from sshlaunch.output.terminal import Outlet
from sshlaunch.spec.checks import Objection

T = TypeVar("T")

POLL_SECONDS = 0.05
STALL_SECONDS = 2.0


def leave(status: int, *, may_lose_output: bool | None = None) -> NoReturn:
    """Exit at once. A thread may be stuck on the terminal, and unloading modules is slow.

    Like any command, we fail if output was lost. `may_lose_output` is None if there is no --allow.
    """
    try:
        sys.stdout.flush()
    except (OSError, AttributeError) as error:  # stdout may be full or closed
        Outlet.note_failure(1, error)
    if status == 0 and Outlet.loss and not may_lose_output:
        lost = Objection("lost-output", f"some output was lost: {Outlet.loss}", "make room")
        Outlet(2).tell(Notice("error", lost.text, None if may_lose_output is None else lost.hint))
        status = 1
    restore_terminal()
    os._exit(status)


def teller(quiet: bool, verbose: bool = False) -> Say:
    return lambda one: Outlet(2).tell(one) if is_shown(one, quiet=quiet, verbose=verbose) else None


def on_stop_signals(stop: Callable[[int], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup, SIGHUP must stay ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            asyncio.get_running_loop().add_signal_handler(number, stop, number)


async def until_signal(work: Coroutine[Any, Any, T]) -> T | signal.Signals:
    """Return the result of `work`, or the signal that cancelled it, after `work` has cleaned up."""
    task = asyncio.create_task(work)
    received: list[int] = []

    def interrupt(number: int) -> None:
        if not received:
            task.cancel()
        received.append(number)

    on_stop_signals(interrupt)
    await asyncio.wait([task])
    return signal.Signals(received[0]) if received else task.result()


class Screen:
    def __init__(self, view: View) -> None:
        self.on_closed: Callable[[], None] = lambda: None
        self.impatient = False  # the user wants to exit, even if the reader has stalled
        self._loop = asyncio.get_running_loop()
        self.printer = Printer(view, self._pipe_closed)
        self._short = self._abandoned = False
        self._report: Sequence[Notice] = ()
        self._finishing = threading.Event()
        self._done = asyncio.Event()
        self._failure: Exception | None = None

    @property
    def finishing(self) -> bool:
        return self._finishing.is_set()

    def show(self, entries: Iterable[Entry | None]) -> None:
        def print_all() -> None:
            try:
                self.printer.print_all(takewhile(lambda _: not self._abandoned, entries))
                self._finishing.wait()
                self.printer.tell_report(self._report)
            except Exception as error:
                self._failure = error
            finally:
                self._loop.call_soon_threadsafe(self._done.set)

        threading.Thread(target=print_all, daemon=True).start()

    def follow(self, history: Iterable[Entry], reader: JournalReader) -> None:
        """Show a journal that another process writes."""

        def entries() -> Iterator[Entry | None]:
            yield from history
            last = False
            while not last:
                last = self._finishing.wait(POLL_SECONDS)
                yield from reader.read()
                yield None

        self.show(entries())

    def tell(self, notice: Notice) -> None:
        """Say something now, ahead of any output that is waiting."""
        threading.Thread(target=self.printer.tell, args=[notice], daemon=True).start()

    async def finish(self, report: Sequence[Notice]) -> None:
        """Print what is left, and then the report."""
        self._report = report
        self._finishing.set()
        written, moved = -1, time.monotonic()
        began = moved
        while not self._done.is_set():
            try:
                await asyncio.wait_for(self._done.wait(), 0.2)
            except asyncio.TimeoutError:
                if self._short and not self._abandoned and time.monotonic() - began > 1:
                    self._report = [Notice("info", "`sshlaunch logs` has the rest"), *report]
                    self._abandoned = True
                if self.printer.written != written or not self.impatient:
                    written, moved = self.printer.written, time.monotonic()
                elif time.monotonic() - moved > STALL_SECONDS:
                    return
        if self._failure:
            raise self._failure

    def cut_short(self) -> None:
        """Do not wait for a slow reader to take a backlog."""
        self._short = self.impatient = True

    async def abandon(self, notice: Notice) -> None:
        """Print a final notice, and no more of the job's output."""
        self._abandoned = self.impatient = True
        await self.finish([notice])

    def _pipe_closed(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self.on_closed())
