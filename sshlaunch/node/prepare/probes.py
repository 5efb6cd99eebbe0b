"""Real TCP connections between nodes, to learn which addresses work before torch has to.

A listener answers with a nonce that the prober knows only from the coordinator. So a bridge that
has the same address on every node fails the probe: the prober would receive its own nonce.
"""

from __future__ import annotations

import errno
import os
import socket
import sys
import time

from ...wire.errors import Refused
from ...wire.prepare import Probe, Probed
from ..loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ...wire.link import Reply

# Below the kernel's ephemeral range, so that no outgoing connection takes it before torch does.
MASTER_PORTS = range(20000, 29400)
NEIGHBOUR_SECONDS = 2.5  # enough to send a SYN twice


def family_of(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def listen_on(port: int, loopback_only: bool) -> socket.socket:
    if loopback_only:
        return socket.create_server(("127.0.0.1", port), backlog=1024)
    if socket.has_dualstack_ipv6():
        family = socket.AF_INET6
        return socket.create_server(("::", port), family=family, backlog=1024, dualstack_ipv6=True)
    return socket.create_server(("", port), backlog=1024)


def start_connecting(address: str, port: int) -> socket.socket:
    connection = socket.socket(family_of(address))
    try:
        connection.setblocking(False)
        code = connection.connect_ex((address, port))
        if code not in (0, errno.EINPROGRESS):
            raise OSError(code, os.strerror(code))
    except OSError:
        connection.close()
        raise
    return connection


def try_neighbours(
    neighbours: list[tuple[int, str, int]], found: list[tuple[int, bool]]
) -> Iterator[float]:
    """Add to `found` whether each node answers. A refused connection counts as an answer."""
    dialled = [(node, (ip, port), socket.socket(family_of(ip))) for node, ip, port in neighbours]
    deadline = time.monotonic() + NEIGHBOUR_SECONDS
    while dialled:
        for entry in list(dialled):
            node, address, connection = entry
            connection.setblocking(False)
            code = connection.connect_ex(address)
            if code not in (errno.EINPROGRESS, errno.EALREADY) or time.monotonic() > deadline:
                found.append((node, code in (0, errno.EISCONN, errno.ECONNREFUSED)))
                connection.close()
                dialled.remove(entry)
        yield 0.01


class Prober:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._nonce = os.urandom(12).hex()
        self._loopback_only = False
        self._listeners: list[socket.socket] = []
        self._port_claim: socket.socket | None = None

    def listen(self, loopback_only: bool) -> tuple[int, str]:
        """Listen on a port that the kernel picks, as gloo and NCCL do. Return port and nonce."""
        self._loopback_only = loopback_only
        return self._listen_on(0), self._nonce

    def hold_master_port(self, wanted: int | None) -> int:
        draws = (int.from_bytes(os.urandom(4), "big") % len(MASTER_PORTS) for _ in range(200))
        for port in [wanted] if wanted else (MASTER_PORTS[draw] for draw in draws):
            try:
                self._claim(port)
                return self._listen_on(port)
            except OSError as error:
                problem = "is taken" if error.errno == errno.EADDRINUSE else f"fails: {error}"
        raise Refused(f"port {port} {problem}", "leave out --master-port, and a free one is chosen")

    def close(self, is_master: bool) -> None:
        if self._port_claim and not is_master:
            self._port_claim.close()
        for listener in self._listeners:
            self._loop.on_readable(listener.fileno(), None)
            listener.close()
        self._listeners = []

    def probe(self, request: Probe, reply: Reply[Probed]) -> None:
        _Round(self._loop, request, reply)

    def _claim(self, port: int) -> None:
        """Keep other jobs of ours off the port in the seconds before torch binds it."""
        if sys.platform == "linux":
            self._port_claim = socket.socket(socket.AF_UNIX)
            self._port_claim.bind(f"\0sshlaunch-port-{port}")

    def _listen_on(self, port: int) -> int:
        listener = listen_on(port, self._loopback_only)
        listener.setblocking(False)
        self._listeners.append(listener)
        self._loop.on_readable(listener.fileno(), lambda: self._answer(listener))
        return int(listener.getsockname()[1])

    def _answer(self, listener: socket.socket) -> None:
        try:
            with listener.accept()[0] as connection:
                reached = connection.getsockname()[0].replace("::ffff:", "")
                connection.send(f"{self._nonce} {reached}".encode())
        except OSError:
            return


class _Round:
    """Connects to all targets at once. After one success, the rest get about `linger` seconds."""

    def __init__(self, loop: Loop, request: Probe, reply: Reply[Probed]) -> None:
        self._loop = loop
        self._request = request
        self._reply: Reply[Probed] | None = reply
        self._results = [{"problem": "no answer"} for _ in request.targets]
        self._open: dict[int, socket.socket] = {}
        self._started = time.monotonic()
        for number, target in enumerate(request.targets):
            self._dial(number, *target)
        loop.later(request.timeout if self._open else 0, self._finish)

    def _dial(self, number: int, address: str, port: int, nonce: str) -> None:
        try:
            connection = self._open[number] = start_connecting(address, port)
        except OSError as error:
            self._results[number] = {"problem": str(error.strerror).lower()}
            return
        self._loop.on_readable(connection.fileno(), lambda: self._hear(number, nonce))

    def _hear(self, number: int, nonce: str) -> None:
        connection = self._open.pop(number)
        self._loop.on_readable(connection.fileno(), None)
        with connection:
            try:
                heard, _, reached = connection.recv(256).decode(errors="replace").partition(" ")
            except OSError as error:
                # After a firewall's ICMP rejection, recv may report only EAGAIN.
                code = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or error.errno
                self._results[number] = {"problem": os.strerror(code or errno.EIO).lower()}
            else:
                self._results[number] = (
                    {"source": connection.getsockname()[0], "reached": reached}
                    if heard == nonce
                    else {"problem": "another machine answers there"}
                )
        if not self._open:
            self._finish()
        elif "source" in self._results[number] and self._request.linger:
            took = time.monotonic() - self._started
            self._loop.later(self._request.linger + took, self._finish)

    def _finish(self) -> None:
        for connection in self._open.values():
            self._loop.on_readable(connection.fileno(), None)
            connection.close()
        self._open = {}
        reply, self._reply = self._reply, None
        if reply:
            reply({"results": self._results})
