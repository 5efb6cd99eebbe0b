"""Serves the daemon's socket: launches ask for pipes, and `sshlaunch warm` lists or stops."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
from collections.abc import Awaitable
from typing import Any

from sshlaunch.errors import LaunchError
from sshlaunch.files.disk import remove_tree, stamp
from sshlaunch.files.proc import read_sizes
from sshlaunch.notice import Notice
from sshlaunch.paths import daemon_path
from sshlaunch.spec.model import Host, SshOptions
from sshlaunch.ssh import caller
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.tasks import TaskOwner
from sshlaunch.warm import forking
from sshlaunch.warm.daemon.connections import Connections, Launch

TICK_SECONDS = 1.0
FIRST_LAUNCH_TICKS = 30  # how long a new daemon waits for the launch that has started it


class Relay(asyncio.Protocol):
    """One pipe of a launch. It is also the Receiver of the session at the other end."""

    def __init__(self) -> None:
        self.is_gone = asyncio.Event()
        self._pipe: CommandPipe | None = None
        self._has_answered = False

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._early: list[bytes | None] = []  # the session's output before our answer

    def tell(self, message: dict[str, Any]) -> None:
        if not (self._has_answered or self._transport.is_closing()):
            self._transport.write(json.dumps(message).encode() + b"\n")

    def answer(self, message: dict[str, Any], pipe: CommandPipe | None) -> None:
        self.tell({**message, "is_relayed": pipe is not None})
        self._has_answered, self._pipe = True, pipe
        for data in self._early if pipe else ():
            self._pass_on(data)
        if not pipe or pipe.ended.done():
            self._pass_on(None)

    def received(self, data: bytes) -> None:
        self._pass_on(data)

    def closed(self, stderr_tail: str) -> None:
        if self._pipe and self._pipe.ended.done():  # ignore the end of an earlier, abandoned pipe
            self._pass_on(None)

    def data_received(self, data: bytes) -> None:
        if self._pipe:
            self._pipe.write(data)

    def pause_writing(self) -> None:
        if self._pipe:
            self._pipe.hold(True)

    def resume_writing(self) -> None:
        if self._pipe:
            self._pipe.hold(False)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_gone.set()
        if self._pipe:
            self._pipe.close()

    def _pass_on(self, data: bytes | None) -> None:
        if not self._has_answered:
            self._early.append(data)
        elif data is None:
            self._transport.close()
        elif not self._transport.is_closing():
            self._transport.write(data)


class Server:
    def __init__(
        self, listener: socket.socket, lifeline: socket.socket, runner: int, code: int
    ) -> None:
        self._listener = listener
        self._runner = runner  # the process that runs typed commands
        self._lifeline = lifeline  # a socket to the runner
        self._code = code
        self._socket = stamp(daemon_path("socket"))
        self._loop = asyncio.get_running_loop()
        self._tasks = TaskOwner(logs=True)
        self._connections = Connections(self._tasks)
        self._patience = FIRST_LAUNCH_TICKS

    async def run(self) -> None:
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener, self._accept)
        self._loop.add_reader(self._lifeline, self._retire_soon)
        self._loop.add_signal_handler(signal.SIGTERM, self._retire_soon)
        while self._patience > 0 or not self._connections.is_idle:
            await asyncio.sleep(TICK_SECONDS if self._connections.is_keeping else 0.05)
            self._patience -= 1
            if stamp(daemon_path("socket")) != self._socket:  # our socket was deleted or replaced
                self._retire_soon()
            self._connections.tidy()
        self._step_aside()
        await self._tasks.wait()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            connection = self._listener.accept()[0]
            connection.settimeout(forking.FIRST_WAIT)  # a frozen command must not block us
            self._tasks.start(self._serve(connection), OSError).add_done_callback(
                lambda _: connection.close()
            )

    async def _serve(self, connection: socket.socket) -> None:
        forking.peer_of(connection)
        request, fds = await self._next_message(connection)
        try:
            if request["op"] == "launch":
                await self._serve_launch(connection, request, fds)
            elif request["op"] == "list":
                await self._answer(connection, self._describe())
            elif request["op"] == "stop":
                await self._answer(connection, self._retire())
        finally:
            _close_all(fds)

    async def _serve_launch(
        self, connection: socket.socket, request: dict[str, Any], terminal: list[int]
    ) -> None:
        self._patience = 0
        is_alike = request["surroundings"] == forking.surroundings("self")
        is_alike &= os.getpriority(os.PRIO_PROCESS, request["pid"]) >= os.nice(0)
        if request["stamp"] != self._code or not is_alike:
            self._retire_soon()
            why = "another installation or version of sshlaunch"
            why = why if is_alike else "a command with other groups, namespaces or priority"
            why = f"the warm daemon was started by {why}"
            forking.send(connection, {"is_welcome": False, "why": why})
            return
        typed = caller.Caller(request["env"], request["folder"], request["pid"], *terminal)
        caller.current.set(typed)
        launch = Launch(
            typed, SshOptions(**request["ssh"]), request["is_local"], request["warm_for"]
        )
        opening, relays = TaskOwner(logs=True), list[Relay]()

        def say(notice: Notice) -> None:
            for relay in relays[:1]:
                relay.tell({"say": notice})

        launch.dialer.say = say
        self._connections.add(launch)
        try:
            forking.send(connection, {"is_welcome": True})
            while True:
                message, fds = await self._next_message(connection)
                if message["op"] == "open":
                    opening.start(self._open(launch, message, socket.socket(fileno=fds[0]), relays))
                else:
                    launch.dialer.stop_prompting()
                    typed.terminal = None
                    _close_all(terminal)
        finally:
            await opening.close()
            typed.terminal, typed.env = None, {}
            self._connections.remove(launch)

    async def _open(
        self, launch: Launch, request: dict[str, Any], end: socket.socket, waiting: list[Relay]
    ) -> None:
        transport, relay = await self._loop.create_unix_connection(Relay, sock=end)
        host, pythons, command = Host(*request["host"]), request["pythons"], request["command"]
        opening = asyncio.create_task(self._connections.open(launch, host, pythons, command, relay))
        gone = asyncio.create_task(relay.is_gone.wait())
        waiting.append(relay)
        try:
            while not (opening.done() or gone.done()):
                relay.tell({})  # a heartbeat
                await asyncio.wait([opening, gone], timeout=1, return_when=asyncio.FIRST_COMPLETED)
            if opening.done():
                holder, pipe = opening.result()
                relay.answer({"holder": holder}, pipe)
                if pipe:
                    waiting.remove(relay)
                    await gone
                    pipe.close()
        except LaunchError as error:
            failure = {"kind": type(error).__name__, "temporary": error.temporary}
            relay.answer({"error": [error.message, error.hint], **failure}, None)
        finally:
            waiting[:] = [other for other in waiting if other is not relay]
            transport.close()
            gone.cancel()
            opening.cancel()
            await asyncio.wait([opening])

    async def _next_message(self, connection: socket.socket) -> tuple[Any, list[int]]:
        readable = asyncio.Event()
        self._loop.add_reader(connection, readable.set)
        try:
            await readable.wait()
        finally:
            self._loop.remove_reader(connection)
        return forking.receive(connection)

    async def _answer(self, connection: socket.socket, work: Awaitable[object]) -> None:
        task = asyncio.ensure_future(work)
        while not (await asyncio.wait([task], timeout=TICK_SECONDS))[0]:
            with contextlib.suppress(OSError):
                forking.send(connection, None)
        connection.settimeout(forking.PATIENCE)
        forking.send(connection, task.result())

    async def _describe(self) -> dict[str, Any]:
        pids = os.getpid(), self._runner
        memory = sum(read_sizes(f"/proc/{pid}/smaps_rollup").get("Pss", 0) for pid in pids)
        hosts = await self._connections.describe()
        return {"daemon": {"pid": os.getpid(), "memory": memory}, "hosts": hosts}

    def _retire_soon(self) -> None:
        if self._lifeline.fileno() >= 0:
            self._step_aside()
            self._tasks.start(self._retire())

    async def _retire(self) -> dict[str, Any]:
        """Stop keeping connections. The daemon stays only to relay data for running jobs."""
        self._step_aside()
        hosts = await self._connections.stop_keeping()
        return {"hosts": hosts, "jobs": len(self._connections.launches)}

    def _step_aside(self) -> None:
        self._patience = 0
        if self._lifeline.fileno() < 0:
            return
        if stamp(daemon_path("socket")) == self._socket:
            for name in ("socket", "run"):
                remove_tree(daemon_path(name))
            if not os.fstat(2).st_size:
                remove_tree(daemon_path("log"))
        for end in (self._listener, self._lifeline):
            self._loop.remove_reader(end)
            end.close()


def serve(listener: socket.socket, lifeline: socket.socket, runner: int, code: int) -> None:
    async def run() -> None:
        await Server(listener, lifeline, runner, code).run()

    asyncio.run(run())


def _close_all(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())
