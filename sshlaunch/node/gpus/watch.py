"""Shows this node's resources, and holds places in its queue. None of this needs a job."""

from __future__ import annotations

import time

from ...wire.gpus import AwaitChange, HoldPlaces, Look
from . import leases, view
from .places import Places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

    from ...wire.gpus import Resources
    from ...wire.link import Done, Reply, Route
    from ..loop import Loop
    from ..prepare.survey import Workspace


class GpuWatch:
    def __init__(self, loop: Loop, workspace: Workspace) -> None:
        self.gpus: list[dict[str, Any]] = []  # as the last look found them
        self.places = Places()
        self.is_closed = False  # no place may be held any more
        self._loop = loop
        self._workspace = workspace

    def routes(self) -> list[Route]:
        return [
            Look.served_by(self._loop.threaded(self._look)),
            HoldPlaces.served_by(self._loop.threaded(self._hold_places)),
            AwaitChange.served_by(self._await_change),
        ]

    def _look(self, request: Look) -> Resources:
        tool = self._workspace.find_tool("nvidia-smi") if request.gpus else None
        seen = view.look(tool, self._workspace.env, request.cpus, request.memory)
        self.gpus = seen["gpus"]
        return seen

    def _hold_places(self, request: HoldPlaces) -> Done:
        self.places.hold(request.owner, request.places)
        if self.is_closed:
            self._loop.post(self.places.release)
        return {}

    def _await_change(self, request: AwaitChange, reply: Reply[Done]) -> None:
        def watch() -> Iterator[float]:
            deadline = time.monotonic() + request.timeout
            while leases.stamp() == request.stamp and time.monotonic() < deadline:
                yield 0.05
            reply({})

        self._loop.drive(watch())
