"""Shows each exception once, when many ranks fail together.

A rank prints its traceback before we know that the job has failed. So a traceback is held back for
a moment, with all that follows it on its stream. If the job goes on, the text is printed unchanged.
If the job is ending, we leave out each traceback that is in the report, repeats another, or is only
a consequence of the stop. The journal and the log files keep every line.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from sshlaunch.output.entries import Chunk

HEAD = b"Traceback (most recent call last):"
INTERRUPT = b"KeyboardInterrupt"
HOLD_SECONDS = 3.0
HOLD_WHILE_STOPPING = 6.0
MOST_BYTES = 1 << 17

# torch puts `[rank3]: ` before each line of a traceback. Otherwise we find its end by indentation.
_PREFIX = rb"\[rank\d+\]: ?"
_PLAIN = re.escape(HEAD) + rb"\n(?:[ \t].*\n)+\S.*\n"
_CAUSE = rb"(?:During handling of|The above exception was) .*\n"
_LINK = rb"(?:\S.*\n){0,10}\n%s\n" % _CAUSE
_TRACEBACK = re.compile(
    rb"(?m)^(?:(%s)%s\n(?:\1.*\n|\n\1%s\n)+|%s(?:%s%s)*)"
    % (_PREFIX, re.escape(HEAD), _CAUSE, _PLAIN, _LINK, _PLAIN)
)


@dataclass
class _Held:
    chunk: Chunk
    text: bytes
    since: float


class Tracebacks:
    def __init__(self, is_consequence: Callable[[str], bool]) -> None:
        self._is_consequence = is_consequence
        self._held: dict[tuple[int, int, int], _Held] = {}
        self._is_stopping = self._is_by_user = False
        self._shown: set[bytes] = set()

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def note_stop(self, by_user: bool) -> None:
        """After a user's stop, keep lost-peer errors: they may explain a missing checkpoint."""
        self._is_stopping, self._is_by_user = True, by_user

    def take(self, chunk: Chunk, lines: bytes) -> bytes:
        """Return the lines that need not wait."""
        if held := self._held.get(chunk.source):
            held.text += lines
            if len(held.text) < MOST_BYTES:
                return b""
            return self._thin(self._held.pop(chunk.source).text, "")
        start = lines.find(HEAD)
        if start < 0:
            return lines
        start = lines.rfind(b"\n", 0, start) + 1
        self._held[chunk.source] = _Held(chunk, lines[start:], time.monotonic())
        return lines[:start]

    def release(self, *, everything: bool = False) -> Iterator[tuple[Chunk, bytes]]:
        hold = 0.0 if everything else HOLD_WHILE_STOPPING if self._is_stopping else HOLD_SECONDS
        for source, held in list(self._held.items()):
            if time.monotonic() - held.since >= hold:
                yield held.chunk, self._thin(self._held.pop(source).text, "")

    def end_attempt(self, report: str) -> list[tuple[Chunk, bytes]]:
        rest = [(held.chunk, self._thin(held.text, report)) for held in self._held.values()]
        self._held, self._is_stopping, self._shown = {}, False, set()
        return rest

    def _thin(self, text: bytes, report: str) -> bytes:
        if not self._is_stopping:
            return text
        reported = report.encode(errors="replace")
        reported = _without_numbers(reported) if HEAD in reported else b""

        kept, end = b"", 0
        for match in _TRACEBACK.finditer(text):
            lines = re.sub(rb"(?m)^" + _PREFIX, b"", match[0]).rpartition(HEAD)[2].splitlines()
            error = _without_numbers(next((one for one in lines if one[:1].strip()), HEAD))
            is_consequence = self._is_consequence(match[0].decode(errors="replace"))
            if self._is_by_user and is_consequence and error != INTERRUPT:
                # A lost peer is news only where a rank was handling the interrupt, as to save.
                error = b"lost peer" if INTERRUPT in match[0] else INTERRUPT
            is_old = error in self._shown or _is_line_of(reported, error)
            self._shown.add(error)
            if is_old or (is_consequence and not self._is_by_user):
                kept, end = kept + text[end : match.start()], match.end()
                for line in text[end:].splitlines(keepends=True):  # the rest of its message
                    if line.strip() and not _is_line_of(reported, _without_numbers(line)):
                        break
                    end += len(line)
        return kept + text[end:]


def _is_line_of(report: bytes, line: bytes) -> bool:
    return b"\n  %s\n" % line.rstrip(b"\n") in report + b"\n"


def _without_numbers(text: bytes) -> bytes:
    return re.sub(rb"\d+", b"0", text)
