"""A link to one host for work that is no job, such as `gpus`, `top`, `rm`, the queue or a copy."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import resource
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import NamedTuple, TypeVar

from sshlaunch.hosts.connection import REQUEST_PATIENCE, Connection
from sshlaunch.hosts.dialers import plain_dialer
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.ssh.base import Dialer
from sshlaunch.wire.errors import LaunchError, Unreachable
from sshlaunch.wire.link import Request

R = TypeVar("R")

FAREWELL_SECONDS = 2.0
FIRST_PAUSE, LONGEST_PAUSE = 0.5, 15.0
STEADY_SECONDS = 40.0  # after a link has lasted this long, the pauses begin anew
DESCRIPTORS_PER_HOST = 8


class Loss(NamedTuple):
    error: LaunchError
    was_linked: bool  # if not, it is the login that has failed
    pause: float  # how long to wait before the next try. It grows while the tries fail


class HostSession:
    """Logs in at the first call, and again after the link has closed."""

    def __init__(
        self,
        dialer: Dialer,
        host: Host,
        pythons: Sequence[str],
        connect_timeout: float,
        patience: float = REQUEST_PATIENCE,
    ) -> None:
        """The host counts as lost after `patience` seconds of silence."""
        self.dialer = dialer
        self.host, self.name = host, host.host
        self._pythons = pythons
        self._connect_timeout = connect_timeout
        self._patience = patience
        self._link: Connection | None = None

    @classmethod
    def of(
        cls, spec: JobSpec, dialer: Dialer, host: Host, patience: float = REQUEST_PATIENCE
    ) -> HostSession:
        return cls(dialer, host, spec.agent_pythons(host), spec.ssh.connect_timeout, patience)

    @property
    def link(self) -> Connection:
        if self._link is None:
            raise Unreachable("not connected")
        return self._link

    @property
    def is_linked(self) -> bool:
        return bool(self._link and not self._link.closed)

    async def call(self, request: Request[R]) -> R:
        await self.connect(request)
        return await self.link.call(request)

    async def connect(self, ahead: Request[R] | None = None) -> None:
        if not self.is_linked:
            link, dial = Connection(self._patience), functools.partial(self.dialer.open, self.host)
            alive = link.ping()
            if ahead:
                link.call_ahead(ahead)
            await link.open(dial, self._pythons, self._connect_timeout, alive)
            self._link = link

    async def persist(
        self, work: Callable[[], Awaitable[R]], on_loss: Callable[[Loss], Awaitable[object]]
    ) -> R:
        """Run `work` on a live link until it returns.

        After each failure `on_loss` is awaited. It raises to give up, and returns to try again.
        """
        pause = 0.0
        while True:
            began, was_linked = time.monotonic(), False
            try:
                await self.connect()
                was_linked = True
                return await work()
            except LaunchError as error:
                if isinstance(error, Unreachable):
                    self.close()
                is_steady = was_linked and time.monotonic() - began > STEADY_SECONDS
                pause = FIRST_PAUSE if is_steady else min(2 * pause or FIRST_PAUSE, LONGEST_PAUSE)
                await on_loss(Loss(error, was_linked, pause))

    def close(self) -> None:
        if self._link:
            self._link.close()

    async def leave(self) -> None:
        if self._link:
            await self._link.leave(FAREWELL_SECONDS)


@contextlib.asynccontextmanager
async def sessions_to(
    spec: JobSpec, hosts: Sequence[Host], patience: float = REQUEST_PATIENCE
) -> AsyncIterator[list[HostSession]]:
    """These log in anew. On a connection that --warm keeps, bulk data would delay heartbeats."""
    allow_descriptors(len(hosts))
    dialer = plain_dialer(spec)
    sessions = [HostSession.of(spec, dialer, host, patience) for host in hosts]
    try:
        yield sessions
    finally:
        try:
            await asyncio.gather(*(session.leave() for session in sessions))
        finally:
            await dialer.close()


def allow_descriptors(hosts: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 256 + DESCRIPTORS_PER_HOST * hosts
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
