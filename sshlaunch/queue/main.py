"""The process, and the socket on which commands reach it."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
import sys
from typing import TYPE_CHECKING

from sshlaunch.files.disk import remove_tree, stamp
from sshlaunch.paths import code_stamp
from sshlaunch.service import forget_the_first_command, name_process
from sshlaunch.ssh import allow_patching
from sshlaunch.tasks import TaskOwner, in_thread

if TYPE_CHECKING:
    from sshlaunch.queue.manager import Manager

TICK_SECONDS = 1.0
MAX_LINE = 1 << 28


def main() -> None:
    """Its arguments are two descriptors: the daemon's lock, and the socket that listens."""
    if os.fork():  # so that no caller has a child to reap
        os._exit(0)
    lock, listener = map(int, sys.argv[2:])
    for fd in (lock, listener):
        os.set_inheritable(fd, False)
    allow_patching()
    name_process("sshlaunch-queue")
    forget_the_first_command()
    code_stamp()  # cache the stamp now, so that it matches the code that we load
    asyncio.run(_serve(socket.socket(fileno=listener)))


async def _serve(listener: socket.socket) -> None:
    from sshlaunch.jobs import pending, queue_link
    from sshlaunch.jobs.record import unlock
    from sshlaunch.queue.manager import Manager

    tasks, path = TaskOwner(logs=True), queue_link.socket_path()
    manager = Manager(tasks)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answering = tasks.start(_answer(manager, reader, writer), OSError, ValueError)
        answering.add_done_callback(lambda _: writer.close())

    server = await asyncio.start_unix_server(accept, sock=listener, limit=MAX_LINE)
    ours, turns = stamp(path), asyncio.create_task(manager.give_turns())
    while not turns.done():
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(manager.has_emptied.wait(), TICK_SECONDS)
        manager.has_emptied.clear()
        if stamp(path) != ours:  # a cleaner of /var/tmp has deleted it
            server.close()
            server = await asyncio.start_unix_server(
                accept, sock=queue_link.listen(), limit=MAX_LINE
            )
            ours = stamp(path)
        if (turn := await in_thread(lambda: pending.take_lock("turn", wait=False))) is None:
            continue
        await in_thread(queue_link.discard_unsaved)
        await manager.scan({}, None)
        if manager.is_empty:
            await manager.leave_hosts()
            pending.clear("varying")
            remove_tree(path)
            os._exit(0)
        unlock(turn)
    turns.result()


async def _answer(
    manager: Manager, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    request = json.loads(await reader.readline())
    manager.note_caller(request["env"])
    answer: object = {}
    if request["op"] == "scan":
        await manager.scan(request["orders"], request["env"])
        await manager.until_settled()
    elif request["op"] == "describe":
        answer = {"stamp": code_stamp(), **manager.describe()}
    elif request["op"] == "hand_over":
        answer = manager.orders()
    writer.transport.set_write_buffer_limits(0)
    writer.write(json.dumps(answer).encode() + b"\n")
    await writer.drain()
    if request["op"] == "hand_over":  # the new daemon takes the jobs over, as after a crash
        os._exit(0)
