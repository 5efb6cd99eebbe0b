"""Polls one host for `top`, and logs in again whenever the connection is lost."""

from __future__ import annotations

import asyncio
import os
import time

from sshlaunch.errors import LaunchError, LoginRefused
from sshlaunch.hosts.node import Context, Node
from sshlaunch.plan.inventory import Inventory
from sshlaunch.spec.model import Host
from sshlaunch.wire.healing import NodeOverview

LOOK_SECONDS = 2.0
LONGEST_RETRY = 15.0


class HostLookout:
    def __init__(self, context: Context, host: Host) -> None:
        self.host = host
        self.overview: NodeOverview | None = None
        self.inventory = Inventory()
        self.problem: str | None = None  # why the host is lost
        self.has_answered = asyncio.Event()  # set after the first answer or the first failure
        self._context = context

    async def run(self) -> None:
        pause = LOOK_SECONDS
        while True:
            node = Node(self._context, self.host, f"top{os.urandom(4).hex()}.0.0")
            try:
                await node.connect("create", {})
                while True:
                    await self._look(node)
                    pause = LOOK_SECONDS
            except LaunchError as error:
                self.overview, self.inventory, self.problem = None, Inventory(), error.message
                self.has_answered.set()
                node.close()
                if isinstance(error, LoginRefused):  # another try would earn a penalty from sshd
                    return
            finally:
                await node.leave()
            await asyncio.sleep(pause)
            pause = min(2 * pause, LONGEST_RETRY)

    async def _look(self, node: Node) -> None:
        """Read the host's overview, then pause. The pause is longer if nvidia-smi is slow."""
        began = time.monotonic()
        self.overview = overview = await node.agent.call({"op": "overview"})
        resources, self.problem = overview["resources"], None
        self.inventory = Inventory.from_json(resources) if resources else Inventory()
        self.has_answered.set()
        await asyncio.sleep(min(max(LOOK_SECONDS, 3 * (time.monotonic() - began)), LONGEST_RETRY))
