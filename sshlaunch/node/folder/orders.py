"""The ranks of the last start in a folder, as each of its nodes remembers them.

A job folder has them beside its record. For any other working folder they are in the home, with the
times at which jobs ran there: only by these can outputs be told from the user's own files.
"""

from __future__ import annotations

import contextlib
import os
import time

from ...files import disk
from ...files.locations import ORDERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.folder import FolderState, Looked, Order
    from ...wire.prepare import LookAtWorkdir

MOST_SPANS = 50
COARSE_CLOCK_NS = 10_000_000  # file times lag the clock by up to a tick of the kernel
FOR_EVER = 1 << 63


def key_of(folder: str) -> str:
    """Name a folder for a file in the home. Hosts may share the home, and not the folder."""
    path, home = os.path.realpath(folder), os.path.realpath(os.path.expanduser("~"))
    is_at_home = f"{path}/".startswith(f"{home}/")
    return disk.short_name(path if is_at_home else f"{os.uname().nodename}:{path}")


class OrderFile:
    def __init__(self, path: str) -> None:
        self._path = path
        self.order: Order | None = None
        self.sharers: list[str] = []
        self.spans: list[list[int]] = []  # the start and the end of each job
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            stored = disk.read_json(path)
            self.order, self.sharers, self.spans = (stored[key] for key in self._stored())

    @classmethod
    def of_workdir(cls, workdir: str) -> OrderFile:
        return cls(f"{os.path.expanduser(ORDERS)}/{key_of(workdir)}")

    def begin(self, order: Order, sharers: list[str]) -> None:
        now = time.time_ns() - COARSE_CLOCK_NS
        earlier = [[start, min(end, now)] for start, end in self.spans]
        self.order, self.sharers = order, sharers
        self.spans = [*earlier, [now, FOR_EVER]][-MOST_SPANS:]
        self._save()

    def add_writers(self, writers: list[int]) -> None:
        if self.order and not set(writers) <= set(self.order["writers"]):
            self.order["writers"] = sorted({*self.order["writers"], *writers})
            self._save_unless_outdated()

    def end(self) -> None:
        self.spans[-1][1] = time.time_ns()
        self._save_unless_outdated()

    def state(self, path: str) -> FolderState:
        """Return the state of a folder of which nothing is known but its order."""
        return {
            "name": "",
            "path": path,
            "is_there": os.path.isdir(path),
            "has_outputs": None,
            "has_only_copies": False,
            "order": self.order,
            "sharers": self.sharers,
            "is_project": False,
            "is_elsewhere": False,
            "used": 0,
            "is_in_use": False,
            "brought_by": "",
            "latest": {},
            "holds": [],
            "overwritten": {},
        }

    def _stored(self) -> dict[str, object]:
        return {"order": self.order, "sharers": self.sharers, "spans": self.spans}

    def _save_unless_outdated(self) -> None:
        stored = OrderFile(self._path).order
        if stored and self.order and stored["time"] == self.order["time"]:
            self._save()

    def _save(self) -> None:
        with contextlib.suppress(OSError):  # the other nodes and the launcher remember it too
            disk.write_json(self._path, {"format": 1, **self._stored()})


def look_at_workdir(request: LookAtWorkdir) -> Looked:
    paths = (os.path.join(os.path.expanduser("~"), os.path.expanduser(x)) for x in request.workdirs)
    path = next(filter(os.path.isdir, paths), None)
    if path is None:
        return {"folders": []}
    known = OrderFile.of_workdir(path)
    state, spans = known.state(path), known.spans
    if request.age is not None:
        spans = [[time.time_ns() - int(request.age * 1e9), FOR_EVER]]
    if request.seeks_outputs:
        from ...files.tree import find_written

        found = find_written(path, spans) if spans else None
        state["has_outputs"] = None if found == "" else found is not None
    return {"folders": [state]}
