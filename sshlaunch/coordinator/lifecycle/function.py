"""Takes the function of `sshlaunch.call` to the nodes, and brings its results back."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence

from sshlaunch.diagnose.model import Culprit, Outcome
from sshlaunch.hosts.node import Node, on_all
from sshlaunch.notice import Notice
from sshlaunch.plan.model import Plan
from sshlaunch.wire.errors import LaunchError, Unreachable
from sshlaunch.wire.job import AddToFunction, ReadResult

BLOCK = 1 << 20


async def send(archive: bytes, nodes: Sequence[Node]) -> None:
    async def send_to(node: Node) -> None:
        for start in range(0, len(archive), BLOCK):
            await node.agent.call(AddToFunction(data=archive[start : start + BLOCK]))

    await on_all(nodes, send_to)


class Results:
    def __init__(self, patience: float, is_stopped: Callable[[], bool]) -> None:
        """`patience` is how long a node may be out of reach."""
        self.pickled: dict[int, bytes] = {}  # each rank's value, or else the culprit's exception
        self._patience = patience
        self._is_stopped = is_stopped

    async def fetch(self, plan: Plan, nodes: Sequence[Node], outcome: Outcome) -> Outcome:
        """Return the job's outcome, which is a success only if all values have arrived."""
        kind, culprit = "error" if outcome.exit_code else "value", outcome.culprit

        async def fetch_from(node: Node) -> None:
            for rank in plan.nodes[node.rank].ranks:
                is_wanted = kind == "value" or (culprit and culprit.rank == rank and node.reachable)
                if is_wanted and (content := await self._read(node, f"{rank}.{kind}")):
                    self.pickled[rank] = content

        try:
            await on_all(nodes, fetch_from)
        except LaunchError as error:
            report = [Notice("error", f"the function's results did not arrive: {error.message}")]
            return outcome if outcome.exit_code else Outcome("lost", 255, report)
        for node in () if outcome.exit_code else plan.nodes:
            for rank in (one for one in node.ranks if one not in self.pickled):
                self.pickled.clear()
                text = f"rank {rank} on {node.host} exited before the function had returned"
                culprit = Culprit(rank, node.host, "")
                return Outcome("failed", 1, [Notice("error", text)], culprit=culprit)
        return outcome

    async def _read(self, node: Node, name: str) -> bytes:
        content, heard = bytearray(), time.monotonic()
        while not self._is_stopped():
            try:
                request = ReadResult(name=name, offset=len(content), size=BLOCK)
                block = (await node.agent.call(request))["data"]
            except Unreachable:
                if node.gone or time.monotonic() - heard > self._patience:
                    raise
                await asyncio.sleep(0.2)  # the node's own task connects again
                continue
            content += block
            heard = time.monotonic()
            if len(block) < BLOCK:
                return bytes(content)
        raise LaunchError("the job was stopped")
