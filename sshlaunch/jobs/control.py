"""How job commands talk to a job's coordinator on the same machine."""

from __future__ import annotations

from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from sshlaunch.coordinator.lifecycle.run import Coordinator
from sshlaunch.jobs.record import Record
from sshlaunch.service import Server, Service
from sshlaunch.tasks import in_thread
from sshlaunch.wire.channel import LocalChannel
from sshlaunch.wire.control import CatchUp, Check, PassInput, ShowStacks, StacksText, Stop
from sshlaunch.wire.errors import OtherVersion, Refused
from sshlaunch.wire.link import Done, Request

R = TypeVar("R")

PATIENCE = 3.0  # a coordinator that is silent for longer counts as frozen


def serve_control(record: Record, coordinator: Coordinator) -> AbstractAsyncContextManager[None]:
    async def pass_input(request: PassInput) -> Done:
        await coordinator.send_input(request.data, request.debugger)
        return {}

    async def catch_up(_: CatchUp) -> Done:
        await coordinator.catch_up()
        return {}

    async def show_stacks(_: ShowStacks) -> StacksText:
        return {"stacks": await coordinator.stacks()}

    def welcome(link: LocalChannel) -> None:
        link.dispatcher.add(
            Check.heard_by(bool),
            Stop.heard_by(lambda request: coordinator.stop(request.code, hurry=request.hurry)),
            PassInput.served_by(server.in_task(pass_input)),
            CatchUp.served_by(server.in_task(catch_up)),
            ShowStacks.served_by(server.in_task(show_stacks)),
        )

    server = Server(record.control_socket, welcome)
    return server.serving()


async def ask(record: Record, request: Request[R]) -> R | None:
    """Return None if no coordinator answers: it may be frozen, or on another login node.

    We do not wait for a missing socket, since the caller can go to the nodes instead.
    """

    def find_socket() -> str:
        try:
            return record.control_socket()
        except Refused as error:
            raise OSError(error.message) from None

    try:
        return await in_thread(lambda: Service(find_socket, bool, PATIENCE).ask(request))
    except OSError:
        return None


async def is_answering(record: Record) -> bool:
    """A coordinator of another version counts too, since it keeps the record up to date."""
    try:
        return await ask(record, Check()) is not None
    except OtherVersion:
        return True
