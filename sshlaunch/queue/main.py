"""A queue's daemon, and the requests with which commands reach it."""

from __future__ import annotations

import asyncio
import contextlib
import importlib
import os
import pkgutil
import socket

from sshlaunch.hosts.bootstrap import load_bundles
from sshlaunch.jobs import queue_link
from sshlaunch.jobs.pending import Queue
from sshlaunch.jobs.record import unlock
from sshlaunch.paths import PACKAGE, code_stamp
from sshlaunch.queue.manager import Manager
from sshlaunch.service import Server, forget_the_first_command
from sshlaunch.tasks import TaskOwner, in_thread
from sshlaunch.wire.channel import LocalChannel
from sshlaunch.wire.control import Describe, Description, NoteStops, Scan
from sshlaunch.wire.link import Done

TICK_SECONDS = 1.0
BRIEF_SECONDS = 0.5  # how long a command that has no new jobs waits for the hosts
_PACKAGES = "wire files spec plan ssh output diagnose hosts deps coordinator jobs warm/client"


def main(first_link: socket.socket, name: str) -> None:
    forget_the_first_command("sshlaunch-queue")
    _load_all_code()
    asyncio.run(_serve(first_link, Queue(name)))


def _load_all_code() -> None:
    """This installation may be upgraded or removed while jobs still wait."""
    code_stamp()
    load_bundles()
    for package in _PACKAGES.split():
        prefix = f"sshlaunch.{package.replace('/', '.')}."
        for module in pkgutil.walk_packages([f"{PACKAGE}/{package}"], prefix):
            importlib.import_module(module.name)


async def _serve(first_link: socket.socket, queue: Queue) -> None:
    manager = Manager(queue, TaskOwner(logs=True))

    async def scan(request: Scan) -> Done:
        manager.note_caller(request.env)
        await manager.scan(request.orders, request.env)
        with contextlib.suppress(asyncio.TimeoutError):
            patience = None if request.awaits_places else BRIEF_SECONDS
            await asyncio.wait_for(manager.until_settled(), patience)
        return {}

    async def note_stops(_: NoteStops) -> Done:
        await manager.scan({}, None, takes_new=False)
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(manager.until_settled(), 4 * BRIEF_SECONDS)
        return {}

    def describe(request: Describe) -> Description:
        manager.note_caller(request.env)
        return manager.describe()

    def welcome(link: LocalChannel) -> None:
        link.dispatcher.add(
            Scan.served_by(server.in_task(scan)),
            NoteStops.served_by(server.in_task(note_stops)),
            Describe.answered_by(describe),
        )

    server, turns = Server(queue.socket, welcome), asyncio.create_task(manager.give_turns())
    async with server.serving():
        server.adopt(first_link)
        while not turns.done():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(manager.has_emptied.wait(), TICK_SECONDS)
            manager.has_emptied.clear()
            if (turn := await in_thread(lambda: queue.take_lock("turn", wait=False))) is None:
                continue
            await in_thread(lambda: queue_link.discard_unsaved(queue))
            await manager.scan({}, None)
            if manager.is_empty:
                await manager.leave_hosts()
                queue.clear("varying")
                queue.release_name()
                server.stop_listening()
                os._exit(0)
            unlock(turn)
        turns.result()
