"""A value as the user gave it, with its source, so that every error can say where it is.

Values from flags, YAML and Python callers all take this form. A value may be text as typed or a
natural Python value, and the methods turn either into what the spec needs.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

from sshlaunch.spec.ranges import parse_numbers
from sshlaunch.spec.units import parse_duration
from sshlaunch.wire.errors import InputError

_Choice = TypeVar("_Choice", bound=str)
_TRUTH = {
    **dict.fromkeys(("true", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "no", "n", "off", "0"), False),
}


@dataclass(frozen=True, repr=False)
class Given:
    value: object
    label: str = ""  # the flag or the key
    file: str | None = None
    line: int | None = None

    @property
    def location(self) -> str:
        """`job.yaml:3: grace`, `hostfile:2` or `--grace`."""
        position = f"{self.file}:{self.line}" if self.line else self.file
        return ": ".join(part for part in (position, self.label) if part)

    def error(self, message: str, hint: str | None = None) -> InputError:
        return InputError(_shorten(f"{self.location}: {message}"), hint and _shorten(hint))

    def not_utf8(self) -> InputError:
        return self.error("holds bytes that are not UTF-8", "save the file as UTF-8")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Add this place to the errors of a parser that does not know where its input is from."""
        try:
            yield
        except InputError as error:
            raise self.error(error.message, error.hint) from None

    def part(self, value: object, label: str | None = None) -> Given:
        """Return a piece of this value. A piece of a YAML file keeps its own line."""
        if isinstance(value, Given):
            return Given(value.value, label or value.label or self.label, value.file, value.line)
        return Given(value, label or self.label, self.file, self.line)

    def unlabelled(self) -> Given:
        """Return the place without the key, for a message that names the key itself."""
        return Given(self.value, "", self.file, self.line) if self.file else self

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.value, Mapping)

    @property
    def is_list(self) -> bool:
        return isinstance(self.value, Sequence | Set) and not isinstance(self.value, str | bytes)

    def items(self) -> list[Given]:
        """Return a list's items. A single value is a list of one."""
        if self.is_list and isinstance(self.value, Iterable):
            return [self.part(item) for item in self.value]
        return [self]

    def mapping(self) -> dict[str, Given]:
        if not isinstance(self.value, Mapping):
            raise self.error("expected keys with values", "write one `key: value` on each line")
        return {str(key): self.part(value, str(key)) for key, value in self.value.items()}

    def raw(self) -> str:
        """Return the text untouched, even if it is empty. Errors do not show it."""
        value = self.value
        if isinstance(value, os.PathLike | bytes):
            value = os.fsdecode(value)
        if not isinstance(value, str | int | float):
            found = "keys with values" if self.is_mapping else "a list" if self.is_list else None
            raise self.error(
                f"expected one value, not {found or type(value).__name__}",
                "put quotes around text that holds `: `, or starts with [ or {"
                if self.file
                else "give text or a number",
            )
        # U+DC80 to U+DCFF are how Python holds bytes that are not UTF-8, and may pass.
        if re.search("[\0\ud800-\udc7f\udd00-\udfff]", str(value)):
            raise self.error(
                "holds a NUL, or an incomplete Unicode character",
                "no program can receive that; remove it",
            )
        if self.file and "\ufffd" in str(value):
            raise self.not_utf8()
        return str(value)

    def text(self) -> str:
        text = self.raw().strip()
        if not text:
            raise self.error(
                "the value is empty", "give one; if it came from a shell variable, that was unset"
            )
        return text

    def integer(self, lowest: int, highest: int, hint: str | None = None) -> int:
        text = self.text()
        match = re.fullmatch(r"([+-]?[0-9]{1,18})(?:\.0)?", text)
        hint = hint or f"give a whole number from {lowest} to {highest}"
        if not match:
            raise self.error(f"{text!r} is not a whole number", hint)
        if not lowest <= int(match[1]) <= highest:
            raise self.error(f"{text} is not between {lowest} and {highest}", hint)
        return int(match[1])

    def port(self) -> int:
        return self.integer(1, 65535)

    def numbers(self, highest: int) -> tuple[int, ...]:
        text = ",".join(item.text() for item in self.items())
        with self.blamed():
            return parse_numbers(text, highest=highest)

    def flag(self) -> bool:
        text = self.text()
        if text.lower() not in _TRUTH:
            raise self.error(f"{text!r} is neither yes nor no", "write yes or no")
        return _TRUTH[text.lower()]

    def choice(self, *choices: _Choice) -> _Choice:
        text = self.text()
        for choice in choices:
            if _loose(text) == _loose(choice):
                return choice
        raise self.error(f"{text!r} is not a choice", suggest(text, choices))

    def duration(self) -> float:
        if isinstance(self.value, timedelta):
            return self.part(self.value.total_seconds()).duration()
        text = self.text()
        with self.blamed():
            return parse_duration(self.value if isinstance(self.value, float) else text)

    def path(self) -> str:
        """Return a path on this machine. One in a job file starts from that file's folder."""
        return os.path.join(os.path.dirname(self.file or ""), os.path.expanduser(self.text()))


def suggest(word: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """Return a hint that names the nearest known word, or else all of them."""
    import difflib

    by_loose_form = {_loose(name): name for name in known}
    for near in difflib.get_close_matches(_loose(word[:100]), by_loose_form, n=1):
        return f"did you mean {by_loose_form[near]}?"
    return otherwise or "use one of " + ", ".join(by_loose_form.values())


def _loose(word: str) -> str:
    return word.lower().replace("-", "_")


def _shorten(message: str) -> str:
    """Keep a message readable when it quotes a huge piece of input."""
    return message if len(message) <= 500 else f"{message[:350]} ... {message[-120:]}"
