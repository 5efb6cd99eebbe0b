"""One command on an asyncssh connection, wired to a pipe."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import sys
from typing import Any

import asyncssh

from sshlaunch.ssh import reasons
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.wire.errors import Unreachable

# OpenSSH's own window. With a larger one, sshd spends ten times the CPU on resizing its buffers.
_WINDOW_BYTES = 2 << 20
_PACKET_BYTES = 64 << 10

# Turns off everything that asyncssh would otherwise look up by itself for each connection.
NOTHING_IMPLICIT: dict[str, Any] = {
    "config": None,
    "agent_path": None,
    "gss_host": None,
    "x509_trusted_certs": None,
    "x509_trusted_cert_paths": [],
    "host_based_auth": False,
    "login_timeout": 0,
    "tcp_keepalive": False,
}


class _Session(asyncssh.SSHClientSession[bytes]):
    def __init__(self, pipe: CommandPipe) -> None:
        self._pipe = pipe
        self._started = self._over = False

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if datatype is None:
            self._pipe.got_stdout(data)
        else:
            self._pipe.got_stderr(data)

    def eof_received(self) -> bool:
        self.connection_lost(None)
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self._over = True
        if self._started:
            self._pipe.close()

    def start(self) -> None:
        """Allow the pipe to close. Closing earlier would fail the request for the command."""
        self._started = True
        if self._over:
            self._pipe.close()


def _acknowledge_at_once(connection: asyncssh.SSHClientConnection) -> None:
    """sshd uses Nagle's algorithm until a command runs, so a delayed ACK costs the login 40 ms."""
    sock = connection.get_extra_info("socket")
    if sock and sys.platform == "linux":
        with contextlib.suppress(OSError):  # a ProxyCommand's socket is not TCP
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)


def _send_no_empty_packets(connection: Any) -> None:
    """asyncssh sends an empty packet before each packet, to protect CBC ciphers. ssh does not."""
    if "cbc" not in connection.get_extra_info("send_cipher", "cbc"):
        send = connection.send_packet

        def send_packet(kind: int, *fields: bytes, **options: Any) -> None:
            if kind != asyncssh.constants.MSG_IGNORE:
                send(kind, *fields, **options)

        connection.send_packet = send_packet


async def connect_over(
    sock: socket.socket, options: dict[str, Any]
) -> asyncssh.SSHClientConnection:
    try:
        connection = await asyncssh.connect(sock=sock, **options)
    except BaseException:
        sock.close()
        raise
    _send_no_empty_packets(connection)
    return connection


async def start_command(
    pipe: CommandPipe, connection: asyncssh.SSHClientConnection, command: str, **options: Any
) -> None:
    session = _Session(pipe)
    # This must run after our request is sent, because sending turns delayed ACKs on again.
    asyncio.get_running_loop().call_soon(_acknowledge_at_once, connection)
    try:
        channel, _ = await connection.create_session(
            lambda: session,
            command,
            request_pty=False,
            encoding=None,
            window=_WINDOW_BYTES,
            max_pktsize=_PACKET_BYTES,
            **options,
        )
    except asyncssh.Error as error:
        message = f"it would not run a command: {reasons.last_line(error.reason)}"
        raise Unreachable(message, "see whether `ssh HOST true` works from here") from error

    def send(data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError):
            channel.write(data)

    pipe.send = send
    pipe.hold = lambda held: (channel.pause_reading if held else channel.resume_reading)()
    pipe.on_close(channel.abort)
    session.start()
