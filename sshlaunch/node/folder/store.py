"""A root's store of code, which all its job folders share: each content once, named by its hash.

A job gets copies, never links, so nothing that it does can change another job's code.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os

from ...files import disk
from ...files.digests import HASH_DIGITS, hash_in
from .place import OWN, JobFolder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ...wire.folder import Code


class Store:
    def __init__(self, root: str) -> None:
        self.path = f"{root}/{OWN}/code"
        self._root = root

    def has(self, content: str) -> bool:
        return os.path.exists(f"{self.path}/{content}")

    @contextlib.contextmanager
    def adding(self) -> Iterator[None]:
        """Keep `tidy` away, until a record names what is added."""
        disk.make_private(self.path)
        with open(self.path + "-lock", "a+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield

    def save_version(self, code: Code) -> str:
        content = json.dumps(code, sort_keys=True).encode()
        version = hashlib.sha256(content).hexdigest()[:HASH_DIGITS] + ".json"
        if self.read_version(version) != code:
            disk.write_atomically(f"{self.path}/{version}", content, durable=True)
        return version

    def read_version(self, version: str) -> Code | None:
        with contextlib.suppress(OSError, ValueError):
            code: Code = disk.read_json(f"{self.path}/{version}")
            return code
        return None

    def tidy(self) -> None:
        """Remove the code that no folder has any more, and what killed syncs have left."""
        with contextlib.suppress(OSError):
            for name in os.listdir(f"{self._root}/{OWN}"):
                if name.endswith(".staging"):
                    self._remove_staging(JobFolder(f"{self._root}/{name[: -len('.staging')]}"))
        with contextlib.suppress(OSError), open(self.path + "-lock", "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for name in set(os.listdir(self.path)) - self._needed():
                os.unlink(f"{self.path}/{name}")

    def _needed(self) -> set[str]:
        needed: set[str] = set()
        for name in os.listdir(f"{self._root}/{OWN}"):
            with contextlib.suppress(FileNotFoundError, ValueError):
                path = f"{self._root}/{OWN}/{name}"
                record = disk.read_json(path) if name.endswith(".json") else {}
                version, code = record.get("packed_as"), record.get("code")
                if version and version not in needed:
                    needed.add(version)
                    code = disk.read_json(f"{self.path}/{version}")
                if code and (version or record["is_stored"]):
                    needed.update(map(hash_in, code["files"].values()))
        return needed

    def _remove_staging(self, folder: JobFolder) -> None:
        turn = folder.lock(".turn", fcntl.LOCK_EX | fcntl.LOCK_NB)
        if turn is not None:
            disk.remove_tree(folder.file(".staging"))
            os.close(turn)
