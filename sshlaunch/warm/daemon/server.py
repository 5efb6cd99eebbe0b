"""Serves the daemon's socket: launches ask for pipes, and `sshlaunch warm` lists or stops."""

from __future__ import annotations

import asyncio
import contextvars
import os
import signal
import socket
from collections.abc import Callable
from typing import Any

from sshlaunch.files.disk import remove_tree
from sshlaunch.files.proc import read_sizes
from sshlaunch.paths import daemon_path, daemon_socket
from sshlaunch.service import Server
from sshlaunch.spec.model import Host, SshOptions
from sshlaunch.ssh import caller
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.tasks import TaskOwner
from sshlaunch.warm import forking
from sshlaunch.warm.daemon.connections import Connections, Launch
from sshlaunch.wire import warm
from sshlaunch.wire.channel import LocalChannel
from sshlaunch.wire.errors import LaunchError

TICK_SECONDS = 1.0
FIRST_LAUNCH_TICKS = 30  # how long a new daemon waits for the launch that has started it


class Relay(asyncio.Protocol):
    """One pipe of a launch. It is also the Receiver of the session at the other end."""

    def __init__(self) -> None:
        self.is_gone = asyncio.Event()
        self._pipe: CommandPipe | None = None
        self._early: list[bytes] = []  # the session's output, until we know that it is used

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def connect_to(self, pipe: CommandPipe) -> None:
        self._pipe = pipe
        self.received(b"".join(self._early))
        self.pipe_closed("")

    def received(self, data: bytes) -> None:
        if self._pipe is None:
            self._early.append(data)
        elif not self._transport.is_closing():
            self._transport.write(data)

    def pipe_closed(self, stderr_tail: str) -> None:
        if self._pipe is None:  # that session was given up, and another may follow
            self._early = []
        elif self._pipe.ended.done():
            self._transport.close()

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


