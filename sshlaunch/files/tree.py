"""Lists a tree of files, and hashes a file."""

from __future__ import annotations

import os
import stat
from typing import Callable, Iterator

from ..wire.copy import Entry, Problem
from .disk import OURS

BLOCK = 1 << 20
PAGE = 5000  # names in one message


def walk(
    path: str,
    name: str,
    problems: list[Problem],
    is_wanted: Callable[[str, os.stat_result], bool] = lambda name, info: True,
) -> Iterator[Entry]:
    """Yield `path`, called `name`, and everything below it. No link is followed, except `path`.

    Sockets, pipes and devices hold no data, and are left out.
    """
    stack = [(path, name)]
    while stack:
        here, called = stack.pop()
        try:
            info = os.stat(here) if here == path else os.lstat(here)
            if here != path and not is_wanted(called, info):
                continue
            mode = info.st_mode
            if stat.S_ISREG(mode):
                yield Entry(called, mode, info.st_size, info.st_mtime_ns, info.st_ino, "")
            elif stat.S_ISLNK(mode):
                yield Entry(called, mode, 0, 0, info.st_ino, os.readlink(here))
            elif stat.S_ISDIR(mode):
                prefix = called and called + "/"
                below = [one for one in os.listdir(here) if not one.startswith(OURS)]
                stack += [(f"{here}/{one}", prefix + one) for one in sorted(below, reverse=True)]
                if called:
                    yield Entry(called, mode, 0, 0, info.st_ino, "")
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # a running job may have removed it
                problems.append(Problem(called or ".", f"cannot read it: {error.strerror}"))


def digest(path: str) -> str | None:
    import hashlib

    content = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            for block in iter(lambda: file.read(BLOCK), b""):
                content.update(block)
    except OSError:
        return None
    return content.hexdigest()
