"""The node's side of --sync: a copy of the launcher's folder, which also holds the job's outputs.

A folder may have several numbered copies, because a copy is never changed while a job runs in it.
The node only reports the state of each copy. The launcher picks one number for all nodes.

Each copy has a `.use` lock, which is shared for a job and exclusive for an update. All copies of a
folder have one `.turn` lock, so that nodes that share a home folder take turns.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re

from ...files import disk
from ...files.copies import (
    PUSHED,
    CopyRecord,
    copy_around,
    digest_of,
    has_content,
    is_folder,
    lock,
    mode_of,
    own_file,
    stamp,
)
from ...files.locations import COPIES
from ...wire.sync import (
    CommitFiles,
    Copies,
    CopyState,
    FilesKept,
    FilesWanted,
    LeaveCopy,
    ListCopies,
    ListSent,
    OfferFiles,
)
from .sent import list_sent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.link import Route
    from ..loop import Loop

MOST_OUTPUTS = 2000  # how many outputs are checked to find the newest


def sent_files(folder: str) -> set[str] | None:
    """The files below `folder` that we sent and that are unchanged since, relative to `folder`.

    None if the folder is not a synced copy, and does not lie inside one.
    """
    copy = copy_around(folder)
    if copy is None:
        return None
    inside = os.path.relpath(os.path.realpath(folder), os.path.realpath(copy))
    prefix = "" if inside == "." else inside + "/"
    record = CopyRecord(copy)
    below = (name for name in {*record.files, *record.pushed} if name.startswith(prefix))
    return {name[len(prefix) :] for name in below if record.ours(name)}


def list_copies(request: ListCopies) -> Copies:
    """Report the state of each copy of a folder, and change no copy."""
    first = _copy_named(request.name, 1)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, _wait_for_turn(first))
        pattern = re.escape(request.name) + r"(?:-([1-9][0-9]*))?"
        found = (re.fullmatch(pattern, name) for name in os.listdir(os.path.dirname(first)))
        numbers = sorted({int(one[1] or 1) for one in found if one})
        copies: list[CopyState] = []
        for number in numbers:
            record = CopyRecord(_copy_named(request.name, number))
            used = record.last_used()
            copies.append(
                {
                    "number": number,
                    "folder": record.copy,
                    "used": used,
                    "outputs": _newest_output(record) if used else 0,
                    "busy": _is_busy(record, request.files),
                }
            )
    return {"copies": copies}


def _copy_named(name: str, number: int) -> str:
    return os.path.join(os.path.expanduser(COPIES), name if number == 1 else f"{name}-{number}")


def _wait_for_turn(first: str) -> int:
    os.makedirs(os.path.dirname(own_file(first, "")), 0o700, exist_ok=True)
    turn = lock(first, ".turn", fcntl.LOCK_EX)
    assert turn is not None
    return turn


def _is_busy(record: CopyRecord, files: dict[str, str]) -> bool:
    """Return whether a job uses the copy, and the copy would have to change to hold `files`."""
    use = lock(record.copy, ".use", fcntl.LOCK_EX | fcntl.LOCK_NB)
    if use is not None:
        os.close(use)
    return use is None and _Difference(record, files).changes_copy


def _newest_output(record: CopyRecord) -> int:
    """The time of the newest file that a job made or changed, or 0 if there is none."""
    times: list[int] = []
    for folder, subfolders, names in os.walk(record.copy):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):  # a running job may have just removed the file
                name, now = path[len(record.copy) + 1 :], stamp(path)
                is_untouched = any(known[1:] == now for known in record.files.get(name, []))
                if not (is_untouched or record.ours(name)):
                    times.append(max(1, now[1]))
            if len(times) >= MOST_OUTPUTS:
                return max(times)
    return max(times, default=0)


class _Difference:
    """The difference between a copy and the launcher's files."""

    def __init__(self, record: CopyRecord, files: dict[str, str]) -> None:
        self.obsolete = [name for name in record.files if name not in files and record.ours(name)]
        self.wanted: list[str] = []
        self.kept: list[str] = []  # files that a job wrote, which the launcher's do not replace
        for name, digest in files.items():
            path, ours = os.path.join(record.copy, name), record.ours(name)
            if ours == digest or (ours == PUSHED and digest_of(path) == digest):
                continue
            if ours or not record.is_inside(name) or not os.path.lexists(path) or is_folder(path):
                self.wanted.append(name)
            elif not has_content(path, digest):
                self.kept.append(name)
        is_in_vain = all(record.blocked.get(name) == files[name] for name in self.wanted)
        self.changes_copy = bool(self.obsolete) or not is_in_vain


