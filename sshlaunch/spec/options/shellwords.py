"""Just enough of the shell's grammar to see the words of a command. Nothing is run or expanded."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator

from sshlaunch.spec.given import Given

_SINGLE_QUOTED = r"'[^']*'"
_DOUBLE_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(
    r"\\\n|#[^\n]*|(?P<operator>(?:[0-9](?=[<>]))?[;&|()<>\n]+)"
    rf"|(?P<word>(?:{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}|\\[^\n]|[^\s;&|()<>'\"\\])+)"
    r"|(?P<stray>['\"\\])",
    re.DOTALL,
)


def simple_commands(text: str) -> Iterator[list[str]]:
    """Yield the words of each command in shell text, as far as it can be understood."""
    words: list[str] = []
    for token in _TOKEN.finditer(text):
        if token["stray"] or "<<" in (token["operator"] or ""):
            return
        if token["word"]:
            words.append(_unquote(token["word"]))
        elif token["operator"]:
            yield words
            words = []
    yield words


def split_words(given: Given) -> list[str]:
    """Split a command that is written as one string. Refuse syntax that needs a shell."""
    words: list[str] = []
    for token in _TOKEN.finditer(given.text()):
        if token["stray"]:
            raise given.error("a quote is not closed", "close it, or write the words as a list")
        found = token["operator"]
        if token["word"]:
            if words[-1:] != ["-c"]:  # a shell does read the text of `sh -c "echo $RANK"`
                found = _expansion(token["word"])
            words.append(_unquote(token["word"]))
        if found:
            raise given.error(
                f"{found!r} needs a shell, and a command runs without one",
                "put shell text under `shell`, or single quotes around a literal argument",
            )
    return words


def _expansion(word: str) -> str | None:
    for piece in re.findall(rf"{_SINGLE_QUOTED}|{_DOUBLE_QUOTED}|\\.|[^'\"\\]+", word, re.DOTALL):
        if piece[0] != "'" and (found := re.search(r"[$`]", re.sub(r"\\.", "", piece))):
            return found[0]
    return None


def _unquote(word: str) -> str:
    return "".join(shlex.split(word)) if re.search(r"""['"\\]""", word) else word
