"""Ranges of host names and of numbers, as in Slurm and pdsh: `gpu[01-04,07]`.

No library fits. python-hostlist is under the GPL. ClusterShell is under the LGPL, and its
NodeSet is a set: it sorts and drops repeats, while order and repeats both have a meaning here.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from sshlaunch.wire.errors import InputError

_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"\s*([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?\s*")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)", re.DOTALL)


class _Span(NamedTuple):
    numbers: range
    width: int


def count_names(pattern: str) -> int:
    """Return how many names a pattern stands for, without making them."""
    return math.prod(sum(len(span.numbers) for span in spans) for spans in _split(pattern)[1])


def expand_names(pattern: str) -> list[str]:
    """Return a pattern's names in the order written. Check `count_names` first."""
    texts, brackets = _split(pattern)
    choices = [
        [str(number).zfill(span.width) + after for span in spans for number in span.numbers]
        for spans, after in zip(brackets, texts[1:], strict=True)
    ]
    return [texts[0] + "".join(choice) for choice in itertools.product(*choices)]


def parse_numbers(text: str, *, highest: int) -> tuple[int, ...]:
    """Return the numbers in `0-2,5`, in the order written and each once."""
    spans = dict.fromkeys(span.numbers for span in _spans(text))
    for span in spans:
        if span[-1] > highest:
            raise InputError(f"{span[-1]} is too large", f"the limit is {highest:,}")
    if sum(map(len, spans)) > 4 * (highest + 1):
        raise InputError("the ranges overlap many times over", "name each number once")
    return tuple(dict.fromkeys(itertools.chain.from_iterable(spans)))


def fold_numbers(numbers: Iterable[int]) -> str:
    """Return `0-2,5` for 0, 1, 2 and 5."""
    return _fold_digits(map(str, numbers))


def fold_names(names: Iterable[str]) -> str:
    """Return `gpu[01-03],big` for gpu01, gpu02, gpu03 and big. Groups keep their order."""
    families: dict[tuple[str, str | None], list[str]] = {}
    for name in dict.fromkeys(names):
        # The last number of `ash:2222` or of an IPv6 address is no index.
        match = None if ":" in name else _LAST_NUMBER.fullmatch(name)
        key = (match[1], match[3]) if match else (name, None)
        families.setdefault(key, []).append(match[2] if match else "")
    return ",".join(
        before + (digits[0] if len(digits) == 1 else f"[{_fold_digits(digits)}]") + (after or "")
        for (before, after), digits in families.items()
    )


def _fold_digits(numbers: Iterable[str]) -> str:
    runs: list[list[str]] = []
    for digits in sorted(set(numbers), key=lambda digits: (len(digits), digits)):
        if runs and digits == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0])):
            runs[-1].append(digits)
        else:
            runs.append([digits])
    return ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def _split(pattern: str) -> tuple[list[str], list[list[_Span]]]:
    """Return the texts around the brackets, and what each bracket holds."""
    pieces = _BRACKETS.split(pattern)
    texts = pieces[::2]
    if any("[" in text or "]" in text for text in texts):
        raise InputError(
            f"the brackets in {pattern!r} do not match", "a range looks like gpu[01-04,07]"
        )
    return texts, [_spans(inside) for inside in pieces[1::2]]


def _spans(text: str) -> list[_Span]:
    spans = []
    for piece in text.split(","):
        match = _SPAN.fullmatch(piece)
        if not match:
            raise InputError(
                f"{piece.strip()!r} is not a number or a range", "write them like this: 0-3,7"
            )
        first, last = match[1], match[2] or match[1]
        if int(first) > int(last):
            raise InputError(f"the range {first}-{last} runs backwards", f"write {last}-{first}")
        if last.startswith("0") and len(last) != len(first):
            raise InputError(
                f"the two ends of {first}-{last} are padded differently",
                f"write {int(first):0{len(last)}}-{last} or {int(first)}-{int(last)}",
            )
        spans.append(_Span(range(int(first), int(last) + 1), len(first)))
    return spans
