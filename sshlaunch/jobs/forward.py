"""--forward: ports on the launcher's loopback that lead to ports of a job's first node."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import functools
import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Literal, Protocol

from sshlaunch.coordinator.lifecycle.run import NO_OUTPUT
from sshlaunch.files.proc import machine_id
from sshlaunch.files.tcp import owner_of
from sshlaunch.hosts.dialers import plain_dialer
from sshlaunch.hosts.node import Context, Node, nodes_of
from sshlaunch.jobs.record import Stored
from sshlaunch.notice import Notice, Say
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.model import JobSpec
from sshlaunch.tasks import TaskOwner, in_thread
from sshlaunch.wire.errors import InputError, LaunchError, Refused, Unreachable
from sshlaunch.wire.forward import ABANDONED_SECONDS, BLOCK, CloseTunnel, Forward, Identify

RETRY_SECONDS = 0.2
MOST_CONNECTIONS = 64  # further ones wait in the listener's backlog


class Ports:
    """Takes the local ports at once, so that one that is in use is refused before any start."""

    def __init__(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._listeners: dict[tuple[int, int], list[socket.socket]] = {}
        self._node: Node | None = None
        self._say: Say = lambda notice: None
        self._tasks = TaskOwner()
        self._room = asyncio.Semaphore(MOST_CONNECTIONS)
        self._unanswered: set[int] = set()
        with contextlib.ExitStack() as taken:
            for local, remote in pairs:
                self._listeners[local, remote] = _listen(local, remote, taken)
            self._taken = taken.pop_all()

    def lead_to(self, node: Node, machine: str, say: Say) -> None:
        """Call it again for each new attempt. `machine` is the id of the node's network stack."""
        is_first, self._node, self._say = self._node is None, node, say
        for (local, remote), listeners in self._listeners.items() if is_first else ():
            if local == remote and machine == machine_id():  # the job itself needs this port
                for listener in listeners:
                    listener.close()
                text = f"{node.name} is this machine, so its port {remote} is at localhost:{local}"
            else:
                for listener in listeners:
                    self._tasks.start(self._accept(listener, remote))
                text = f"localhost:{local} leads to port {remote} on {node.name}"
            say(Notice("info", text))

    async def close(self) -> None:
        with self._taken:
            await self._tasks.close()

    async def _accept(self, listener: socket.socket, port: int) -> None:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError:  # the client has given up, or we are out of descriptors
                await asyncio.sleep(RETRY_SECONDS)
                continue
            if not await in_thread(functools.partial(_is_ours, client)):
                client.close()
                continue
            await self._room.acquire()
            self._tasks.start(self._relay(client, port))

    async def _relay(self, client: socket.socket, port: int) -> None:
        assert self._node is not None
        tunnel = _Tunnel(self._node, client)
        try:
            await tunnel.ask("open", port)
            self._unanswered.discard(port)
            await tunnel.carry()
        except Refused as error:
            if port not in self._unanswered:
                self._unanswered.add(port)
                text = f"--forward: port {port} on {self._node.name}: {error.message}"
                self._say(Notice("info", text))
        except Unreachable:
            return  # the coordinator reports the lost connection
        finally:
            client.close()
            self._room.release()
            tunnel.close()


