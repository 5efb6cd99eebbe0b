"""The connections that are kept, each with its node's warm server."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

from sshlaunch.hosts.connection import Connection
from sshlaunch.paths import daemon_path
from sshlaunch.spec.model import Host, JobSpec, SshOptions
from sshlaunch.ssh.base import Receiver
from sshlaunch.ssh.caller import Caller
from sshlaunch.ssh.config_files import read_config
from sshlaunch.ssh.dialer import make_dialer
from sshlaunch.ssh.local import LocalDialer
from sshlaunch.ssh.pipe import BaseDialer, CommandPipe
from sshlaunch.ssh.resolver import Resolver
from sshlaunch.tasks import TaskOwner
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.link import Request
from sshlaunch.wire.warm import CheckLogin, EndParents, ListParents, StartServer

R = TypeVar("R")

ANSWER_SECONDS = 3.0  # a connection that takes longer is given up, and a new one made
SILENCE_SECONDS = 60.0  # after this, each side assumes that the other is gone


class Launch:
    """One typed command, for as long as its coordinator runs."""

    def __init__(self, caller: Caller, ssh: SshOptions, is_local: bool, warm_for: float) -> None:
        self.caller = caller
        self.ssh = ssh
        self.warm_for = warm_for
        self.dialer = LocalDialer() if is_local else make_dialer(ssh, daemon_path("ssh"))
        # A job that has to log in again uses the keys that were unlocked for its first connection.
        self.dialers: dict[object, BaseDialer] = {}
        self.turns: defaultdict[object, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._is_local = is_local
        self._resolver = Resolver(ssh.config)

    async def key_of(self, host: Host) -> object:
        """Return a key that is equal for logins to the same place with the same settings."""
        if self._is_local:
            return host.host, self.caller.env.get("HOME")
        lines = read_config(self.ssh.config)
        words = " ".join(word for line in lines for word in (line.keyword, *line.words))
        used = [name for name in self.caller.env if "${" + name + "}" in words]
        used += ["SSH_AUTH_SOCK"] * any(line.keyword == "forwardagent" for line in lines)
        return (
            host,
            replace(self.ssh, connect_timeout=0),
            tuple(lines),
            tuple(self.caller.env.get(name) for name in used),
            await self._resolver.outcome_of_matches(host, self.ssh),
        )


class Kept:
    """One login. Its first session is the warm server, and each job's agent gets another."""

    def __init__(self, host: Host, dialer: BaseDialer) -> None:
        self.host = host
        self.dialer = dialer
        self.users: set[Launch] = set()
        self.folder = ""
        self.expires = 0.0
        self.is_dismissed = False
        self.warm_server = Connection(SILENCE_SECONDS, "warm")
        self.pipe: CommandPipe | None = None

    async def log_in(self, pythons: Sequence[str], patience: float) -> None:
        async def dial(command: str, receiver: Receiver) -> CommandPipe:
            self.pipe = await self.dialer.open(self.host, command, receiver)
            return self.pipe

        serving = self.warm_server.call(StartServer())
        self.folder = (await self.warm_server.open(dial, pythons, patience, serving))["folder"]

    async def is_current(self) -> bool:
        checked = await self._ask(CheckLogin())
        return bool(checked and checked["is_current"])

    async def describe(self) -> dict[str, Any]:
        listed = await self._ask(ListParents())
        return {
            "host": self.host.host,
            "user": self.host.user,
            "port": self.host.port,
            "jobs": len(self.users),
            "expires_in": None if self.users else max(0.0, self.expires - time.time()),
            "is_reachable": listed is not None,
            "processes": listed["parents"] if listed else [],
        }

    async def dismiss(self) -> bool:
        """End the node's warm processes, and the connection unless a job is using it."""
        self.is_dismissed = True
        is_done = await self._ask(EndParents()) is not None
        if not self.users:
            await self.warm_server.leave(ANSWER_SECONDS * is_done)
        return is_done

    async def _ask(self, request: Request[R]) -> R | None:
        with contextlib.suppress(LaunchError, asyncio.TimeoutError):
            return await asyncio.wait_for(self.warm_server.call(request), ANSWER_SECONDS)
        return None


