"""Names, addresses and TCP connections."""

from __future__ import annotations

import asyncio
import contextlib
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

from sshlaunch.tasks import in_thread

Address = tuple[socket.AddressFamily, Any]


async def look_up(name: str, port: int, family: int = socket.AF_UNSPEC) -> list[Address]:
    """Each look-up gets a thread: in the loop's small pool, slow names would hold up the rest."""
    ask = partial(socket.getaddrinfo, name.encode(), port, family, socket.SOCK_STREAM)
    return [(each[0], each[4]) for each in await in_thread(ask)]


def is_ours(address: Address) -> bool:
    """Whether this machine has the address. Connecting a UDP socket sends nothing."""
    family, (ip, *_) = address
    if ip.startswith("127."):
        return True
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address[1])
        return bool(probe.getsockname()[0] == ip)
    return False


async def connect_to(
    addresses: Sequence[Address], source: str | None = None, patience: float | None = None
) -> socket.socket:
    """Try each address in turn. All but the last get only `patience` seconds."""
    for address in addresses[:-1]:
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            return await asyncio.wait_for(_connect(address, source), patience)
    return await _connect(addresses[-1], source)


async def _connect(address: Address, source: str | None) -> socket.socket:
    sock = socket.socket(address[0], socket.SOCK_STREAM)
    try:
        sock.setblocking(False)
        if source:
            sock.bind((source, 0))
        await asyncio.get_running_loop().sock_connect(sock, address[1])
    except BaseException:
        sock.close()
        raise
    return sock
