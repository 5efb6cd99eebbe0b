"""One entry of a host list, `kim@gpu[01-04]:8 port=2222`, before its range is expanded."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from sshlaunch.spec.files.textfile import INVISIBLE
from sshlaunch.spec.given import Given, suggest
from sshlaunch.spec.options.environment import read_variables
from sshlaunch.spec.ranges import count_names
from sshlaunch.spec.values import (
    MAX_SLOTS,
    Reader,
    address,
    gpu_numbers,
    integer,
    is_ipv6,
    split_suffix,
    user_name,
)

_MAX_NAME = 1000  # characters, including its ranges
MAX_LINE = 200_000
_MAX_SETTINGS = 20

_IGNORED_KEYS = ("max_slots", "type")
_YAML_ONLY_KEYS = ("python", "workdir", "setup", "sync_root", "env")
_SYNONYMS = {"username": "user"}
_OTHER_TOOLS_KEYS = {
    **dict.fromkeys(("cpu", "cpus", "count", "np", "gpu", "ngpus", "num_gpus"), "slots"),
    **dict.fromkeys(("ifhn", "ip"), "addr"),
    **dict.fromkeys(("name", "hostname"), "host"),
}
# A word ends at a space or a comma, but not inside brackets or in a list such as gpus=0,2.
_WORD = re.compile(
    r"(?i:gpus)=[0-9-]+(?: ?, ?[0-9-]+(?![^ ,]))*(?![^ ,])"
    r"|(?:\[[^\[\]]*\]|[^ ,])+|,"
)


@dataclass(frozen=True)
class Entry:
    pattern: str
    settings: Mapping[str, Any]  # fields of Host
    source: Given


_SETTINGS: dict[str, Reader] = {
    "slots": integer(
        1, MAX_SLOTS, "slots counts the ranks on a host; to leave a host out, use # or --exclude"
    ),
    "user": user_name,
    "port": Given.port,
    "addr": address,
    "gpus": gpu_numbers,
    "python": Given.text,
    "workdir": Given.text,
    "setup": Given.text,
    "sync_root": Given.text,
    "env": read_variables,
}


def parse_settings(pairs: Mapping[str, Given]) -> dict[str, Any]:
    """Return the fields of Host that a YAML mapping sets."""
    settings: dict[str, Any] = {}
    for key, given in pairs.items():
        _set(settings, key, given)
    return settings


def parse_line(source: Given, *, inline: bool) -> Iterator[Entry]:
    """Parse the line form.

    In a hostfile, `ash,birch slots=2` gives both hosts slots. Inline, a comma stands for a new
    line, so only birch has them.
    """
    if len(source.raw()) > MAX_LINE:
        raise source.error(
            f"the line has more than {MAX_LINE:,} characters", "put each host on its own line"
        )
    names: list[str] = []
    settings: list[str] = []
    after_comma = True
    for word in _WORD.findall(_tidy(source.raw())):
        if word != ",":
            if not after_comma or (names and "=" in word):
                settings.append(word)
            elif settings or inline:
                yield from _entries(names, settings, source)
                names, settings = [word], []
            else:
                names.append(word)
        after_comma = word == ","
    yield from _entries(names, settings, source)


def _tidy(line: str) -> str:
    line = " ".join(re.sub(f"[{INVISIBLE}]", "", line.partition("#")[0]).split())
    line = re.sub(r"""= ?(["'])([^"']*)\1""", r"=\2", line)
    return re.sub(r"(?<!:) ?: (?=[0-9])| :(?=[0-9])", ":", re.sub(" ?= ?", "=", line))


def _entries(names: list[str], words: list[str], source: Given) -> Iterator[Entry]:
    for name in names:
        pattern, settings = _parse_name(name, source)
        for count, word in enumerate(words):
            if count == _MAX_SETTINGS:
                raise source.error(f"{name} has more than {count} settings", "give each one once")
            key, equals, value = word.partition("=")
            if key.lower().replace("-", "_") in _YAML_ONLY_KEYS:
                raise source.error(
                    f"{key} cannot be set on a host line",
                    f"use a YAML hostfile, with entries like {{host: {pattern}, {key}: ...}}",
                )
            if equals:
                _set(settings, key, source.part(value, key if source.file else None))
            elif re.fullmatch("[0-9]+", word):
                _set(settings, "slots", _bare_slots(pattern, word, source))
            else:
                raise source.error(
                    f"unexpected {word!r} after {name}",
                    "settings look like slots=8; several hosts need commas, or a line each",
                )
        yield Entry(pattern, settings, source)


def _set(settings: dict[str, Any], written_key: str, given: Given) -> None:
    key = written_key.strip().lower().replace("-", "_")
    key = _SYNONYMS.get(key, key)
    if key in _IGNORED_KEYS:
        return
    if key not in _SETTINGS:
        hint = suggest(_OTHER_TOOLS_KEYS.get(key, key), ("host", *_SETTINGS))
        if key == "host":
            hint = "a host's name goes first on its line, or under `hosts:`"
        raise given.unlabelled().error(f"unknown host setting {written_key!r}", hint)
    if given.value is not None:
        value = _SETTINGS[key](given)
        if settings.setdefault(key, value) != value:
            raise given.error(f"{key} is given twice, with different values", "keep one")


def _parse_name(word: str, source: Given) -> tuple[str, dict[str, Any]]:
    """Split `user@name:slots`."""
    settings: dict[str, Any] = {}
    if word.startswith("-") or "@-" in word:
        raise source.error("a host cannot start with '-'", "remove it; ssh would see an option")
    if "=" in word:
        # Only the key is quoted: an env file may have been given as the hostfile.
        raise source.error(
            f"{word.partition('=')[0] + '='!r} has no host before it",
            "the host's name comes first: ash slots=8",
        )
    if "://" in word:
        raise source.error("a URL is not a host", "write it as user@host port=2222")
    user, at, name = word.rpartition("@")
    if at:
        settings["user"] = user_name(source.part(user))
    name, slots = split_suffix(name)
    if not is_ipv6(name):
        _check_pattern(name, source)
    if slots is not None:
        _set(settings, "slots", _bare_slots(name, slots, source))
    return name, settings


def _check_pattern(pattern: str, source: Given) -> None:
    if len(pattern) > _MAX_NAME:
        raise source.error("the host name is too long", f"the limit is {_MAX_NAME} characters")
    with source.blamed():
        count_names(pattern)
    name = re.sub(r"\[[^\]]*\]", "0", pattern)
    if re.fullmatch(r"\w[\w.+%-]*", name) and not name.isdigit():
        return
    hint = "a name has letters, digits, dots, dashes and underscores"
    if name.isdigit():
        hint = "slots follow a name after a colon: ash:8"
    elif "/" in name and not source.file:
        hint = "to read hosts from a file, use -H"
    elif odd := re.search(r"[^\w -~]", name):
        hint = f"it holds the character U+{ord(odd[0]):04X}; type the name again"
    raise source.error(f"{pattern!r} is not a host name", hint)


def _bare_slots(name: str, text: str, source: Given) -> Given:
    given = source.part(text)
    if not re.fullmatch("[0-9]{1,18}", text):
        raise source.error(
            f"expected a number of slots after {name}:, not {text!r}",
            f"write {name}:8 or {name} slots=8; an IPv6 address takes brackets, as in [::1]:8",
        )
    if int(text) == 22 or int(text) > 512:
        raise source.error(
            f"{text} after {name} is ambiguous: it may be an ssh port or a number of slots",
            f"write '{name} port={text}' or '{name} slots={text}'",
        )
    return given
