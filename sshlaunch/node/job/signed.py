"""A TCP connection between two agents, on which each line is signed.

Both sides open with a nonce. Each line after that is signed with the job's secret, the two nonces,
the sender's side and a count, so nothing can be forged, replayed or reflected.
"""

from __future__ import annotations

import hmac
import os
import socket
import time

from ..loop import Loop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

MAX_LINE = 200


class Wire:
    def __init__(
        self,
        loop: Loop,
        connection: socket.socket,
        secret: str,
        is_hub: bool,
        on_ready: Callable[[Wire], object],
        on_word: Callable[[Wire, str, int], object],
    ) -> None:
        self.heard = time.monotonic()
        self.node: int | None = None  # known once a signed line has come
        self.closed = False
        self.writers_named = 0
        self._loop = loop
        self._connection = connection
        self._secret = secret.encode()
        self._is_hub = is_hub
        self._on_ready = on_ready
        self._on_word = on_word
        self._nonce = os.urandom(16).hex().encode()
        self._their_nonce = b""
        self._sent = self._received = 0
        self._buffer = b""
        connection.setblocking(False)
        loop.on_readable(connection.fileno(), self._read)
        if is_hub:
            self._write(self._nonce)

    @property
    def is_ready(self) -> bool:
        return bool(self._their_nonce)

    def say(self, word: str, node: int) -> None:
        if self.is_ready:
            text = f"{word} {node}".encode()
            self._write(text + b" " + self._sign(self._is_hub, self._sent, text))
            self._sent += 1

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._loop.on_readable(self._connection.fileno(), None)
            self._connection.close()

    def _sign(self, by_hub: bool, count: int, text: bytes) -> bytes:
        nonces = sorted([self._nonce, self._their_nonce])
        signed = b" ".join([*nonces, b"%d %d" % (by_hub, count), text])
        return hmac.new(self._secret, signed, "sha256").hexdigest().encode()

    def _write(self, line: bytes) -> None:
        try:
            self._connection.sendall(line + b"\n")
        except OSError:
            self.close()

    def _read(self) -> None:
        try:
            data = self._connection.recv(4096)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        *lines, self._buffer = (self._buffer + data).split(b"\n")
        for line in lines:
            if not self.closed:
                self._take(line)
        if not data or len(self._buffer) > MAX_LINE:
            self.close()

    def _take(self, line: bytes) -> None:
        if not self._their_nonce:
            self._their_nonce = line
            if not self._is_hub:
                self._write(self._nonce)
            self._on_ready(self)
            return
        text, _, signature = line.rpartition(b" ")
        if not hmac.compare_digest(signature, self._sign(not self._is_hub, self._received, text)):
            self.close()
            return
        self._received += 1
        self.heard = time.monotonic()
        word, node = text.decode().split()
        self._on_word(self, word, int(node))
