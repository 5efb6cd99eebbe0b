"""The queue's daemon, and the requests with which commands reach it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import socket

from sshlaunch.jobs import pending, queue_link
from sshlaunch.jobs.record import unlock
from sshlaunch.paths import code_stamp
from sshlaunch.queue.manager import Manager
from sshlaunch.service import Server, forget_the_first_command
from sshlaunch.tasks import TaskOwner, in_thread
from sshlaunch.wire.channel import LocalChannel
from sshlaunch.wire.control import Describe, Description, Resign, Resigned, Scan
from sshlaunch.wire.link import Done

TICK_SECONDS = 1.0


def main(first_link: socket.socket) -> None:
    forget_the_first_command("sshlaunch-queue")
    code_stamp()  # cache the stamp now, so that it matches the code that we have loaded
    asyncio.run(_serve(first_link))


async def _serve(first_link: socket.socket) -> None:
    manager = Manager(TaskOwner(logs=True))

    async def scan(request: Scan) -> Done:
        manager.note_caller(request.env)
        await manager.scan(request.orders, request.env)
        await manager.until_settled()
        return {}

    def describe(request: Describe) -> Description:
        manager.note_caller(request.env)
        return manager.describe()

    def welcome(link: LocalChannel) -> None:
        def resign(_: Resign) -> Resigned:
            turns.cancel()
            link.on_close = lambda: os._exit(0)
            return {"orders": manager.orders()}

        link.dispatcher.add(
            Scan.served_by(server.in_task(scan)),
            Describe.answered_by(describe),
            Resign.answered_by(resign),
        )

    server, turns = (
        Server(queue_link.socket_path, welcome),
        asyncio.create_task(manager.give_turns()),
    )
    async with server.serving():
        server.adopt(first_link)
        while turns.cancelled() or not turns.done():
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(manager.has_emptied.wait(), TICK_SECONDS)
            manager.has_emptied.clear()
            if (turn := await in_thread(lambda: pending.take_lock("turn", wait=False))) is None:
                continue
            await in_thread(queue_link.discard_unsaved)
            await manager.scan({}, None)
            if manager.is_empty:
                await manager.leave_hosts()
                pending.clear("varying")
                server.stop_listening()
                os._exit(0)
            unlock(turn)
        turns.result()
