"""The last lines of a journal, in a time that does not grow with the journal."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from sshlaunch.output.entries import Chunk, Entry
from sshlaunch.output.journal import JournalReader
from sshlaunch.output.lines import Multiplexer

FIRST_WINDOW = 1 << 20


def read_tail(
    reader: JournalReader, wanted: Callable[[Chunk], bool], count: int, more_follows: bool
) -> Iterator[Entry]:
    """Entries that print as the last `count` lines, and leave unfinished ones ready to go on.

    It reads ever more of the journal's end. The first lines there may have begun before it, so it
    wants twice as many as it shows.
    """
    size, window = 0, FIRST_WINDOW
    with contextlib.suppress(OSError):
        size = reader.path.stat().st_size
    while size > window:
        trial = JournalReader(reader.path)
        trial.skip_to(size - window)
        start = trial.position
        chunks = (one for one in trial.read(size) if isinstance(one, Chunk) and wanted(one))
        if start < size and sum(chunk.data.count(b"\n") for chunk in chunks) > 2 * count + 64:
            early = islice(JournalReader(reader.path).read(start), 10_000)
            named = (one for one in early if not isinstance(one, Chunk) and one["op"] == "nodes")
            yield from islice(named, 1)
            reader.position = start
            break
        window *= 4
    yield from _last_lines(reader.read(), wanted, count, more_follows)


def _last_lines(
    entries: Iterable[Entry], wanted: Callable[[Chunk], bool], count: int, more_follows: bool
) -> Iterator[Entry]:
    lines = Multiplexer()
    kept: deque[list[Entry]] = deque([[]], maxlen=count + 1)  # each line, and the gaps after it

    def keep(runs: Iterable[tuple[Chunk, bytes]]) -> None:
        for chunk, text in runs:
            last = text[:-1].rsplit(b"\n", count + 1)[-count - 1 :]
            kept.extend([chunk._replace(data=line + b"\n")] for line in last)

    for entry in entries:
        if not isinstance(entry, Chunk) or wanted(entry):
            keep(lines.take(entry))
        if not isinstance(entry, Chunk) and entry["op"] == "nodes":
            yield entry
        elif not isinstance(entry, Chunk) and entry["op"] == "gap":
            kept[-1].append(entry)
    if not more_follows:
        keep(lines.flush())
    yield from (entry for entry in kept.popleft() if not isinstance(entry, Chunk))
    yield from (entry for line in kept for entry in line)
    yield from (chunk._replace(data=splitter.pending) for chunk, splitter in lines.unfinished())
