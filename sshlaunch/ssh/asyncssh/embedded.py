"""SSH servers inside the launcher, for `--local`.

They listen on loopback only. The keys are made for one dialer and never leave its memory, so no
other program can log in.
"""

from __future__ import annotations

import asyncio
import contextlib
import socket
from dataclasses import dataclass

import asyncssh

from sshlaunch.spec.model import Host
from sshlaunch.ssh.asyncssh.session import NOTHING_IMPLICIT, connect_over, start_command
from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.child import Child
from sshlaunch.ssh.local import EXIT_PATIENCE, start_like_sshd
from sshlaunch.ssh.pipe import BaseDialer, CommandPipe
from sshlaunch.ssh.sockets import connect_to
from sshlaunch.tasks import TaskOwner, join
from sshlaunch.wire.errors import Unreachable

_LOOPBACK = "127.0.0.1"
_CIPHERS = ["aes128-gcm@openssh.com"]


class EmbeddedDialer(BaseDialer):
    """Starts a server for each distinct host, when that host is first opened."""

    def __init__(self) -> None:
        super().__init__()
        self._host_key = asyncssh.generate_private_key("ssh-ed25519")
        self._login_key = asyncssh.generate_private_key("ssh-ed25519")
        self._servers: dict[Host, asyncio.Task[asyncssh.SSHAcceptor]] = {}
        self._connections: set[asyncssh.SSHServerConnection] = set()

    async def _connect(self, pipe: CommandPipe, host: Host, command: str) -> None:
        if host not in self._servers:
            self._servers[host] = self._tasks.start(self._listen(), OSError)
        server = await join(self._servers[host])
        sock = await connect_to([(socket.AF_INET, (_LOOPBACK, server.get_port()))])
        options = {
            **NOTHING_IMPLICIT,
            "host": _LOOPBACK,
            "username": "sshlaunch",
            "client_keys": [self._login_key],
            "known_hosts": ([self._host_key.convert_to_public()], [], []),
            "encryption_algs": _CIPHERS,
        }
        try:
            connection = await connect_over(sock, options)
        except asyncssh.Error as error:
            raise Unreachable(f"the embedded server failed: {error.reason}") from error
        pipe.on_close(connection.close)
        await start_command(pipe, connection, command)

    async def _listen(self) -> asyncssh.SSHAcceptor:
        return await asyncssh.listen(
            sock=socket.create_server((_LOOPBACK, 0)),
            server_factory=lambda: _Server(self._login_key, self._connections, self._tasks),
            server_host_keys=[self._host_key],
            encryption_algs=_CIPHERS,
            encoding=None,
            allow_pty=False,
            agent_forwarding=False,
            config=None,
            gss_host=None,
            x509_trusted_certs=None,
            tcp_keepalive=False,
        )

    async def _release(self) -> None:
        for listening in self._servers.values():
            with contextlib.suppress(OSError):  # the open that needed this server has failed
                (await listening).close()
        self._servers.clear()
        for connection in list(self._connections):
            connection.abort()
            await connection.wait_closed()
        await self._tasks.wait()


@dataclass
class _Server(asyncssh.SSHServer):
    """One client's connection. asyncssh refuses all that is not allowed here."""

    _login_key: asyncssh.SSHKey
    _connections: set[asyncssh.SSHServerConnection]
    _tasks: TaskOwner

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._connection = conn
        self._connections.add(conn)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.discard(self._connection)

    def public_key_auth_supported(self) -> bool:
        return True

    def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        return key.public_data == self._login_key.public_data

    def session_requested(self) -> _Command:
        return _Command(self._tasks)


@dataclass
class _Command(asyncssh.SSHServerSession[bytes]):
    """Joins a channel to a process."""

    _tasks: TaskOwner
    _child: Child | None = None

    def connection_made(self, chan: asyncssh.SSHServerChannel[bytes]) -> None:
        self._channel = chan

    def exec_requested(self, command: str) -> bool:
        return True

    def session_started(self) -> None:
        command = self._channel.get_command() or ""
        try:
            self._child = start_like_sshd("/bin/sh", command, self, caller().env.get("PATH"))
        except OSError as error:
            self.got_stderr(f"{error}\n".encode())
            self.close()

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if self._child:
            self._child.write(data)

    def pause_writing(self) -> None:
        if self._child:
            self._child.pause_reading()

    def resume_writing(self) -> None:
        if self._child:
            self._child.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._child:
            self._child.close_pipes()
            self._tasks.start(self._child.reap(EXIT_PATIENCE))

    def got_stdout(self, data: bytes) -> None:
        if not self._channel.is_closing():
            self._channel.write(data)

    def got_stderr(self, data: bytes) -> None:
        if not self._channel.is_closing():
            self._channel.write_stderr(data)

    def close(self) -> None:
        self._channel.close()
