"""Reads Linux's table of TCP sockets."""

from __future__ import annotations

import socket
import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    Endpoint = tuple[str, int]

LISTENING = "0A"


def listening_on(port: int) -> list[str]:
    """Return the addresses at which something listens on this port."""
    return [own[0] for own, _, state, _ in _rows(port) if state == LISTENING]


def owner_of(client: Endpoint, server: Endpoint) -> int | None:
    """Return the uid that has the client's end of a connection within this machine."""
    return next((uid for *ends, _, uid in _rows(client[1]) if ends == [client, server]), None)


def _rows(port: int) -> Iterator[tuple[Endpoint, Endpoint, str, int]]:
    """Yield the ends, the state and the owner of each open socket that has this port of its own."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        try:
            with open(table) as file:
                rows = [line.split() for line in file if f":{port:04X} " in line]
        except OSError:
            continue
        for _, own, other, state, _, _, _, uid, _, inode, *_ in rows:
            if _endpoint(own)[1] == port and inode != "0":  # a closed socket is shown as root's
                yield _endpoint(own), _endpoint(other), state, int(uid)


def _endpoint(field: str) -> Endpoint:
    digits, _, port = field.partition(":")
    words = [int(digits[start : start + 8], 16) for start in range(0, len(digits), 8)]
    family = socket.AF_INET6 if words[1:] else socket.AF_INET
    address = socket.inet_ntop(family, struct.pack(f"={len(words)}I", *words))
    return address.rpartition("::ffff:")[2] if "." in address else address, int(port, 16)
