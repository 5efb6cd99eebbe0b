"""Connects to all hosts at once, and hands them out in rank order."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from sshlaunch.hosts.node import Context, Node, combine
from sshlaunch.notice import Notice, Say, count, fold_by_text
from sshlaunch.spec.model import Host
from sshlaunch.spec.ranges import fold_names
from sshlaunch.tasks import TaskOwner, join
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.link import Request
from sshlaunch.wire.status import Marks

REMARK_AFTER = 5.0


class Pool:
    def __init__(
        self,
        context: Context,
        hosts: Sequence[Host],
        job_id: str,
        attempt: int,
        say: Say,
        ahead: Callable[[Node], Iterable[Request[Any]]] = lambda node: (),
    ) -> None:
        """`ahead` returns the requests to send to a host without waiting for the host's hello."""
        self._ahead = ahead
        self.nodes = [
            Node(context, host, f"{job_id}.{attempt}.{os.urandom(4).hex()}") for host in hosts
        ]
        for listed, node in enumerate(self.nodes):
            node.listed, node.attempt = listed, attempt
        # A restart keeps the ranks. A successor's restart first locks out older coordinators.
        in_file_order = attempt > 0 or context.spec.rank_order == "hostfile"
        self.preferred = self.nodes if in_file_order else []  # waited for, and taken in this order
        self._marks: Marks = {"epoch": context.epoch} if context.epoch and context.epoch[0] else {}
        self._say = context.dialer.say = say
        self._connected: list[Node] = []
        self._failed: dict[Node, LaunchError] = {}
        self._taken: set[Node] = set()
        self._progress = asyncio.Event()
        self._owner = TaskOwner()
        self._tasks = {node: self._owner.start(self._connect(node)) for node in self.nodes}
        for task in self._tasks.values():
            task.add_done_callback(lambda _: self._progress.set())

    @property
    def connected(self) -> list[Node]:
        return list(self._connected)

    @contextlib.contextmanager
    def naming_the_slow(self) -> Iterator[None]:
        remark = asyncio.get_running_loop().call_later(REMARK_AFTER, self._name_the_slow)
        try:
            yield
        finally:
            remark.cancel()

    async def connection_to(self, node: Node) -> None:
        """Wait for this host's login, and raise its error if it fails."""
        await join(self._tasks[node])
        self.require([node])

    def require(self, nodes: Iterable[Node]) -> None:
        """Raise an error if one of these nodes has failed."""
        if failures := [(node.name, self._failed[node]) for node in nodes if node in self._failed]:
            raise combine(failures)

    async def take(self, number: int) -> list[Node]:
        """Return the next working nodes: first the preferred ones, then others as they connect."""
        with self.naming_the_slow():
            while True:
                self._progress.clear()
                self._owner.check()
                ready = self._ready()
                if len(ready) >= number:
                    self._taken.update(ready[:number])
                    return ready[:number]
                if len(self._connected) + len(self._failed) == len(self.nodes):
                    raise self._shortage()
                await self._progress.wait()

    async def take_the_rest(self) -> list[Node]:
        await asyncio.wait(self._tasks.values())
        return await self.take(len(self._ready()))

    def pass_over(self, node: Node, error: LaunchError) -> None:
        """Give up on a node that has turned out not to work."""
        if node in self._connected:
            self._connected.remove(node)
            self._failed[node] = error

    async def keep_only(self, chosen: list[Node]) -> None:
        """Disconnect from all nodes except the chosen ones."""
        if chosen:
            reasons = ((node.name, error.message) for node, error in self._failed.items())
            for line in fold_by_text(reasons):
                self._say(Notice("warning", f"passing over {line}"))
        keep = set(chosen)
        spares = [node for node in self.nodes if node not in keep]
        await self._owner.close()
        await asyncio.gather(*(node.leave() for node in spares))

    def _name_the_slow(self) -> None:
        # While nothing has connected, the terminal may be showing a prompt.
        slow = [node.name for node, task in self._tasks.items() if not task.done()]
        if slow and self._connected:
            self._say(Notice("info", f"still connecting to {fold_names(slow)}"))

    def _ready(self) -> list[Node]:
        order, connected = [], set(self._connected)
        for node in self.preferred:
            if node in connected:
                order.append(node)
            elif node not in self._failed:
                break
        else:
            order += self._connected
        return [node for node in dict.fromkeys(order) if node not in self._taken]

    def _shortage(self) -> LaunchError:
        failures = [(node.name, self._failed[node]) for node in self.nodes if node in self._failed]
        lead = f"cannot use {len(failures)} of {count(len(self.nodes), 'host')}"
        return combine(failures, lead if len(failures) > 1 else "")

    async def _connect(self, node: Node) -> None:
        try:
            await node.connect("create", self._marks, self._ahead(node))
            self._connected.append(node)
        except LaunchError as error:
            self._failed[node] = error
