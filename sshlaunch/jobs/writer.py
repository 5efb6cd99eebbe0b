"""Keeps a job's record, journal and log files for its coordinator, from a thread.

A slow disk holds up only the output, which then waits on the nodes. A full disk only warns. A
foreground job's output has been shown by then, so its journal gets a gap. A detached job's journal
falls behind instead: the nodes keep the output, and `backfill` fetches it when there is room.

The journal has a job's attempts in order. If some attempts ran without this machine, live output is
put aside until those attempts have been fetched.
"""

from __future__ import annotations

import asyncio
import copy
import queue
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from sshlaunch.coordinator.lifecycle.run import Recorder
from sshlaunch.coordinator.prepare.order import remember_order
from sshlaunch.diagnose.model import Outcome
from sshlaunch.jobs.record import Record, Stored, cannot_store
from sshlaunch.notice import Notice, count
from sshlaunch.output.entries import (
    AttemptEntry,
    Chunk,
    Entry,
    gap,
    notice_entry,
    span_of,
    weight_of,
)
from sshlaunch.output.feed import Feed
from sshlaunch.output.journal import JournalReader, JournalWriter, Shortfall, read_shortfall
from sshlaunch.output.logfiles import LogFiles
from sshlaunch.plan import describe
from sshlaunch.plan.model import Plan
from sshlaunch.spec.model import JobSpec
from sshlaunch.tasks import settle
from sshlaunch.wire.folder import Order
from sshlaunch.wire.status import JobState

T = TypeVar("T")

BACKLOG_LIMIT = 8 << 20
MOST_PENDING = 1000


