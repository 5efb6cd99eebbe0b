"""Counts what a copy has done and what went wrong, and puts both into words. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from sshlaunch.notice import Notice, count, fold_by_text
from sshlaunch.spec.units import format_duration, format_size
from sshlaunch.wire.copy import Batch
from sshlaunch.wire.errors import LaunchError, Unreachable

MOST_NAMED = 100


@dataclass
class Tally:
    """The counts for one host."""

    files: set[str] = field(default_factory=set)  # copied completely
    sent: int = 0  # bytes
    resumed: int = 0  # bytes that an interrupted copy had already written
    left: int = 0  # bytes still to send or verify
    problems: dict[str, str] = field(default_factory=dict)  # by file
    error: LaunchError | None = None

    def add(self, batch: Batch) -> None:
        for piece in batch["pieces"]:
            self.left -= piece.length
            if piece.is_kept:
                self.resumed += piece.length
            else:
                self.sent += piece.length
            if piece.offset + piece.length == piece.size:
                self.files.add(piece.name)


def describe_amount(tallies: Sequence[Tally]) -> str:
    files = sum(len(tally.files - tally.problems.keys()) for tally in tallies)
    sent, resumed = sum(one.sent for one in tallies), sum(one.resumed for one in tallies)
    more = f", resuming after {format_size(resumed)}" if resumed else ""
    return f"{count(files, 'file')} ({format_size(sent)}{more})"


def describe_progress(tallies: Sequence[Tally], seconds: float) -> str | None:
    """Return a progress line, or None before the first bytes have been copied."""
    sent, left = sum(one.sent for one in tallies), sum(max(one.left, 0) for one in tallies)
    done = sent + sum(one.resumed for one in tallies)
    if not done:
        return None
    text = f"{format_size(done)} of {format_size(done + left)} ({100 * done // (done + left)}%)"
    if not sent:
        return text
    return f"{text}, {format_size(sent / seconds)}/s, {format_duration(left * seconds / sent)} left"


def describe_failures(tallies: Sequence[tuple[str, Tally]]) -> tuple[int, list[Notice]]:
    """The exit status, and an error for each kind of failure."""
    report = []
    problems = fold_by_text(
        (host, f"{name}: {why}") for host, tally in tallies for name, why in tally.problems.items()
    )
    if problems:
        report.append(Notice("error", listing("some files were not copied:", problems)))
    errors = [(host, tally.error) for host, tally in tallies if tally.error]
    failed = [(host, error.message, error.hint) for host, error in errors]
    report += describe_failed_hosts(failed, len(tallies))
    is_lost = any(isinstance(error, Unreachable) for _, error in errors)
    return Unreachable.exit_code if is_lost else int(bool(report)), report


def describe_failed_hosts(
    failed: Sequence[tuple[str, str, str | None]], hosts: int
) -> list[Notice]:
    """Return one error for all failed hosts, or none. `failed` holds (host, text, hint)."""
    if not failed:
        return []
    lead = f"failed on {len(failed)} of {count(hosts, 'host')}:"
    texts = fold_by_text((host, text) for host, text, _ in failed)
    lines = [line for text in texts for line in text.split("\n")]
    hints = "; ".join(dict.fromkeys(hint for _, _, hint in failed if hint))
    return [Notice("error", listing(lead, lines), printable(hints) or None)]


def listing(lead: str, lines: Sequence[str], most: int = MOST_NAMED) -> str:
    more = [f"and {len(lines) - most:,} more"] if len(lines) > most else []
    return "\n  ".join([lead, *map(printable, lines[:most]), *more])


def printable(text: str) -> str:
    """Replace control characters, so that a name from a node cannot control the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in text)
