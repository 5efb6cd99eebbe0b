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

from ..files import disk
from ..files.copies import (
    PUSHED,
    ROOT,
    Ledger,
    copy_around,
    digest_of,
    has_content,
    is_folder,
    lock,
    mode_of,
    own_file,
    stamp,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire import messages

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
    ledger = Ledger(copy)
    below = (name for name in {*ledger.files, *ledger.pushed} if name.startswith(prefix))
    return {name[len(prefix) :] for name in below if ledger.ours(name)}


def list_copies(request: messages.ListCopies) -> messages.Copies:
    """Report the state of each copy of a folder, and change no copy."""
    first = _copy_named(request["name"], 1)
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, _wait_for_turn(first))
        pattern = re.escape(request["name"]) + r"(?:-([1-9][0-9]*))?"
        found = (re.fullmatch(pattern, name) for name in os.listdir(os.path.dirname(first)))
        numbers = sorted({int(one[1] or 1) for one in found if one})
        copies: list[messages.CopyState] = []
        for number in numbers:
            ledger = Ledger(_copy_named(request["name"], number))
            used = ledger.last_used()
            copies.append(
                {
                    "number": number,
                    "folder": ledger.copy,
                    "used": used,
                    "outputs": _newest_output(ledger) if used else 0,
                    "busy": _is_busy(ledger, request["files"]),
                }
            )
    return {"copies": copies}


def _copy_named(name: str, number: int) -> str:
    return os.path.join(os.path.expanduser(ROOT), name if number == 1 else f"{name}-{number}")


def _wait_for_turn(first: str) -> int:
    os.makedirs(os.path.dirname(own_file(first, "")), 0o700, exist_ok=True)
    turn = lock(first, ".turn", fcntl.LOCK_EX)
    assert turn is not None
    return turn


def _is_busy(ledger: Ledger, files: dict[str, str]) -> bool:
    """Return whether a job uses the copy, and the copy would have to change to hold `files`."""
    use = lock(ledger.copy, ".use", fcntl.LOCK_EX | fcntl.LOCK_NB)
    if use is not None:
        os.close(use)
    return use is None and _Difference(ledger, files).changes_copy


def _newest_output(ledger: Ledger) -> int:
    """The time of the newest file that a job made or changed, or 0 if there is none."""
    times: list[int] = []
    for folder, subfolders, names in os.walk(ledger.copy):
        subfolders[:] = [name for name in subfolders if name != "__pycache__"]
        for path in (os.path.join(folder, name) for name in names):
            with contextlib.suppress(OSError):  # a running job may have just removed the file
                name, now = path[len(ledger.copy) + 1 :], stamp(path)
                is_untouched = any(known[1:] == now for known in ledger.files.get(name, []))
                if not (is_untouched or ledger.ours(name)):
                    times.append(max(1, now[1]))
            if len(times) >= MOST_OUTPUTS:
                return max(times)
    return max(times, default=0)


class _Difference:
    """The difference between a copy and the launcher's files."""

    def __init__(self, ledger: Ledger, files: dict[str, str]) -> None:
        self.obsolete = [name for name in ledger.files if name not in files and ledger.ours(name)]
        self.wanted: list[str] = []
        self.kept: list[str] = []  # files that a job wrote, which the launcher's do not replace
        for name, digest in files.items():
            path, ours = os.path.join(ledger.copy, name), ledger.ours(name)
            if ours == digest or (ours == PUSHED and digest_of(path) == digest):
                continue
            if ours or not ledger.is_inside(name) or not os.path.lexists(path) or is_folder(path):
                self.wanted.append(name)
            elif not has_content(path, digest):
                self.kept.append(name)
        is_in_vain = all(ledger.blocked.get(name) == files[name] for name in self.wanted)
        self.changes_copy = bool(self.obsolete) or not is_in_vain


