"""The coordinator of a detached job, as a process of its own. There is no service to install.

The daemon keeps the terminal until the job is under way, since a login may ask for a passphrase.
Then it leaves the session and tells its parent. Its orders come on stdin, because they hold the
values of variables.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from sshlaunch.diagnose.model import Outcome
from sshlaunch.errors import LaunchError
from sshlaunch.jobs.local import LocalCoordinator
from sshlaunch.jobs.record import Record, Stored, unlock
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.launch.lifecycle.decide import STOPPED
from sshlaunch.launch.lifecycle.model import Role
from sshlaunch.spec.codec import spec_from_json
from sshlaunch.ssh import allow_patching
from sshlaunch.tasks import in_thread

# The daemon must import this very sshlaunch, and nothing from the user's folder.
_START = "import sys; sys.path[0] = sys.argv[1]; from sshlaunch.jobs.daemon import main; main()"


class Orders(TypedDict, total=False):
    spec: dict[str, Any]  # with the values of variables, for a launch
    ssh: dict[str, Any]  # overrides the job's own ssh options
    reopen: bool  # look again at a job that ended without some of its nodes
    stop: tuple[int, bool] | None  # the exit status, and whether to skip the grace period


async def run_daemon(record: Record, lock: int, orders: Orders) -> bool:
    """Hand the record's lock to a new daemon, and wait until the job is under way.

    Return False if the job never gets that far. Cancelling a launch stops the job, unless it has
    --wait.
    """

    def spawn() -> subprocess.Popen[bytes]:
        with contextlib.ExitStack() as ours:
            ours.callback(os.close, lock)
            log = subprocess.DEVNULL
            with contextlib.suppress(OSError):
                log = os.open(record.daemon_log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
                ours.callback(os.close, log)
            argv = [
                sys.executable,
                "-c",
                _START,
                str(Path(__file__).parents[2]),
                record.id,
                str(lock),
            ]
            pipe = subprocess.PIPE
            starter = subprocess.Popen(argv, stdin=pipe, stdout=pipe, stderr=log, pass_fds=[lock])
        assert starter.stdin
        with contextlib.suppress(BrokenPipeError):
            starter.stdin.write(json.dumps(orders).encode() + b"\n")
            starter.stdin.flush()
        starter.wait()
        return starter

    loop, readable = asyncio.get_running_loop(), asyncio.Event()
    with await in_thread(spawn) as starter:
        assert starter.stdout
        loop.add_reader(starter.stdout, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(starter.stdout)
        return bool(os.read(starter.stdout.fileno(), 1))


def main() -> None:
    # Ctrl-C is for the command that started us. On SIGTERM we just die, and the job goes on.
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    orders = json.loads(sys.stdin.buffer.readline())
    if os.fork():  # fork, so that the caller has no child to reap
        os._exit(0)
    os.chdir("/")
    allow_patching()
    record, lock = Record(sys.argv[2]), int(sys.argv[3])
    os.set_inheritable(lock, False)
    record.note_last_error(None)
    try:
        asyncio.run(_serve(record, record.load(), record.verdict(), orders))
    except LaunchError as error:
        record.note_last_error(error)
    unlock(lock)
    os._exit(0)


def make_coordinator(
    record: Record, stored: Stored, verdict: Outcome | None, orders: Orders
) -> tuple[LocalCoordinator, RecordWriter]:
    """Make a coordinator for the holder of the record's lock.

    If `orders` has no spec, the coordinator takes over an existing job.
    """
    spec = spec_from_json(orders["spec"]) if "spec" in orders else stored.manifest.read_spec()
    spec = replace(spec, ssh=replace(spec.ssh, **orders.get("ssh", {})))
    role: Role = "launcher" if "spec" in orders else "collector" if stored.outcome else "successor"
    writer = RecordWriter(record, Stored(stored.manifest, "running") if stored.outcome else stored)
    coordinator = LocalCoordinator(spec, role, writer)
    if (earlier := stored.outcome or verdict) and earlier.state == "stopped":
        coordinator.stop(earlier.exit_code)
    if stop := orders.get("stop"):
        coordinator.stop(stop[0], hurry=stop[1])
    return coordinator, writer


async def _serve(record: Record, stored: Stored, verdict: Outcome | None, orders: Orders) -> None:
    if stored.outcome and not orders.get("reopen"):
        return
    coordinator, writer = make_coordinator(record, stored, verdict, orders)
    loop = asyncio.get_running_loop()

    def go_on_alone() -> None:  # our parent has gone
        loop.remove_reader(0)
        if stored.manifest.spec["wait"]:  # the job may wait for hours, and needs no terminal
            coordinator.stop_prompting()
            with contextlib.suppress(OSError):
                os.setsid()
        else:
            coordinator.stop(STOPPED)

    if "spec" in orders:
        loop.add_reader(0, go_on_alone)
    underway = await coordinator.until_underway()
    loop.remove_reader(0)
    if underway:
        await writer.flush()  # our parent may read the record as soon as we tell it
        with contextlib.suppress(OSError):
            os.setsid()
            os.write(1, b"\n")
        with open(os.devnull, "r+b") as nothing:
            os.dup2(nothing.fileno(), 0)
            os.dup2(nothing.fileno(), 1)
    await coordinator.task
