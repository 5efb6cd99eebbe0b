"""One connection to a host, for all the jobs that wait for it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import NamedTuple

from sshlaunch.coordinator.prepare.reserve import await_change, look
from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.dialers import plain_dialer
from sshlaunch.hosts.session import HostSession, Loss
from sshlaunch.plan.inventory import Holder, Inventory
from sshlaunch.plan.turns import as_place
from sshlaunch.queue.schedule import HostState
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.ssh import caller
from sshlaunch.ssh.base import Dialer
from sshlaunch.wire.errors import LaunchError, LoginRefused, Refused
from sshlaunch.wire.gpus import HoldPlaces

SILENCE_SECONDS = 20.0
IDLE_SECONDS = 3.0  # between looks while we hold no place there
LOCKED_OUT_SECONDS = 600.0  # more failed logins would get this machine banned


class Needs(NamedTuple):
    gpus: bool = False
    cpus: bool = False
    memory: bool = False


class Watcher:
    def __init__(
        self, spec: JobSpec, host: Host, owner: str, changed: Callable[[], object]
    ) -> None:
        self.state = HostState(problem="connecting", is_reachable=False)
        self.needs = Needs()
        self.caller: Callable[[], caller.Caller] = caller.caller
        self._spec = spec
        self._host = host
        self._owner = owner
        self._changed = changed
        self._session: HostSession | None = None
        self._places: list[Holder] = []
        self._sending = asyncio.Lock()
        self._hurry = asyncio.Event()
        self._askers: list[asyncio.Event] = []
        self._is_retired = False

    async def run(self) -> None:
        self._session = session = HostSession.of(
            self._spec, self._new_dialer(), self._host, SILENCE_SECONDS
        )

        async def on_loss(loss: Loss) -> None:
            self._report(HostState(problem=loss.error.message, is_reachable=False), self._askers)
            self._hurry.clear()
            is_locked_out = isinstance(loss.error, LoginRefused)
            await self._rest(LOCKED_OUT_SECONDS if is_locked_out else loss.pause)
            await session.dialer.close()
            session.dialer = self._new_dialer()

        try:
            await session.persist(lambda: self._watch(session.link), on_loss)
        finally:
            await session.leave()
            await session.dialer.close()

    def hurry(self) -> None:
        self._hurry.set()

    def retire(self) -> None:
        """Wake all callers that wait for another look, and let no new caller wait."""
        self._is_retired = True
        self._report(self.state, self._askers)

    async def look_again(self) -> None:
        """Returns when `state` is no older than this call."""
        if self._is_retired:
            return
        self._askers.append(answered := asyncio.Event())
        self.hurry()
        await answered.wait()

    def will_hold(self, places: list[Holder]) -> bool:
        """Set the places to hold, and return True if they have changed."""
        is_new, self._places = places != self._places, places
        return is_new

    async def send_places(self) -> None:
        async with self._sending:
            if self._session and self._session.is_linked:
                places = list(map(as_place, self._places))
                with contextlib.suppress(LaunchError):  # the next look reports the error
                    await self._session.link.call(HoldPlaces(owner=self._owner, places=places))

    def _new_dialer(self) -> Dialer:
        """Each login uses the variables of the latest command, which may have a new ssh-agent."""
        caller.current.set(self.caller())
        dialer = plain_dialer(self._spec)
        dialer.stop_prompting()
        return dialer

    async def _watch(self, link: Connection) -> None:
        while True:
            await self._look(link)

    async def _look(self, link: Connection) -> None:
        self._hurry.clear()
        askers, began = list(self._askers), time.monotonic()
        try:
            state = HostState(await look(link, *self.needs))
        except Refused as error:
            state = HostState(Inventory(), error.message)
        took = time.monotonic() - began
        self._report(state, askers)
        if self._places:
            await self.send_places()  # renew the places, or they would expire
        if not state.inventory.machine_key:
            return await self._rest(IDLE_SECONDS)
        least = 0.0 if self._places or askers else IDLE_SECONDS

        async def hurry_at_a_change() -> None:
            with contextlib.suppress(LaunchError):  # the next look reports the error
                await await_change(link, state.inventory, took, least)
            self.hurry()

        change = asyncio.create_task(hurry_at_a_change())
        try:
            await self._hurry.wait()
        finally:
            change.cancel()

    def _report(self, state: HostState, askers: list[asyncio.Event]) -> None:
        if state != self.state:
            self.state = state
            self._changed()
        self._askers = [one for one in self._askers if one not in askers]
        for answered in askers:
            answered.set()

    async def _rest(self, seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._hurry.wait(), seconds)
