"""The words of a command that the user has written as one string."""

from __future__ import annotations

import re
from collections.abc import Iterator

from sshlaunch.files import shell
from sshlaunch.spec.given import Given


def simple_commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each command in shell text, as far as it can be understood."""
    words: list[str] = []
    for kind, token in shell.tokens(text):
        if kind == shell.STRAY:
            return
        if kind == shell.WORD:
            words.append(shell.unquote(token))
        else:
            yield words
            words = []
    yield words


def split_words(given: Given) -> list[str]:
    """Split a command that is written as one string. Refuse syntax that needs a shell."""
    words: list[str] = []
    # Text that was pasted from a page may have no-break spaces.
    for kind, token in shell.tokens(given.text(), blanks=r"\s"):
        if kind == shell.STRAY:
            raise given.error("a quote is not closed", "close it, or write the words as a list")
        found: str | None = token
        if kind == shell.WORD:
            # A shell does read the text of `sh -c "echo $RANK"`.
            found = None if words[-1:] == ["-c"] else _expansion(token)
            words.append(shell.unquote(token))
        if found:
            raise given.error(
                f"{found!r} needs a shell, and a command runs without one",
                "put shell text under `shell`, or single quotes around a literal argument",
            )
    return words


def _expansion(word: str) -> str | None:
    pieces = rf"(?s){shell.SINGLE_QUOTED}|{shell.DOUBLE_QUOTED}|\\.|[^'\"\\]+"
    for piece in re.findall(pieces, word):
        if piece[0] != "'" and (found := re.search(r"[$`]", re.sub(r"\\.", "", piece))):
            return found[0]
    return None
