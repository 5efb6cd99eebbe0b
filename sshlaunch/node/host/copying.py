"""Serves `push` or `pull` on a node, one request at a time, until the link ends."""

from __future__ import annotations

import _thread
import gc
import json
import os
import time
from typing import TYPE_CHECKING, Any, BinaryIO, Callable, Iterator, Mapping, NoReturn

from ...files import tree
from ...files.copies import note_pushed
from ...files.disk import enlarge_pipe
from ...files.reader import read_batches
from ...files.writer import Writer
from ...wire import VERSION, Refusal, frames
from ..workdir import remove_if_empty
from . import offers

if TYPE_CHECKING:
    from ...wire import transfer
    from .outputs import Outputs

BEAT_SECONDS = 1.0
PATIENCE = 120.0  # seconds that the link may take for one message


class Server:
    def __init__(self) -> None:
        self._marks: list[str] = []
        self._writer = Writer("")
        self._outputs: Outputs | None = None
        self._batches: list[Iterator[transfer.Batch]] = []
        self._sending = _thread.allocate_lock()
        self._waiting_since: float | None = None  # since when we wait for the link; None if busy
        self._requests: dict[str, Callable[[Any], Mapping[str, Any]]] = {
            "locate": offers.locate,
            "claim": self._claim,
            "offer": lambda request: offers.answer_offer(self._writer_in(request), request),
            "write": self._write,
            "list_files": self._list_files,
            "digest": self._digest,
            "read": self._read,
        }

    def run(self) -> NoReturn:
        # Allocate and free a large block. glibc then keeps smaller freed blocks for reuse.
        bytes(8 * tree.BLOCK)
        gc.disable()  # we make many objects, and no cycles
        enlarge_pipe(0)
        enlarge_pipe(1)
        # sys.stdin reads one byte at a time. We lose no data by bypassing it, because the launcher
        # sends nothing before our hello.
        link = open(0, "rb", buffering=1 << 16)  # noqa: SIM115
        try:
            self._send({"op": "hello", "version": VERSION})
            _thread.start_new_thread(self._beat, ())
            while (request := _receive(link)) and request["op"] != "bye":
                self._waiting_since = None
                answer = self._answer(request) if request["op"] != "ping" else None
                self._waiting_since = time.monotonic()
                if answer is not None:
                    self._send({"op": "reply", "id": request["id"], **answer})
        finally:
            self._leave()

    def _answer(self, request: Mapping[str, Any]) -> Mapping[str, Any]:
        try:
            return self._requests[request["op"]](request)
        except Refusal as refusal:
            return {"error": refusal.message, "hint": refusal.hint}
        except OSError as error:
            return {"error": f"{error.filename}: {error.strerror}"}
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"}

    def _send(self, message: Mapping[str, Any]) -> None:
        data = message.get("data", b"")
        text = json.dumps({key: message[key] for key in message if key != "data"}).encode() + b"\n"
        head = frames.HEADER.pack(len(text) + len(data), frames.MESSAGE) + text
        with self._sending:
            for block in (head, data):
                rest = memoryview(block)
                while rest:
                    rest = rest[os.write(1, rest) :]

    def _beat(self) -> None:
        """Send heartbeats to the launcher, even during long work. Exit if the link is dead."""
        try:
            while time.monotonic() - (self._waiting_since or time.monotonic()) < PATIENCE:
                time.sleep(BEAT_SECONDS)
                if not self._sending.locked():
                    self._send({"op": "pong", "now": time.monotonic()})
        finally:
            self._leave()

    def _leave(self) -> NoReturn:
        for mark in self._marks:
            tree.remove(mark)
        remove_if_empty()
        os._exit(0)

    def _writer_in(self, request: transfer.Offer | transfer.Write) -> Writer:
        if self._writer.folder != request["folder"]:
            self._writer = Writer(request["folder"])
        return self._writer

    def _write(self, request: transfer.Write) -> transfer.Written:
        writer, placed = self._writer_in(request), []
        writer.on_placed = lambda piece, info: placed.append(piece[0])
        problems = writer.write(request)
        note_pushed(writer.folder, placed)
        return {"problems": problems}

    def _claim(self, request: transfer.Claim) -> transfer.Claimed:
        folder = request["folder"]
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise Refusal(f"{folder} is not a folder")
        if request["mode"] is not None:
            os.makedirs(folder, request["mode"], exist_ok=True)
        elif not os.path.isdir(folder):
            raise Refusal(f"{folder} no longer exists")
        mark = f"{folder}/{request['mark']}"
        first = tree.claim(mark, request["number"])
        if first == request["number"]:
            self._marks.append(mark)
        return {"first": first}

    def _list_files(self, request: transfer.ListFiles) -> transfer.Listed:
        from .outputs import Outputs

        self._outputs = self._outputs or Outputs(request)
        return self._outputs.next_page()

    def _digest(self, request: transfer.Digest) -> transfer.Digests:
        found = {name: tree.digest(f"{request['folder']}/{name}") for name in request["names"]}
        return {"digests": {name: digest for name, digest in found.items() if digest}}

    def _read(self, request: transfer.Read) -> transfer.Batch:
        if request["wanted"]:
            folder = request["folder"]
            self._batches.append(read_batches(request["wanted"], lambda name: f"{folder}/{name}"))
        while self._batches:
            if batch := next(self._batches[0], None):
                return batch
            del self._batches[0]
        return {"pieces": [], "problems": [], "data": b""}


def _receive(link: BinaryIO) -> dict[str, Any] | None:
    """Read one message as frames.Decoder does, but with fewer copies of the data."""
    header = link.read(frames.HEADER.size)
    if len(header) < frames.HEADER.size:
        return None
    size, _ = frames.HEADER.unpack(header)
    text = link.readline(size)
    data = link.read(size - len(text))
    return {**json.loads(text), "data": data} if len(text) + len(data) == size else None
