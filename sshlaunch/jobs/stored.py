"""What a command reads of a job on this machine: its record and its journal."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace

from sshlaunch.hosts.dialers import plain_dialer
from sshlaunch.jobs.backfill import backfill
from sshlaunch.jobs.record import Damaged, Record, Stored, unlock
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.notice import Notice
from sshlaunch.output.entries import Chunk, Entry
from sshlaunch.output.journal import JournalReader
from sshlaunch.output.tail import read_tail
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.model import JobSpec, SshOptions
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import LaunchError


class StoredJob:
    def __init__(
        self, record: Record, ssh: SshOptions | None = None, known: Stored | None = None
    ) -> None:
        """`ssh` overrides the job's own options. `known` is used if the record is unreadable."""
        self.id = record.id
        self.record = record
        self.warnings: list[Notice] = []
        usual = vars(SshOptions())
        self._ssh = {k: v for k, v in vars(ssh or SshOptions()).items() if v != usual[k]}
        self._known = known

    async def load(self) -> Stored:
        return await in_thread(self.read_record)

    def read_record(self) -> Stored:
        try:
            return self.record.load()
        except Damaged:
            if self._known is None:
                raise
            return self._known

    def read_spec(self, manifest: Manifest) -> JobSpec:
        """Return the job's spec, with this command's ssh options overriding the job's own."""
        spec = manifest.read_spec()
        return replace(spec, ssh=replace(spec.ssh, **self._ssh))

    async def note_collected(self) -> None:
        await in_thread(self.record.note_collected)

    async def read_output(
        self,
        tail: int | None = None,
        wanted: Callable[[Chunk], bool] = lambda chunk: True,
        follow: bool = False,
    ) -> tuple[Iterable[Entry], JournalReader]:
        """What the journal has now, and a reader of what it gets later. Use them in a thread."""
        reader, plan = JournalReader(self.record.journal), None
        with contextlib.suppress(Damaged):
            stored = await self.load()
            plan = stored.manifest.plan
            reader.final_size = stored.journal_size if stored.outcome else None
        if tail is None:
            return reader.read(), reader
        return read_tail(reader, wanted, tail, follow, plan), reader

    async def fetch_the_rest(self) -> None:
        """Fetch the output of an ended job that did not fit on the disk then."""
        lock = None
        with contextlib.suppress(OSError):
            lock = await in_thread(
                lambda: self.record.try_lock() if self.record.has_room() else None
            )
        if lock is None:
            return
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(unlock, lock)
            writer = RecordWriter(self.record, await self.load())
            stack.push_async_callback(writer.close)
            spec = self.read_spec(writer.manifest)
            dialer = plain_dialer(spec)
            stack.push_async_callback(dialer.close)
            try:
                await backfill(spec, dialer, writer)
            except LaunchError as error:
                self.warnings.append(
                    Notice("warning", f"cannot fetch the rest of the output: {error.message}")
                )
