"""Notices when the job first writes a file that may be a checkpoint: any but a log.

A lost node cannot be asked, so this is reported while the job runs. The nodes of a detached job
also tell each other, since no coordinator may be listening.
"""

from __future__ import annotations

import os
import time

from ...files.tree import find_written, is_log
from ..folder.orders import COARSE_CLOCK_NS, FOR_EVER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ..loop import Loop
    from ..prepare.survey import Workspace
    from .peers import Peers
    from .work import Work

LEAST_PAUSE, MOST_CPU = 0.1, 0.01
LAST_LOOK_SECONDS = 10.0


class WriteWatch:
    def __init__(
        self,
        loop: Loop,
        work: Work,
        peers: Peers | None,
        workspace: Workspace,
        changed: Callable[[], object],
    ) -> None:
        self._loop = loop
        self._work = work
        self._peers = peers
        self._workspace = workspace
        self._changed = changed
        self._spans = [[max(time.time_ns() - COARSE_CLOCK_NS, workspace.exchanged), FOR_EVER]]
        work.status["writers"] = []
        work.on_finish.append(self._look_last)
        if peers:
            peers.on_writer = self._note_writer

    def steps(self) -> Iterator[float]:
        status = self._work.status
        while status["phase"] != "finished" and "written" not in status:
            began = time.monotonic()
            yield from self._look(float("inf"))
            yield max(LEAST_PAUSE, (time.monotonic() - began) / MOST_CPU)

    def _look_last(self) -> Iterator[float]:
        """Look once more at the end. That includes a good end, since another node may yet fail."""
        if not self._work.status.get("cancelled"):
            yield from self._look(LAST_LOOK_SECONDS)

    def _look(self, patience: float) -> Iterator[float]:
        """Search in a thread, because the folder may be on a server that does not answer."""
        done: list[bool] = []

        def found(name: str | Exception | None) -> None:
            done.append(True)
            if isinstance(name, str) and "written" not in self._work.status:
                self._work.status["written"] = name
                self._note_writer(self._work.spool.node)

        if "written" not in self._work.status:
            self._loop.in_thread(self._search, found)
            deadline, pause = time.monotonic() + patience, 0.001
            while not done and time.monotonic() < deadline:
                yield pause
                pause = min(2 * pause, LEAST_PAUSE)

    def _search(self) -> str | None:
        """The code may have come just before the start, or later with `push`."""
        workspace = self._workspace
        record = workspace.use.record if workspace.use else None
        if record:
            record.read_pushed()
        found = find_written(
            workspace.root, self._spans, lambda name: is_log(name) or (record and record.ours(name))
        )
        tops = (top for root in workspace.shared.values() for top in root.top_paths())
        for path in (one for one in tops if found is None and one != workspace.root):
            if os.path.isfile(path) and os.stat(path).st_ctime_ns >= self._spans[0][0]:
                return path
            if (name := find_written(path, self._spans, is_log)) is not None:
                return name and f"{path}/{name}"
        return found

    def _note_writer(self, node: int) -> None:
        if node not in self._work.status["writers"]:
            self._work.status["writers"].append(node)
            self._changed()
