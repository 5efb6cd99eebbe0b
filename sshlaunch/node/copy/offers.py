"""The node's part in `push`: where the files go, and which of them it needs."""

from __future__ import annotations

import functools
import os
import stat
from typing import Callable

from ...files.tree import digest
from ...files.writer import Writer
from ...wire.copy import Entry, Locate, Located, Needs, Offer, Problem, Wanted
from ...wire.errors import Refused
from ..folder.place import folder_around
from ..folder.record import CodeRecord
from ..folder.use import FolderUse
from ..workdir import absolute, find_workdir


def locate(request: Locate, use: FolderUse) -> Located:
    path, home = request.path, request.home
    if (path + "/").startswith(home + "/") and not os.path.isdir(home):
        path = "~" + path[len(home) :]  # the user's shell expanded ~ to the launcher's home
    path = os.path.expanduser(path)
    if folder := folder_around(os.path.join(absolute(request.folders[0]), path)):
        use.enter(folder)
    if not os.path.isabs(path):
        try:
            path = os.path.join(find_workdir(request.folders, request.to_make), path)
        except Refused as refusal:
            refusal.hint = "give DEST as an absolute path"
            raise
    is_folder = os.path.isdir(path)
    return {"path": os.path.normpath(path), "is_folder": is_folder}


def answer_offer(writer: Writer, request: Offer) -> Needs:
    needs: Needs = {"wanted": [], "doubtful": [], "links": [], "problems": []}
    new_folders = set()  # just created, so they hold no files to compare
    is_direct = functools.lru_cache(None)(functools.partial(_has_no_link, writer.folder))
    folder = folder_around(writer.folder)
    record, inside = (CodeRecord(folder), folder.inside(writer.folder)) if folder else (None, "")

    def conflict(entry: Entry, info: os.stat_result) -> str | None:
        if request.overwrite or stat.S_ISLNK(info.st_mode):
            return None
        if record:
            is_ours = record.ours(os.path.normpath(f"{inside}/{entry.name}"))
            return None if is_ours else "a conflict: a job has written the file that is there"
        is_newer = info.st_mtime_ns > entry.mtime
        return "a conflict: the file that is there is newer" if is_newer else None

    for entry in map(Entry._make, request.entries):
        path = f"{writer.folder}/{entry.name}"
        try:
            if not is_direct(entry.name.rpartition("/")[0]):
                continue  # the link in its path has already been reported
            if entry.is_folder and os.path.islink(path):
                why = "a link of that name is in the way; remove it, or push to where it leads"
                needs["problems"].append(Problem(entry.name, why))
            elif entry.is_file and entry.name.rpartition("/")[0] in new_folders:
                needs["wanted"].append(Wanted(entry.name, entry.size, entry.mtime, 0))
            elif entry.is_file:
                _consider(writer, entry, request.digests.get(entry.name), needs, conflict)
            elif entry.is_folder:
                if not os.path.lexists(path):
                    new_folders.add(entry.name)
                os.makedirs(path, entry.mode & 0o777 | 0o700, exist_ok=True)
            elif entry.name in request.live_links and not os.path.exists(entry.link):
                why = f"it is a link to {entry.link}, which is not there; push that too"
                needs["problems"].append(Problem(entry.name, why))
            elif os.path.isfile(path) and conflict(entry, os.lstat(path)):
                why = "a conflict: a link would replace the file that is there"
                needs["problems"].append(Problem(entry.name, why))
            elif not (os.path.islink(path) and os.readlink(path) == entry.link):
                writer.make_link(entry.name, entry.link)
                needs["links"].append(entry.name)
        except OSError as error:
            needs["problems"].append(writer.problem(entry.name, error))
    return needs


def _has_no_link(folder: str, name: str) -> bool:
    """Writing through a link could replace another file, such as an earlier checkpoint."""
    while name and not os.path.islink(f"{folder}/{name}"):
        name = name.rpartition("/")[0]
    return not name


def _consider(
    writer: Writer,
    entry: Entry,
    theirs: str | None,
    needs: Needs,
    conflict: Callable[[Entry, os.stat_result], str | None],
) -> None:
    name, mode, size, mtime = entry[:4]
    path = f"{writer.folder}/{name}"
    try:
        info = os.lstat(path)
    except FileNotFoundError:
        info = None
    if info and stat.S_ISDIR(info.st_mode):
        needs["problems"].append(Problem(name, "a folder of that name is in the way"))
        return
    if info and stat.S_ISREG(info.st_mode) and info.st_size == size:
        if info.st_mtime_ns != mtime and theirs is None:
            needs["doubtful"].append(name)
            return
        if info.st_mtime_ns == mtime or digest(path) == theirs:
            _align(path, info, mode & 0o777, mtime)
            return
    if info and (why := conflict(entry, info)):
        needs["problems"].append(Problem(name, f"{why}; --overwrite replaces it"))
    else:
        needs["wanted"].append(Wanted(name, size, mtime, writer.kept(name, size, mtime)))


def _align(path: str, info: os.stat_result, mode: int, mtime: int) -> None:
    """Copy the mode and mtime, so the next push needs no hash. Skip another user's file."""
    try:
        if info.st_mode & 0o777 != mode:
            os.chmod(path, mode)
        if info.st_mtime_ns != mtime:
            os.utime(path, ns=(mtime, mtime))
    except PermissionError:
        return
