"""Pipes through asyncssh, set up from ssh's own settings."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Sequence
from typing import Any

import asyncssh

from sshlaunch.errors import Unreachable
from sshlaunch.transport import reasons, sockets
from sshlaunch.transport.asyncssh.algorithms import allowed
from sshlaunch.transport.asyncssh.client import Client
from sshlaunch.transport.asyncssh.host_keys import HostKeyCheck
from sshlaunch.transport.asyncssh.jumps import JumpHost, Tunnel
from sshlaunch.transport.asyncssh.keyring import Keyring, agent_socket
from sshlaunch.transport.asyncssh.known_hosts import KnownHosts
from sshlaunch.transport.asyncssh.proxy import Proxy
from sshlaunch.transport.asyncssh.session import NOTHING_IMPLICIT, start_command
from sshlaunch.transport.limits import ConcurrencyLimit, login_limits
from sshlaunch.transport.openssh.askpass import Askpass
from sshlaunch.transport.pipe import CommandPipe
from sshlaunch.transport.settings import MayNeedOpenssh, NeedsOpenssh, Settings
from sshlaunch.transport.terminal import Terminal

Addresses = Sequence[sockets.Address]


class AsyncsshLogins:
    def __init__(self, terminal: Terminal, askpass: Askpass, host_keys: str | None) -> None:
        self._terminal = terminal
        self._askpass = askpass
        self._host_keys = host_keys
        self._keyring = Keyring()
        self._known_hosts = KnownHosts()
        self._jump_hosts: dict[object, JumpHost] = {}
        self._login_limits = login_limits()
        self._limit = ConcurrencyLimit(64, lease=1.0)

    async def connect(
        self, pipe: CommandPipe, route: Sequence[Settings], addresses: Addresses, command: str
    ) -> None:
        """`route` is the host, then its jump host, then that one's, and so on."""
        connection = await self._log_in(pipe, route, addresses)
        values = route[0].values
        await start_command(
            pipe,
            connection,
            command,
            env=dict(each.partition("=")[::2] for each in values.get("setenv", [])),
            send_env=[name for name in values.get("sendenv", []) if not name.startswith("-")],
        )

    async def close(self) -> None:
        for jump_host in self._jump_hosts.values():
            await jump_host.close()
        self._keyring.close()

    async def _log_in(
        self, pipe: CommandPipe, route: Sequence[Settings], addresses: Addresses = ()
    ) -> asyncssh.SSHClientConnection:
        settings = route[0]
        options = _options(settings)
        check = HostKeyCheck(self._known_hosts, settings, self._host_keys)
        tunnel = await self._tunnel(pipe, route[1:]) if route[1:] else None
        server = (settings.first_hop, settings.hostname) if tunnel else settings.first_hop
        limit = self._login_limits[server]
        while True:
            client = Client(pipe, settings, check, self._terminal)
            client.offers = await self._keyring.offers(settings, client.unlock)
            options.update(
                agent_forwarding=not check.changed and _agent_to_forward(settings),
                client_factory=lambda client=client: client,
                known_hosts=([], [], check.revoked()),  # so that every key is put to the client
                server_host_key_algs=check.order(allowed(settings, "hostkeyalgorithms")),
            )
            try:
                async with limit.slot(pipe.deadline), self._limit.slot(pipe.deadline):
                    connection = await self._handshake(pipe, settings, tunnel, addresses, options)
            except asyncssh.HostKeyNotVerifiable as error:
                await check.reconsider(pipe, self._terminal, error.reason)
                continue
            except asyncssh.PermissionDenied as error:
                raise (reasons.changed_host_key() if check.changed else client.refusal) from error
            except (asyncssh.Error, OSError, ValueError) as error:
                # sshd hangs up when no algorithm is common, often before asyncssh has seen that.
                hung_up = isinstance(error, asyncssh.ConnectionLost | ConnectionError)
                if hung_up and client.is_exchanging_keys:
                    raise MayNeedOpenssh("this host's algorithms") from error
                raise _explain(error) from error
            pipe.on_close(lambda: pipe.clean_up_later(connection.wait_closed()))  # noqa: B023
            pipe.on_close(connection.close)
            return connection

    async def _tunnel(self, pipe: CommandPipe, route: Sequence[Settings]) -> Tunnel:
        target = route[0].target
        if target not in self._jump_hosts:
            self._jump_hosts[target] = JumpHost(lambda own: self._log_in(own, route))
        try:
            return await self._jump_hosts[target].tunnel_for(pipe)
        except Unreachable as error:
            raise reasons.at(f"jump host {target.name}", error) from error

    async def _handshake(
        self,
        pipe: CommandPipe,
        settings: Settings,
        tunnel: Tunnel | None,
        addresses: Addresses,
        options: dict[str, Any],
    ) -> asyncssh.SSHClientConnection:
        if tunnel:
            try:
                return await asyncssh.connect(tunnel=tunnel.login.result(), **options)
            except asyncio.CancelledError:
                tunnel.suspect = True
                raise
        if command := settings.get("proxycommand"):
            with self._askpass.answering(pipe, settings) as asker:
                proxy = Proxy(command, asker)
                try:
                    return await _over(proxy.socket, options)
                except (asyncssh.ConnectionLost, OSError) as error:
                    raise proxy.failure() from error
                except asyncssh.HostKeyNotVerifiable:
                    proxy.close()  # another handshake may follow
                    raise
        if not addresses:
            addresses = await sockets.look_up(settings.hostname, settings.port, settings.family)
        patience = pipe.deadline.seconds / len(addresses)
        sock = await sockets.connect_to(addresses, settings.get("bindaddress"), patience)
        return await _over(sock, options)


