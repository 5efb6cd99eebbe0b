"""The node's part in `pull`: which files of a job's folder are the job's own work, and whole."""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import stat
import time
from typing import TYPE_CHECKING, Iterable, Iterator

from ...files.tree import PAGE, find_written, walk
from ...wire.copy import Entry, Listed, ListFiles, Problem
from ..folder.history import History
from ..folder.makers import UNNOTED
from ..folder.orders import FOR_EVER
from ..folder.place import JobFolder, folder_around
from ..folder.record import CodeRecord
from .writers import OpenFiles

if TYPE_CHECKING:
    from ..folder.makers import Foreign

CLOCK_SLACK = 0.05  # files get their times from a coarse clock


class Outputs:
    def __init__(self, request: ListFiles) -> None:
        self._request, self._folder, self._now = request, request.folder, time.time()
        self._since = self._now - request.age - CLOCK_SLACK
        self._page = self._new_page()
        self._found: list[str] = []
        self._problems: list[Problem] = []
        self._older = self._later = 0
        self._sent: set[str] = set()
        self._has_history = False  # the node knows who has written the outputs
        self._foreign: dict[str, Foreign] = {}
        self._is_contested = False
        self._followed: list[str] = []
        folder = folder_around(self._folder)
        if folder:
            self._read_history(folder)
        self._only_new = not (folder or request.paths)
        self._entries = self._walk(request.paths or ["."])

    def next_page(self) -> Listed:
        entries = list(itertools.islice(self._entries, PAGE))
        page, self._page = self._page, self._new_page()
        open_files = OpenFiles()
        for entry in (one for one in entries if one.is_file and one.inode in open_files.inodes):
            with contextlib.suppress(OSError):
                info = os.stat(f"{self._folder}/{entry.name}")
                if (is_growing := open_files.is_growing(entry.name, info)) is not None:
                    page["growing" if is_growing else "unfinished"].append(entry.name)
        problems, self._problems[:] = self._problems[:], []
        return {
            **page,
            "entries": entries,
            "found": self._found,
            "older": self._older,
            "later": self._later,
            "is_contested": self._is_contested,
            "problems": problems,
        }

    @staticmethod
    def _new_page() -> Listed:
        return {
            "entries": [],
            "found": [],
            "older": 0,
            "later": 0,
            "is_contested": False,
            "problems": [],
            "conflicts": {},
            "growing": [],
            "unfinished": [],
        }

    def _read_history(self, folder: JobFolder) -> None:
        inside, series = folder.inside(self._folder), self._request.series
        prefix = "" if inside == "." else inside + "/"

        def below(names: Iterable[str]) -> dict[str, str]:
            return {name[len(prefix) :]: name for name in names if name.startswith(prefix)}

        record = CodeRecord(folder)
        history = History(record)
        sent = below({*record.files, *record.pushed})
        self._sent = {name for name, whole in sent.items() if record.ours(whole)}
        foreign = history.foreign(series)
        self._foreign = {name: foreign[whole] for name, whole in below(foreign).items()}
        self._has_history = series in history.jobs
        others = {history.jobs[job]["series"] for job in history.latest} - {series, UNNOTED}
        self._is_contested = bool(others)
        if prefix and not self._request.paths:
            own = {job for job, note in history.jobs.items() if note["series"] == series}
            above = (name for name in history.made_by(own) if not name.startswith(prefix))
            for name in itertools.islice(above, 1):
                why = "the job has also written outside its --workdir; the PATH .. gets all of that"
                self._problems.append(Problem(os.path.relpath(name, inside), why))
        for name, one in self._foreign.items() if not self._request.paths else ():
            if one["is_gone"] and one["was_ours"] and one["is_news"]:
                self._page["conflicts"][name] = f"job {one['job']} has since removed it"

    def _walk(self, paths: list[str]) -> Iterator[Entry]:
        for path in paths:
            whole = os.path.join(self._folder, path)
            pattern = os.path.join(glob.escape(self._folder), path)
            for match in (
                [whole] if os.path.exists(whole) else sorted(glob.glob(pattern, recursive=True))
            ):
                name = os.path.relpath(match, self._folder)
                if not os.path.exists(match):
                    continue
                if path not in self._found:
                    self._found.append(path)
                name = "" if name == "." else name
                roots = {self._folder: "", os.path.realpath(match): name}
                for entry in walk(match, name, self._problems, roots, self._follows, self._is_work):
                    if entry.name == name and entry.is_file:
                        self._note_conflict(name, os.stat(match))
                    if not entry.is_folder or self._is_new_and_empty(entry.name):
                        yield entry

    def _follows(self, path: str, name: str) -> bool:
        """A link out of the folder may lead to the job's checkpoints, or to a large data set."""
        spans = [[int(self._since * 1e9), FOR_EVER]]
        if name in self._foreign and not self._foreign[name]["was_ours"]:
            return False
        if not os.path.isdir(path):
            return os.stat(path).st_ctime >= self._since
        written = find_written(path, spans)
        if written == "" and os.lstat(path).st_ctime >= self._since and name not in self._sent:
            why = "it is a link to a folder that is too large to search; name it as a PATH"
            self._problems.append(Problem(name, why))
        if written:
            self._followed.append(f"{name}/")
        return bool(written)

    def _is_work(self, name: str, info: os.stat_result) -> bool:
        if stat.S_ISDIR(info.st_mode):
            is_target = os.path.lexists(f"{self._folder}/{name}/{self._request.marker}")
            return not is_target and os.path.basename(name) != "__pycache__"
        only_new = self._only_new or name.startswith(tuple(self._followed))
        if only_new and info.st_ctime < self._since:
            self._older += 1
            return False
        is_followed = name in self._sent and os.path.islink(f"{self._folder}/{name}")
        is_sent = name in self._sent and not (is_followed and stat.S_ISREG(info.st_mode))
        if is_sent:
            return False
        if name in self._foreign and not self._foreign[name]["was_ours"]:
            self._later += 1
            return False
        self._note_conflict(name, info)
        return True

    def _note_conflict(self, name: str, info: os.stat_result) -> None:
        """Note it if what is there is not the version that the series has left."""
        foreign, is_behind_link = self._foreign.get(name), name.startswith(tuple(self._followed))
        is_noted = self._has_history and not is_behind_link
        job = foreign["job"] if foreign else None if is_noted else self._job_at(info.st_ctime)
        ended = min((end for other, _, end in self._request.jobs if not other), default=0)
        if job:
            self._page["conflicts"][name] = f"job {job} has since written it"
        elif is_behind_link and self._now - info.st_ctime < ended - CLOCK_SLACK:
            self._page["conflicts"][name] = "it was written after the job had ended"

    def _job_at(self, moment: float) -> str | None:
        """Where the node has no history, go by the times at which the launcher saw jobs run."""
        age = self._now - moment
        running = [job for job, began, ended in self._request.jobs if ended <= age <= began]
        return running[-1] if running and all(running) else None

    def _is_new_and_empty(self, name: str) -> bool:
        """Only an empty folder needs an entry. Other folders are created with their files."""
        path = f"{self._folder}/{name}"
        try:
            return os.stat(path).st_ctime >= self._since and not os.listdir(path)
        except OSError:
            return False
