"""Takes the values of `-x NAME=VALUE` out of our command line, which every user can read.

Python cannot change its command line, so it starts again with those words in its environment.
"""

from __future__ import annotations

import os
import sys

_PREFIX = "_SSHLAUNCH_WORD_"


def hide_values() -> None:
    """Afterwards, `sys.argv` is as it was typed."""
    if hidden := [name for name in os.environ if name.startswith(_PREFIX)]:
        for name in hidden:
            sys.argv[int(name.removeprefix(_PREFIX))] = os.environ.pop(name)
        return
    words, moved = sys.argv[1:], {}
    for index, (before, word) in enumerate(zip(sys.argv, words, strict=False)):
        head = "--env=" if word.startswith("--env=") else ""
        name, _, value = word.removeprefix(head).partition("=")
        if value and (
            head or _takes_variable(before) or _takes_variable(word[: word.find("x") + 1])
        ):
            moved[f"{_PREFIX}{index + 1}"], words[index] = word, f"{head}{name}=..."
    start = sys.orig_argv[: -len(words)]
    if moved and sys.orig_argv[len(start) :] == sys.argv[1:]:
        os.execve(sys.executable, [sys.executable, *start[1:], *words], {**os.environ, **moved})


def _takes_variable(flag: str) -> bool:
    """The flag may end any group of switches, as in -qx. To hide a word too many does no harm."""
    return flag == "--env" or (flag[:1] == "-" and flag[1:].isalpha() and flag.endswith("x"))
