"""Serves the requests of a copy, one after the other, in a thread."""

from __future__ import annotations

import _thread
import os

from ...files import disk, tree
from ...files.reader import read_batches
from ...files.writer import Writer
from ...wire.copy import (
    UNFINISHED,
    Digest,
    ListFiles,
    Locate,
    MakeFolder,
    Offer,
    Read,
    Wanted,
    Write,
    with_names,
)
from ...wire.errors import Refused
from ..folder.record import note_pushed
from ..folder.use import FolderUse
from ..loop import Loop, Worker
from . import offers
from .writers import OpenFiles

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ...wire.copy import Batch, Digests, Listed, Needs, Written
    from ...wire.link import Done, Route
    from .outputs import Outputs


class Copying:
    def __init__(self, loop: Loop) -> None:
        self._use = FolderUse()  # of a job folder into which `push` copies
        self._worker = Worker(loop)
        self._writer = Writer("")
        self._writing = _thread.allocate_lock()
        self._outputs: Outputs | None = None
        self._batches: list[Iterator[Batch]] = []
        # Allocate and free a large block. glibc then keeps smaller freed blocks for reuse.
        bytes(8 * tree.BLOCK)
        disk.enlarge_pipe(0)
        disk.enlarge_pipe(1)

    def routes(self) -> list[Route]:
        in_order = self._worker.in_order
        return [
            Locate.served_by(in_order(lambda request: offers.locate(request, self._use))),
            MakeFolder.served_by(in_order(_make_folder)),
            Offer.served_by(in_order(self._offer)),
            Write.served_by(in_order(self._write)),
            ListFiles.served_by(in_order(self._list_files)),
            Digest.served_by(in_order(_digest)),
            Read.served_by(in_order(self._read)),
        ]

    def finish(self) -> None:
        """Wait for the batch that is being written, and write no more."""
        self._writing.acquire()
        self._use.close()

    def _writer_in(self, folder: str) -> Writer:
        if self._writer.folder != folder:
            self._writer = Writer(folder)
        return self._writer

    def _offer(self, request: Offer) -> Needs:
        return offers.answer_offer(self._writer_in(request.folder), request)

    def _write(self, request: Write) -> Written:
        writer, placed = self._writer_in(request.folder), []
        writer.on_placed = lambda piece, info: placed.append(piece.name)
        batch: Batch = {
            "pieces": request.pieces,
            "problems": request.problems,
            "data": request.data,
        }
        with self._writing:
            problems = writer.write(with_names(batch))
            note_pushed(writer.folder, placed)
        return {"problems": problems}

    def _list_files(self, request: ListFiles) -> Listed:
        from .outputs import Outputs

        self._outputs = self._outputs or Outputs(request)
        return self._outputs.next_page()

    def _read(self, request: Read) -> Batch:
        def objection(name: str, info: os.stat_result) -> str | None:
            if request.only_as_listed:
                return "another job has just written it"
            return UNFINISHED if OpenFiles().is_growing(name, info) is False else None

        if wanted := list(map(Wanted._make, request.wanted)):
            folder = request.folder
            self._batches.append(read_batches(wanted, lambda name: f"{folder}/{name}", objection))
        while self._batches:
            if batch := next(self._batches[0], None):
                return batch
            del self._batches[0]
        return {"pieces": [], "problems": [], "data": b""}


def _make_folder(request: MakeFolder) -> Done:
    if os.path.lexists(request.folder) and not os.path.isdir(request.folder):
        raise Refused(f"{request.folder} is not a folder")
    os.makedirs(request.folder, request.mode, exist_ok=True)
    return {}


def _digest(request: Digest) -> Digests:
    found = {name: tree.digest(f"{request.folder}/{name}") for name in request.names}
    return {"digests": {name: digest for name, digest in found.items() if digest}}