async def _over(sock: socket.socket, options: dict[str, Any]) -> asyncssh.SSHClientConnection:
    try:
        return await asyncssh.connect(sock=sock, **options)
    except BaseException:
        sock.close()
        raise


def _options(settings: Settings) -> dict[str, Any]:
    methods = settings.get("preferredauthentications") or "publickey,keyboard-interactive,password"
    signatures = allowed(settings, "pubkeyacceptedalgorithms")
    compression = ["zlib@openssh.com"] if settings.enabled("compression") else []
    options = {
        **NOTHING_IMPLICIT,
        "host": settings.hostname,
        "port": settings.port,
        "username": settings.user,
        "host_key_alias": settings.get("hostkeyalias"),
        "client_keys": None,  # the client offers them one by one
        "preferred_auth": methods,
        "public_key_auth": settings.enabled("pubkeyauthentication", True),
        "password_auth": settings.enabled("passwordauthentication", True),
        "kbdint_auth": settings.enabled("kbdinteractiveauthentication", True),
        "kex_algs": allowed(settings, "kexalgorithms"),
        "encryption_algs": allowed(settings, "ciphers"),
        "mac_algs": allowed(settings, "macs"),
        "signature_algs": list(dict.fromkeys(map(_without_certificate, signatures))),
        "compression_algs": [*compression, "none"],
    }
    limits = (settings.get("rekeylimit") or "").split()
    for option, limit in zip(("rekey_bytes", "rekey_seconds"), limits, strict=False):
        if limit not in ("0", "default", "none"):
            options[option] = limit
    return options


def _without_certificate(algorithm: str) -> str:
    suffix = "@openssh.com" if algorithm.startswith("sk-") else ""
    return algorithm.replace("-cert-v01@openssh.com", suffix)


def _agent_to_forward(settings: Settings) -> str | None:
    if not settings.enabled("forwardagent"):
        return None
    usual = settings.values["forwardagent"][0].lower() in ("yes", "true")
    return agent_socket(settings, "identityagent" if usual else "forwardagent")


def _explain(error: Exception) -> Exception:
    if isinstance(error, OSError):
        return reasons.from_os_error(error)
    if isinstance(error, asyncssh.ConnectionLost):
        return reasons.hung_up()
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return NeedsOpenssh("this host's algorithms")
    text = reasons.last_line(str(error))
    if isinstance(error, asyncssh.ChannelOpenError) and error.code == 1:
        text = "administratively prohibited"
    return reasons.from_text(text) or Unreachable(text.lower(), reasons.TRY_SSH)
