"""Chooses how to reach each host: with no ssh, with asyncssh, or with the system's ssh."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
from typing import TYPE_CHECKING

from sshlaunch.spec.model import Host, SshOptions
from sshlaunch.ssh import reasons, sockets
from sshlaunch.ssh.banners import Banners
from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.child import capture
from sshlaunch.ssh.local import run_here
from sshlaunch.ssh.openssh.askpass import Askpass
from sshlaunch.ssh.openssh.login import OpensshLogins
from sshlaunch.ssh.pipe import BaseDialer, CommandPipe
from sshlaunch.ssh.reasons import MayNeedOpenssh, NeedsOpenssh
from sshlaunch.ssh.resolver import Resolver
from sshlaunch.ssh.settings import Settings, Target, account
from sshlaunch.ssh.terminal import Terminal
from sshlaunch.wire.errors import LoginRefused, Unreachable

if TYPE_CHECKING:
    from sshlaunch.ssh.asyncssh.login import AsyncsshLogins

_MAX_JUMPS = 8
# asyncssh lacks these settings. Ignoring one of _WAYS_TO_LOG_IN can only make a login fail, so
# `--transport asyncssh` may try. Ignoring one of _SAFEGUARDS would skip a check that the user set.
_WAYS_TO_LOG_IN = (
    *("ControlPath", "PKCS11Provider", "HostbasedAuthentication", "GSSAPIKeyExchange"),
    *("VerifyHostKeyDNS", "UseKeychain"),
)
_SAFEGUARDS = ("RevokedHostKeys", "KnownHostsCommand", "ProxyUseFdpass", "BindInterface")


class _SshDialer(BaseDialer):
    def __init__(self, options: SshOptions, control_path: str | None) -> None:
        super().__init__(options.connect_timeout)
        self._options = options
        self._resolver = Resolver(options.config)
        self._terminal = Terminal()
        self._askpass = Askpass(self._terminal, options.host_keys)
        self._banners = Banners(self._terminal, lambda notice: self.say(notice))
        self._openssh = OpensshLogins(self._askpass, self._banners, options.host_keys, control_path)
        self._asyncssh_logins: AsyncsshLogins | None = None
        self._has_ticket: bool | None = None
        self._asking_kerberos = asyncio.Lock()

    def has_asked_for_secret(self) -> bool:
        return self._terminal.has_asked_for_secret

    @property
    def is_asking(self) -> bool:
        return self._terminal.is_asking

    def stop_prompting(self) -> None:
        self._terminal.stop()
        self._banners.stop()

    async def _connect(self, pipe: CommandPipe, host: Host, command: str) -> None:
        options = self._options
        for flag, path in (("--identity", options.identity), ("--ssh-config", options.config)):
            if path and not os.access(path, os.R_OK):
                raise LoginRefused(f"cannot read {path}", f"check the path given to {flag}")
        user, port = host.user or options.user, host.port or options.port
        target = Target(host.host, user, port, options.identity)
        settings = await self._resolver.resolve(pipe, target)

        plain = settings.user == account().name and settings.port == 22 and not settings.proxied
        if plain and settings.hostname in ("localhost", socket.gethostname().lower()):
            return run_here(pipe, command)
        addresses = await self._look_up(settings)
        if plain and addresses and sockets.is_ours(addresses[0]):
            return run_here(pipe, command)
        try:
            await self._log_in(pipe, settings, addresses, command)
        except Unreachable as error:
            address = addresses[-1][1][0] if addresses else settings.hostname
            raise reasons.with_address(error, address, settings.port) from error.__cause__

    async def _log_in(
        self, pipe: CommandPipe, settings: Settings, addresses: list[sockets.Address], command: str
    ) -> None:
        options, need = self._options, "--transport openssh"
        if options.transport != "openssh":
            try:
                route = await self._route(pipe, settings)
                if not addresses and not settings.proxied:
                    raise reasons.unknown_name()
                return await self._asyncssh(pipe).connect(pipe, route, addresses, command)
            except NeedsOpenssh as error:
                no_fallback = options.transport == "asyncssh" or not self._resolver.ssh
                if no_fallback and isinstance(error, MayNeedOpenssh):
                    raise reasons.hung_up() from error  # worth a retry, unlike a refusal
                need = str(error)
        if options.transport == "asyncssh":
            raise LoginRefused(f"asyncssh cannot honour {need}", "use --transport auto")
        if not self._resolver.ssh:
            hint = "install OpenSSH's client"
            raise LoginRefused(f"{need} needs ssh, which is not on PATH", hint)
        return await self._openssh.connect(pipe, self._resolver.ssh, settings, command)

    async def _release(self) -> None:
        if self._asyncssh_logins:
            await self._asyncssh_logins.close()
        await self._askpass.close()

    @property
    def _may_choose(self) -> bool:
        return self._options.transport == "auto" and bool(self._resolver.ssh)

    def _asyncssh(self, pipe: CommandPipe) -> AsyncsshLogins:
        if self._asyncssh_logins is None:
            with pipe.deadline.paused():
                from sshlaunch.ssh.asyncssh.login import AsyncsshLogins

            self._asyncssh_logins = AsyncsshLogins(
                self._terminal,
                self._askpass,
                self._banners,
                self._options.host_keys,
                self._may_choose,
            )
        return self._asyncssh_logins

    async def _look_up(self, settings: Settings) -> list[sockets.Address]:
        """Empty if the name is unknown here. A proxy or a ControlMaster may still know it."""
        if settings.proxied:
            return []
        try:
            return await sockets.look_up(settings.hostname, settings.port, settings.family)
        except socket.gaierror:
            return []

    async def _route(self, pipe: CommandPipe, settings: Settings) -> list[Settings]:
        """The host and its jump hosts, if asyncssh can log in to all of them."""
        route = [settings]
        while jump := route[-1].jump:
            if len(route) > _MAX_JUMPS:
                hint = "exempt the jump host from its own rule, as in `Host * !bastion`"
                raise LoginRefused("the ProxyJump settings form a loop", hint)
            route.append(await self._resolver.resolve(pipe, jump))
        may_choose = self._may_choose
        for hop in route:
            for keyword in (*_SAFEGUARDS, *(_WAYS_TO_LOG_IN if may_choose else ())):
                if _is_set(hop, keyword.lower()):
                    raise NeedsOpenssh(keyword)
            if may_choose and hop.get("proxycommand") and not hop.jump:
                raise NeedsOpenssh("ProxyCommand")
            if may_choose and _has_certificate(hop):
                raise NeedsOpenssh("a certificate")
            if may_choose and hop.enabled("checkhostip") and "checkhostip" in hop.written:
                raise NeedsOpenssh("CheckHostIP")
            if may_choose and hop.enabled("gssapiauthentication") and await self._kerberos(pipe):
                raise NeedsOpenssh("GSSAPIAuthentication")
        return route

    async def _kerberos(self, pipe: CommandPipe) -> bool:
        """Whether the user has a ticket. Debian and Red Hat enable GSSAPI for everyone."""
        async with self._asking_kerberos:
            if self._has_ticket is None:
                klist = caller().which("klist")
                self._has_ticket = (await capture(pipe, [klist, "-s"]))[0] == 0 if klist else False
        return self._has_ticket


def make_dialer(options: SshOptions, control_path: str | None = None) -> BaseDialer:
    """With `control_path`, a prefix for control sockets, the system's ssh can `open_beside`."""
    return _SshDialer(options, control_path)


def _has_certificate(settings: Settings) -> bool:
    beside_keys = [f"{path}-cert.pub" for path in settings.paths("identityfile")]
    return any(map(os.path.exists, settings.paths("certificatefile") or beside_keys))


def _is_set(settings: Settings, keyword: str) -> bool:
    if keyword == "usekeychain":  # Apple's; `ssh -G` does not print it
        return sys.platform == "darwin" and settings.written.get(keyword, "").lower() == "yes"
    return settings.enabled(keyword)
