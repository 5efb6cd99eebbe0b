"""Pipes through the system's ssh."""

from __future__ import annotations

import asyncio
import math
import os
import re
from collections.abc import Sequence
from typing import Any

from sshlaunch.files.disk import remove_tree
from sshlaunch.ssh import reasons
from sshlaunch.ssh.banners import Banner, Banners
from sshlaunch.ssh.caller import caller
from sshlaunch.ssh.child import Child, capture
from sshlaunch.ssh.limits import ConcurrencyLimit, login_limits
from sshlaunch.ssh.openssh.askpass import CLOSED_BEFORE_VERSION, Asker, Askpass
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.settings import Settings

# ssh does not say when it has logged in, so we have the host print a greeting.
_GREET = "/bin/sh -c 'echo sshlaunch-logged-in; echo sshlaunch-logged-in >&2'"
_GREETING = b"sshlaunch-logged-in\n"
_MAX_BANNER_BYTES = 1 << 20
_FIRST_LOGIN_SECONDS = 3.0

# These turn off settings for interactive use, which would disturb a byte pipe.
_OVERRIDES = (
    "ClearAllForwardings=yes",
    "EscapeChar=none",
    "ForwardX11=no",
    "LogLevel=INFO",  # ssh logs some reasons for failure only at this level
    "PermitLocalCommand=no",
    "ServerAliveInterval=0",
    "TCPKeepAlive=no",
)
# Older versions lack these keywords, and would refuse them.
_OVERRIDES_IF_SET = {
    "remotecommand": "none",
    "sessiontype": "default",
    "stdinnull": "no",
    "forkafterauthentication": "no",
}
# From OpenSSH 8.5, ssh can log single functions. kex_exchange_identification shows whether we were
# turned away, and ssh_userauth2 shows when the server has let us in.
_TRACE_OPTION = "LogVerbose=*:kex_exchange_identification():*,*:ssh_userauth2():*"
_TRACE_LINE = re.compile(
    rb"(?:debug\d: )?[\w.-]+\.c:(?:kex_exchange_identification|ssh_userauth2)\(\):.*\n"
)
# What ssh itself adds to the stderr of a proxy that has ended.
_PROXY_ENDED = re.compile(r"(\w+_exchange_identification: .*\n)?(.* UNKNOWN port 65535.*\n)?\Z")


class _Login:
    """Passes ssh's output to the pipe, without the greeting and the trace."""

    def __init__(self, pipe: CommandPipe, banner: Banner, traced: bool) -> None:
        self._pipe = pipe
        self._banner = banner
        self._traced = traced
        self._stdout = bytearray()
        self.greeted = False
        self.trace = b""
        self.settled: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def got_stderr(self, data: bytes) -> None:
        if b"():" in data:
            self.trace += b"".join(_TRACE_LINE.findall(data))
            data = _TRACE_LINE.sub(b"", data)
        # After the login, or through a ControlMaster, stderr comes from the shell's start-up files
        # and is not a banner.
        if b"Authenticated to " in self.trace:
            self._banner.end()
        elif self.trace or not self._traced:
            self._banner.add_stderr(data)
        self._pipe.got_stderr(data)
        # Drop what came before the greeting: only ssh's own notes and the server's banner.
        self._pipe.stderr = self._pipe.stderr.rpartition(_GREETING)[2]

    def got_stdout(self, data: bytes) -> None:
        if not self.greeted:
            self._stdout += data
            before, greeting, after = self._stdout.partition(_GREETING)
            if not greeting and len(before) < _MAX_BANNER_BYTES:
                return
            self.greeted = True
            self.settled.set_result(None)
            data = bytes(before + after)
        if data:
            self._pipe.got_stdout(data)

    def close(self) -> None:
        if self.greeted:
            self._pipe.close()
        else:
            self._pipe.got_stdout(bytes(self._stdout))
            self.settled.set_result(None)


