"""Finds the files that a failed job has missed, and those of them that --sync left out."""

from __future__ import annotations

import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ...wire.status import Status

MOST_MISSING = 20
LAST_CHARACTERS = 2000  # how much of each text is searched
_IS_MISSING = r"(?i)no such|not ?found|not exist|n't exist|missing|(cannot|can't|could not|unable) "
_NO_GIT = r"(?i)not a git repository|InvalidGitRepository|Command '.{0,3}git\b|setuptools.scm"
_IMPORT = r"No module named '?([\w.]+)|cannot import name '(\w+)' from '([\w.]+)'"


def last_words(status: Status) -> list[str]:
    texts = [status.get("tail", ""), *(rank.get("tail", "") for rank in status.get("ranks", []))]
    errors = [status.get("error"), *(rank.get("error") for rank in status.get("ranks", []))]
    return [*texts, *(error["message"] for error in errors if error)]


def find_ignored(names: list[str], folder: str, workdir: str, texts: list[str]) -> dict[str, str]:
    """Map each word in `texts` that names an ignored path, missing from `folder`, to that path."""
    found = {}
    ignored, copy = set(names), os.path.realpath(folder)
    lines = {line for text in texts for line in text[-LAST_CHARACTERS:].splitlines()}
    for line in lines if ignored else ():
        of_git = [(word, ".git") for word in re.findall(_NO_GIT, line)]
        for word, name in (*_paths_in(line, workdir, copy), *_modules_in(line, names), *of_git):
            while name and name not in ignored:
                name = os.path.dirname(name)
            if name and not os.path.lexists(os.path.join(copy, name)):
                found[word] = name
    return found


def find_missing(workdir: str, texts: list[str]) -> list[str]:
    """Return the paths that `texts` miss. Those inside the workdir are relative to it."""
    lines = [line for text in texts for line in text[-LAST_CHARACTERS:].splitlines()]
    top = os.path.realpath(workdir)
    found: dict[str, None] = {}
    for line in (one for one in lines if re.search(_IS_MISSING, one)):
        for word, name in _paths_in(line, workdir, top):
            is_path = "/" in word or "." in word or f"'{word}'" in line or f" {word}:" in line
            if is_path and not os.path.lexists(os.path.join(top, name)):
                found[os.path.normpath(f"{top}/{name}") if name.startswith("..") else name] = None
    return list(found)[-MOST_MISSING:]


def _paths_in(line: str, workdir: str, copy: str) -> Iterator[tuple[str, str]]:
    words = re.findall(r"'([^']+)'", line) + re.findall(r"[\w./+@~-]*\w", line)
    is_about_a_file = re.search(_IS_MISSING, line)
    for word in words:
        if (is_about_a_file or "/" in word or "." in word) and "\0" not in word:
            yield word, os.path.relpath(os.path.realpath(os.path.join(workdir, word)), copy)


def _modules_in(line: str, ignored: list[str]) -> Iterator[tuple[str, str]]:
    """Yield the ignored files that may be a missing module: a source, a package or a library."""
    for module, name, package in re.findall(_IMPORT, line):
        path = (module or f"{package}.{name}").replace(".", "/")
        pattern = re.compile(rf"(.*/)?{re.escape(path)}(\.py|(\.[^/]*)?\.so|/__init__\.py)")
        yield from ((module or name, one) for one in ignored if pattern.fullmatch(one))
