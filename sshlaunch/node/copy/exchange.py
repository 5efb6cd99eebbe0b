"""A node's part in the exchange of outputs before a start. `plan.exchange` has the rules."""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from itertools import islice
from typing import TYPE_CHECKING, Any, Iterator

from ...files import disk
from ...files.tree import is_log
from ...files.writer import FULL, Writer
from ...wire.copy import Wanted, with_names
from ...wire.errors import Refused
from ...wire.session import Claim
from ...wire.share import (
    FOLDER,
    MOST_NAMES,
    ExpectShared,
    FetchShared,
    FindUnshared,
    FinishShared,
    ListShared,
    WriteShared,
    item_of,
)
from .. import sharing
from ..folder.history import History
from ..folder.ledger import Ledger, ledger_path, version_of
from ..folder.place import folder_around
from ..folder.record import CodeRecord, is_folder
from ..folder.update import SET_ASIDE, above
from ..workdir import absolute
from .selection import Selection
from .writers import OpenFiles

if TYPE_CHECKING:
    from ...wire.copy import Batch, Entry, Piece, Problem, Written
    from ...wire.link import Done, Route
    from ...wire.share import Fetched, Item, Shared, Unshared
    from ..prepare.survey import Workspace
    from .requests import Copying

FETCH_SECONDS = 0.5  # between two reports of progress


class Exchange:
    def __init__(self, copying: Copying, workspace: Workspace | None) -> None:
        """Only a node of the job has a `workspace`. Any other just gives its files."""
        self._copying, self._workspace = copying, workspace
        self._roots: dict[str, Root] = {}

    def routes(self) -> list[Route]:
        in_order = self._copying.worker.in_order
        return [
            ListShared.served_by(in_order(self._list)),
            ExpectShared.served_by(in_order(self._expect)),
            FetchShared.served_by(in_order(self._fetch)),
            WriteShared.served_by(in_order(self._write)),
            FinishShared.served_by(in_order(self._finish)),
            FindUnshared.served_by(in_order(self._find_unshared)),
        ]

    def _list(self, request: ListShared) -> Shared:
        workspace = self._workspace
        root = Root(request, workspace.setups.spans if workspace else [])
        try:
            answer = root.look()
        finally:
            if root.is_ours:
                self._roots[root.path] = root
        if workspace:
            workspace.shared[root.path] = root
        return answer

    def _expect(self, request: ExpectShared) -> Done:
        if request.offered and self._copying.relay:
            self._copying.relay.offered[request.path] = set(request.offered)
        self._roots[request.path].expect(request)
        return {}

    def _fetch(self, request: FetchShared) -> Fetched:
        root, relay = self._roots[request.path], self._copying.relay
        if request.wanted and relay:
            wanted = list(map(Wanted._make, request.wanted))
            root.arriving = relay.batches(request.peer, request.their_path, wanted)
        fetched: Fetched = {"size": 0, "problems": [], "is_done": False}
        deadline = time.monotonic() + FETCH_SECONDS
        for batch in root.arriving:
            fetched["problems"] += [*batch["problems"], *root.write(batch)]
            fetched["size"] += len(batch["data"])
            if time.monotonic() > deadline:
                return fetched
        return {**fetched, "is_done": True}

    def _write(self, request: WriteShared) -> Written:
        batch: Batch = {
            "pieces": request.pieces,
            "problems": request.problems,
            "data": request.data,
        }
        return {"problems": self._roots[request.path].write(with_names(batch))}

    def _finish(self, request: FinishShared) -> Done:
        if root := self._roots.pop(request.path, None):
            root.finish(request)
        if self._workspace:
            self._workspace.exchanged = time.time_ns()
            if request.start is not None:
                self._workspace.setups.forget()
        return {}

    def _find_unshared(self, _: FindUnshared) -> Unshared:
        return {"has_any": bool(self._workspace and self._workspace.has_unshared())}


