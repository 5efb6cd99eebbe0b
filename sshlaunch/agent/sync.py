"""The node's side of --sync: a copy of the launcher's folder, which also holds the job's outputs.

A ledger lists each file that we put there, with its size and time. A file that no longer matches,
or that was never listed, is somebody's work and is left alone. A copy that a job is running in is
never changed: the new job gets the next numbered copy.
"""

from __future__ import annotations

import fcntl
import hashlib
import itertools
import json
import os
import stat

from . import folders

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Dict, Iterator, List

    from ..protocol import messages

    # Path -> [digest, size, mtime] of each version that may be there.
    Ledger = Dict[str, List[List[Any]]]

ROOT = "~/.local/share/sshlaunch/sync"


def digest_of(path: str) -> str:
    """Covers the content, and whether it is a link (l), a program (x) or a plain file (f)."""
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return "l" + hashlib.sha256(os.fsencode(os.readlink(path))).hexdigest()[:32]
    if not stat.S_ISREG(mode):
        return ""
    content = hashlib.sha256()
    with open(path, "rb") as file:
        for block in iter(lambda: file.read(1 << 20), b""):
            content.update(block)
    return ("x" if mode & stat.S_IXUSR else "f") + content.hexdigest()[:32]


def _own_file(folder: str, suffix: str) -> str:
    return os.path.join(os.path.dirname(folder), ".sshlaunch", os.path.basename(folder) + suffix)


def _lock(path: str, how: int) -> int | None:
    return folders.lock_or_close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), how)


def mark_in_use(folder: str) -> int | None:
    """Keep later syncs out of `folder`, if it is a copy of ours, until the descriptor is closed."""
    path = _own_file(folder, ".use")
    return _lock(path, fcntl.LOCK_SH) if os.path.exists(path) else None


def copy_around(folder: str) -> str | None:
    """The synced copy that `folder` is, or lies inside."""
    root = os.path.expanduser(ROOT)
    name = os.path.relpath(os.path.realpath(folder), os.path.realpath(root)).partition("/")[0]
    copy = os.path.join(root, name)
    is_copy = name not in (".", "..") and os.path.exists(_own_file(copy, ".json"))
    return copy if is_copy else None


def sent_files(folder: str) -> set[str] | None:
    """The files below `folder` that we sent and that are unchanged since, relative to `folder`.

    None if the folder is not a synced copy, and does not lie inside one.
    """
    copy = copy_around(folder)
    if copy is None:
        return None
    inside = os.path.relpath(os.path.realpath(folder), os.path.realpath(copy))
    prefix = "" if inside == "." else inside + "/"
    ledger = _read_ledger(copy)
    below = (name for name in ledger if name.startswith(prefix))
    return {name[len(prefix) :] for name in below if _ours(copy, ledger, name)}


def _read_ledger(copy: str) -> Ledger:
    try:
        with open(_own_file(copy, ".json")) as file:
            ledger: Ledger = json.load(file)["files"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):  # then no file counts as ours
        return {}
    return ledger


def _ours(copy: str, ledger: Ledger, name: str) -> str | None:
    """The digest of the file, if it is one that we put there and nobody has changed."""
    path = os.path.join(copy, name)
    if name not in ledger or not _is_inside(copy, name) or not os.path.lexists(path):
        return None
    stamp = _stamp(path)
    known = [str(version[0]) for version in ledger[name] if version[1:] == stamp]
    if known or _is_folder(path):
        return known[0] if known else None
    digest = digest_of(path)  # it may only have been touched
    return digest if any(version[0] == digest for version in ledger[name]) else None


def _is_inside(copy: str, name: str) -> bool:
    """False if the way to it leads through a link."""
    parent = os.path.join(os.path.realpath(copy), os.path.dirname(name)).rstrip("/")
    return os.path.realpath(parent) == parent


def _copies(first: str) -> Iterator[str]:
    """The latest first, since its outputs are those to resume from; then a new one."""
    names = (first if number == 1 else f"{first}-{number}" for number in itertools.count(1))
    used = []
    for name in names:
        if not os.path.exists(_own_file(name, ".json")):
            break
        used.append(name)
    yield from sorted(used, key=lambda one: -os.stat(_own_file(one, ".json")).st_mtime_ns)
    yield name
    yield from names


