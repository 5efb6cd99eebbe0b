"""A watcher for each host that a job is waiting for, and none for the others."""

from __future__ import annotations

import asyncio
import functools
import os
import time
from collections.abc import Callable, Coroutine, Hashable, Iterable, Mapping
from typing import Any

from sshlaunch.plan.demand import needs_cpus
from sshlaunch.plan.inventory import Holder
from sshlaunch.queue.schedule import HostState
from sshlaunch.queue.submissions import Submission
from sshlaunch.queue.watcher import Needs, Watcher
from sshlaunch.ssh.caller import Caller
from sshlaunch.tasks import TaskOwner

LOOK_PATIENCE = 10.0  # one slow host may delay the others for at most this long
HOLD_PATIENCE = 1.0
RETRY_SECONDS = 5.0


class Hosts:
    def __init__(
        self,
        tasks: TaskOwner,
        changed: Callable[[], object],
        caller_of: Callable[[Submission], Caller],
    ) -> None:
        self.owner = os.urandom(8).hex()
        self._tasks = tasks
        self._changed = changed
        self._caller_of = caller_of
        self._watchers: dict[Hashable, tuple[Watcher, asyncio.Task[None]]] = {}
        self._leaving: set[asyncio.Task[None]] = set()
        self._retried = 0.0

    def states(self) -> dict[Hashable, HostState]:
        return {login: watcher.state for login, (watcher, _) in self._watchers.items()}

    def serve(self, submissions: Iterable[Submission]) -> None:
        needs: dict[Hashable, Needs] = {}
        for one in {one.batch.shape: one for one in submissions if one.needs_hosts}.values():
            spec = one.spec
            asked = Needs(spec.gpu != "none", needs_cpus(spec), bool(spec.mem_per_gpu))
            for login, host in zip(one.batch.logins, spec.hosts, strict=True):
                if login not in self._watchers:
                    watcher = Watcher(spec, host, self.owner, self._changed)
                    self._watchers[login] = watcher, self._tasks.start(watcher.run())
                needs[login] = Needs(*map(max, needs.get(login, asked), asked))
                self._watchers[login][0].caller = functools.partial(self._caller_of, one)
        for login in list(self._watchers):
            if login in needs:
                self._watchers[login][0].needs = needs[login]
            else:
                watcher, task = self._watchers.pop(login)
                watcher.retire()
                task.cancel()
                self._leaving.add(task)
                task.add_done_callback(self._leaving.discard)

    async def look_again(self, logins: set[Hashable]) -> None:
        watchers = [watcher for login, (watcher, _) in self._watchers.items() if login in logins]
        await self._on_all([watcher.look_again() for watcher in watchers], LOOK_PATIENCE)

    async def hold(self, places: Mapping[Hashable, list[Holder]]) -> None:
        watchers = ((self._watchers[login][0], places[login]) for login in places)
        changed = [watcher for watcher, held in watchers if watcher.will_hold(held)]
        await self._on_all([watcher.send_places() for watcher in changed], HOLD_PATIENCE)

    def retry_logins(self) -> None:
        if time.monotonic() - self._retried > RETRY_SECONDS:
            self._retried = time.monotonic()
            for watcher, _ in self._watchers.values():
                if not watcher.state.is_reachable:
                    watcher.hurry()

    async def close(self) -> None:
        self.serve([])
        if self._leaving:
            await asyncio.wait(self._leaving)

    async def _on_all(self, work: list[Coroutine[Any, Any, None]], patience: float) -> None:
        if work:
            await asyncio.wait([self._tasks.start(one) for one in work], timeout=patience)
