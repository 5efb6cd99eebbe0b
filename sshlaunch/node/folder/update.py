"""Makes a job folder hold one snapshot of the code, and takes the code out of an idle folder."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections import Counter

from ...files import disk
from ...files.digests import digest_of, hash_in, mode_of
from ...wire.errors import DiskFull, Refused
from .record import PUSHED, CodeRecord, is_folder, stamp
from .store import Store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Collection, Iterable, Mapping

    from ...wire.folder import Code

SET_ASIDE = "set-aside"  # in the job folder, for the outputs that an edit has replaced


class Update:
    """`stage` says which contents must be copied in, and `commit` then changes the folder.

    An output stays in place of a file of the code, unless that file is new or has been edited.
    """

    def __init__(self, record: CodeRecord, code: Code, no_edits: Collection[str] = ()) -> None:
        self.staging = record.folder.file(".staging")
        self.set_aside: dict[str, str] = {}
        self.due: list[str] = []
        self._record, self._code, self._top = record, code, record.folder.path
        self._store = Store(record.folder.root)
        self._to_store: set[str] = set()
        self._in_folder: dict[str, str] = {}  # hash -> the path of a file that has this content
        self._received: list[str] = []
        for name, digest in code["files"].items():
            path, ours = f"{self._top}/{name}", record.ours(name)
            is_edit = record.code["files"].get(name) != digest and name not in no_edits
            if ours == digest or (ours == PUSHED and digest_of(path) == digest):
                self._in_folder[hash_in(digest)] = path
                record.files[name] = [[digest, *stamp(path)]]
            elif ours or not self._in_the_way(name) or (is_edit and not self._has(name, digest)):
                self.due.append(name)

    def stage(self, sizes: Mapping[str, int], *, stores_code: bool = False) -> list[str]:
        """Gather what this node has already, and return the hashes of the other contents."""
        placed = self._contents(self.due)
        if stores_code:
            everything = self._contents(self._code["files"])
            self._to_store = {one for one in everything if not self._store.has(one)}
        self._require_room([sizes.get(one, 0) for one in (*placed, *self._to_store)])
        disk.remove_tree(self.staging)
        os.mkdir(self.staging, 0o700)
        self._received = [one for one in sorted({*placed, *self._to_store}) if not self._find(one)]
        return self._received

    def commit(self, job: str) -> None:
        record = self._record
        for content in self._received:
            if hash_in(digest_of(f"{self.staging}/{content}")) != content:
                raise Refused("--sync: a file has arrived damaged", "launch the job again")
        with self._store.adding() if self._to_store else contextlib.nullcontext():
            for content in self._to_store:
                shutil.copyfile(f"{self.staging}/{content}", f"{self.staging}/draft")
                os.replace(f"{self.staging}/draft", f"{self._store.path}/{content}")
            left = Counter(self._contents(self.due))
            staged = {
                name: self._finish(name, number, left) for number, name in enumerate(self.due)
            }
            # List the old and the new version first, so that our files are known after a crash.
            for name, path in staged.items():
                record.files.setdefault(name, []).append([self._code["files"][name], *stamp(path)])
            record.brought_by = job
            record.is_half_updated |= record.code["files"] != self._code["files"]
            record.save()
            os.makedirs(self._top, 0o700, exist_ok=True)
            self._remove_obsolete()
            for name, path in staged.items():
                self._clear_the_way(name, job)
                os.replace(path, f"{self._top}/{name}")
                del record.files[name][:-1]
            self._make_folders()
            record.code, record.packed_as, record.not_packed = self._code, None, []
            record.is_half_updated = False
            record.save()
        disk.remove_tree(self.staging)

    def _contents(self, names: Iterable[str]) -> list[str]:
        files, links = self._code["files"], self._code["links"]
        return [hash_in(files[name]) for name in names if name not in links]

    def _has(self, name: str, digest: str) -> bool:
        is_file = self._in_the_way(name) == name
        return is_file and hash_in(digest_of(f"{self._top}/{name}")) == hash_in(digest)

    def _in_the_way(self, name: str) -> str | None:
        """Return what has this name, or is no folder though it has the name of one above it."""
        parts = name.split("/")
        for above in ("/".join(parts[:end]) for end in range(1, len(parts))):
            if not is_folder(f"{self._top}/{above}"):
                return above if os.path.lexists(f"{self._top}/{above}") else None
        return name if os.path.lexists(f"{self._top}/{name}") else None

    def _require_room(self, sizes: list[int]) -> None:
        root = self._record.folder.root
        block = min(os.statvfs(root).f_frsize, 4096)
        needed = sum(-(-size // block) * block for size in sizes)
        if disk.lack_of_room(root, needed):
            self._store.tidy()
        if lack := disk.lack_of_room(root, needed):
            raise DiskFull(f"there is no room for the code in {root}: {lack}")

    def _find(self, content: str) -> bool:
        stored, staged = f"{self._store.path}/{content}", f"{self.staging}/{content}"
        for path in filter(None, (stored, self._in_folder.get(content))):
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(path, staged)
                if hash_in(digest_of(staged)) == content:
                    return True
                disk.remove_tree(staged)
                disk.remove_tree(stored)
        return False

    def _finish(self, name: str, number: int, left: Counter[str]) -> str:
        """Make the file as it will be in the folder. `left` counts the uses of each content."""
        path, digest = f"{self.staging}/new-{number}", self._code["files"][name]
        if name in self._code["links"]:
            os.symlink(self._code["links"][name], path)
            return path
        content = hash_in(digest)
        left[content] -= 1
        (shutil.copyfile if left[content] else os.rename)(f"{self.staging}/{content}", path)
        os.chmod(path, mode_of(digest) | 0o400)
        # Move the mtime on by at least a second: Python checks a .pyc by whole seconds of mtime.
        earlier = max((version[2] for version in self._record.files.get(name, [])), default=0)
        with contextlib.suppress(OSError):
            earlier = max(earlier, stamp(f"{self._top}/{name}")[1])
        time = max(os.stat(path).st_ctime_ns, earlier + 10**9)
        os.utime(path, ns=(time, time))
        return path

    def _remove_obsolete(self) -> None:
        record = self._record
        gone = [name for name in record.files if name not in self._code["files"]]
        for name in gone:
            if record.ours(name) not in (None, PUSHED):
                os.unlink(f"{self._top}/{name}")
            del record.files[name]
        _prune(record, {*record.code["folders"], *above(gone)}, self._code["folders"])

    def _clear_the_way(self, name: str, job: str) -> None:
        other = self._in_the_way(name)
        if other and not (other == name and self._record.ours(name)):
            new = f"{SET_ASIDE}/{job}/{other}"
            while self._in_the_way(new):
                new = "_" + new
            os.renames(f"{self._top}/{other}", f"{self._top}/{new}")
            self.set_aside[other] = new
        os.makedirs(os.path.dirname(f"{self._top}/{name}"), exist_ok=True)

    def _make_folders(self) -> None:
        for name, mode in self._code["folders"].items():
            path, other = f"{self._top}/{name}", self._in_the_way(name)
            if other is None or (other == name and is_folder(path)):
                os.makedirs(path, exist_ok=True)
                os.chmod(path, mode | 0o700)


def pack(record: CodeRecord, workdirs: Collection[str]) -> None:
    """Move the code into the store. The folder keeps its outputs, and the `workdirs`."""
    store, code, top = Store(record.folder.root), record.code, record.folder.path
    names = [name for name, digest in code["files"].items() if record.ours(name) == digest]
    with store.adding():
        if not record.packed_as:
            record.packed_as, record.is_stored = store.save_version(code), True
            record.not_packed = sorted(code["files"].keys() - set(names))
            record.save()
        for name in names:
            content = hash_in(code["files"][name])
            # Another name for the same file would let an output change what is stored.
            if name in code["links"] or store.has(content):
                os.unlink(f"{top}/{name}")
            elif os.lstat(f"{top}/{name}").st_nlink == 1:
                os.rename(f"{top}/{name}", f"{store.path}/{content}")
            else:
                continue
            del record.files[name]
    _prune(record, {"", *code["folders"]}, {"", *workdirs})
    record.save()


def unpack(record: CodeRecord) -> None:
    """Put the code back as it was before `pack`."""
    code, store = record.code, Store(record.folder.root)
    update = Update(record, code)
    update.due = sorted(set(update.due) - set(record.not_packed))
    sizes = {}
    for content in map(hash_in, code["files"].values()):
        with contextlib.suppress(FileNotFoundError):
            sizes[content] = os.path.getsize(f"{store.path}/{content}")
    try:
        if update.stage(sizes) or not store.read_version(record.packed_as or ""):
            raise Refused(
                f"the code of {record.folder.path} is no longer whole in {store.path}",
                "add --sync to bring your current code",
            )
        update.commit(record.brought_by)
    finally:
        disk.remove_tree(update.staging)


def remove_files(record: CodeRecord, names: Collection[str], workdirs: Collection[str]) -> None:
    for name in names:
        os.unlink(f"{record.folder.path}/{name}")
    _prune(record, above(names), {*record.code["folders"], *workdirs})


def above(names: Iterable[str]) -> set[str]:
    found = set()
    for name in names:
        while (name := os.path.dirname(name)) and name not in found:
            found.add(name)
    return found


def _prune(record: CodeRecord, folders: Iterable[str], kept: Collection[str]) -> None:
    """Remove these folders' bytecode, and those that are then empty: Python would import them."""
    for name in sorted(folders, reverse=True):
        path = f"{record.folder.path}/{name}"
        if record.is_inside(f"{name}/x".lstrip("/")) and (name not in kept or record.packed_as):
            disk.remove_tree(f"{path}/__pycache__")
            if name not in kept:
                with contextlib.suppress(OSError):
                    os.rmdir(path)