class Copy:
    """One update: offer, any number of puts, commit. Nodes that share a home take turns."""

    def __init__(self) -> None:
        self._folder = self._staging = ""
        self._turn: int | None = None
        self._use: int | None = None
        self._offered: dict[str, str] = {}
        self._ledger: Ledger = {}
        self._wanted: list[str] = []
        self._obsolete: list[str] = []
        self._kept: list[str] = []

    def offer(self, request: messages.OfferFiles) -> messages.FilesWanted:
        self._offered = request["files"]
        first = os.path.join(os.path.expanduser(ROOT), request["name"])
        os.makedirs(os.path.dirname(_own_file(first, "")), 0o700, exist_ok=True)
        self._turn = _lock(_own_file(first, ".turn"), fcntl.LOCK_EX)
        copies = _copies(first)
        usual = self._folder = next(copies)
        while not self._claim():
            self._folder = next(copies)
        self._staging = _own_file(first, ".staging")
        folders.remove_tree(self._staging)
        os.mkdir(self._staging)
        os.makedirs(self._folder, 0o700, exist_ok=True)
        return {"folder": self._folder, "wanted": self._wanted, "diverted": self._folder != usual}

    def put(self, request: messages.PutFiles) -> messages.Done:
        """Append pieces to wanted files, which are named by their place in that list."""
        start = 0
        for number, size in request["pieces"]:
            with open(os.path.join(self._staging, str(int(number))), "ab") as file:
                file.write(request["data"][start : start + size])
            start += size
        return {}

    def commit(self, request: messages.CommitFiles) -> messages.FilesKept:
        staged = {name: self._finish(number, name) for number, name in enumerate(self._wanted)}
        # Both versions are listed first, so that a crash leaves no file of ours unaccounted for.
        for name, path in staged.items():
            self._ledger.setdefault(name, []).append([self._offered[name], *_stamp(path)])
        self._save()
        for name in self._obsolete:
            os.unlink(os.path.join(self._folder, name))
            del self._ledger[name]
            self._remove_empty_parents(name)
        for name, path in staged.items():
            if self._has_room(name):
                os.replace(path, os.path.join(self._folder, name))
                del self._ledger[name][:-1]
            else:
                self._kept.append(name)
        for name in request["folders"]:
            self._has_room(name + "/")
        self._save()
        folders.remove_tree(self._staging)
        if self._use is not None and self._turn is not None:
            fcntl.flock(self._use, fcntl.LOCK_SH)
            os.close(self._turn)
        return {"kept": self._kept}

    def release(self) -> None:
        if self._use is not None:
            os.close(self._use)

    def _claim(self) -> bool:
        self._compare()
        how = fcntl.LOCK_EX if self._wanted or self._obsolete else fcntl.LOCK_SH
        self._use = _lock(_own_file(self._folder, ".use"), how | fcntl.LOCK_NB)
        return self._use is not None

    def _compare(self) -> None:
        self._ledger = _read_ledger(self._folder)
        self._wanted, self._kept = [], []
        self._obsolete = [n for n in self._ledger if n not in self._offered and self._ours(n)]
        for name, digest in self._offered.items():
            path, ours = os.path.join(self._folder, name), self._ours(name)
            if ours == digest:
                continue
            if ours or not self._is_inside(name) or not os.path.lexists(path) or _is_folder(path):
                self._wanted.append(name)
            elif digest_of(path) != digest:
                self._kept.append(name)

    def _ours(self, name: str) -> str | None:
        return _ours(self._folder, self._ledger, name)

    def _is_inside(self, name: str) -> bool:
        return _is_inside(self._folder, name)

    def _has_room(self, name: str) -> bool:
        path = os.path.join(self._folder, name)
        if not self._is_inside(name):
            return False
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            return False
        return not os.path.lexists(path) or self._ours(name) is not None

    def _finish(self, number: int, name: str) -> str:
        path, kind = os.path.join(self._staging, str(number)), self._offered[name][0]
        if kind == "l":
            with open(path, "rb") as file:
                os.symlink(file.read(), path + ".link")
            return path + ".link"
        os.chmod(path, 0o755 if kind == "x" else 0o644)
        # Python tells a stale .pyc by its source's time in whole seconds.
        earlier = max((version[2] for version in self._ledger.get(name, [])), default=0)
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

    def _save(self) -> None:
        content = json.dumps({"format": 1, "files": self._ledger}).encode()
        folders.write_atomically(_own_file(self._folder, ".json"), content)


def _is_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _stamp(path: str) -> list[int]:
    info = os.lstat(path)
    return [info.st_size, info.st_mtime_ns]
