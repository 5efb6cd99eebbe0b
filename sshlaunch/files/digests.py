"""The digests by which --sync knows a file.

A digest is l for a link, x for a program or f for a plain file, and then a hash of the content. If
the mode is not the usual one for that kind, it follows in octal, after a colon.
"""

from __future__ import annotations

import hashlib
import os
import stat

from . import tree

HASH_DIGITS = 32


def make_digest(sha256: str, mode: int) -> str:
    digest = ("x" if mode & stat.S_IXUSR else "f") + sha256[:HASH_DIGITS]
    return digest if mode & 0o777 == mode_of(digest) else f"{digest}:{mode & 0o777:o}"


def digest_of(path: str) -> str:
    """Return "" for a folder, and for all else that is no readable file or link."""
    mode = os.lstat(path).st_mode
    if stat.S_ISLNK(mode):
        return digest_of_link(os.readlink(path))
    sha256 = tree.digest(path) if stat.S_ISREG(mode) else None
    return make_digest(sha256, mode) if sha256 else ""


def digest_of_link(target: str) -> str:
    return "l" + hashlib.sha256(os.fsencode(target)).hexdigest()[:HASH_DIGITS]


def hash_in(digest: str) -> str:
    return digest[1 : 1 + HASH_DIGITS]


def mode_of(digest: str) -> int:
    return int(digest.partition(":")[2] or ("755" if digest[0] == "x" else "644"), 8)