class RecordWriter(Recorder):
    def __init__(self, record: Record, stored: Stored, feed: Feed | None = None) -> None:
        super().__init__(stored.manifest)
        self.record = record
        self.stored = stored
        self.on_backlog: list[Callable[[bool], None]] = []
        self.fell_behind = asyncio.Event()
        self.on_missed: Callable[[range], object] | None = None  # must call `end_missed` when done
        self._put_aside: list[Entry] | None = None
        self._in_order = asyncio.Event()
        self._latest = -1  # the attempt that was begun last
        self._loop = asyncio.get_running_loop()
        self._feed = feed
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._queued = self._written = 0  # in bytes; only one thread changes each
        self._is_holding = self._is_closed = False
        self._failure: Exception | None = None
        self._warned: set[str] = set()
        # Only the thread uses the fields below. Offsets are keyed by (attempt, node).
        self._journal = JournalWriter(record.journal)
        self._shortfall: Shortfall | None = None
        self._unsaved: OSError | None = None  # why the record is out of date
        self._pending: list[Entry] = []  # events that wait for room
        self._attempts: set[int] = set()
        self._seen: dict[tuple[int, int], int] = {}
        self._kept: dict[tuple[int, int], int] = {}
        self._log_feed = Feed(record.journal)
        self._logs = threading.Thread(target=self._write_logs, daemon=True)
        threading.Thread(target=self._serve, daemon=True).start()
        self._queue.put(self._open)
        self._save()

    def emit(self, entry: Entry, *, is_live: bool = True) -> None:
        if is_live and self._put_aside is not None:
            self._put_aside.append(entry)
            return
        is_shown = self._feed is None or self._feed.offer(entry)
        self._queue.put(lambda: self._store(entry, is_live, is_shown))
        self._queued += weight_of(entry)
        if self._queued - self._written > BACKLOG_LIMIT and not self._is_holding:
            self._hold(True)
            self._queue.put(lambda: self._loop.call_soon_threadsafe(self._hold, False))

    def begin_attempt(self, plan: Plan) -> None:
        super().begin_attempt(plan)
        self._save()
        missed = range(max([self._latest, *self._attempts]) + 1, plan.attempt)
        self._latest = plan.attempt
        if missed and self.on_missed and self._put_aside is None:
            self._put_aside = []
            self._in_order.clear()
            self._hold(self._is_holding)
            self.on_missed(missed)
        elif missed:
            self.emit(gap(None, f"this machine has missed {count(len(missed), 'attempt')}"))
        self.emit(self.attempt_entry(plan))

    def end_missed(self) -> None:
        entries, self._put_aside = self._put_aside or [], None
        for entry in entries:
            self.emit(entry)
        self._hold(self._is_holding)
        self._in_order.set()

    @property
    def takes_live_output(self) -> bool:
        return self._put_aside is None

    def attempt_entry(self, plan: Plan) -> AttemptEntry:
        nodes = [
            {"host": node.host, "log": path, "header": describe.log_header(plan, node)}
            for node, path in zip(plan.nodes, self.log_paths(plan), strict=True)
        ]
        return {
            "op": "nodes",
            "attempt": plan.attempt,
            "nodes": nodes,
            "manifest": replace(self.manifest, plan=plan).to_json(),
            "after": plan.history.ending,
        }

    def collected(self, plan: Plan) -> list[int]:
        return [self._seen.get((plan.attempt, node.rank), 0) for node in plan.nodes]

    def log_paths(self, plan: Plan) -> list[str]:
        folder = self.manifest.spec.get("log_dir")
        return [str(self.record.log_path(folder, node.rank, node.host)) for node in plan.nodes]

    def set_state(self, state: JobState) -> None:
        self.stored.state = state
        self._save()

    def set_reason(self, reason: str | None) -> None:
        if reason != self.stored.reason:
            self.stored.reason = reason
            self._save()

    def finish(self, outcome: Outcome) -> None:
        self.stored.outcome, self.stored.ended = outcome, time.time()
        self.set_state(outcome.state)

    async def flush(self) -> bool:
        while self._put_aside is not None:
            await self._in_order.wait()
        return await self._call(lambda: self._shortfall != "behind")

    async def require_record(self) -> None:
        if error := await self._call(lambda: self._unsaved):
            raise cannot_store(error)

    def note_order(self, spec: JobSpec, folder: str | None, order: Order) -> None:
        self._queue.put(lambda: remember_order(spec, folder, order))

    async def kept(self, plan: Plan) -> list[int] | None:
        """How much of each node's output the journal has. None if it never had this attempt."""
        offsets = await self._call(
            lambda: [self._kept.get((plan.attempt, n.rank), 0) for n in plan.nodes]
        )
        return offsets if plan.attempt >= min(self._attempts, default=0) else None

    async def has_whole(self, plan: Plan) -> bool:
        """Output is stored in the order of attempts, so a later one shows that this is whole."""
        return await self._call(lambda: any(attempt > plan.attempt for attempt, _ in self._kept))

    async def resume(self) -> bool:
        """Go back to storing live output, if the journal has caught up."""

        def resume() -> bool:
            if all(self._kept.get(key, 0) >= end for key, end in self._seen.items()):
                self._set_shortfall(None)
            return self._shortfall is None

        return await self._call(resume)

    async def close(self) -> None:
        try:
            await self._call(self._close)
        finally:
            self._is_closed = True
            self._queue.put(None)
            if self._feed:
                self._feed.close()

    def _hold(self, held: bool) -> None:
        self._is_holding = held
        for hold in self.on_backlog:
            hold(held)

    def _save(self) -> None:
        stored = copy.copy(self.stored)
        stored.manifest = copy.copy(self.manifest)

        def save() -> None:
            stored.journal_size = self._journal.size if stored.outcome else 0
            try:
                self.record.save(stored)
                self._unsaved = None
            except OSError as error:
                self._unsaved = error
                self._cannot_write(error)

        self._queue.put(save)

    async def _call(self, work: Callable[[], T]) -> T:
        """Run `work` in the thread, after all that was asked of it before."""
        outcome: asyncio.Future[T] = self._loop.create_future()
        if self._is_closed:
            return work()
        self._queue.put(lambda: settle(outcome, work))
        result = await outcome
        if self._failure:
            raise self._failure
        return result

    # In the thread.

    def _serve(self) -> None:
        while work := self._queue.get():
            try:
                work()
            except Exception as error:
                self._failure = self._failure or error

    def _open(self) -> None:
        reader = JournalReader(self.record.journal)
        for entry in reader.read():  # an earlier coordinator may have been killed mid-write
            if span := span_of(entry):
                self._kept[span[0]] = self._seen[span[0]] = span[2]
            elif not isinstance(entry, Chunk) and entry["op"] == "nodes":
                self._attempts.add(entry["attempt"])
        self._journal.size = reader.position
        self._log_feed.put_stored(range(reader.position))
        self._set_shortfall(read_shortfall(self.record.journal))
        self._journal.mark_shortfall(self._shortfall)
        if self._shortfall == "lost":
            self._pending.append(gap(None, "the launcher could not store it"))
        self._logs.start()

    def _write_logs(self) -> None:
        """Log files have a thread of their own, since --log-dir may be on another disk."""
        folder = self.manifest.spec.get("log_dir") or self.record.folder
        try:
            LogFiles(lambda error: self._warn(error, f"make room in {folder}")).write_all(
                self._log_feed
            )
        except Exception as error:
            self._failure = self._failure or error

    def _store(self, entry: Entry, is_live: bool, is_shown: bool) -> None:
        self._written += weight_of(entry)
        stored_at, is_new = None, True
        if span := span_of(entry):
            key, start, end = span
            is_new = end > self._seen.get(key, 0)
            self._seen[key] = max(end, self._seen.get(key, 0))
            is_next = start <= self._kept.get(key, 0) < end and not (
                is_live and self._shortfall == "behind"
            )
            if is_next or not self.manifest.spec["detach"]:
                stored_at = self._append(entry)
                if stored_at:
                    self._kept[key] = end
        else:
            if not isinstance(entry, Chunk) and entry["op"] == "nodes":
                is_new = entry["attempt"] not in self._attempts
                self._attempts.add(entry["attempt"])
            if (
                is_new
                and not (stored_at := self._append(entry))
                and len(self._pending) < MOST_PENDING
            ):
                self._pending.append(entry)
        if is_new:
            self._log_feed.put(entry, stored_at)
        if self._feed and not is_shown:
            self._feed.put(entry, stored_at)

    def _append(self, entry: Entry | None) -> range | None:
        """Append pending entries, then this one. Return its place, or None if the disk is full."""
        try:
            while self._pending:
                self._journal.append(self._pending[0])
                del self._pending[0]
            if self._shortfall == "lost":  # the journal now has the gap entry
                self._set_shortfall(None)
            start = self._journal.size
            if entry:
                self._journal.append(entry)
            return range(start, self._journal.size)
        except OSError as error:
            self._cannot_write(error)
            if entry and span_of(entry) and self._shortfall is None:
                self._set_shortfall("behind" if self.manifest.spec["detach"] else "lost")
                if self._shortfall == "lost":
                    self._pending.append(
                        gap(None, f"the launcher could not store it: {error.strerror}")
                    )
            return None

    def _set_shortfall(self, shortfall: Shortfall | None) -> None:
        if shortfall != self._shortfall:
            self._shortfall = shortfall
            self._journal.mark_shortfall(shortfall)
            event = self.fell_behind
            self._loop.call_soon_threadsafe(event.set if shortfall == "behind" else event.clear)

    def _close(self) -> None:
        self._append(None)
        self._log_feed.close()
        self._logs.join()
        self._journal.close()

    def _cannot_write(self, error: OSError) -> None:
        self._warn(
            error, f"{cannot_store(error).hint}; the records are in {self.record.folder.parent}"
        )

    def _warn(self, error: OSError, hint: str) -> None:
        text = f"cannot write the job's logs or record ({error.strerror}); the job goes on"
        if text not in self._warned:
            self._warned.add(text)
            self._loop.call_soon_threadsafe(self.emit, notice_entry(Notice("warning", text, hint)))
