"""The last lines of a journal, in a time that does not grow with the journal."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from sshlaunch.output.entries import Chunk, Entry
from sshlaunch.output.journal import JournalReader
from sshlaunch.output.lines import Multiplexer
from sshlaunch.plan.model import Plan
from sshlaunch.wire.frames import STDOUT

FIRST_WINDOW = 1 << 20


def read_tail(
    reader: JournalReader,
    wanted: Callable[[Chunk], bool],
    count: int,
    more_follows: bool,
    plan: Plan | None = None,
) -> Iterator[Entry]:
    """Yield entries that print as the last `count` lines, followed by any unfinished lines.

    This reads a larger and larger part of the journal's end. The first lines in that part may be
    cut, so it looks for twice as many lines as it shows. `plan` is the job's latest plan, which
    says which hosts each attempt had.
    """
    size, window = 0, FIRST_WINDOW
    first: list[Entry] = []
    with contextlib.suppress(OSError):
        size = reader.path.stat().st_size
    while size > window:
        trial = JournalReader(reader.path)
        trial.skip_to(size - window)
        start = trial.position
        chunks = (one for one in trial.read(size) if isinstance(one, Chunk) and wanted(one))
        if start < size and sum(chunk.data.count(b"\n") for chunk in chunks) > 2 * count + 64:
            early = islice(JournalReader(reader.path).read(start), 10_000)
            first = list(islice(filter(_is_attempt, early), 1))
            if plan and plan.history.replaced:
                later = JournalReader(reader.path, start).read(size)
                attempt = next(one.attempt for one in later if isinstance(one, Chunk))
                nodes = [{"host": node.host} for node in plan.nodes_in(attempt)]
                first = [{"op": "nodes", "attempt": attempt, "nodes": nodes}]
            reader.position = start
            break
        window *= 4
    yield from _last_lines(chain(first, reader.read()), wanted, count, more_follows)


def last_line(journal: Path) -> str:
    """Return rank 0's last line on stdout, where a result is likeliest. Else any last line."""
    choices: list[Callable[[Chunk], bool]] = [
        lambda chunk: chunk.stream == STDOUT and chunk.node == 0 and chunk.rank <= 0,
        lambda chunk: chunk.stream == STDOUT,
        lambda chunk: True,
    ]
    reader = JournalReader(journal)
    with contextlib.suppress(OSError):
        reader.skip_to(max(0, journal.stat().st_size - FIRST_WINDOW))
    chunks = [one for one in reader.read() if isinstance(one, Chunk)]
    for wanted in choices:
        for one in reversed(list(_last_lines(chunks, wanted, 5, more_follows=False))):
            if isinstance(one, Chunk) and (line := one.data.strip().rpartition(b"\r")[2]):
                return line.decode(errors="replace")
    return ""


def _last_lines(
    entries: Iterable[Entry], wanted: Callable[[Chunk], bool], count: int, more_follows: bool
) -> Iterator[Entry]:
    lines = Multiplexer()
    kept: deque[list[Entry]] = deque([[]])  # each line, and the gaps and attempts after it
    opening: list[Entry] = []  # the attempt in which the kept lines begin

    def keep(runs: Iterable[tuple[Chunk, bytes]]) -> None:
        for chunk, text in runs:
            last = text[:-1].rsplit(b"\n", count + 1)[-count - 1 :]
            kept.extend([chunk._replace(data=line + b"\n")] for line in last)
        while len(kept) > count + 1:
            opening[:] = [*opening, *filter(_is_attempt, kept.popleft())][-1:]

    for entry in entries:
        if not isinstance(entry, Chunk) or wanted(entry):
            keep(lines.take(entry))
        if not isinstance(entry, Chunk) and entry["op"] in ("nodes", "gap"):
            kept[-1].append(entry)
    if not more_follows:
        keep(lines.flush())
    before = [entry for entry in kept.popleft() if not isinstance(entry, Chunk)]
    yield from [*opening, *filter(_is_attempt, before)][-1:]
    yield from (entry for entry in before if not _is_attempt(entry))
    yield from (entry for line in kept for entry in line)
    yield from (chunk._replace(data=splitter.pending) for chunk, splitter in lines.unfinished())


def _is_attempt(entry: Entry) -> bool:
    return not isinstance(entry, Chunk) and entry["op"] == "nodes"