class ServedLaunch:
    """The daemon's end of one launch's link."""

    def __init__(
        self, link: LocalChannel, request: warm.BeginLaunch, connections: Connections
    ) -> None:
        self._connections = connections
        self._typed = caller.Caller(request.env, request.folder, request.pid, *request.fds)
        self._context = contextvars.copy_context()
        self._context.run(caller.current.set, self._typed)
        ssh, is_local = SshOptions(**request.ssh), request.is_local
        self._launch = self._context.run(Launch, self._typed, ssh, is_local, request.warm_for)
        self._launch.dialer.say = lambda notice: link.send(warm.Tell(notice=notice))
        self._opening = TaskOwner(logs=True)
        connections.add(self._launch)
        link.dispatcher.add(
            warm.OpenPipe.served_by(self._open_soon),
            warm.StopPrompting.heard_by(lambda _: self._stop_prompting()),
        )

    async def end(self) -> None:
        await self._opening.close()
        self._stop_prompting()
        self._typed.env = {}
        if self._launch in self._connections.launches:
            self._connections.remove(self._launch)

    def _stop_prompting(self) -> None:
        self._launch.dialer.stop_prompting()
        terminal, self._typed.terminal = self._typed.terminal, None
        if terminal is not None:
            os.close(terminal)

    def _open_soon(self, request: warm.OpenPipe, reply: Callable[[Any], object]) -> None:
        def unless_it_has_replied(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and task.exception():  # the launch can still log in by itself
                reply({"warm_server": None, "is_relayed": False})

        opening = self._context.run(self._opening.start, self._open(request, reply))
        opening.add_done_callback(unless_it_has_replied)

    async def _open(
        self, request: warm.OpenPipe, reply: Callable[[warm.Opened | Exception], object]
    ) -> None:
        loop, end = asyncio.get_running_loop(), socket.socket(fileno=request.fds[0])
        transport, relay = await loop.create_unix_connection(Relay, sock=end)
        wanted = Host(*request.host), request.pythons, request.command
        opening = asyncio.create_task(self._connections.open(self._launch, *wanted, relay))
        gone = asyncio.create_task(relay.is_gone.wait())
        try:
            await asyncio.wait([opening, gone], return_when=asyncio.FIRST_COMPLETED)
            warm_server, pipe = opening.result() if opening.done() else (None, None)
            if pipe:
                relay.connect_to(pipe)
            reply({"warm_server": warm_server, "is_relayed": pipe is not None})
            if pipe:
                await gone
                pipe.close()
        except LaunchError as error:
            reply(error)
        finally:
            transport.close()
            gone.cancel()
            opening.cancel()
            await asyncio.wait([opening])


class Daemon:
    def __init__(self, lock: int, lifeline: socket.socket, runner: int, stamp: int) -> None:
        self._lock = lock
        self._runner = runner  # the process that runs typed commands
        self._lifeline = lifeline  # a socket to the runner
        self._stamp = stamp
        self._loop = asyncio.get_running_loop()
        self._tasks = TaskOwner(logs=True)
        self._connections = Connections(self._tasks)
        self._patience = FIRST_LAUNCH_TICKS
        self._server = Server(lambda: daemon_socket("socket"), self._welcome)

    async def run(self, first_link: socket.socket) -> None:
        self._loop.add_reader(self._lifeline, self._retire_soon)
        self._loop.add_signal_handler(signal.SIGTERM, self._retire_soon)
        async with self._server.serving():
            self._server.adopt(first_link)
            while self._patience > 0 or not self._connections.is_idle:
                await asyncio.sleep(TICK_SECONDS if self._connections.is_keeping else 0.05)
                self._patience -= 1
                self._connections.tidy()
            self._step_aside()
            await self._tasks.wait()

    def _welcome(self, link: LocalChannel) -> None:
        link.dispatcher.add(
            warm.BeginLaunch.answered_by(lambda request: self._begin_launch(link, request)),
            warm.ListKept.served_by(self._server.in_task(self._describe)),
            warm.Retire.served_by(self._server.in_task(lambda _: self._retire())),
        )

    def _begin_launch(self, link: LocalChannel, request: warm.BeginLaunch) -> warm.Welcome:
        self._patience = 0
        is_alike = request.surroundings == forking.surroundings("self")
        is_alike &= os.getpriority(os.PRIO_PROCESS, request.pid) >= os.nice(0)
        if request.stamp != self._stamp or not is_alike:
            self._retire_soon()
            for fd in request.fds:
                os.close(fd)
            why = "another installation or version of sshlaunch"
            why = why if is_alike else "a command with other groups, namespaces or priority"
            return {"refusal": f"the warm daemon was started by {why}"}
        launch = ServedLaunch(link, request, self._connections)

        async def end() -> None:
            await launch.end()
            link.close()

        link.dispatcher.add(warm.EndLaunch.heard_by(lambda _: self._tasks.start(end())))
        link.on_close = lambda: self._tasks.start(launch.end())
        return {"refusal": None}

    async def _describe(self, _: warm.ListKept) -> warm.Kept:
        pids = os.getpid(), self._runner
        memory = sum(read_sizes(f"/proc/{pid}/smaps_rollup").get("Pss", 0) for pid in pids)
        hosts = await self._connections.describe()
        return {"daemon": {"pid": os.getpid(), "memory": memory}, "hosts": hosts}

    def _retire_soon(self) -> None:
        if self._lifeline.fileno() >= 0:
            self._step_aside()
            self._tasks.start(self._retire())

    async def _retire(self) -> warm.Retired:
        """Stop keeping connections. The daemon stays only to relay data for running jobs."""
        self._step_aside()
        hosts = await self._connections.stop_keeping()
        return {"hosts": hosts, "jobs": len(self._connections.launches)}

    def _step_aside(self) -> None:
        """Make way for a new daemon."""
        self._patience = 0
        if self._lifeline.fileno() < 0:
            return
        self._server.stop_listening()
        self._loop.remove_reader(self._lifeline)
        self._lifeline.close()
        remove_tree(daemon_socket("run"))
        if not os.fstat(2).st_size:
            remove_tree(daemon_path("log"))
        os.close(self._lock)


async def serve(
    lock: int, first_link: socket.socket, lifeline: socket.socket, runner: int, stamp: int
) -> None:
    await Daemon(lock, lifeline, runner, stamp).run(first_link)
