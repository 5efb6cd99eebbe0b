"""Runs `top`: once for a pipe, or on the whole terminal until a key ends it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import re
import signal
import sys
import termios
import tty
from collections.abc import Iterator, Mapping
from typing import NoReturn

from rich.console import Console, Group
from rich.live import Live

from sshlaunch.cli.commands.listing import describe_job
from sshlaunch.cli.render.gpus import describe_gpu
from sshlaunch.cli.render.screen import leave, on_stop_signals
from sshlaunch.cli.render.topscreen import TopScreen, gpus_of, host_problems, users_of
from sshlaunch.jobs.top.overview import Overview, Snapshot
from sshlaunch.notice import Notice
from sshlaunch.output.terminal import Outlet, for_terminal
from sshlaunch.spec.build import build_hosts, build_ssh, build_viewer_spec
from sshlaunch.wire.errors import Unreachable

REDRAW_SECONDS = 1.0
FIRST_SCREEN_SECONDS = 2.0
_KEY = re.compile(r"\x1b[\[O][0-9;]*[A-Za-z~]|.", re.DOTALL)


def run_top(options: Mapping[str, object], as_json: bool) -> NoReturn:
    named = None
    if options.keys() & {"hostfile", "hosts", "include", "exclude"} or os.getenv(
        "SSHLAUNCH_HOSTFILE"
    ):
        build_hosts(options)  # check the hosts first: these errors do not mention a command
        named = build_viewer_spec(options)
    console = Console(highlight=False, markup=False)
    is_live = sys.stdout.isatty() and not (as_json or console.is_dumb_terminal)

    async def show() -> int:
        overview = Overview(named, build_ssh(options))
        try:
            await overview.open(FIRST_SCREEN_SECONDS if is_live else None)
            if is_live:
                return await _show_live(overview, console)
            snapshot = overview.snapshot()
            _show_once(snapshot, as_json)
            is_lost = as_json and any(one.problem for one in snapshot.hosts)
            return Unreachable.exit_code if is_lost else 0
        finally:
            await overview.close()

    leave(asyncio.run(show()))


def _show_once(snapshot: Snapshot, as_json: bool) -> None:
    if as_json:
        print(json.dumps(_describe(snapshot), indent=2))
        for notice in (
            *snapshot.warnings,
            *(Notice("warning", x) for x in host_problems(snapshot)),
        ):
            Outlet(2).tell(notice)
    else:
        text = "".join(f"{line.plain.rstrip()}\n" for line in TopScreen().in_full(snapshot))
        Outlet(1).write([for_terminal(text)])


def _describe(snapshot: Snapshot) -> dict[str, object]:
    gpus = [
        {
            **describe_gpu(host.host.host, host.inventory, gpu),
            "temperature_celsius": host.overview and host.overview["temperatures"].get(gpu.uuid),
            "used_for_seconds": max((one.age or 0 for one in users_of(host, gpu)), default=0)
            or None,
        }
        for host in snapshot.hosts
        for gpu in gpus_of(host)
    ]
    return {
        "gpus": gpus,
        "jobs": [
            {**describe_job(job.stored), "slowest_rank": job.slowest} for job in snapshot.jobs
        ],
        "queue": [
            *({**describe_job(job), "slowest_rank": None} for job in snapshot.queue),
            *(
                {"id": one.job, "name": one.name or None, "state": "queued", "user": one.user}
                for one in snapshot.others
            ),
        ],
    }


async def _show_live(overview: Overview, console: Console) -> int:
    loop, screen, wake = asyncio.get_running_loop(), TopScreen(), asyncio.Event()
    endings: list[int] = []

    def end(status: int) -> None:
        endings.append(status)
        wake.set()

    def read_keys() -> None:
        typed = b""
        with contextlib.suppress(OSError):
            typed = os.read(0, 1024)
        for key in _KEY.findall(typed.decode(errors="replace")) or ["q"]:
            if key in ("q", "Q"):
                end(0)
            screen.press(key)
        wake.set()

    on_stop_signals(lambda number: end(128 + number))
    loop.add_signal_handler(signal.SIGWINCH, wake.set)
    with _single_keys() as has_keys, Live(console=console, screen=True, auto_refresh=False) as live:
        if has_keys:
            loop.add_reader(0, read_keys)
        while not endings:
            wake.clear()
            live.update(Group(*screen.fit(overview.snapshot(), *console.size)), refresh=True)
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(wake.wait(), REDRAW_SECONDS)
        if has_keys:
            loop.remove_reader(0)
    return endings[0]


@contextlib.contextmanager
def _single_keys() -> Iterator[bool]:
    """Read single keys. Ctrl-Z is turned off, since it would leave the shell on our screen."""
    if not os.isatty(0):
        yield False
        return
    before = termios.tcgetattr(0)
    tty.setcbreak(0)
    mode = termios.tcgetattr(0)
    mode[6][termios.VSUSP] = bytes([os.fpathconf(0, "PC_VDISABLE")])
    termios.tcsetattr(0, termios.TCSANOW, mode)
    try:
        yield True
    finally:
        with contextlib.suppress(termios.error):  # the terminal may have hung up
            termios.tcsetattr(0, termios.TCSAFLUSH, before)
