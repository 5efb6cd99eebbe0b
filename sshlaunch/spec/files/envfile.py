"""Env files: `.env`, `.deepspeed_env`, and scripts of nothing but `export` lines.

Nothing in a value is expanded. Errors give the line's number and never its text.
"""

from __future__ import annotations

import os
import re

from sshlaunch.spec.checks import Objection
from sshlaunch.spec.files.textfile import INVISIBLE, read_text
from sshlaunch.spec.given import Given

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# As in `A=1 B=2` and `A=1; export b=2`. Words such as lr=1 are more likely a list of options.
SECOND_ASSIGNMENT = re.compile(r"[\s;][A-Z][A-Z0-9_]*=|(;\s+|\sexport\s+|&&\s*)\w+=")

_GAP = rf"(?:[^\S\n]|[{INVISIBLE}])"
_END = r"(?:#.*)?(?:\n|\Z)"
_BLANK_LINE = re.compile(f"{_GAP}*{_END}")
_START = re.compile(rf"{_GAP}*(?:export{_GAP}+)?({VARIABLE_NAME.pattern}){_GAP}*(?:(=)|{_END})")
# Pieces may be joined as in a shell: 'it'"'"'s' and 'it'\''s'.
_PIECE = re.compile(r"""'([^']*)'|"((?:[^"\\]|\\[\s\S])*)"|\\(['"])""")
_QUOTED = re.compile(rf"{_GAP}*(?P<pieces>(?:{_PIECE.pattern})+){_GAP}*{_END}")
_ESCAPES = {"n": "\n", "t": "\t", "\n": "", '"': '"', "\\": "\\", "$": "$", "`": "`"}
_EXPANSION = r"\$[A-Za-z_{(]|`.*`"
# What the writer of a value seems to expect of a shell: outside quotes, and inside double quotes.
_SHELL_QUOTED = {_EXPANSION: "expand the $ or `"}
_SHELL_UNQUOTED = {
    r"(^|:)~([\w.-]*/|$)": "expand the ~",
    **_SHELL_QUOTED,
    SECOND_ASSIGNMENT.pattern + r"|^(?!-)[^=\s]*(\s+\w+=\S*)+$": "see a second assignment",
    r"^[^;]*;$": "drop the last ;",
}


def read_env_file(source: Given) -> tuple[dict[str, str], dict[str, Objection]]:
    """Return the variables, and an objection to each that was written for a shell to read."""
    text, path = read_text(source), source.path()
    variables = {}
    objections: dict[str, Objection] = {}
    position, line = 0, 1
    while position < len(text):
        if blank := _BLANK_LINE.match(text, position):
            end = blank.end()
        else:
            source = Given(None, file=path, line=line)
            name, written, value, end = _assignment(text, position, source)
            variables[name] = source.part(value, name).raw()
            objections.pop(name, None)
            if difference := _shell_difference(written):
                objections[name] = Objection(
                    "unexpanded",
                    f"{source.location}: a shell would {difference} in {name}, but sshlaunch"
                    " does not",
                    "write the final value in single quotes, let a shell read the file with"
                    " --setup 'set -a; source FILE'",
                )
        line += text.count("\n", position, end)
        position = end
    return variables, objections


def _shell_difference(written: str) -> str | None:
    rules = _SHELL_UNQUOTED
    if re.fullmatch(f"(?:{_PIECE.pattern})+", written):
        rules = _SHELL_QUOTED
        in_double_quotes = " ".join(piece[2] or "" for piece in _PIECE.finditer(written))
        written = re.sub(r"\\.", " ", in_double_quotes)
    return next((what for pattern, what in rules.items() if re.search(pattern, written)), None)


def _assignment(text: str, position: int, source: Given) -> tuple[str, str, str, int]:
    """Return a name, its value as written and as read, and where the next line starts."""
    start = _START.match(text, position)
    if not start:
        raise source.error(
            "expected NAME=VALUE", "an env file only sets variables; commands belong in --setup"
        )
    name = start[1]
    if not start[2]:
        if name not in os.environ:
            raise source.error(
                "this line has no =, and names no variable that is set here", "write NAME=VALUE"
            )
        return name, "", os.environ[name], start.end()
    if quoted := _QUOTED.match(text, start.end()):
        written, end = quoted["pieces"], quoted.end()
        value = _PIECE.sub(_unquote, written)
    else:
        end = text.find("\n", start.end()) + 1 or len(text)
        written = value = re.split(r"\s#", text[start.end() : end], maxsplit=1)[0].strip()
        if value.startswith(("'", '"', "\u2018", "\u201c")):
            raise source.error(
                f"the quotes in the value of {name} do not enclose it",
                "put one pair of straight quotes around the whole value",
            )
    if not written.startswith("'") and re.search(rf"(?<!\\)\$\{{?{name}\b", written):
        # Taken literally, PATH=/opt/bin:$PATH would leave the job without a usable PATH.
        raise source.error(
            f"{name} refers to itself, but an env file expands nothing",
            f"extend it on the nodes with --setup 'export {name}=...:${name}'",
        )
    return name, written, value, end


def _unquote(piece: re.Match[str]) -> str:
    single, double, escaped = piece.groups()
    if double is None:
        return single or escaped or ""
    return re.sub(r"\\([\s\S])", lambda match: _ESCAPES.get(match[1], match[0]), double)
