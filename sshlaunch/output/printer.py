"""The only printer: turns a job's entries into prefixed lines and the launcher's messages."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from sshlaunch.notice import Notice, is_shown
from sshlaunch.output.entries import AttemptEntry, Chunk, Entry
from sshlaunch.output.holdback import Holdback
from sshlaunch.output.lines import Multiplexer, timestamp
from sshlaunch.output.splitter import prefix_lines
from sshlaunch.output.terminal import LiveRows, Outlet, for_terminal
from sshlaunch.output.tracebacks import Tracebacks
from sshlaunch.wire.frames import DEBUGGER, PROMPT_MARKER, STDOUT

REDRAW_SECONDS = 0.1
RELEASE_SECONDS = 0.25
ROW_BYTES = 2000


@dataclass(frozen=True)
class View:
    """What to show of a job."""

    wanted: Callable[[Chunk], bool] = lambda chunk: True
    timestamps: bool = False
    quiet: bool = False
    verbose: bool = False
    job: str = ""  # for the prefix, if several jobs share the screen
    notices: bool = True
    interactive: bool = False  # somebody can answer a debugger
    must_be_whole: bool = False  # a gap fails the command
    # Tells whether another rank's failure caused a traceback. With None, all tracebacks are shown.
    is_consequence: Callable[[str], bool] | None = None


class Printer:
    def __init__(
        self,
        view: View,
        on_closed: Callable[[], None] = lambda: None,
        outlets: tuple[Outlet, Outlet] | None = None,
    ) -> None:
        self.stdout, self.stderr = outlets or (Outlet(1, on_closed), Outlet(2, on_closed))
        self.debugger: Chunk | None = None  # a chunk from the debugger that has the terminal
        self.prompting = False  # that debugger waits for a line
        self.prompt: bytes | None = None  # if not None, the keyboard reader shows the prompt
        self.on_prompt: Callable[[], None] = lambda: None
        self._view = view
        self._lines = Multiplexer(lambda stream: not self._outlet(stream).is_terminal)
        terminals = [outlet for outlet in (self.stderr, self.stdout) if outlet.is_terminal]
        self._live = LiveRows(terminals[0]) if terminals else None
        self._drawn = 0.0
        self._held = Holdback()
        self._tracebacks = Tracebacks(view.is_consequence) if view.is_consequence else None
        self._is_timing = False
        self._said: list[str] = []  # the notices since the attempt began to stop
        self._attempt: int | None = None
        self._restarts: dict[int, str] = {}  # by attempt, the lines that are yet to be shown
        self._lock = threading.RLock()
        self.stdout.on_full = self._warn_of_full_disk

    @property
    def written(self) -> int:
        return self.stdout.written + self.stderr.written

    def print_all(self, entries: Iterable[Entry | None]) -> None:
        """An entry of None means a pause, in which unfinished lines are shown."""
        for entry in entries:
            with self._lock:
                if entry is not None:
                    self._take(entry)
                else:
                    self._tell_restarts()
                if entry is None or time.monotonic() - self._drawn > REDRAW_SECONDS:
                    self._draw()
        with self._lock:
            self._end_debugging()
            for chunk, lines in self._lines.flush():
                self._print(chunk, lines)
            self._tell_restarts()
            self._erase()
            self.stdout.write([])  # a last chance to mark a gap

    def tell(self, notice: Notice) -> None:
        if is_shown(notice, quiet=self._view.quiet, verbose=self._view.verbose):
            with self._lock:
                self._erase()
                self.stderr.tell(notice)

    def tell_report(self, report: Sequence[Notice], only: Sequence[Notice] | None = None) -> None:
        """With `only`, the caller shows the rest of the report in its own way."""
        with self._lock:
            self._end_attempt([notice.text for notice in report])
        for notice in report if only is None else only:
            self.tell(notice)

    def user_pressed_enter(self) -> None:
        """Forget the unfinished lines: the terminal has already shown them with the input."""
        with self._lock:
            if self._live and not self.debugger:
                self._live.forget()
                for chunk, splitter in self._lines.unfinished():
                    if self._outlet(chunk.stream).is_terminal:
                        splitter.flush()

    def _warn_of_full_disk(self, error: OSError) -> None:
        self.stdout.on_full = lambda error: None
        text = f"gap in the output: cannot write to stdout ({error.strerror})"
        self.tell(Notice("warning", text, "`sshlaunch logs` has what is missing here"))

    def _take(self, entry: Entry) -> None:
        is_debugger = isinstance(entry, Chunk) and entry.stream == DEBUGGER
        if isinstance(entry, Chunk) and is_debugger and self._view.interactive:
            self._debug(entry)
        elif self.debugger and not _is_from(entry, self.debugger):
            self._held.add(entry)
        elif isinstance(entry, Chunk):
            if self._restarts:
                self._tell_restarts(entry.attempt)
            if self._view.wanted(entry):
                for chunk, lines in self._lines.take(entry):
                    self._print(chunk, lines)
        else:
            for chunk, lines in self._lines.take(entry):
                self._print(chunk, lines)
            if entry["op"] == "stopping" and self._tracebacks:
                self._tracebacks.note_stop(entry["by_user"])
                self._said = []
            elif entry["op"] == "nodes":
                self._begin_attempt(entry)
            elif entry["op"] == "notice" and self._view.notices:
                self._said = [*self._said[-100:], entry["text"]]
                self.tell(Notice(entry["level"], entry["text"], entry["hint"]))
            elif entry["op"] == "gap":
                where = "" if entry["node"] is None else f"{self._lines.host(entry['node'])}: "
                self.tell(Notice("warning", f"{where}gap in the output: {entry['why']}"))
                if self._view.must_be_whole:
                    Outlet.loss = where + entry["why"]

    def _debug(self, chunk: Chunk) -> None:
        if self.debugger is None and chunk.data:
            who = self._lines.host(chunk.node)
            who = f"rank {chunk.rank} on {who}" if chunk.rank >= 0 else who
            self._release(everything=True)
            self.tell(Notice("detail", f"{who} is at a breakpoint; other output is held back"))
            self.debugger = chunk
        if self.debugger and chunk.source != self.debugger.source:
            self._held.add(chunk)
        elif chunk.data:
            text = chunk.data.removesuffix(PROMPT_MARKER)
            if self.prompt is not None:
                lines, end, self.prompt = (self.prompt + text).rpartition(b"\n")
                text = lines + end
            self.stderr.write([text])
            if chunk.data.endswith(PROMPT_MARKER):
                self.prompting = True
                self.on_prompt()
        else:
            self._resume()

    def _resume(self) -> None:
        self.debugger, self.prompting = None, False
        held, self._held = self._held, Holdback()
        for entry in held.release():
            self._take(entry)

    def _end_debugging(self) -> None:
        while self.debugger:
            self._resume()

    def _outlet(self, stream: int) -> Outlet:
        return self.stdout if stream == STDOUT else self.stderr

    def _prefix(self, chunk: Chunk) -> bytes:
        host = "/".join(filter(None, [self._view.job, self._lines.host(chunk.node)]))
        prefix = self._outlet(chunk.stream).prefix(host, chunk.label)
        return for_terminal(
            f"{timestamp(chunk.time)} {prefix}" if self._view.timestamps else prefix
        )

    def _print(self, chunk: Chunk, lines: bytes) -> None:
        if self._tracebacks and not self.debugger:
            lines = self._tracebacks.take(chunk, lines)
            self._release_soon()
        self._write(chunk, lines)

    def _release_soon(self) -> None:
        if self._tracebacks and self._tracebacks.is_holding and not self._is_timing:
            self._is_timing = True
            timer = threading.Timer(RELEASE_SECONDS, self._release)
            timer.daemon = True
            timer.start()

    def _release(self, everything: bool = False) -> None:
        with self._lock:
            self._is_timing = self._is_timing and everything
            for held in self._tracebacks.release(everything=everything) if self._tracebacks else ():
                self._write(*held)
            self._release_soon()

    def _begin_attempt(self, entry: AttemptEntry) -> None:
        """Say why the previous attempt ended, unless its whole report has just been shown."""
        self._end_attempt(self._said)
        said, self._said, why = self._said, [], entry.get("after", "")
        earlier, self._attempt = self._attempt, entry["attempt"]
        if earlier is not None and earlier < self._attempt and why and why not in said:
            lead = f"restart {self._attempt} begins here, after this failure"
            self._restarts[self._attempt] = f"{lead}: {'; '.join(why.splitlines())}"

    def _tell_restarts(self, up_to: float = float("inf")) -> None:
        """Show the restart notices late: after a full disk, older output may still follow."""
        for attempt in [one for one in self._restarts if one <= up_to]:
            self.tell(Notice("info", self._restarts.pop(attempt)))

    def _end_attempt(self, report: list[str]) -> None:
        for held in self._tracebacks.end_attempt("\n".join(report)) if self._tracebacks else ():
            self._write(*held)

    def _write(self, chunk: Chunk, lines: bytes) -> None:
        if not lines:
            return
        outlet = self._outlet(chunk.stream)
        if outlet.is_terminal:
            self._erase()
        outlet.write(prefix_lines(self._prefix(chunk), lines))

    def _erase(self) -> None:
        if self._live:
            self._live.show([])

    def _draw(self) -> None:
        self._drawn = time.monotonic()
        if self._live and not self.debugger:
            rows = [
                self._prefix(chunk) + splitter.visible()[:ROW_BYTES]
                for chunk, splitter in self._lines.unfinished()
                if self._outlet(chunk.stream).is_terminal and splitter.visible().strip()
            ]
            self._live.show(rows[: self._live.room()])


def _is_from(entry: Entry, debugger: Chunk) -> bool:
    return isinstance(entry, Chunk) and (entry.node, entry.rank) == (debugger.node, debugger.rank)