class Connections:
    def __init__(self, tasks: TaskOwner) -> None:
        self.launches: set[Launch] = set()
        self.is_keeping = True
        self._tasks = tasks
        self._offered: dict[object, Kept] = {}
        self._open: set[Kept] = set()  # includes those that stay only for running jobs
        self._dialers: set[BaseDialer] = set()
        self._dismissals: dict[Kept, asyncio.Task[bool]] = {}

    @property
    def is_idle(self) -> bool:
        return not (self.launches or self._open)

    async def open(
        self, launch: Launch, host: Host, pythons: Sequence[str], command: str, receiver: Receiver
    ) -> tuple[str | None, CommandPipe | None]:
        """The warm server's folder, and the pipe. Without a pipe, the launch opens its own."""
        key = await launch.key_of(host)
        async with launch.turns[key]:  # one machine may be several nodes
            if kept := self._offered.get(key):
                kept.users.add(launch)
                checking = self._tasks.start(kept.is_current())
                pipe = await self._session(kept, command, receiver)
                if await checking:
                    launch.dialers.setdefault(key, kept.dialer)
                    return kept.folder, pipe
                if pipe:
                    pipe.close()
                if key not in launch.dialers and kept.dialer is not launch.dialer:
                    kept.users.discard(launch)  # this launch never had a pipe there
                self._withdraw(kept)
            if not self.is_keeping:
                return None, await launch.dialers.get(key, launch.dialer).open(
                    host, command, receiver
                )
            kept = Kept(host, launch.dialers.get(key, launch.dialer))
            await kept.log_in(pythons, launch.ssh.connect_timeout)
            self._open.add(kept)
            kept.users.add(launch)
            if self.is_keeping:  # `warm --stop` may have come during the login
                self._offered.setdefault(key, kept)  # another launch may have been quicker
            return kept.folder, await self._session(kept, command, receiver)

    def add(self, launch: Launch) -> None:
        self.launches.add(launch)
        self._dialers.add(launch.dialer)

    def remove(self, launch: Launch) -> None:
        self.launches.remove(launch)
        launch.dialer.stop_prompting()
        for kept in self._open:
            if launch in kept.users:
                kept.users.remove(launch)
                # A launch with the default `warm_for` never shortens the time.
                earlier = kept.expires if launch.warm_for == JobSpec.warm_for else 0
                kept.expires = max(earlier, time.time() + launch.warm_for)
        self.tidy()

    def tidy(self) -> None:
        """Close the connections that have ended, gone silent or been unused for too long."""
        for kept in list(self._open):
            is_unused = not kept.users and kept.expires < time.time()
            if (
                is_unused
                or kept.warm_server.ended.is_set()
                or kept.warm_server.silence > SILENCE_SECONDS
            ):
                self._withdraw(kept)
            if kept.warm_server.ended.is_set():
                self._open.remove(kept)
            elif not kept.users and kept not in self._offered.values():
                self._dismiss(kept)
        needed = {kept.dialer for kept in self._open}
        needed |= {one for it in self.launches for one in (it.dialer, *it.dialers.values())}
        for dialer in self._dialers - needed:  # closing a dialer also drops its unlocked keys
            self._dialers.remove(dialer)
            self._tasks.start(dialer.close())

    async def describe(self) -> list[dict[str, Any]]:
        return await asyncio.gather(
            *(kept.describe() for kept in self._open if not kept.is_dismissed)
        )

    async def stop_keeping(self) -> dict[str, bool]:
        """End all warm processes. Return, for each host, whether it answered."""
        self.is_keeping = False
        self._offered.clear()
        dismissals = {kept: self._dismiss(kept) for kept in self._open}
        return {kept.host.host: await task for kept, task in dismissals.items()}

    async def _session(self, kept: Kept, command: str, receiver: Receiver) -> CommandPipe | None:
        """Open another session. Return None for this machine, or if sshd allows no more."""
        with contextlib.suppress(LaunchError):
            if kept.pipe:
                return await kept.dialer.open_beside(kept.pipe, command, receiver, ANSWER_SECONDS)
        return None

    def _withdraw(self, kept: Kept) -> None:
        self._offered = {key: one for key, one in self._offered.items() if one is not kept}

    def _dismiss(self, kept: Kept) -> asyncio.Task[bool]:
        if kept not in self._dismissals:
            self._dismissals[kept] = self._tasks.start(kept.dismiss())
            self._dismissals[kept].add_done_callback(lambda _: self._dismissals.pop(kept))
        return self._dismissals[kept]
