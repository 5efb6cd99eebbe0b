"""Serves the requests of a copy, one after the other, in a thread."""

from __future__ import annotations

import _thread
import os
import time

from ...files import disk, tree
from ...files.reader import without
from ...files.writer import Writer
from ...wire.copy import (
    ApplyBatch,
    CloseRelay,
    Digest,
    KeepBatch,
    ListFiles,
    Locate,
    MakeFolder,
    MeetPeers,
    Offer,
    OpenRelay,
    Read,
    Write,
    with_names,
)
from ...wire.errors import Refused
from ..folder.record import note_pushed
from ..folder.use import FolderUse
from ..loop import Loop, Worker
from . import offers
from .reading import Reading

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.copy import Applied, Batch, Digests, Listed, Needs, Problem, Written
    from ...wire.copy import Relay as RelayFacts
    from ...wire.link import Done, Route
    from .outputs import Outputs
    from .relay import Relay


class Copying:
    def __init__(self, loop: Loop) -> None:
        self._use = FolderUse()  # of a job folder into which `push` copies
        self.worker = Worker(loop)
        self.relay: Relay | None = None
        self._writer = Writer("")
        self._writing = _thread.allocate_lock()
        self._outputs: Outputs | None = None
        # Allocate and free a large block. glibc then keeps smaller freed blocks for reuse.
        bytes(8 * tree.BLOCK)
        disk.enlarge_pipe(0)
        disk.enlarge_pipe(1)

    def routes(self) -> list[Route]:
        in_order = self.worker.in_order
        return [
            Locate.served_by(in_order(lambda request: offers.locate(request, self._use))),
            MakeFolder.served_by(in_order(_make_folder)),
            Offer.served_by(in_order(self._offer)),
            Write.served_by(in_order(self._write)),
            ListFiles.served_by(in_order(self._list_files)),
            Digest.served_by(in_order(_digest)),
            Read.served_by(in_order(Reading().read)),
            OpenRelay.served_by(in_order(self._open_relay)),
            MeetPeers.served_by(in_order(lambda request: self._open().meet(request))),
            KeepBatch.heard_by(lambda request: self._open().keep(request)),
            ApplyBatch.served_by(in_order(self._apply)),
            CloseRelay.heard_by(lambda _: self.close_relay()),
        ]

    def finish(self) -> None:
        """Wait for the batch that is being written, and write no more."""
        self._writing.acquire()
        self._use.close()

    def close_relay(self) -> None:
        relay, self.relay = self.relay, None
        if relay:
            relay.close()

    def _open_relay(self, request: OpenRelay) -> RelayFacts:
        from .relay import Relay

        self.close_relay()
        self.relay = Relay(request)
        return self.relay.facts()

    def _open(self) -> Relay:
        if self.relay is None or self.relay.has_failed:
            raise Refused("its link to the other nodes has ended", temporary=True)
        return self.relay

    def _apply(self, request: ApplyBatch) -> Applied:
        relay, began = self._open(), time.monotonic()
        try:
            batch = without(relay.batch(request.peer, request.number), set(request.skipped))
            seconds = time.monotonic() - began
            return {"problems": self._write_batch(request.folder, batch), "seconds": seconds}
        except Exception:
            relay.has_failed = True
            raise

    def _writer_in(self, folder: str) -> Writer:
        if self._writer.folder != folder:
            self._writer = Writer(folder)
        return self._writer

    def _offer(self, request: Offer) -> Needs:
        return offers.answer_offer(self._writer_in(request.folder), request)

    def _write(self, request: Write) -> Written:
        batch: Batch = {
            "pieces": request.pieces,
            "problems": request.problems,
            "data": request.data,
        }
        return {"problems": self._write_batch(request.folder, with_names(batch))}

    def _write_batch(self, folder: str, batch: Batch) -> list[Problem]:
        writer, placed = self._writer_in(folder), []
        writer.on_placed = lambda piece, info: placed.append(piece.name)
        with self._writing:
            problems = writer.write(batch)
            note_pushed(writer.folder, placed)
        return problems

    def _list_files(self, request: ListFiles) -> Listed:
        from .outputs import Outputs

        self._outputs = self._outputs or Outputs(request)
        return self._outputs.next_page()


def _make_folder(request: MakeFolder) -> Done:
    if os.path.lexists(request.folder) and not os.path.isdir(request.folder):
        raise Refused(f"{request.folder} is not a folder")
    os.makedirs(request.folder, request.mode, exist_ok=True)
    return {}


def _digest(request: Digest) -> Digests:
    found = {name: tree.digest(f"{request.folder}/{name}") for name in request.names}
    return {"digests": {name: digest for name, digest in found.items() if digest}}
