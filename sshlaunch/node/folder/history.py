"""The jobs that have run in a job folder, what they wrote, and the queued jobs that wait for it.

Change it only in the folder's turn.
"""

from __future__ import annotations

import contextlib
import json
import os
from itertools import islice

from ...files import disk
from . import makers
from .makers import UNNOTED
from .record import is_folder, stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Collection, Mapping

    from ...wire.folder import Hold, Run
    from ...wire.share import Starter
    from .makers import Foreign, JobNote, Output
    from .record import CodeRecord

MOST_OUTPUTS = 200_000  # whose makers are noted


class History:
    def __init__(self, record: CodeRecord) -> None:
        self._record = record
        stored = _read(record.folder.file(".jobs"))
        self.jobs: dict[str, JobNote] = stored.get("jobs", {})  # in the order of their starts
        self.latest: list[str] = stored.get("latest", [])  # those since the outputs were listed
        self.removed: list[str] = stored.get("removed", [])  # `rm --outputs` has named these
        self.holds: dict[str, Hold] = stored.get("holds", {})
        was_used = os.path.exists(record.folder.file(".order"))
        if not self.jobs and (was_used or (record.kind is None and record.last_used())):
            note: JobNote = {"name": "?", "series": UNNOTED, "brought_by": "", "workdir": ""}
            self.jobs, self.latest = {UNNOTED: note}, [UNNOTED]

    def save(self) -> None:
        path = self._record.folder.file(".jobs")
        stored = {name: getattr(self, name) for name in ("jobs", "latest", "removed", "holds")}
        if self.jobs or self.holds:
            content = json.dumps({"format": 1, **stored}).encode()
            disk.write_atomically(path, content, durable=bool(self.holds))
        else:
            disk.remove_tree(path)

    def waiting(self, but: Collection[str] = ()) -> list[Hold]:
        """Return the holds, each with those of its jobs that have yet to start here."""
        holds: list[Hold] = [
            {**hold, "jobs": [job for job in hold["jobs"] if job not in self.jobs]}
            for key, hold in self.holds.items()
            if key not in but
        ]
        return [hold for hold in holds if hold["jobs"]]

    def drop_holds(self, keys: Collection[str]) -> None:
        self.holds = {hold["id"]: hold for hold in self.waiting(but=keys)}

    def outputs(self) -> dict[str, Output]:
        """List the folder now."""
        known = _read(self._record.folder.file(".outputs"))
        named = {job for one in known.values() for jobs in one["makers"] for job in jobs}
        is_whole = named <= self.jobs.keys()  # if not, the list of jobs has been lost
        now = dict(islice(self._record.outputs(), MOST_OUTPUTS))
        return makers.after_changes(known if is_whole else {}, now, self.latest, self.jobs)

    def foreign(self, series: str) -> dict[str, Foreign]:
        is_alone = all(note["series"] == series for note in self.jobs.values())
        return {} if is_alone else makers.foreign(self.outputs(), self.jobs, series)

    def made_by(self, jobs: Collection[str]) -> list[str]:
        return makers.made_by(self.outputs(), jobs, self.jobs)[0]

    def settle(self, *, is_in_use: bool, forgets: Collection[str] = ()) -> None:
        """Credit what has been written so far, before another job comes."""
        if self.jobs:
            outputs = self.outputs()
            for name in forgets:
                outputs.pop(name, None)
            disk.write_json(self._record.folder.file(".outputs"), outputs)
        self.latest = self.latest if is_in_use else []
        self.save()

    def note_moves(self, moves: Mapping[str, str]) -> None:
        """`moves` has files and folders, with their new paths."""
        path = self._record.folder.file(".outputs")
        known = _read(path)
        for old, new in moves.items():
            for name in [name for name in known if f"{name}/".startswith(f"{old}/")]:
                known[new + name[len(old) :]] = known.pop(name)
        disk.write_json(path, known)

    def note_copies(self, starters: Mapping[str, Starter | None]) -> None:
        """Credit copies to the jobs that wrote them on other nodes. None is for a removal."""
        path = self._record.folder.file(".outputs")
        known = _read(path)
        for name, starter in starters.items():
            earlier = known.pop(name, {"makers": []})["makers"]
            with contextlib.suppress(OSError):
                if starter is not None and not is_folder(f"{self._record.folder.path}/{name}"):
                    last = [[self._know(starter)]] if starter else []
                    now = stamp(f"{self._record.folder.path}/{name}")
                    known[name] = {
                        "stamp": now,
                        "makers": earlier if earlier[-1:] == last else earlier + last,
                    }
        self.save()
        disk.write_json(path, known)

    def _know(self, starter: Starter) -> str:
        if starter["job"] not in self.jobs:
            note: JobNote = {
                "name": starter["name"],
                "series": starter["series"],
                "brought_by": self._record.brought_by,
                "workdir": "",
            }
            self.jobs = {starter["job"]: note, **self.jobs}
        return starter["job"]

    def begin(self, run: Run, workdir: str) -> None:
        note: JobNote = {
            "name": run["name"],
            "series": run["series"],
            "brought_by": self._record.brought_by,
            "workdir": os.path.normpath(self._record.folder.inside(workdir)),
        }
        self.jobs[run["job"]] = note
        if run["job"] not in self.latest:
            self.latest.append(run["job"])
        self.drop_holds(())
        self.save()

    def workdirs(self) -> set[str]:
        return {note["workdir"] for note in self.jobs.values()}


def _read(path: str) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        return dict(disk.read_json(path))
    return {}
