"""Polls one host for `top`, and logs in again whenever the connection is lost."""

from __future__ import annotations

import asyncio
import contextlib
import time

from sshlaunch.hosts.session import HostSession, Loss
from sshlaunch.plan.inventory import Inventory
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.ssh.base import Dialer
from sshlaunch.wire.errors import LoginRefused
from sshlaunch.wire.host import NodeOverview, ReadOverview

LOOK_SECONDS = 2.0
LONGEST_PAUSE = 15.0
SILENCE_SECONDS = 8.0  # after which a host counts as lost


class HostWatch:
    def __init__(self, spec: JobSpec, dialer: Dialer, host: Host) -> None:
        self.host = host
        self.overview: NodeOverview | None = None
        self.inventory = Inventory()
        self.problem: str | None = None  # why the host is lost
        self.has_answered = asyncio.Event()  # set after the first answer or the first failure
        self._session = HostSession.of(spec, dialer, host, SILENCE_SECONDS)

    async def run(self) -> None:
        try:
            # Another try after a refused login would earn a penalty from sshd.
            with contextlib.suppress(LoginRefused):
                await self._session.persist(self._keep_looking, self._on_loss)
        finally:
            await self._session.leave()

    async def _on_loss(self, loss: Loss) -> None:
        self.overview, self.inventory, self.problem = None, Inventory(), loss.error.message
        self.has_answered.set()
        if isinstance(loss.error, LoginRefused):
            raise loss.error
        await asyncio.sleep(max(loss.pause, LOOK_SECONDS))

    async def _keep_looking(self) -> None:
        """The pause between two looks is longer if nvidia-smi is slow."""
        while True:
            began = time.monotonic()
            self.overview = overview = await self._session.link.call(ReadOverview())
            resources, self.problem = overview["resources"], None
            self.inventory = Inventory.from_json(resources) if resources else Inventory()
            self.has_answered.set()
            took = time.monotonic() - began
            await asyncio.sleep(min(max(LOOK_SECONDS, 3 * took), LONGEST_PAUSE))