class Copy:
    """One update: an offer, a copy into the staging folder, and a commit.

    The copy is then in use until `release`.
    """

    def __init__(self) -> None:
        self._turn: int | None = None
        self._use: int | None = None
        self._is_for_a_job = False

    def routes(self, loop: Loop) -> list[Route]:
        return [
            ListCopies.served_by(loop.threaded(list_copies)),
            ListSent.served_by(loop.threaded(list_sent)),
            OfferFiles.served_by(loop.threaded(self.offer)),
            CommitFiles.served_by(loop.threaded(self.commit)),
            LeaveCopy.heard_by(lambda _: self.release()),
        ]

    def offer(self, request: OfferFiles) -> FilesWanted:
        self.release()
        first = _copy_named(request.name, 1)
        self._turn = _wait_for_turn(first)
        self._folder = _copy_named(request.name, request.number)
        self._offered, self._record = request.files, CopyRecord(self._folder)
        self._difference = difference = _Difference(self._record, self._offered)
        self._use = lock(self._folder, ".use", fcntl.LOCK_EX | fcntl.LOCK_NB)
        if self._use is None and not difference.changes_copy:
            self._use = lock(self._folder, ".use", fcntl.LOCK_SH | fcntl.LOCK_NB)
            difference.kept, difference.wanted = difference.kept + difference.wanted, []
        elif self._use is not None:
            self._record.blocked = {}
        if self._use is None:
            self.release()
            return {"folder": self._folder, "staging": "", "wanted": [], "diverted": True}
        self._staging = own_file(first, ".staging")
        disk.remove_tree(self._staging)
        for parent in {"", *map(os.path.dirname, difference.wanted)}:
            os.makedirs(os.path.join(self._staging, parent), exist_ok=True)
        if not os.path.isdir(self._folder):
            self._record.save()  # save first, or the folder would look as if a job had used it
            os.mkdir(self._folder, 0o700)
        folder, staging, wanted = self._folder, self._staging, difference.wanted
        return {"folder": folder, "staging": staging, "wanted": wanted, "diverted": False}

    def commit(self, request: CommitFiles) -> FilesKept:
        record, difference = self._record, self._difference
        staged = {name: self._finish(name, request.links.get(name)) for name in difference.wanted}
        # List the old and the new version first, so that our files are known even after a crash.
        for name, path in staged.items():
            record.files.setdefault(name, []).append([self._offered[name], *stamp(path)])
        record.save()
        for name in difference.obsolete:
            os.unlink(os.path.join(self._folder, name))
            del record.files[name]
            self._remove_empty_parents(name)
        for name, path in staged.items():
            if self._has_room(name):
                os.replace(path, os.path.join(self._folder, name))
                del record.files[name][:-1]
            else:
                record.blocked[name] = self._offered[name]
                difference.kept.append(name)
                del record.files[name][-1]
        record.files = {name: versions for name, versions in record.files.items() if versions}
        for name in request.folders:
            self._has_room(name + "/")
        for name, mode in request.folder_modes.items():
            if record.is_inside(name + "/") and is_folder(os.path.join(self._folder, name)):
                os.chmod(os.path.join(self._folder, name), mode | 0o700)
        record.ignored, record.folders = request.ignored, request.folders
        record.save()
        disk.remove_tree(self._staging)
        if self._use is not None:
            fcntl.flock(self._use, fcntl.LOCK_SH)
        self._end_turn()
        self._is_for_a_job = request.is_for_a_job
        return {"kept": difference.kept}

    def note_start(self) -> None:
        """Mark the copy as used, so that later launches prefer it. Only a job's start counts."""
        if self._is_for_a_job:
            with contextlib.suppress(OSError):
                self._record.note_use()

    def release(self) -> None:
        use, self._use, self._is_for_a_job = self._use, None, False
        if use is not None:
            os.close(use)
        self._end_turn()

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn is not None:
            os.close(turn)

    def _has_room(self, name: str) -> bool:
        path = os.path.join(self._folder, name)
        if not self._record.is_inside(name):
            return False
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            return False
        return not os.path.lexists(path) or self._record.ours(name) is not None

    def _finish(self, name: str, link: str | None) -> str:
        path = os.path.join(self._staging, name)
        if link is not None:
            os.symlink(link, path)
            return path
        os.chmod(path, mode_of(self._offered[name]) | 0o400)
        # Move the mtime on by at least a second: Python checks a .pyc by whole seconds of mtime.
        earlier = max((version[2] for version in self._record.files.get(name, [])), default=0)
        time = max(os.stat(path).st_ctime_ns, earlier + 10**9)
        os.utime(path, ns=(time, time))
        return path

    def _remove_empty_parents(self, name: str) -> None:
        while os.path.dirname(name):
            name = os.path.dirname(name)
            try:
                os.rmdir(os.path.join(self._folder, name))
            except OSError:
                return