class Copy:
    """One update: offer, any number of puts, commit. The copy is then in use until `release`."""

    def __init__(self) -> None:
        self._turn: int | None = None
        self._use: int | None = None
        self._is_for_a_job = False

    def offer(self, request: messages.OfferFiles) -> messages.FilesWanted:
        self.release()
        first = _copy_named(request["name"], 1)
        self._turn = _wait_for_turn(first)
        self._folder = _copy_named(request["name"], request["number"])
        self._offered, self._ledger = request["files"], Ledger(self._folder)
        self._difference = difference = _Difference(self._ledger, self._offered)
        self._use = lock(self._folder, ".use", fcntl.LOCK_EX | fcntl.LOCK_NB)
        if self._use is None and not difference.changes_copy:
            self._use = lock(self._folder, ".use", fcntl.LOCK_SH | fcntl.LOCK_NB)
            difference.kept, difference.wanted = difference.kept + difference.wanted, []
        elif self._use is not None:
            self._ledger.blocked = {}
        if self._use is None:
            self.release()
            return {"folder": self._folder, "wanted": [], "diverted": True}
        self._staging = own_file(first, ".staging")
        disk.remove_tree(self._staging)
        os.mkdir(self._staging)
        if not os.path.isdir(self._folder):
            self._ledger.save()  # save first, or the folder would look as if a job had used it
            os.mkdir(self._folder, 0o700)
        return {"folder": self._folder, "wanted": difference.wanted, "diverted": False}

    def put(self, request: messages.PutFiles) -> messages.Done:
        """Append pieces to the wanted files. A piece names its file by its index in `wanted`."""
        start = 0
        for number, size in request["pieces"]:
            with open(os.path.join(self._staging, str(int(number))), "ab") as file:
                file.write(request["data"][start : start + size])
            start += size
        return {}

    def commit(self, request: messages.CommitFiles) -> messages.FilesKept:
        ledger, difference = self._ledger, self._difference
        staged = {name: self._finish(number, name) for number, name in enumerate(difference.wanted)}
        # List the old and the new version first, so that our files are known even after a crash.
        for name, path in staged.items():
            ledger.files.setdefault(name, []).append([self._offered[name], *stamp(path)])
        ledger.save()
        for name in difference.obsolete:
            os.unlink(os.path.join(self._folder, name))
            del ledger.files[name]
            self._remove_empty_parents(name)
        for name, path in staged.items():
            if self._has_room(name):
                os.replace(path, os.path.join(self._folder, name))
                del ledger.files[name][:-1]
            else:
                ledger.blocked[name] = self._offered[name]
                difference.kept.append(name)
                del ledger.files[name][-1]
        ledger.files = {name: versions for name, versions in ledger.files.items() if versions}
        for name in request["folders"]:
            self._has_room(name + "/")
        for name, mode in request["folder_modes"].items():
            if ledger.is_inside(name + "/") and is_folder(os.path.join(self._folder, name)):
                os.chmod(os.path.join(self._folder, name), mode | 0o700)
        ledger.ignored, ledger.folders = request["ignored"], request["folders"]
        ledger.save()
        disk.remove_tree(self._staging)
        if self._use is not None:
            fcntl.flock(self._use, fcntl.LOCK_SH)
        self._end_turn()
        self._is_for_a_job = request["is_for_a_job"]
        return {"kept": difference.kept}

    def note_start(self) -> None:
        """Mark the copy as used, so that later launches prefer it. Only a job's start counts."""
        if self._is_for_a_job:
            with contextlib.suppress(OSError):
                self._ledger.note_use()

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
        if not self._ledger.is_inside(name):
            return False
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            return False
        return not os.path.lexists(path) or self._ledger.ours(name) is not None

    def _finish(self, number: int, name: str) -> str:
        path, kind = os.path.join(self._staging, str(number)), self._offered[name][0]
        if kind == "l":
            with open(path, "rb") as file:
                os.symlink(file.read(), path + ".link")
            return path + ".link"
        os.chmod(path, mode_of(self._offered[name]) | 0o400)
        # Move the mtime on by at least a second: Python checks a .pyc by whole seconds of mtime.
        earlier = max((version[2] for version in self._ledger.files.get(name, [])), default=0)
        time = max(os.stat(path).st_mtime_ns, earlier + 10**9)
        os.utime(path, ns=(time, time))
        return path

    def _remove_empty_parents(self, name: str) -> None:
        while os.path.dirname(name):
            name = os.path.dirname(name)
            try:
                os.rmdir(os.path.join(self._folder, name))
            except OSError:
                return
