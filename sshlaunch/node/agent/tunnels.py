"""The node's side of --forward: TCP connections to its own ports, which outlive a broken link."""

from __future__ import annotations

import _thread
import socket
import time

from ...files.proc import machine_id
from ...files.tcp import listening_on
from ...wire.errors import Refused
from ...wire.forward import ABANDONED_SECONDS, BLOCK, CloseTunnel, Forward, Forwarded, Identify
from ..loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ...wire.link import Link, Reply, Route

CONNECT_SECONDS = 10.0


class _Tunnel:
    """One forwarded connection. Its steps block, so each step runs in a thread."""

    def __init__(self, link: Link) -> None:
        self.link = link  # the one that has used it last
        self._socket: socket.socket | None = None
        self._locks = {step: _thread.allocate_lock() for step in ("open", "read", "write")}
        self._latest: dict[str, tuple[int, bytes]] = {}  # each step's last number and answer

    def take(self, request: Forward) -> Forwarded:
        step, number = request.step, request.number
        with self._locks[step]:
            if step not in self._latest or self._latest[step][0] < number:
                try:
                    self._latest[step] = number, self._carry_out(request)
                except OSError as error:
                    raise Refused(error.strerror or "no answer") from None
            return {"data": self._latest[step][1]}

    def close(self) -> None:
        if self._socket:
            try:
                self._socket.shutdown(socket.SHUT_RDWR)  # wakes the threads, which then release it
            except OSError:
                return

    def _carry_out(self, request: Forward) -> bytes:
        if self._socket is None:
            self._socket = _connect(request.number)
        elif request.step == "read":
            return self._socket.recv(BLOCK)
        elif request.data:
            self._socket.sendall(request.data)
        else:
            self._socket.shutdown(socket.SHUT_WR)
        return b""


_open: dict[str, _Tunnel] = {}


def routes(loop: Loop, link: Link) -> list[Route]:
    def forward(request: Forward, reply: Reply[Forwarded]) -> None:
        if request.step == "open" and request.tunnel not in _open:
            _open[request.tunnel] = _Tunnel(link)
            loop.drive(_close_if_abandoned(request.tunnel))
        if request.tunnel not in _open:
            raise Refused("that connection has been closed")
        tunnel = _open[request.tunnel]
        tunnel.link = link
        loop.in_thread(lambda: tunnel.take(request), reply)

    return [
        Identify.answered_by(lambda _: {"machine": machine_id()}),
        Forward.served_by(forward),
        CloseTunnel.heard_by(lambda request: _close(request.tunnel)),
    ]


def _close(name: str) -> None:
    if name in _open:
        _open.pop(name).close()


def _close_if_abandoned(name: str) -> Iterator[float]:
    while name in _open and time.monotonic() - _open[name].link.heard < ABANDONED_SECONDS:
        yield ABANDONED_SECONDS / 4
    _close(name)


def _connect(port: int) -> socket.socket:
    """Reach the server at whichever of this node's addresses it listens on, loopback first."""
    loopback = {"0.0.0.0": "127.0.0.1", "::": "::1"}
    addresses = [loopback.get(one, one) for one in listening_on(port)]
    address = min(addresses, key=lambda one: one not in loopback.values(), default="127.0.0.1")
    try:
        connection = socket.create_connection((address, port), CONNECT_SECONDS)
    except OSError:  # a node with IPv6 turned off may still listen on ::
        connection = socket.create_connection(("127.0.0.1", port), CONNECT_SECONDS)
    connection.settimeout(None)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