class OpensshLogins:
    def __init__(
        self, askpass: Askpass, banners: Banners, host_keys: str | None, control_path: str | None
    ) -> None:
        self._control_path = control_path
        self._banners = banners
        self._askpass = askpass
        self._host_keys = host_keys
        self._login_limits = login_limits()
        # Each login costs tens of milliseconds of our CPU, so too many at once would time out.
        self._limit = ConcurrencyLimit(max(16, 4 * (os.cpu_count() or 1)), lease=4.0)
        self._first_logins: dict[object, tuple[CommandPipe, asyncio.Future[None]]] = {}

    async def connect(
        self, pipe: CommandPipe, ssh: Sequence[str], settings: Settings, command: str
    ) -> None:
        done = asyncio.get_running_loop().create_future()
        first, finished = self._first_logins.setdefault(settings.first_hop, (pipe, done))
        if first is not pipe and not finished.done():
            await _wait_for_first_login(pipe, first, finished)
        path = await self._own_control_path(pipe, ssh, settings)
        master = [f"-S{path}", "-oControlMaster=yes", "-oControlPersist=no"] if path else []
        argv = self._argv([*ssh, *master], settings, pipe.deadline.seconds, command)

        async def start_beside(other: CommandPipe, command: str) -> None:
            # If the master has gone, ssh must fail, and not log in by itself.
            client = [*ssh, f"-S{path}", "-oControlMaster=no", "-oProxyCommand=false"]
            argv = self._argv(client, settings, other.deadline.seconds, command)
            asker = Asker(other, settings, dict(caller().env), done.get_loop().create_future())
            with self._banners.watching(other, settings.target.name) as banner:
                try:
                    await self._run(asker, banner, argv)
                except reasons.TurnedAway:
                    raise reasons.hung_up() from None

        if path:
            pipe.start_beside = start_beside
            pipe.on_close(lambda: remove_tree(path))

        async def attempt() -> None:
            if pipe.turned_away and not pipe.turned_away.proxy and not done.done():
                done.set_result(None)  # only this host is busy, so the others need not wait
            limit = self._login_limits[settings.first_hop]
            async with limit.slot(pipe.deadline), self._limit.slot(pipe.deadline):
                with (
                    self._askpass.answering(pipe, settings) as asker,
                    self._banners.watching(pipe, settings.target.name) as banner,
                ):
                    await self._run(asker, banner, argv)

        try:
            await pipe.retry_while_turned_away(attempt)
        finally:
            done.cancel()

    async def _own_control_path(
        self, pipe: CommandPipe, ssh: Sequence[str], settings: Settings
    ) -> str | None:
        """None if no connection is to be kept, or the user's own master keeps it."""
        if not self._control_path or _persists(settings):
            return None
        check = [*ssh, "-Ocheck", *settings.target.flags(), "--", settings.target.name]
        if settings.get("controlpath") and (await capture(pipe, check))[0] == 0:
            return None
        return self._control_path + os.urandom(4).hex()

    async def _run(self, asker: Asker, banner: Banner, argv: Sequence[str]) -> None:
        pipe, settings = asker.pipe, asker.settings
        login = _Login(pipe, banner, traced="logverbose" in settings.values)
        child = Child(argv, login, asker.env, one_socket=True)
        pipe.send, pipe.hold = child.write, child.hold
        # The process group includes ssh's proxy, which a persistent ControlMaster still needs.
        pipe.on_close(lambda: child.end(pipe, group=not (login.greeted and _persists(settings))))
        outcomes: list[asyncio.Future[Any]] = [login.settled, asker.refusal]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if login.greeted:
            return
        if asker.refusal.done():
            raise asker.refusal.result()
        status = await child.reap(math.inf)
        child.read_stderr()
        if status != 255 and (status or 0) >= 0:
            pipe.close()  # we logged in, but the shell ended: the receiver gets its output
            return
        child.close_pipes()
        stderr, pipe.stderr = pipe.stderr.decode(errors="replace"), b""
        if re.search(CLOSED_BEFORE_VERSION, stderr + login.trace.decode(errors="replace")):
            if not settings.proxied:
                raise reasons.TurnedAway
            from_proxy = _PROXY_ENDED.sub("", stderr, count=1)
            busy = bool(reasons.BUSY_NOTICE.search(login.trace))
            asker.raise_if_proxy_was_turned_away(from_proxy, busy)
        raise asker.explain(stderr)

    def _argv(
        self, ssh: Sequence[str], settings: Settings, timeout: float, command: str
    ) -> list[str]:
        options = list(_OVERRIDES)
        options += [f"{key}={to}" for key, to in _OVERRIDES_IF_SET.items() if settings.get(key)]
        if "logverbose" in settings.values:
            options.append(_TRACE_OPTION)
        if self._host_keys:
            policy = "yes" if self._host_keys == "strict" else self._host_keys
            options.append(f"StrictHostKeyChecking={policy}")
        # As a master, our ssh would end the user's other sessions when our pipe closes.
        if not _persists(settings):
            options.append("ControlMaster=no")
        if settings.get("connecttimeout"):  # ssh's own timeout keeps running during a prompt
            options.append(f"ConnectTimeout={math.ceil(timeout) + 600}")
        flags = [f"-o{option}" for option in options] + settings.target.flags()
        return [*ssh, "-T", *flags, "--", settings.target.name, f"{_GREET}; {command}"]


def _persists(settings: Settings) -> bool:
    return bool(settings.get("controlpath")) and settings.enabled("controlpersist")


async def _wait_for_first_login(
    pipe: CommandPipe, first: CommandPipe, finished: asyncio.Future[None]
) -> None:
    """The first login to a server runs alone, since it may start a ControlMaster for the rest.

    If that login is just slow, its host may be down, so the others wait only for a short time.
    """
    with pipe.deadline.paused():
        await asyncio.wait([finished], timeout=_FIRST_LOGIN_SECONDS)
        while not finished.done() and (first.prompted or first.turned_away):
            await asyncio.wait([finished], timeout=_FIRST_LOGIN_SECONDS)
    expired = first.deadline.expired
    if first.turned_away and first.turned_away.proxy and expired.done() and not expired.cancelled():
        raise first.timed_out()  # we need the same jump host, and have waited as long
