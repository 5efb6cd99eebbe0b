"""Lists a tree of files, searches it for new ones, and hashes a file."""

from __future__ import annotations

import os
import stat
from typing import Callable, Iterator, Mapping, Sequence

from ..wire.copy import Entry, Problem
from .disk import OURS

BLOCK = 1 << 20
PAGE = 5000  # names in one message
MOST_SEARCHED = 200_000
NO_CHECKPOINTS = ("__pycache__", ".git", ".cache", "site-packages")


def walk(
    path: str,
    name: str,
    problems: list[Problem],
    roots: Mapping[str, str],
    follows: Callable[[str, str], bool],
    is_wanted: Callable[[str, os.stat_result], bool] = lambda name, info: True,
) -> Iterator[Entry]:
    """Yield `path`, called `name`, and everything below it, but no sockets, pipes or devices.

    `roots` has the path and the name of each tree that is copied. A link into one of them becomes
    relative. Any other link stays as it is, unless `follows` says yes to its path and name.
    """
    known = {form: called for root, called in roots.items() for form in _forms(root)}
    stack = [(path, name)]
    while stack:
        here, called = stack.pop()
        try:
            info, link = os.stat(here) if here == path else os.lstat(here), ""
            if stat.S_ISLNK(info.st_mode):
                link = _relative_link(here, called, known) or ""
                target = os.path.realpath(here)
                is_above = any(f"{root}/".startswith(target.rstrip("/") + "/") for root in known)
                if not link and not is_above and os.path.exists(here) and follows(here, called):
                    known[target], info = called, os.stat(here)
            if here != path and not is_wanted(called, info):
                continue
            mode = info.st_mode
            if stat.S_ISREG(mode):
                yield Entry(called, mode, info.st_size, info.st_mtime_ns, info.st_ino, "")
            elif stat.S_ISLNK(mode):
                yield Entry(called, mode, 0, 0, info.st_ino, link or os.readlink(here))
            elif stat.S_ISDIR(mode):
                prefix = called and called + "/"
                below = [one for one in os.listdir(here) if not one.startswith(OURS)]
                stack += [(f"{here}/{one}", prefix + one) for one in sorted(below, reverse=True)]
                if called:
                    yield Entry(called, mode, 0, 0, info.st_ino, "")
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # a running job may have removed it
                problems.append(Problem(called or ".", f"cannot read it: {error.strerror}"))


def _forms(path: str) -> tuple[str, str]:
    return os.path.abspath(path), os.path.realpath(path)


def _relative_link(path: str, name: str, roots: Mapping[str, str]) -> str | None:
    """Return a link that leads to the same file in the copy, or None if that is not copied."""
    written = os.path.abspath(os.path.join(os.path.dirname(path), os.readlink(path)))
    real = os.path.realpath(path)
    for target in [written, real] if os.path.realpath(written) == real else [real]:
        for root, called in roots.items():
            if f"{target}/".startswith(root.rstrip("/") + "/"):
                there = os.path.join("/", called, os.path.relpath(target, root))
                return os.path.relpath(there, "/" + os.path.dirname(name))
    return None


def may_grow(name: str) -> bool:
    """Whether the file is of use while it grows. Half a checkpoint would be useless."""
    return is_log(name) or is_table(name)


def is_log(name: str) -> bool:
    """Whether the file only tells of a run, so that no result depends on it."""
    last = os.path.basename(name).lower()
    stem, ending = os.path.splitext(last)
    words = "".join(letter if letter.isalpha() else " " for letter in stem).split()
    is_text = ending in ("", ".txt") or ending[1:].isdigit()
    is_text_log = is_text and not {"log", "stdout", "stderr"}.isdisjoint(words)
    is_by_a_tool = ".tfevents." in last or ".hydra/" in name
    return is_text_log or is_by_a_tool or ending in (".log", ".out", ".err", ".wandb", ".lock")


def is_table(name: str) -> bool:
    """Whether the file may grow as a log does, but may also be written anew."""
    return name.endswith((".csv", ".tsv", ".jsonl", ".txt")) and not is_log(name)


def find_written(
    top: str, spans: Sequence[Sequence[int]], is_code: Callable[[str], object] = lambda name: False
) -> str | None:
    """Return a file that last changed within one of these spans of time, in nanoseconds.

    Return "" if there are too many files to check.
    """
    folders, seen = [top], 0
    for folder in folders:
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    seen += 1
                    if seen > MOST_SEARCHED:
                        return ""
                    if entry.is_dir(follow_symlinks=False):
                        folders += [entry.path] * (entry.name not in NO_CHECKPOINTS)
                    elif not entry.name.startswith(OURS):
                        changed = entry.stat(follow_symlinks=False).st_ctime_ns
                        is_new = any(start <= changed <= end for start, end in spans)
                        if is_new and not is_code(name := os.path.relpath(entry.path, top)):
                            return name
        except OSError:
            continue  # the folder has just been removed, or we may not read it
    return None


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
