"""Finds where the launcher's options end and the job's command begins, for typer to parse them.

As with python, what follows `-m MODULE` or `-c TEXT` belongs to the job. But shell text that never
reads its arguments has no use for them, so in `-c hostname -H hosts` the options go on.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from sshlaunch.spec.options.table import QUEUE_OPTIONS, RUN_OPTIONS, Option, needs_the_queue
from sshlaunch.wire.errors import InputError

_ALL_ARGUMENTS = r"\$[@*#]|\$\{[@*#][:}]|\bgetopts\b"
_ONE_ARGUMENT = r"\$\{?[1-9]"

_Found = list[tuple[Option, str]]
_Table = Sequence[Option]


def leading_keys(words: list[str]) -> set[str]:
    """Return the keys of the options that these words of `run` give."""
    return {option.key for option, _ in _split(words, RUN_OPTIONS)[0]}


def normalise_run_words(words: list[str], table: _Table) -> list[str]:
    """Return the same request for typer: each option by its own name, then `--` and the command."""
    found, rest, complete = _split(words, table)
    flag = "" if complete else rest[0].partition("=")[0]
    if table is RUN_OPTIONS and any(flag in option.flags for option in QUEUE_OPTIONS):
        raise needs_the_queue(flag)
    options = [
        option.flags[-1] + ("" if option.kind == "switch" else f"={value}")
        for option, value in found
    ]
    return [*options, "--", *rest] if complete else [*options, *rest]


def _split(words: list[str], table: _Table) -> tuple[_Found, list[str], bool]:
    """Return the options, the words left over, and whether those are the job's."""
    found: _Found = []
    end = 0
    for options, end in _leading_options(words, table):
        found += options
        option, value = options[-1]
        is_text = option.key == "shell"
        if option.key == "module" or (is_text and _text_takes(value, words[end:], table)):
            return found, words[end:], True
    rest = words[end:]
    if rest[:1] == ["--"]:
        return found, rest[1:], True
    return found, rest, not rest or rest[0] == "-" or not rest[0].startswith("-")


def _text_takes(text: str, rest: list[str], table: _Table) -> bool:
    if not rest or rest[0] == "--":
        return False
    if re.search(_ALL_ARGUMENTS, text):
        return True
    if not re.search(_ONE_ARGUMENT, text):
        return False
    if any(end == len(rest) for _, end in _leading_options(rest, table)):
        # The $1 may belong to awk, not to the shell.
        raise InputError(
            f"{rest[0].partition('=')[0]} after -c may be meant for sshlaunch or for the text's $1",
            "put sshlaunch's options before -c, or -- before the text's arguments",
        )
    return True


def _leading_options(words: list[str], table: _Table) -> Iterator[tuple[_Found, int]]:
    """Yield each word's options and the index after them, up to a word that is not understood."""
    by_flag = {flag: option for option in table for flag in option.flags + option.spellings}
    index = 0
    while index < len(words):
        word = words[index]
        index += 1
        found: _Found = []
        if word.startswith("--"):
            flag, attached, value = word.partition("=")
        else:
            while word[2:] and word[:2] in by_flag and by_flag[word[:2]].kind == "switch":
                found.append((by_flag[word[:2]], ""))  # -qc TEXT
                word = "-" + word[2:]
            flag, attached, value = word[:2], word[2:], word[2:]
        option = by_flag.get(flag)
        if option is None or (option.kind == "switch" and attached):
            return
        if option.kind != "switch" and not attached:
            if index == len(words):
                return
            value = words[index]
            index += 1
        yield [*found, (option, value)], index
