"""Frames: the format of the wire, of the node's spool and of the launcher's journal.

A frame is a length, a kind and a payload. A message is a JSON object. Its "data" entry, if it has
one, follows the JSON as raw bytes. An output frame is a chunk of one stream.
"""

from __future__ import annotations

import json
import re
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any

MESSAGE, OUTPUT = 1, 2
STDOUT, STDERR, DEBUGGER = 1, 2, 3
PROMPT_MARKER = b"\0"  # in a debugger's stream, means that the debugger waits for a line
NO_RANK = -1  # output that all of a node's processes share
MAX_PAYLOAD = 64 << 20

HEADER = struct.Struct(">IB")  # payload size, kind
# Spool offset, time, attempt, node rank, the number in the prefix, rank, stream.
CHUNK = struct.Struct(">QdIIIiB")


class ProtocolError(Exception):
    """The bytes are not frames."""


def frame(kind: int, payload: bytes) -> bytes:
    return HEADER.pack(len(payload), kind) + payload


def encode(message: Mapping[str, Any]) -> bytes:
    fields = {key: value for key, value in message.items() if key != "data"}
    text, data = json.dumps(fields, separators=(",", ":")).encode(), message.get("data", b"")
    text += b"\n" * ("data" in message)
    return b"".join([HEADER.pack(len(text) + len(data), MESSAGE), text, data])


def decode(payload: bytes) -> Any:
    """Return the message. Its type depends on the connection, so the caller must know it."""
    text, separator, data = payload.partition(b"\n")
    try:
        message = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ProtocolError("a message is not JSON") from error
    if not isinstance(message, dict):
        raise ProtocolError("a message is not an object")
    if separator:
        message["data"] = data
    return message


def is_header(size: int, kind: int) -> bool:
    return {MESSAGE: 2, OUTPUT: CHUNK.size}.get(kind, MAX_PAYLOAD + 1) <= size <= MAX_PAYLOAD


def find_frame(block: bytes) -> int | None:
    """Return where the first frame begins, in damaged bytes or in the middle of a file.

    A message is recognised by its first key, and a chunk by a plausible size, offset and time.
    """
    found = re.search(rb'(?s)\0(?:...\x01\{"op":|[\0-\x04]..\x02\0\0.{6}\x41[\xd0-\xff])', block)
    return found.start() if found else None


class Decoder:
    """Turns a byte stream, cut anywhere, back into (kind, payload) pairs."""

    def __init__(self) -> None:
        self._pieces: list[bytes] = []
        self._size = 0
        self._needed = HEADER.size

    def take_rest(self) -> bytes:
        """Remove and return the start of a frame that is not yet whole."""
        rest = b"".join(self._pieces)
        self._pieces, self._size, self._needed = [], 0, HEADER.size
        return rest

    def feed(self, data: bytes) -> list[tuple[int, bytes]]:
        self._pieces.append(data)
        self._size += len(data)
        if self._size < self._needed:
            return []
        block = b"".join(self._pieces)
        frames = []
        start, self._needed = 0, HEADER.size
        while len(block) - start >= HEADER.size:
            size, kind = HEADER.unpack_from(block, start)
            if not is_header(size, kind):
                raise ProtocolError("a frame has an impossible header")
            end = start + HEADER.size + size
            if end > len(block):
                self._needed = HEADER.size + size
                break
            frames.append((kind, block[start + HEADER.size : end]))
            start = end
        self._pieces = [block[start:]]
        self._size = len(block) - start
        return frames
