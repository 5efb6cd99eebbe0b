"""known_hosts files, read once, and as forgivingly as ssh reads them.

Keys stay as text. asyncssh's reader would parse every key of the file, stop at a damaged line, and
trust a key that is listed only for the host's address.
"""

from __future__ import annotations

import base64
import contextlib
import hashlib
import hmac
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from sshlaunch.transport.config_files import matches


class Entry(NamedTuple):
    marker: str  # "", "@cert-authority" or "@revoked"
    algorithm: str
    key: bytes


class KnownHosts:
    def __init__(self) -> None:
        self._files: dict[str, _File] = {}

    def find(self, paths: Iterable[str], name: str) -> list[Entry]:
        return [entry for path in paths for entry in self._file(path).find(name)]

    def add(self, path: str, name: str, algorithm: str, key: bytes, hashed: bool) -> None:
        """Like ssh, carry on if the file cannot be written. The key then holds for this job."""
        if hashed:
            salt = os.urandom(20)
            name = f"|1|{_base64(salt)}|{_base64(hmac.digest(salt, name.encode(), 'sha1'))}"
        line = f"{name} {algorithm} {_base64(key)}"
        self._file(path).read_line(line)
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(path) or ".", 0o700, exist_ok=True)
            with open(path, "ab+") as file:
                file.seek(max(file.tell() - 1, 0))
                unfinished = file.read(1) not in (b"", b"\n")
                file.write(b"\n" * unfinished + f"{line}\n".encode())

    def _file(self, path: str) -> _File:
        if path not in self._files:
            self._files[path] = _File(path)
        return self._files[path]


class _File:
    def __init__(self, path: str) -> None:
        self._by_name: dict[str, list[Entry]] = {}
        self._by_test: list[tuple[Callable[[str], bool], Entry]] = []
        with contextlib.suppress(OSError), open(path, errors="replace") as file:
            for line in file:
                self.read_line(line)

    def find(self, name: str) -> list[Entry]:
        return self._by_name.get(name, []) + [entry for test, entry in self._by_test if test(name)]

    def read_line(self, line: str) -> None:
        words = line.split()
        if not words or words[0].startswith("#"):
            return
        marker = words.pop(0) if words[0] in ("@cert-authority", "@revoked") else ""
        with contextlib.suppress(ValueError):
            names, algorithm, text = words[:3]
            entry = Entry(marker, algorithm, base64.b64decode(text, validate=True))
            if not entry.key[4:].startswith(algorithm.encode()):
                return
            if names.startswith("|1|"):
                salt, digest = map(base64.b64decode, names[3:].split("|"))
                self._by_test.append((_hash_test(salt, digest), entry))
            elif any(wild in names for wild in "*?!"):
                patterns = names.lower().split(",")
                self._by_test.append((lambda name: matches(name, patterns), entry))
            else:
                for name in names.lower().split(","):
                    self._by_name.setdefault(name, []).append(entry)


_INNER_PAD = bytes(byte ^ 0x36 for byte in range(256))
_OUTER_PAD = bytes(byte ^ 0x5C for byte in range(256))


def _hash_test(salt: bytes, digest: bytes) -> Callable[[str], bool]:
    """HMAC-SHA1 with its key prepared, since every host is tried against every hashed line."""
    block = salt.ljust(64, b"\0")
    inner = hashlib.sha1(block.translate(_INNER_PAD))
    outer = hashlib.sha1(block.translate(_OUTER_PAD))

    def test(name: str) -> bool:
        first, second = inner.copy(), outer.copy()
        first.update(name.encode())
        second.update(first.digest())
        return second.digest() == digest

    return test


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
