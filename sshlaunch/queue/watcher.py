"""One connection to a host, for all the jobs that wait for it."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from sshlaunch.errors import LaunchError, LoginRefused, Refused
from sshlaunch.hosts.connection import make_job_dialer
from sshlaunch.hosts.node import Context, Node
from sshlaunch.jobs.record import new_job_id
from sshlaunch.launch.prepare.reserve import await_change, look
from sshlaunch.plan.inventory import Holder, Inventory
from sshlaunch.plan.turns import as_place
from sshlaunch.queue.schedule import HostState
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.ssh import caller

SILENCE_SECONDS = 20.0
IDLE_SECONDS = 3.0  # between looks while we hold no place there
LONGEST_PAUSE = 15.0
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
        self._spec = replace(spec, orphan_timeout=SILENCE_SECONDS)
        self._host = host
        self._owner = owner
        self._changed = changed
        self._node: Node | None = None
        self._places: list[Holder] = []
        self._sending = asyncio.Lock()
        self._hurry = asyncio.Event()
        self._askers: list[asyncio.Event] = []
        self._is_retired = False

    async def run(self) -> None:
        pause = 0.5
        while True:
            began = time.monotonic()
            try:
                await self._watch()
            except LaunchError as error:
                self._report(HostState(problem=error.message, is_reachable=False), self._askers)
                is_new = time.monotonic() - began > 2 * SILENCE_SECONDS
                pause = 0.5 if is_new else min(2 * pause, LONGEST_PAUSE)
                self._hurry.clear()
                await self._rest(LOCKED_OUT_SECONDS if isinstance(error, LoginRefused) else pause)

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
            if node := self._node:
                places = list(map(as_place, self._places))
                with contextlib.suppress(LaunchError):  # the next look reports the error
                    await node.agent.call(
                        {"op": "hold_places", "owner": self._owner, "places": places}
                    )

    async def _watch(self) -> None:
        caller.current.set(self.caller())
        dialer = make_job_dialer(self._spec, own=False)
        dialer.stop_prompting()
        node = Node(Context(self._spec, dialer, epoch=[0, ""]), self._host, f"{new_job_id()}.0.0")
        try:
            await node.connect("create", {})
            self._node = node
            while True:
                await self._look(node)
        finally:
            self._node = None
            await node.leave()
            await dialer.close()

    async def _look(self, node: Node) -> None:
        self._hurry.clear()
        askers, began = list(self._askers), time.monotonic()
        try:
            state = HostState(await look(node, *self.needs))
        except Refused as error:
            if node.status.get("phase") != "preparing":
                raise
            state = HostState(Inventory(), error.message)
        took = time.monotonic() - began
        self._report(state, askers)
        if self._places:
            await self.send_places()  # renew the places, or they would expire
        if not state.inventory.ledger:
            return await self._rest(IDLE_SECONDS)
        least = 0.0 if self._places or askers else IDLE_SECONDS

        async def hurry_at_a_change() -> None:
            with contextlib.suppress(LaunchError):  # the next look reports the error
                await await_change(node, state.inventory, took, least)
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