class _Tunnel:
    def __init__(self, node: Node, client: socket.socket) -> None:
        self._node = node
        self._client = client
        self._name = os.urandom(8).hex()

    async def carry(self) -> None:
        """Relay data until both directions have ended, or one has failed."""
        self._client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        directions = [asyncio.create_task(self._send()), asyncio.create_task(self._receive())]
        try:
            with contextlib.suppress(OSError, LaunchError):
                await asyncio.gather(*directions)
        finally:
            for direction in directions:
                direction.cancel()
            await asyncio.gather(*directions, return_exceptions=True)

    async def ask(
        self, step: Literal["open", "read", "write"], number: int, data: bytes = b""
    ) -> bytes:
        """Send a request. If the link drops, retry while the node keeps the tunnel open."""
        lost = None
        while True:
            try:
                request = Forward(step=step, tunnel=self._name, number=number, data=data)
                return (await self._node.agent.call(request))["data"]
            except Unreachable:
                lost = lost or time.monotonic()
            while not self._node.reachable:
                is_over = self._node.gone or self._node.drained
                if is_over or time.monotonic() - lost > ABANDONED_SECONDS:
                    raise Unreachable("the link is down")
                await asyncio.sleep(RETRY_SECONDS)
            lost = None

    def close(self) -> None:
        self._node.order(CloseTunnel(tunnel=self._name))

    async def _send(self) -> None:
        for number in itertools.count():
            data = await asyncio.get_running_loop().sock_recv(self._client, BLOCK)
            await self.ask("write", number, data)
            if not data:
                return

    async def _receive(self) -> None:
        for number in itertools.count():
            if not (data := await self.ask("read", number)):
                self._client.shutdown(socket.SHUT_WR)
                return
            await asyncio.get_running_loop().sock_sendall(self._client, data)


class Recorded(Protocol):
    async def load(self) -> Stored: ...

    def read_spec(self, manifest: Manifest) -> JobSpec: ...


async def follow_first_node(ports: Ports, job: Recorded, say: Say) -> None:
    """For `attach`: keep a link of our own to the first node of whichever attempt runs."""
    spec = job.read_spec((await job.load()).manifest)
    context = Context(spec, plain_dialer(spec))
    context.dialer.say = say
    node, links = None, TaskOwner()
    try:
        while True:
            stored = await job.load()
            plan = stored.manifest.plan if stored.state == "running" else None
            if plan and (node is None or node.folder != plan.nodes[0].folder):
                await links.close()
                if node:
                    await node.leave()
                node = nodes_of(context, plan, [NO_OUTPUT] * len(plan.nodes))[0]
                links.start(node.stay_connected())
                links.start(_lead_once_linked(ports, node, context, say))
            await asyncio.sleep(2 * RETRY_SECONDS)
            links.check()
    finally:
        links.cancel()
        await ports.close()
        await context.dialer.close()


async def _lead_once_linked(ports: Ports, node: Node, context: Context, say: Say) -> None:
    has_warned = False
    while not node.gone:
        try:
            ports.lead_to(node, (await node.agent.call(Identify()))["machine"], say)
            context.dialer.stop_prompting()
            return
        except LaunchError:
            if node.problem and not has_warned:
                has_warned = True
                text = f"--forward cannot reach {node.name}: {node.problem.message}"
                say(Notice("warning", text, node.problem.hint))
        await asyncio.sleep(RETRY_SECONDS / 4)


def _is_ours(client: socket.socket) -> bool:
    """Whether the connection comes from our own user, or from root. Loopback is open to all."""
    try:
        theirs, ours = client.getpeername()[:2], client.getsockname()[:2]
        if sys.platform == "linux":
            return owner_of(theirs, ours) in (os.getuid(), 0)
        argv = ["lsof", "-nPa", "-Fn", f"-u{os.getuid()}", f"-iTCP:{theirs[1]}"]
        listed = subprocess.run(argv, capture_output=True, text=True).stdout
    except OSError:
        return False
    ends = "n{}:{}->{}:{}".format(*theirs, *ours)
    return ends in listed.replace("[", "").replace("]", "").split()


def _listen(local: int, remote: int, taken: contextlib.ExitStack) -> list[socket.socket]:
    """Listen on IPv4, and on IPv6 if available, since `localhost` may mean either address."""
    listeners = []
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        try:
            listener = taken.enter_context(socket.create_server((address, local), family=family))
        except OSError as error:
            is_taken = error.errno == errno.EADDRINUSE
            if is_taken or family == socket.AF_INET:
                why = "is taken" if is_taken else f"cannot be used: {os.strerror(error.errno or 0)}"
                other = local + 1 if 1024 <= local < 65535 else 8000
                hint = f"name another local port, as in --forward {other}:{remote}"
                raise InputError(f"--forward: port {local} on this machine {why}", hint) from None
        else:
            listener.setblocking(False)
            listeners.append(listener)
    return listeners
