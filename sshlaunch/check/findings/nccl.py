"""Reads from NCCL_DEBUG=INFO lines which transport carried the data between nodes.

    NCCL INFO Using network IB
    NCCL INFO Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA
    NCCL INFO NET/OFI Selected Provider is efa (found 4 nics)

`NET/IB : Using ...` and `NET/Socket : Using ...` only list devices, and one run may print both.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

_CHANNEL = re.compile(r"NCCL INFO .* via NET/([^/\n]+)/\d+(\S*)")
_CHOICE = re.compile(r"NCCL INFO Using network (.*\S)")
_PROVIDER = re.compile(r"NET/OFI Selected provider is (\w+)", re.IGNORECASE)
_RDMA_PROVIDERS = ("efa", "cxi", "verbs")
_SOCKET_PROVIDERS = ("tcp", "sockets")


class Carrier(NamedTuple):
    kind: Literal["rdma", "sockets", "other"]
    name: str  # NCCL's own name for the transport
    gpu_direct: bool


def read_carrier(lines: Iterable[str]) -> Carrier | None:
    text = "\n".join(lines)
    channels = _CHANNEL.findall(text)
    names = [name for name, _ in channels] or _CHOICE.findall(text)
    if not names:
        return None
    name = "Socket" if "Socket" in names else names[0]  # the slowest link sets the pace
    direct = name != "Socket" and any("GDRDMA" in flags for _, flags in channels)
    provider = match[1].lower() if (match := _PROVIDER.search(text)) else ""
    libfabric = "Libfabric" in name or "OFI" in name
    if name == "Socket" or (libfabric and provider in _SOCKET_PROVIDERS):
        return Carrier("sockets", name, False)
    if direct or name.startswith("IB") or (libfabric and provider in _RDMA_PROVIDERS):
        return Carrier("rdma", name, direct)
    return Carrier("other", name, direct)
