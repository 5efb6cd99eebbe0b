"""One process's use of a job folder, from taking it to leaving it tidy.

No other code enters a folder while a job has it. The agent holds its lock until the job has a final
verdict, also between attempts. A reboot releases the lock, so a restart checks the code again.
"""

from __future__ import annotations

import _thread
import contextlib
import fcntl
import os

from ...files import disk
from ...files.writer import FULL
from ...wire.errors import ROOM_HINT, DiskFull, LaunchError, Refused
from .history import History
from .place import JobFolder, all_roots, make_root
from .record import CodeRecord
from .store import Store
from .update import Update, pack, unpack

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ...wire.folder import CommitCode, Committed, Run, TakeFolder, Taken


def find(name: str, sync_root: str | None) -> JobFolder:
    """Return the folder of this name that has outputs, or else the one in the root asked for."""
    asked, *others = (JobFolder(f"{root}/{name}") for root in all_roots(sync_root))
    others = [one for one in others if one.is_known()]
    found = (one for one in (asked, *others) if CodeRecord(one).has_outputs())
    return next(found, asked) if others else asked


class FolderUse:
    def __init__(self) -> None:
        self.record: CodeRecord | None = None
        self._locks: list[int] = []
        self._turn = contextlib.ExitStack()  # from `take` to `commit`
        self._changing = _thread.allocate_lock()  # those two run in threads
        self._is_project = False  # the job has it as the project's folder
        self._leaves_old_code = False  # in the store
        self._taken: tuple[TakeFolder, Update, History] | None = None

    def take(self, request: TakeFolder) -> Taken:
        folder = find(request.name, request.root)
        with _full_disk_is_explained(folder), contextlib.ExitStack() as turn:
            make_root(folder.root)
            turn.enter_context(folder.turn())
            if not os.path.isdir(folder.path):  # removed by hand, so no job has deleted its files
                folder.forget_exchanges()
            record = CodeRecord(folder)
            history, is_in_use = History(record), folder.is_locked(".use")
            history.drop_holds(request.void_holds)
            holds = history.waiting(but=request.later_holds)
            is_held = any(hold["continues"] != request.job for hold in holds)
            if is_held or (is_in_use and record.brought_by != request.job):
                return {"is_busy": True, "path": folder.path, "staging": "", "wanted": []}
            with self._changing:
                history.settle(is_in_use=is_in_use)
                update = Update(record, request.code, set(request.pulled))
                turn.callback(disk.remove_tree, update.staging)
                wanted = update.stage(request.sizes, stores_code=request.stores_code)
                self.record, self._taken = record, (request, update, history)
                self._turn = turn.pop_all()
        return {"is_busy": False, "path": folder.path, "staging": update.staging, "wanted": wanted}

    def commit(self, _: CommitCode) -> Committed:
        assert self.record and self._taken
        record, (request, update, history) = self.record, self._taken
        with self._changing, self._turn, _full_disk_is_explained(record.folder):
            self._is_project = request.kind == "project"
            is_same = record.code == request.code
            self._leaves_old_code = record.is_stored and not is_same
            record.is_stored = request.stores_code or (record.is_stored and is_same)
            record.kind = "project" if record.kind == "project" else request.kind
            update.commit(request.job)
            if update.set_aside:
                history.note_moves(update.set_aside)
            self._hold(record.folder, ".use", ".open")
        return {"changed": len(update.due), "set_aside": update.set_aside}

    def enter(self, folder: JobFolder, job: str | None = None, *, is_restart: bool = False) -> None:
        """Use the folder with the code that it has. Work that is no `job` keeps no code out."""
        if self._locks:
            return
        with _full_disk_is_explained(folder), folder.turn(), self._changing:
            self.record = record = CodeRecord(folder)
            history = History(record)
            note = history.jobs.get(job) if job else None
            if note and note["brought_by"] != record.brought_by:
                raise Refused(
                    f"a later launch has changed the code in {folder.path}, so a restart would not"
                    " be the same job",
                    "launch the job again to continue with the code that you have now",
                )
            if record.is_half_updated:
                raise Refused(
                    f"a launch was cut short while it changed the code in {folder.path}",
                    "bring your current code with --sync",
                )
            if record.packed_as:
                unpack(record)
            if job and not is_restart:
                with contextlib.suppress(OSError):  # a job may run on a full disk
                    history.settle(is_in_use=folder.is_locked(".use"))
            self._hold(folder, *([".open", ".use"] if job else [".open"]))

    def note_start(self, run: Run, workdir: str) -> None:
        assert self.record
        with contextlib.suppress(OSError), self.record.folder.turn():
            History(self.record).begin(run, workdir)
            if self._is_project:
                os.utime(self.record.folder.file(".json"))

    def release(self) -> None:
        with self._changing:
            self._turn.close()
            while self._locks:
                os.close(self._locks.pop())

    def close(self) -> None:
        """Release the folder. The last to leave it makes it cost no more than its outputs."""
        self.release()
        if self.record is None:
            return
        folder = self.record.folder
        with contextlib.suppress(OSError, LaunchError):  # the next to leave tries again
            if self.record.kind in ("own", "trial"):
                with folder.turn():
                    if not folder.is_open():
                        self._put_away(CodeRecord(folder))
            if self._leaves_old_code:
                Store(folder.root).tidy()

    def _put_away(self, record: CodeRecord) -> None:
        history = History(record)
        if record.kind == "trial" or not (history.jobs or record.has_outputs()):
            record.folder.remove(keeps_holds=bool(history.waiting()))
            self._leaves_old_code |= record.is_stored
        elif record.kind == "own" and not record.is_half_updated:
            pack(record, history.workdirs())

    def _hold(self, folder: JobFolder, *suffixes: str) -> None:
        self._locks += filter(None, (folder.lock(one, fcntl.LOCK_SH) for one in suffixes))


@contextlib.contextmanager
def _full_disk_is_explained(folder: JobFolder) -> Iterator[None]:
    try:
        yield
    except DiskFull as error:
        error.hint = ROOM_HINT
        raise
    except OSError as error:
        if error.errno not in FULL:
            raise
        raise DiskFull(f"there is no room for the code in {folder.root}", ROOM_HINT) from None
