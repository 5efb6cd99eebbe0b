"""How job commands talk to a job's coordinator on the same machine: one JSON line each way."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Literal

from sshlaunch.errors import LaunchError
from sshlaunch.files.disk import remove_tree, stamp
from sshlaunch.jobs.record import Record
from sshlaunch.launch.lifecycle.run import Coordinator
from sshlaunch.tasks import TaskOwner
from sshlaunch.wire import Refusal
from sshlaunch.wire.messages import Control, ControlReply

PATIENCE = 3.0  # a coordinator that takes longer to greet us counts as frozen
MENDING_SECONDS = 1.0
MAX_LINE = 64 << 20


@contextlib.asynccontextmanager
async def serve_control(record: Record, coordinator: Coordinator) -> AsyncIterator[None]:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            writer.write(b"\n")
            try:
                reply = await _obey(coordinator, json.loads(await reader.readline()))
            except LaunchError as error:
                reply = {"error": error.message, "hint": error.hint}
            except (ValueError, LookupError, TypeError) as error:
                reply = {
                    "error": f"the coordinator cannot read the request: {error!r}",
                    "hint": None,
                }
            writer.write(json.dumps(reply).encode() + b"\n")

    answers = TaskOwner(logs=True)

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        answers.start(answer(reader, writer)).add_done_callback(lambda _: writer.close())

    async def listen() -> None:
        """Listen until the socket is deleted, as a cleaner of /var/tmp may do.

        While there is no socket, commands go to the nodes.
        """
        with contextlib.suppress(OSError, Refusal):
            path = record.control_socket()
            with contextlib.closing(await asyncio.start_unix_server(accept, path, limit=MAX_LINE)):
                ours = stamp(path)
                try:
                    while stamp(path) == ours:
                        await asyncio.sleep(MENDING_SECONDS)
                finally:
                    remove_tree(path)

    async def keep_listening() -> None:
        while True:
            await listen()
            await asyncio.sleep(MENDING_SECONDS)

    answers.start(keep_listening())
    try:
        yield
    finally:
        await answers.close()


async def _obey(coordinator: Coordinator, request: Control) -> ControlReply:
    if request["op"] == "stop":
        coordinator.stop(int(request["code"]), hurry=bool(request["hurry"]))
    elif request["op"] == "input":
        await coordinator.send_input(bytes.fromhex(request["hex"]), request["debugger"])
    elif request["op"] == "catch_up":
        await coordinator.catch_up()
    elif request["op"] == "stacks":
        return {"stacks": await coordinator.stacks()}
    elif request["op"] != "ping":
        raise LaunchError(f"the coordinator does not know the request {request['op']!r}")
    return {}


async def ask(
    record: Record, request: Control | Literal["ping", "catch_up", "stacks"]
) -> ControlReply | None:
    """Return None if no coordinator answers: it may be frozen, or on another login node."""
    message: Control = {"op": request} if isinstance(request, str) else request
    patience = PATIENCE if message["op"] in ("ping", "stop") else None
    try:
        reader, writer = await asyncio.open_unix_connection(record.control_socket(), limit=MAX_LINE)
        with contextlib.closing(writer):
            await asyncio.wait_for(reader.readline(), PATIENCE)
            writer.write(json.dumps(message).encode() + b"\n")
            reply: ControlReply = json.loads(await asyncio.wait_for(reader.readline(), patience))
    except (OSError, Refusal, ValueError, asyncio.TimeoutError):
        return None
    if "error" in reply:
        raise LaunchError(reply["error"], reply["hint"])
    return reply
