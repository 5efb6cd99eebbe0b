"""Tables for people. Cells are text, never markup."""

from __future__ import annotations

import contextlib
import os
import textwrap
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

MOST_NOTE_LINES = 3


@contextlib.contextmanager
def plain_console() -> Iterator[Console]:
    """Yield a console that prints without trailing spaces. Cells are not cut for a pipe."""
    from rich.console import Console

    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 10_000
    with console.capture() as captured:
        yield console
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def print_table(
    rows: Sequence[Mapping[str, str]],
    clipped: Collection[str] = (),
    wrapped: Collection[str] = (),
    below: str | None = None,
) -> None:
    """Print a table without its empty columns.

    On a narrow terminal, the `clipped` and `wrapped` columns shrink. On any terminal, the long text
    of the column `below` gets its own lines under each row.
    """
    from rich.segment import Segments
    from rich.table import Table
    from rich.text import Text

    from sshlaunch.output.terminal import for_terminal

    rows = [{name: os.fsdecode(for_terminal(cell)) for name, cell in row.items()} for row in rows]
    with plain_console() as console:
        below = below if console.is_terminal else None
        columns = [name for name in rows[0] if name != below and any(row[name] for row in rows)]
        table = Table(box=None, pad_edge=False)
        for name in columns:
            is_fixed = bool(clipped) and name not in (*clipped, *wrapped)
            table.add_column(name, overflow="fold", no_wrap=is_fixed)
        for row in rows:
            table.add_row(
                *(
                    Text(row[name], no_wrap=True, overflow="ellipsis")
                    if name in clipped
                    else Text(row[name])
                    for name in columns
                )
            )
        if below is None:
            console.print(table)
            return
        # Only the first line of a row has text in the first column.
        notes = iter(["", "", *(row[below] for row in rows)])
        for line in console.render_lines(table, pad=False, new_lines=True):
            if not line[0].text.isspace():
                _print_note(console, next(notes))
            console.print(Segments(line), end="")
        _print_note(console, next(notes))


def _print_note(console: Console, text: str) -> None:
    if text:
        lines = textwrap.wrap(
            text,
            console.width,
            initial_indent="  ",
            subsequent_indent="  ",
            max_lines=MOST_NOTE_LINES,
        )
        console.print("\n".join(lines), style="dim")
