"""Files from node to node, over TLS.

The launcher makes one key and certificate for each copy, and sends them through SSH. Both ends must
show that certificate. A node serves only what the launcher has named, and only until the copy ends.
"""

from __future__ import annotations

import _thread
import contextlib
import socket
import ssl
import threading
import time
from collections import deque
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Iterator, Sequence

from ...files.proc import machine_id
from ...files.tree import BLOCK, PAGE
from ...wire import frames
from ...wire.copy import GetBatch, Read, with_names
from ...wire.errors import Refused
from ...wire.link import Dispatcher
from ...wire.local import BlockingLink
from ..prepare.interfaces import list_interfaces
from ..prepare.probes import listen_on
from ..prepare.setup import scratch_file
from .reading import Reading

if TYPE_CHECKING:
    from ...wire.copy import Batch, KeepBatch, MeetPeers, Met, OpenRelay, Wanted
    from ...wire.copy import Relay as RelayFacts

DIAL_SECONDS = 3.0
LINGER_SECONDS = 0.1  # how long a better address gets, once one has worked
BATCH_SECONDS, FILE_SECONDS = 5.0, 60.0  # of silence. A file may be on a slow disk
MOST_CONNECTIONS = 1024
BATCHES_KEPT = 48
WINDOW = 4


class TlsLink(BlockingLink):
    def __init__(self, connection: ssl.SSLSocket, patience: float | None) -> None:
        super().__init__(connection, patience)
        self._file = connection.makefile("rb", BLOCK // 16)

    def close(self) -> None:
        """This also wakes a thread that waits for the other end."""
        with contextlib.suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)

    def _read(self) -> tuple[bytes, list[int]]:
        header = self._file.read(frames.HEADER.size)
        size = frames.HEADER.unpack(header)[0] if len(header) == frames.HEADER.size else 0
        return header + self._file.read(min(size, frames.MAX_PAYLOAD)), []

    def _write(self, data: bytes, fds: Sequence[int]) -> None:
        self.socket.sendall(data)


