"""The launcher's own messages, for a terminal or a journal."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from sshlaunch.spec.ranges import fold_names, fold_numbers

LINES_SHOWN = 8

Level = Literal["verbose", "info", "detail", "warning", "error"]


class Notice(NamedTuple):
    """-v shows `verbose`, and -q hides `info`; `detail` is shown as it is, with no label."""

    level: Level
    text: str
    hint: str | None = None


Say = Callable[[Notice], None]


def is_shown(notice: Notice, *, quiet: bool, verbose: bool) -> bool:
    return {"verbose": verbose and not quiet, "info": not quiet}.get(notice.level, True)


def fold_by_text(findings: Iterable[tuple[str, str]]) -> list[str]:
    """From (host, text) pairs, one line per distinct text: `gpu[01-04]: text`."""
    groups: dict[tuple[str, str], list[tuple[str, str]]] = {}
    for host, text in findings:
        parts = re.fullmatch(r"(.*connection refused at )(\S+)(.*)", text)
        before, address, after = parts.groups() if parts else (text, "", "")
        groups.setdefault((before, after), []).append((host, address))
    lines = []
    for (before, after), group in groups.items():
        hosts, addresses = (fold_names(dict.fromkeys(one)) for one in zip(*group, strict=True))
        lines.append(f"{hosts}: {before}{addresses}{after}")
    return lines


def first_lines(lines: list[str]) -> list[str]:
    more = [f"and {len(lines) - LINES_SHOWN} more"] if len(lines) > LINES_SHOWN else []
    return [*lines[:LINES_SHOWN], *more]


def some_of(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    return f"rank{'' if len(numbers) == 1 else 's'} {fold_numbers(numbers)}"
