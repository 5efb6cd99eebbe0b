"""A node's part in the exchange of outputs before a start. `plan.exchange` has the rules."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import stat
import time
from fnmatch import fnmatchcase
from itertools import islice
from typing import TYPE_CHECKING, Any, Callable, Iterator, Sequence

from ...files import disk
from ...files.tree import is_log, walk
from ...files.writer import FULL, Writer
from ...wire.copy import Wanted, with_names
from ...wire.errors import Refused
from ...wire.session import Claim
from ...wire.share import (
    FOLDER,
    MOST_NAMES,
    ExpectShared,
    FetchShared,
    FinishShared,
    ListShared,
    WriteShared,
    item_of,
)
from .. import sharing
from ..folder.history import History
from ..folder.ledger import Ledger, version_of
from ..folder.place import folder_around
from ..folder.record import PUSHED, CodeRecord, is_folder
from ..folder.update import SET_ASIDE, above
from ..workdir import absolute
from .writers import OpenFiles

if TYPE_CHECKING:
    from ...wire.copy import Batch, Entry, Piece, Problem, Written
    from ...wire.link import Done, Route
    from ...wire.share import Fetched, Item, Shared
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
        ]

    def _list(self, request: ListShared) -> Shared:
        root = Root(request, self._workspace.setup_span if self._workspace else ())
        try:
            answer = root.look()
        finally:
            if root.is_ours:
                self._roots[root.path] = root
        if self._workspace and request.root and root.path not in self._workspace.shared:
            self._workspace.shared += root.tops()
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
        return {}


class Root:
    """One folder whose files, or some of them, are exchanged."""

    def __init__(self, request: ListShared, setup_span: Sequence[int]) -> None:
        self.is_ours = False  # we have locked it
        self.arriving: Iterator[Batch] = iter(())
        self._request, self._setup_span = request, setup_span
        workdir = absolute(request.workdir)
        self._folder = None if request.root else folder_around(workdir)
        self._record = CodeRecord(self._folder) if self._folder else None
        root = os.path.join(workdir, os.path.expanduser(request.root or "."))
        self.path = self._folder.path if self._folder else os.path.normpath(root)
        self._inside = self._folder.inside(workdir) if self._folder else "."
        patterns = (os.path.normpath(f"{self._inside}/{one}") for one in request.patterns)
        self._patterns = list(patterns) or ["."]
        self._entries: dict[str, Entry] = {}
        self._placed: dict[str, Item | None] = {}
        self._writer = Writer(self.path)
        self._writer.objection, self._writer.on_placed = self._objection, self._note_placed

    def tops(self) -> list[str]:
        return [os.path.join(self.path, _literal_part(one)) for one in self._patterns]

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
        if request.marker:
            os.makedirs(self.path, exist_ok=True)
            place = os.path.dirname(self._folder.file("")) if self._folder else self.path
            claim = Claim(folder=place, marker=request.marker, number=request.number)
            answer["first"] = sharing.claim(claim)["first"]
            if answer["first"] != request.number:
                return answer
            if not self._lock():
                return {**answer, "is_locked": True}
        self._ledger = ledger = Ledger(self.path, self._folder)
        self._entries = dict(islice(self._walk(), MOST_NAMES + 1))
        if len(self._entries) > MOST_NAMES:
            return {**answer, "has_too_many": True, "start": ledger.start}
        if self.is_ours:
            self._wind_up()
        else:
            ledger.settle({name: version_of(one) for name, one in self._entries.items()})
        items = ledger.update(self._entries, self._kind_of)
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
        self._coming = {name: item_of(row) for name, row in request.coming.items()}
        ledger.expected = {**request.leaving, **request.coming}  # type: ignore[dict-item]
        ledger.folders = request.folders
        ledger.starters = {**request.starters, **ledger.starters}
        if not ledger.expected:
            return
        leaving = [name for name in request.leaving if self._is_as_listed(name)]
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

    def _lock(self) -> bool:
        path = Ledger.path_of(self.path, self._folder) + "-lock"
        disk.make_private(os.path.dirname(path))
        fd = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self.is_ours = disk.lock_or_close(fd, fcntl.LOCK_EX | fcntl.LOCK_NB) is not None
        self._lock_fd = fd
        return self.is_ours

    def _walk(self) -> Iterator[tuple[str, Entry]]:
        """What we may not read is left out: on a shared disk, no node could read it either."""
        for pattern, top in zip(self._patterns, self.tops()):
            name, matches = _literal_part(pattern), _matcher(pattern)
            roots = {self.path: "", top: name}
            entries = walk(top, name, [], roots, lambda *_: False, self._is_output)
            for entry in entries if os.path.exists(top) else ():
                if matches(entry.name) and self._is_item(entry):
                    yield entry.name, entry

    def _is_output(self, name: str, info: os.stat_result) -> bool:
        if not stat.S_ISDIR(info.st_mode):
            return True
        is_ours = name == SET_ASIDE or os.path.basename(name) == "__pycache__"
        return not (is_ours or os.path.exists(f"{self.path}/{name}/pyvenv.cfg"))

    def _is_item(self, entry: Entry) -> bool:
        record, path = self._record, f"{self.path}/{entry.name}"
        if not entry.link and not os.access(path, os.R_OK):
            return False
        if entry.is_folder:
            return not (record and entry.name in record.code["folders"]) and not os.listdir(path)
        is_listed = record and entry.name in record.files
        return not (record and is_listed) or record.ours(entry.name) in (None, PUSHED)

    def _kind_of(self, name: str) -> str:
        record, span = self._record, self._setup_span
        if record and name in record.pushed and record.ours(name) == PUSHED:
            return "copy"
        with contextlib.suppress(OSError):
            is_new = span and span[0] <= os.lstat(f"{self.path}/{name}").st_ctime_ns <= span[1]
            if is_new and not self._request.is_beside:
                return "setup"
        return "own"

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
            return bool(self._record and self._record.ours(name))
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
        path, named = f"{self.path}/{name}", above(f"{top}/x" for top in self._named_tops())
        for folder in sorted(above([name]) - named):
            if os.path.islink(f"{self.path}/{folder}"):
                raise Refused(f"cannot bring {name}: {self.path}/{folder} is a link there")
        os.makedirs(path if item.size == FOLDER else os.path.dirname(path), exist_ok=True)
        if item.link and self._is_as_listed(name):
            self._writer.make_link(name, item.link)
        if not item.is_file:
            self._ledger.note(name, item, list(item.version))
            self._placed[name] = item

    def _named_tops(self) -> Iterator[str]:
        return (_literal_part(one) for one in self._patterns if one != ".")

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


def _literal_part(pattern: str) -> str:
    """Return the folders at the start of the pattern that have no wildcard, or all of a path."""
    literal = re.split(r"[*?[]", pattern)[0]
    return "" if pattern == "." else pattern if literal == pattern else os.path.dirname(literal)


def _matcher(pattern: str) -> Callable[[str], bool]:
    if _literal_part(pattern) in (pattern, "") and not re.search(r"[*?[]", pattern):
        return lambda name: True
    forms = {form + below for form in (pattern, pattern.replace("**/", "")) for below in ("", "/*")}
    return lambda name: any(fnmatchcase(name, form) for form in forms)