class Relay:
    def __init__(self, request: OpenRelay) -> None:
        self.offered: dict[str, set[str]] = {}  # by folder
        self.has_failed = False
        self._kept: dict[int, Batch] = {}
        self._peers: dict[int, TlsLink] = {}
        self._served: list[TlsLink] = []
        self._room = threading.Semaphore(MOST_CONNECTIONS)
        self._is_closed = False
        self._server, self._client = (
            _context(side, request.pem)
            for side in (ssl.PROTOCOL_TLS_SERVER, ssl.PROTOCOL_TLS_CLIENT)
        )
        self._listener = listen_on(0, request.loopback_only) if request.listens else None
        if self._listener:
            _thread.start_new_thread(self._accept, (self._listener,))

    def facts(self) -> RelayFacts:
        port = self._listener.getsockname()[1] if self._listener else 0
        return {"port": port, "machine": machine_id(), "interfaces": list_interfaces()}

    def close(self) -> None:
        self._is_closed, self.offered, self._kept = True, {}, {}
        if self._listener:
            with contextlib.suppress(OSError):
                self._listener.shutdown(socket.SHUT_RDWR)
            self._listener.close()
        for link in (*self._peers.values(), *self._served):
            link.close()

    def meet(self, request: MeetPeers) -> Met:
        """Dial all addresses at once, and keep the best that works for each peer."""
        results: SimpleQueue[tuple[int, int, TlsLink | None]] = SimpleQueue()
        waiting = {(peer, n) for peer, addresses, _ in request.peers for n in range(len(addresses))}
        for peer, addresses, port in request.peers:
            for choice, address in enumerate(addresses):
                _thread.start_new_thread(self._dial, (results, peer, choice, address, port))
        best: dict[int, int] = {}
        deadline = time.monotonic() + 2 * DIAL_SECONDS
        while any(choice < best.get(peer, choice + 1) for peer, choice in waiting):
            try:
                peer, choice, link = results.get(timeout=max(0, deadline - time.monotonic()))
            except Empty:
                break
            waiting.remove((peer, choice))
            if link and choice < best.get(peer, choice + 1):
                best[peer], self._peers[peer] = choice, link
                if len(best) == len(request.peers):
                    deadline = min(deadline, time.monotonic() + LINGER_SECONDS)
        return {"reached": sorted(best)}

    def keep(self, request: KeepBatch) -> None:
        batch: Batch = {
            "pieces": request.pieces,
            "problems": request.problems,
            "data": request.data,
        }
        recent = {n: one for n, one in self._kept.items() if n > request.number - BATCHES_KEPT}
        self._kept = {**recent, request.number: batch}

    def batch(self, peer: int | None, number: int) -> Batch:
        if peer is None:
            return with_names(self._get(GetBatch(number=number)))
        with _peer_failures():
            self._peers[peer].socket.settimeout(BATCH_SECONDS)
            return with_names(self._peers[peer].call(GetBatch(number=number)))

    def batches(self, peer: int, folder: str, wanted: list[Wanted]) -> Iterator[Batch]:
        link, answers = self._peers[peer], deque()  # type: TlsLink, deque[Batch | Exception]
        pages = [wanted[start : start + PAGE] for start in range(0, len(wanted), PAGE)]
        link.socket.settimeout(FILE_SECONDS)
        with _peer_failures():
            # Both ends block, so only small requests may be sent while an answer is on its way.
            for page in pages:
                request, asked = Read(folder=folder, wanted=page, only_as_listed=True), 0
                is_over = False
                while asked or not is_over:
                    while asked < WINDOW and not is_over:
                        link.ask(request, answers.append)
                        request, asked = Read(folder=folder, wanted=[]), asked + 1
                    while not answers:
                        link.serve_one()
                    answer, asked = answers.popleft(), asked - 1
                    if isinstance(answer, Exception):
                        raise answer
                    is_over = not (answer["pieces"] or answer["problems"])
                    if not is_over:
                        yield with_names(answer)

    def _get(self, request: GetBatch) -> Batch:
        if (batch := self._kept.get(request.number)) is None:
            raise Refused("it no longer has that part of the copy", temporary=True)
        return batch

    def _dial(
        self,
        results: SimpleQueue[tuple[int, int, TlsLink | None]],
        peer: int,
        choice: int,
        address: str,
        port: int,
    ) -> None:
        link = None
        with contextlib.suppress(OSError):
            connection = socket.create_connection((address, port), DIAL_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link = TlsLink(self._client.wrap_socket(connection), BATCH_SECONDS)
        results.put((peer, choice, link))

    def _accept(self, listener: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while self._room.acquire():
                _thread.start_new_thread(self._serve, (listener.accept()[0],))

    def _serve(self, connection: socket.socket) -> None:
        reading = Reading()

        def read(request: Read) -> Batch:
            if not self.offered.get(request.folder, set()).issuperset(x[0] for x in request.wanted):
                raise Refused("that file was not offered")
            return reading.read(request)

        with contextlib.suppress(OSError, frames.ProtocolError), connection:
            connection.settimeout(DIAL_SECONDS)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with TlsLink(self._server.wrap_socket(connection, server_side=True), None) as link:
                assert isinstance(link, TlsLink)
                self._served.append(link)
                link.dispatcher = Dispatcher(
                    Read.answered_by(read), GetBatch.answered_by(self._get)
                )
                while not self._is_closed:
                    link.serve_one()
        self._room.release()


def _context(side: ssl._SSLMethod, pem: str) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.load_verify_locations(cadata=pem[pem.index("-----BEGIN CERTIFICATE") :])
    with scratch_file() as file:  # ssl reads a key only from a file
        file.write(pem.encode())
        file.flush()
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context


@contextlib.contextmanager
def _peer_failures() -> Iterator[None]:
    try:
        yield
    except (OSError, KeyError, frames.ProtocolError) as error:
        raise Refused(f"the link to another node has failed: {error}", temporary=True) from None