class Root:
    """One folder whose files, or some of them, are exchanged."""

    def __init__(self, request: ListShared, setups: list[list[int]]) -> None:
        self.is_ours = False  # we have locked it
        self.arriving: Iterator[Batch] = iter(())
        self._request, self._setups = request, setups
        workdir = absolute(request.workdir)
        self._folder = None if request.root else folder_around(workdir)
        self._record = CodeRecord(self._folder) if self._folder else None
        root = os.path.join(workdir, os.path.expanduser(request.root or "."))
        self.path = self._folder.path if self._folder else os.path.normpath(root)
        self._inside = self._folder.inside(workdir) if self._folder else "."
        patterns = (os.path.normpath(f"{self._inside}/{one}") for one in request.patterns)
        self.selection = Selection(self.path, list(patterns) or ["."], self._record)
        self._entries: dict[str, Entry] = {}
        self._placed: dict[str, Item | None] = {}
        self._writer = Writer(self.path)
        self._writer.objection, self._writer.on_placed = self._objection, self._note_placed

    def has(self, path: str) -> bool:
        name = os.path.relpath(path, self.path)
        return not name.startswith("../") and self.selection.has(name)

    def top_paths(self) -> list[str]:
        return self.selection.top_paths()

    def note_end(self) -> None:
        """If the job itself has removed a path of --share, that is no lost disk."""
        missing = [top for top in self.selection.tops if not os.path.lexists(f"{self.path}/{top}")]
        with contextlib.suppress(OSError):
            if missing and self.is_ours and self._lock():
                with contextlib.closing(self):
                    ledger = Ledger(self._ledger.path, self.path)
                    ledger.note_removal(missing)
                    ledger.save()

    def look(self) -> Shared:
        request = self._request
        answer: Shared = {
            "path": self.path,
            "inside": self._inside,
            "first": request.number,
            "is_locked": False,
            "has_too_many": False,
            "items": {},
            "folders": {},
            "starters": {},
            "start": 0,
            "last_exchange": 0,
            "free": 0,
        }
        selection = self.selection
        missing = [top for top in selection.tops if not os.path.exists(f"{self.path}/{top}")]
        if request.marker:
            answer["first"] = self._claim(request.marker)
            if answer["first"] != request.number:
                return answer
            if not self._lock():
                return {**answer, "is_locked": True}
        self._ledger = ledger = Ledger(self._ledger_path(), self.path)
        ledger.forget(missing)
        new = [[start, end, ledger.began or start] for start, end in self._setups]
        selection.setups, selection.known = [*ledger.setups, *new], ledger.rows
        self._entries = dict(islice(selection.entries(), MOST_NAMES + 1))
        ledger.setups = selection.used_setups
        if len(self._entries) > MOST_NAMES:
            return {**answer, "has_too_many": True, "start": ledger.start}
        if self.is_ours:
            self._wind_up()
        else:
            ledger.settle({name: version_of(one) for name, one in self._entries.items()})
        items = ledger.update(self._entries, selection.is_pushed)
        for name in self._unfinished() if request.is_beside else ():
            items[name] = [*items[name][:4], "open", items[name][5]]
        folders = {}
        for name in above(self._entries):
            with contextlib.suppress(OSError):
                info = os.stat(f"{self.path}/{name}")
                folders[name] = [info.st_mtime_ns, info.st_mode & 0o777]
        return {
            **answer,
            "items": items,  # type: ignore[typeddict-item]
            "folders": folders,
            "starters": ledger.starters,
            "start": ledger.start,
            "last_exchange": ledger.last_exchange,
            "free": disk.free_bytes(self.path) if self.is_ours else 0,
        }

    def expect(self, request: ExpectShared) -> None:
        ledger = self._ledger
        for name in request.per_node:
            ledger.rows[name][5] = True
        for name, row in request.deleted.items():
            ledger.note(name, item_of(row), ledger.rows[name][6])
        self._coming = {name: item_of(row) for name, row in request.coming.items()}
        ledger.expected = {**request.leaving, **request.coming}  # type: ignore[dict-item]
        ledger.folders = request.folders
        ledger.starters = {**request.starters, **ledger.starters}
        if not ledger.expected:
            return
        listed = (name for name in request.leaving if name in self._entries)
        leaving = list(filter(self._is_as_listed, listed))
        try:
            ledger.save()
        except OSError as error:  # removing a copy may be what makes room for this note
            if error.errno not in FULL or not leaving:
                raise
            self._remove(leaving)
            ledger.save()
        self._remove(leaving)
        for name in filter(self._is_as_listed, request.set_aside):
            os.renames(f"{self.path}/{name}", f"{self.path}/{SET_ASIDE}/{time.time_ns()}/{name}")
        for name, item in self._coming.items():
            self._prepare(name, item)

    def write(self, batch: Batch) -> list[Problem]:
        if not all(piece.name in self._coming for piece in batch["pieces"]):
            raise Refused("another node has sent a file that was not asked for")
        return self._writer.write(batch)

    def finish(self, request: FinishShared) -> None:
        ledger, had_work = self._ledger, bool(self._ledger.expected)
        with contextlib.closing(self):
            self._writer.close()
            for name in self._placed:
                del ledger.expected[name]
            paths = (name for name in ledger.expected if os.path.lexists(f"{self.path}/{name}"))
            self._entries = {name: self._entries[name] for name in paths if name in self._entries}
            self._wind_up()
            if request.start is not None:
                ledger.began = ledger.began if self._request.is_beside else time.time_ns()
                ledger.start = request.start
                ledger.starters.setdefault(str(float(request.start)), request.starter)
                ledger.last_exchange = request.start if request.had_others else ledger.last_exchange
            try:
                ledger.save()
            except OSError as error:  # a job may start on a full disk
                if had_work or error.errno not in FULL:
                    raise

    def close(self) -> None:
        self._writer.close()
        os.close(self._lock_fd)

    def _ledger_path(self) -> str:
        return ledger_path(self.path, self._folder, self._places()[self._folder is not None :])

    def _lock(self) -> bool:
        path = self._ledger_path() + "-lock"
        disk.make_private(os.path.dirname(path))
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.is_ours = disk.lock_or_close(fd, fcntl.LOCK_EX | fcntl.LOCK_NB) is not None
        self._lock_fd = fd
        return self.is_ours

    def _claim(self, marker: str) -> int:
        """Return the first host that shares all of the selection with us."""
        number, places = self._request.number, self._places()
        for place in places:
            os.makedirs(place, exist_ok=True)
        claims = (Claim(folder=place, marker=marker, number=number) for place in places)
        firsts = [sharing.claim(one)["first"] for one in claims]
        return number if number in firsts else firsts[-1]

    def _places(self) -> list[str]:
        """Return a folder on each disk that the selection is on. A link may lead to another."""
        main = os.path.dirname(self._folder.file("")) if self._folder else self.path
        tops = (one for one in self.selection.top_paths() if one != self.path)
        links = (one for one in tops if os.path.islink(one) or os.path.ismount(one))
        return [main, *(os.path.realpath(one) for one in links if not os.path.isfile(one))]

    def _unfinished(self) -> Iterator[str]:
        open_files = OpenFiles()
        for name, entry in self._entries.items():
            if entry.is_file and entry.inode in open_files.inodes and not is_log(name):
                with contextlib.suppress(OSError):
                    if open_files.is_growing(name, os.stat(f"{self.path}/{name}")) is not None:
                        yield name

    def _is_as_listed(self, name: str) -> bool:
        entry = self._entries.get(name)
        try:
            info = os.lstat(f"{self.path}/{name}")
        except (FileNotFoundError, NotADirectoryError):
            return True
        if entry is None:
            return self.selection.may_replace(name, info)
        is_same = not entry.is_file or (info.st_size, info.st_mtime_ns) == (entry.size, entry.mtime)
        return is_same and info.st_ino == entry.inode

    def _remove(self, names: list[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):  # it is gone, or is a folder that is no longer empty
                (os.rmdir if is_folder(f"{self.path}/{name}") else os.unlink)(f"{self.path}/{name}")
        code = self._record.code["folders"] if self._record else {}
        for name in sorted(above(names) - code.keys(), reverse=True):
            with contextlib.suppress(OSError):
                os.rmdir(f"{self.path}/{name}")

    def _prepare(self, name: str, item: Item) -> None:
        """Make the folders above it. A link and an empty folder need nothing more."""
        path, named = f"{self.path}/{name}", above(f"{top}/x" for top in self.selection.tops if top)
        for folder in sorted(above([name]) - named):
            if os.path.islink(f"{self.path}/{folder}"):
                raise Refused(f"cannot bring {name}: {self.path}/{folder} is a link there")
        os.makedirs(path if item.size == FOLDER else os.path.dirname(path), exist_ok=True)
        if item.link and self._is_as_listed(name):
            self._writer.make_link(name, item.link)
        if not item.is_file:
            self._ledger.note(name, item, list(item.version))
            self._placed[name] = item

    def _objection(self, name: str, draft: str) -> str | None:
        return None if self._is_as_listed(name) else "a job has just written it there"

    def _note_placed(self, piece: Piece, info: os.stat_result | None) -> None:
        info, item = info or os.lstat(f"{self.path}/{piece.name}"), self._coming[piece.name]
        self._ledger.note(piece.name, item, [info.st_size, info.st_mtime_ns, ""])
        self._placed[piece.name] = item

    def _wind_up(self) -> None:
        """Complete the notes of an exchange, be it this one or one that was cut short."""
        ledger = self._ledger
        for folder in {"", *above(ledger.expected)} if ledger.expected else ():
            with contextlib.suppress(OSError):
                for name in os.listdir(f"{self.path}/{folder}"):
                    path = f"{self.path}/{folder}/{name}"
                    if name.startswith(disk.OURS) and not os.path.islink(path):
                        os.unlink(path)
        versions = {name: version_of(one) for name, one in self._entries.items()}
        changes, self._placed = {**ledger.settle(versions), **self._placed}, {}
        for name, (mtime, mode) in ledger.folders.items():
            with contextlib.suppress(OSError):
                os.chmod(f"{self.path}/{name}", mode | 0o700)
                os.utime(f"{self.path}/{name}", ns=(mtime, mtime))
        ledger.folders = {}
        if changes and self._record:
            starters: dict[str, Any] = {
                name: item and ledger.starters.get(str(float(item.start)), {})
                for name, item in changes.items()
            }
            with self._record.folder.turn():
                History(self._record).note_copies(starters)
