"""Reads the words of `run`, `submit`, `exec`, `push` and `pull`, by the table of options.

As with python, what follows `-m MODULE` or `-c TEXT` belongs to the job. But shell text that never
reads its arguments has no use for them, so in `-c hostname -H hosts` the options go on.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from sshlaunch.spec.given import suggest
from sshlaunch.spec.options.table import QUEUE_OPTIONS, RUN_OPTIONS, Option, needs_the_queue
from sshlaunch.wire.errors import InputError

_ALL_ARGUMENTS = r"\$[@*#]|\$\{[@*#][:}]|\bgetopts\b"
_ONE_ARGUMENT = r"\$\{?[1-9]"

_OFF = "off"  # the value of a switch in its --no- form

_Found = list[tuple[Option, str]]
_Table = Sequence[Option]


class HelpWanted(Exception):
    pass


def read_run_words(words: list[str], table: _Table = RUN_OPTIONS) -> dict[str, Any]:
    """Return the options, with the job's command among them. Values stay text."""
    found, rest, complete = _split(words, table)
    if not complete:
        raise _objection(rest[0], table)
    return {**({"command": rest} if rest else {}), **_by_key(found)}


def read_mixed_words(words: list[str], table: _Table) -> tuple[dict[str, Any], list[str]]:
    """Return the options and the other words, for a command whose options may be anywhere."""
    found: _Found = []
    others: list[str] = []
    while words:
        end = 0
        for options, end in _leading_options(words, table):  # noqa: B007
            found += options
        words = words[end:]
        if words[:1] == ["--"]:
            return _by_key(found), others + words[1:]
        if words and words[0].startswith("-") and words[0] != "-":
            raise _objection(words[0], table)
        others, words = others + words[:1], words[1:]
    return _by_key(found), others


def _by_key(found: _Found) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for option, value in found:
        if option.kind == "repeated":
            options.setdefault(option.key, []).append(value)
        else:
            options[option.key] = value != _OFF if option.kind == "switch" else value
    return options


def _objection(word: str, table: _Table) -> Exception:
    """Say why a word that looks like an option was not understood. Never show its value."""
    by_flag = {flag: option for option in table for flag in option.flags + option.spellings}
    flag = word.partition("=")[0]
    while flag[1] != "-" and flag[2:] and flag[:2] in by_flag:  # -qz
        flag = "-" + flag[2:]
    flag = flag if flag[1] == "-" else flag[:2]
    if flag in ("-h", "--help"):
        return HelpWanted()
    if flag in by_flag:
        fault = "takes no value" if by_flag[flag].kind == "switch" else "needs a value"
        return InputError(f"{flag} {fault}", "see --help")
    if table is RUN_OPTIONS and any(flag in option.flags for option in QUEUE_OPTIONS):
        return needs_the_queue(flag)
    return InputError(f"No such option: {flag}", suggest(flag, by_flag, "see --help"))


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
    opposites = {option.opposite: option for option in table if option.kind == "switch"}
    index = 0
    while index < len(words):
        word = words[index]
        index += 1
        found: _Found = []
        if word in opposites:
            yield [(opposites[word], _OFF)], index
            continue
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
