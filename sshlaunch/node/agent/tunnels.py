"""The node's side of --forward: TCP connections to its own ports, which outlive a broken link."""

from __future__ import annotations

import _thread
import socket
import time

from ...files.proc import machine_id
from ...files.tcp import listening_on
from ...wire import ABANDONED_SECONDS, BLOCK, Refusal
from ..loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ...wire.messages import Reply
    from ...wire.tunnels import Forward, Forwarded

CONNECT_SECONDS = 10.0


class _Tunnel:
    """One forwarded connection. Its steps block, so each step runs in a thread."""

    def __init__(self) -> None:
        self.heard: Callable[[], float] = time.monotonic  # when its client last sent a message
        self._socket: socket.socket | None = None
        self._locks = {step: _thread.allocate_lock() for step in ("open", "read", "write")}
        self._latest: dict[str, tuple[int, bytes]] = {}  # each step's last number and answer

    def take(self, request: Forward) -> Forwarded:
        step, number = request["step"], request["number"]
        with self._locks[step]:
            if step not in self._latest or self._latest[step][0] < number:
                try:
                    self._latest[step] = number, self._carry_out(request)
                except OSError as error:
                    raise Refusal(error.strerror or "no answer") from None
            return {"data": self._latest[step][1]}

    def close(self) -> None:
        if self._socket:
            try:
                self._socket.shutdown(socket.SHUT_RDWR)  # wakes the threads, which then release it
            except OSError:
                return

    def _carry_out(self, request: Forward) -> bytes:
        if self._socket is None:
            self._socket = _connect(request["number"])
        elif request["step"] == "read":
            return self._socket.recv(BLOCK)
        elif request["data"]:
            self._socket.sendall(request["data"])
        else:
            self._socket.shutdown(socket.SHUT_WR)
        return b""


class Tunnels:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._open: dict[str, _Tunnel] = {}
        loop.drive(self._close_the_abandoned())

    def serve(self, request: Forward, reply: Reply[Forwarded], heard: Callable[[], float]) -> None:
        step, name = request["step"], request["tunnel"]
        if step == "identify":
            reply({"data": machine_id().encode()})
        elif step == "close":
            self._open.pop(name, _Tunnel()).close()
            reply({"data": b""})
        elif step == "open" or name in self._open:
            tunnel = self._open.setdefault(name, _Tunnel())
            tunnel.heard = heard
            self._loop.in_thread(lambda: tunnel.take(request), reply)
        else:
            raise Refusal("that connection has been closed")

    def _close_the_abandoned(self) -> Iterator[float]:
        while True:
            yield ABANDONED_SECONDS / 4
            for name, tunnel in list(self._open.items()):
                if time.monotonic() - tunnel.heard() > ABANDONED_SECONDS:
                    self._open.pop(name).close()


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
