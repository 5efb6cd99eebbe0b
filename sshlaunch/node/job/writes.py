"""Notices when the job first writes a file in its folder, which may be a checkpoint.

A lost node cannot be asked, so this is reported while the job runs. The nodes of a detached job
also tell each other, since no coordinator may be listening.
"""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ..loop import Loop
    from .peers import Peers
    from .work import Work

LEAST_PAUSE, MOST_CPU = 0.1, 0.01
MOST_FILES = 200_000
LAST_LOOK_SECONDS = 10.0
COARSE_CLOCK_NS = 10_000_000  # file times lag the clock by up to a tick of the kernel
NO_CHECKPOINTS = ("__pycache__", ".git", ".cache", "site-packages")


class WriteWatch:
    def __init__(
        self,
        loop: Loop,
        work: Work,
        peers: Peers | None,
        folder: str,
        changed: Callable[[], object],
    ) -> None:
        self._loop = loop
        self._work = work
        self._peers = peers
        self._folder = folder
        self._changed = changed
        self._since = time.time_ns() - COARSE_CLOCK_NS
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
            self._loop.in_thread(lambda: find_written(self._folder, self._since), found)
            deadline, pause = time.monotonic() + patience, 0.001
            while not done and time.monotonic() < deadline:
                yield pause
                pause = min(2 * pause, LEAST_PAUSE)

    def _note_writer(self, node: int) -> None:
        if node not in self._work.status["writers"]:
            self._work.status["writers"].append(node)
            self._changed()


def find_written(top: str, since: int) -> str | None:
    """Return a file that has changed after `since`, or "" if there are too many files to check."""
    folders, seen = [top], 0
    for folder in folders:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    seen += 1
                    if seen > MOST_FILES:
                        return ""
                    if entry.is_dir(follow_symlinks=False):
                        folders += [entry.path] * (entry.name not in NO_CHECKPOINTS)
                    elif entry.stat(follow_symlinks=False).st_ctime_ns >= since:
                        return os.path.relpath(entry.path, top)
        except OSError:
            continue  # the folder has just been removed, or we may not read it
    return None
