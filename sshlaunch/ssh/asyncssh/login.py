"""Pipes through asyncssh, set up from ssh's own settings."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence
from typing import Any

import asyncssh

from sshlaunch.ssh import reasons, sockets
from sshlaunch.ssh.asyncssh.algorithms import allowed
from sshlaunch.ssh.asyncssh.client import Client
from sshlaunch.ssh.asyncssh.host_keys import HostKeyCheck, KnownHosts
from sshlaunch.ssh.asyncssh.jumps import JumpHost, Tunnel
from sshlaunch.ssh.asyncssh.keyring import Keyring, agent_socket
from sshlaunch.ssh.asyncssh.session import NOTHING_IMPLICIT, connect_over, start_command
from sshlaunch.ssh.banners import Banner, Banners
from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.child import Child, Collector
from sshlaunch.ssh.config_files import matches
from sshlaunch.ssh.limits import ConcurrencyLimit, login_limits
from sshlaunch.ssh.openssh.askpass import Askpass
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.reasons import MayNeedOpenssh, NeedsOpenssh
from sshlaunch.ssh.settings import Settings
from sshlaunch.ssh.terminal import Terminal
from sshlaunch.wire.errors import Unreachable

Addresses = Sequence[sockets.Address]


class _ProxyOutput(Collector):
    """A ProxyCommand that waits for the user says so on its stderr."""

    def __init__(self, banner: Banner) -> None:
        self._banner = banner

    def got_stderr(self, data: bytes) -> None:
        super().got_stderr(data)
        self._banner.add_stderr(data)


class AsyncsshLogins:
    def __init__(
        self,
        terminal: Terminal,
        askpass: Askpass,
        banners: Banners,
        host_keys: str | None,
        has_ssh: bool,
    ) -> None:
        """With `has_ssh`, a host whose key is not plainly known is left to the system's ssh."""
        self._has_ssh = has_ssh
        self._banners = banners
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
        """`route` is the host, then its jump host, then the jump host's own, and so on."""
        for hop in route if self._has_ssh else ():
            if not HostKeyCheck(self._known_hosts, hop, self._host_keys).has_plain_key:
                raise NeedsOpenssh("this host's key")
        connection = await self._log_in(pipe, route, addresses)
        values = route[0].values
        wanted = [name for name in values.get("sendenv", []) if not name.startswith("-")]

        async def start(on: CommandPipe, command: str) -> None:
            env = {name: value for name, value in caller().env.items() if matches(name, wanted)}
            env.update(each.partition("=")[::2] for each in values.get("setenv", []))
            encoded = {os.fsencode(name): os.fsencode(value) for name, value in env.items()}
            await start_command(on, connection, command, env=encoded)

        await start(pipe, command)
        pipe.start_beside = start

    async def close(self) -> None:
        for jump_host in self._jump_hosts.values():
            await jump_host.close()
        await self._keyring.close()

    async def _log_in(
        self, pipe: CommandPipe, route: Sequence[Settings], addresses: Addresses = ()
    ) -> asyncssh.SSHClientConnection:
        settings = route[0]
        options = _options(settings)
        check = HostKeyCheck(self._known_hosts, settings, self._host_keys)
        tunnel = await self._tunnel(pipe, route[1:]) if route[1:] else None
        server = (settings.first_hop, settings.hostname) if tunnel else settings.first_hop
        limit = self._login_limits[server]

        async def attempt() -> asyncssh.SSHClientConnection | None:
            """Log in once. Return None if the host key check needs another handshake."""
            with self._banners.watching(pipe, settings.target.name) as banner:
                return await handshake(Client(pipe, settings, check, self._terminal, banner))

        async def handshake(client: Client) -> asyncssh.SSHClientConnection | None:
            client.offers = await self._keyring.offers(settings, client.unlock)
            options.update(
                agent_forwarding=not check.changed and _agent_to_forward(settings),
                client_factory=lambda: client,
                known_hosts=([], [], check.revoked()),  # so that the client judges every key
                server_host_key_algs=check.order(allowed(settings, "hostkeyalgorithms")),
            )
            try:
                async with limit.slot(pipe.deadline), self._limit.slot(pipe.deadline):
                    if tunnel:
                        return await tunnel.connect(options)
                    if settings.get("proxycommand"):
                        return await self._through_proxy(pipe, settings, client, options)
                    return await _directly(settings, addresses, pipe.deadline.seconds, options)
            except asyncssh.HostKeyNotVerifiable as error:
                if self._has_ssh:
                    raise NeedsOpenssh("this host's key") from error
                await check.reconsider(pipe, self._terminal, error.reason)
                return None
            except asyncssh.PermissionDenied as error:
                raise (reasons.changed_host_key() if check.changed else client.refusal) from error
            except (asyncssh.ConnectionLost, ConnectionResetError, BrokenPipeError) as error:
                if not client.server_version and (not tunnel or tunnel.alive):
                    raise reasons.TurnedAway from error
                # sshd disconnects if it shares no algorithm with us, often before asyncssh notices.
                if client.server_version and not client.saw_host_key:
                    raise MayNeedOpenssh("this host's algorithms") from error
                raise reasons.hung_up() from error
            except (asyncssh.Error, OSError, ValueError) as error:
                raise _explain(error) from error

        while not (connection := await pipe.retry_while_turned_away(attempt)):
            pass
        pipe.on_close(lambda: pipe.tasks.start(connection.wait_closed()))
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

    async def _through_proxy(
        self, pipe: CommandPipe, settings: Settings, client: Client, options: dict[str, Any]
    ) -> asyncssh.SSHClientConnection:
        """Run the ProxyCommand in the user's shell. It is often ssh, so it may ask questions."""
        command = settings.expand(settings.values["proxycommand"][0])
        argv = [caller().env.get("SHELL") or "/bin/sh", "-c", f"exec {command}"]
        with self._askpass.answering(pipe, settings) as asker:
            output, (ours, theirs) = _ProxyOutput(client.banner), socket.socketpair()
            try:
                with theirs:
                    proxy = Child(argv, output, asker.env, over=theirs)
            except OSError:
                ours.close()
                raise
            asker.refusal.add_done_callback(lambda _: proxy.kill(group=True))
            pipe.on_close(lambda: proxy.end(pipe))
            try:
                return await connect_over(ours, options)
            except (asyncssh.ConnectionLost, OSError) as error:
                proxy.read_stderr()
                proxy.end(pipe)
                if not client.server_version:
                    asker.raise_if_proxy_was_turned_away(output.stderr, client.saw_busy_notice)
                raise reasons.at("ProxyCommand", asker.explain(output.stderr)) from error
            except asyncssh.HostKeyNotVerifiable:
                proxy.end(pipe)  # another handshake may follow
                raise


