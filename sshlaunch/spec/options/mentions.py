"""Finds which variables a project mentions. Any whole word counts, so nothing is parsed."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from collections.abc import Collection, Iterator

from sshlaunch.files.project import CONFIG_ENDINGS, read_start, words_in

MOST_ENTRIES = 20_000  # of the folder's tree, nearest first
MOST_BYTES = 64 << 20
_CODE_ENDINGS = (".py", ".sh", ".bash", ".zsh", ".mk", "Makefile", "makefile", "justfile")
_NOT_THE_PROJECT = {"node_modules", "site-packages", "__pycache__", "wandb"}
_ENVIRONMENT_FILES = {"pyvenv.cfg", "conda-meta"}


def mentioned(names: Collection[str], texts: Collection[str], folder: str) -> set[str]:
    """Return the names that occur in `texts`, or in the code or config under `folder`."""
    missing = set(names) - words_in("\n".join(texts).encode(errors="replace"), names)
    room = MOST_BYTES
    for path in _project_files(folder) if missing else ():
        content = read_start(path) or b""
        missing -= words_in(content, missing)
        room -= len(content)
        if room < 0 or not missing:
            break
    return set(names) - missing


def _project_files(top: str) -> Iterator[str]:
    """A home folder holds many projects, so only its own files count."""
    goes_down = os.path.realpath(top) not in ("/", os.path.realpath(os.path.expanduser("~")))
    folders, room = deque([top]), MOST_ENTRIES
    while folders and room > 0:
        folder = folders.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as listing:
            # One folder of data must not use up all the room.
            entries = [entry for _, entry in zip(range(MOST_ENTRIES // 10), listing, strict=False)]
            room -= len(entries)
            if folder != top and any(entry.name in _ENVIRONMENT_FILES for entry in entries):
                continue
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _NOT_THE_PROJECT:
                    continue
                if entry.name.endswith((*_CODE_ENDINGS, *CONFIG_ENDINGS)):
                    yield entry.path
                elif goes_down and entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
