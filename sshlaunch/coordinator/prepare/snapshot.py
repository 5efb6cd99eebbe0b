"""A job's code as it was at one moment. Each file is read once: what is hashed is what is sent.

A submitted job's snapshot is also kept on the launcher's disk, until the job has had its turn.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
import weakref
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import fields
from pathlib import Path

from sshlaunch.coordinator.prepare.filetree import TRIM_HINT, Tree
from sshlaunch.files.digests import hash_in, make_digest, mode_of
from sshlaunch.files.disk import read_json, write_json
from sshlaunch.files.reader import in_batches
from sshlaunch.files.tree import BLOCK
from sshlaunch.paths import queue_path
from sshlaunch.spec.model import Queued
from sshlaunch.wire.copy import Batch, Piece, Wanted
from sshlaunch.wire.errors import InputError, Refused

IN_MEMORY = 32 * BLOCK  # a larger snapshot is in a temporary file with no name


class Snapshot:
    def __init__(self, root: Path, tree: Tree) -> None:
        """Read the files of `tree`, and put their digests there. Raises OSError."""
        self.tree = tree
        self.sizes: dict[str, int] = {}  # by hash
        self._starts: dict[str, int] = {}
        self._contents = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        self._reading = threading.Lock()
        weakref.finalize(self, self._contents.close)
        for name in [name for name in tree.files if name not in tree.targets]:
            try:
                tree.files[name] = self._add(root / name)
            except FileNotFoundError:  # as an editor's file that was there for a moment
                del tree.files[name]

    @classmethod
    def of_project(cls, root: Path, tree: Tree) -> Snapshot:
        try:
            return cls(root, tree)
        except OSError as error:
            if error.filename:
                raise InputError(f"--sync: {error.filename}: {error.strerror}", TRIM_HINT) from None
            text = f"--sync cannot keep the code in {tempfile.gettempdir()}: {error.strerror}"
            raise Refused(text, "make room there, or set TMPDIR to another folder") from None

    @classmethod
    def of_batch(cls, queued: Queued) -> Snapshot:
        """Read what `submit` has kept. Refuse it if it has changed."""
        folder = snapshot_folder(queued)
        try:
            stored = read_json(folder / "tree.json")
            known = {one.name: stored[one.name] for one in fields(Tree) if one.name in stored}
            self = cls(folder / "files", Tree(**{**known, "files": dict(stored["files"])}))
            read = {name: hash_in(digest) for name, digest in self.tree.files.items()}
            if read == {name: hash_in(digest) for name, digest in stored["files"].items()}:
                self.tree.files = stored["files"]
                return self
            why = "a file has changed"
        except (OSError, ValueError, LookupError, TypeError) as error:
            why = str(error)
        raise Refused(
            f"the code that was kept at submit, in {folder}, is damaged: {why}",
            "`sshlaunch rerun JOB` submits it again, with the code that you have now",
        )

    def keep_for(self, queued: Queued) -> None:
        """Raises OSError."""
        folder, tree = snapshot_folder(queued), self.tree
        for name in ("", *tree.folders):
            (folder / "files" / name).mkdir(mode=0o700, parents=True, exist_ok=True)
        for name, digest in tree.files.items():
            if name not in tree.targets:
                with (folder / "files" / name).open("wb") as file:
                    os.fchmod(file.fileno(), mode_of(digest) | 0o400)
                    file.writelines(block for _, block in self._pieces(hash_in(digest)))
        write_json(folder / "tree.json", vars(tree))

    def batches(self, wanted: Iterable[Wanted]) -> Iterator[Batch]:
        """The contents are named by their hashes."""
        return in_batches(part for one in wanted for part in self._pieces(one.name))

    def _add(self, path: Path) -> str:
        start, sha256 = self._contents.tell(), hashlib.sha256()
        with path.open("rb", buffering=0) as file:
            info = os.fstat(file.fileno())
            left = info.st_size  # a log that grows meanwhile goes as far as it went
            while block := file.read(min(BLOCK, left)):
                sha256.update(block)
                left -= self._contents.write(block)
        digest = make_digest(sha256.hexdigest(), info.st_mode)
        self._starts[hash_in(digest)] = start
        self.sizes[hash_in(digest)] = info.st_size - left
        return digest

    def _pieces(self, content: str) -> Iterator[tuple[Piece, bytes]]:
        size, crc = self.sizes[content], 0
        for offset in range(0, size or 1, BLOCK):
            with self._reading:
                self._contents.seek(self._starts[content] + offset)
                block = self._contents.read(min(BLOCK, size - offset))
            crc = zlib.crc32(block, crc)
            yield Piece(content, 0o600, size, 0, offset, len(block), False, crc), block


def snapshot_folder(queued: Queued) -> Path:
    return Path(queue_path(queued.machine, "code", queued.batch))