async def _directly(
    settings: Settings, addresses: Addresses, timeout: float, options: dict[str, Any]
) -> asyncssh.SSHClientConnection:
    if not addresses:
        addresses = await sockets.look_up(settings.hostname, settings.port, settings.family)
    source = settings.get("bindaddress")
    sock = await sockets.connect_to(addresses, source, timeout / len(addresses))
    return await connect_over(sock, options)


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
    suffix = "@openssh.com" if algorithm.startswith(("sk-", "webauthn-sk-")) else ""
    return algorithm.replace("-cert-v01@openssh.com", suffix)


def _agent_to_forward(settings: Settings) -> str | None:
    if not settings.enabled("forwardagent"):
        return None
    usual = settings.values["forwardagent"][0].lower() in ("yes", "true")
    return agent_socket(settings, "identityagent" if usual else "forwardagent")


def _explain(error: Exception) -> Exception:
    if isinstance(error, OSError):
        return reasons.from_os_error(error)
    if isinstance(error, asyncssh.KeyExchangeFailed):
        return NeedsOpenssh("this host's algorithms")
    text = reasons.last_line(str(error))
    if isinstance(error, asyncssh.ChannelOpenError) and error.code == 1:
        text = "administratively prohibited"
    return reasons.from_text(text) or Unreachable(text.lower(), reasons.TRY_SSH)
