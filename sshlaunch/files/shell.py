"""Just enough of the shell's grammar to see the words of a script. Nothing is run or expanded."""

from __future__ import annotations

import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

# The kinds of token. An END closes a command, and a STRAY is a quote that is never closed.
WORD, END, REDIRECT, STRAY = "word", "end", "redirect", "stray"
SINGLE_QUOTED, DOUBLE_QUOTED = r"'[^']*'", r'"(?:[^"\\]|\\.)*"'
_TOKEN = (
    r"(?s)\\\n|#[^\n]*"
    r"|(?P<redirect><<<|<<-?[ \t]*(?P<here>[^\s;&|()<>]+)|[0-9]*[<>]&[0-9-]+|(?:[0-9]*|&)[<>]+)"
    r"|(?P<end>&&|\|\||[;&|()\n`])"
    rf"""|(?P<word>(?:{SINGLE_QUOTED}|{DOUBLE_QUOTED}|\$\(\([^()]*\)\)|\\[^\n]"""
    r"""|[^BLANKS\n;&|()<>`'"\\])+)|(?P<stray>['"\\])"""
)


def tokens(text: str, blanks: str = r" \t") -> Iterator[tuple[str, str]]:
    """Yield each token's kind and text, quotes included. Skip comments and here-documents.

    `blanks` is the content of a character class, for what separates words.
    """
    pattern, position = re.compile(_TOKEN.replace("BLANKS", blanks)), 0
    documents: list[str] = []  # the words that end the here-documents of this line
    while token := pattern.search(text, position):
        position = token.end()
        if token.lastgroup:
            yield token.lastgroup, token[0]
        if token["here"]:
            documents.append(unquote(token["here"]))
        while token[0] == "\n" and documents:
            last_line = rf"(?m)^\t*{re.escape(documents.pop(0))}\r?$"
            end = re.compile(last_line).search(text, position)
            position = end.end() if end else position


def unquote(word: str) -> str:
    def plain(quoted: re.Match[str]) -> str:
        if quoted[0][0] == '"':
            return re.sub(r'\\([\\"$`])', r"\1", quoted[0][1:-1])
        return quoted[0][1:-1] if quoted[0][0] == "'" else quoted[0][1:]

    return re.sub(rf"(?s){SINGLE_QUOTED}|{DOUBLE_QUOTED}|\\.", plain, word)
