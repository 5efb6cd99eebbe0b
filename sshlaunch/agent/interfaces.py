"""The node's network addresses, straight from the kernel: containers often lack `ip`."""

from __future__ import annotations

import socket
import struct
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ..protocol import messages

NETLINK_HEADER = struct.Struct("=IHHII")
ADDRESS_HEADER = struct.Struct("=BBBBI")
ATTRIBUTE = struct.Struct("=HH")
RTM_NEWADDR, RTM_GETADDR, DUMP_REQUEST = 20, 22, 0x301
IFA_ADDRESS, IFA_LOCAL = 1, 2
TUNNEL = "65534"  # a tun device's speed is made up


def list_interfaces() -> list[messages.Address]:
    """One entry per address. `speed` is in Mb/s, or 0 where it is unknown."""
    if sys.platform != "linux":
        return [
            {"name": "lo0", "address": "127.0.0.1", "prefix": 8, "speed": 0, "is_virtual": False}
        ]
    names = dict(socket.if_nameindex())
    return [
        {
            "name": names[index],
            "address": address,
            "prefix": prefix,
            "speed": _speed(names[index]),
            "is_virtual": False,
        }
        for index, address, prefix in _addresses()
        if index in names and not address.startswith("fe80:")
    ]


def _speed(name: str) -> int:
    try:
        with open(f"/sys/class/net/{name}/type") as kind:
            if kind.read().strip() == TUNNEL:
                return 0
        with open(f"/sys/class/net/{name}/speed") as speed:
            return max(0, int(speed.read()))
    except (OSError, ValueError):
        return 0


def _addresses() -> Iterator[tuple[int, str, int]]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        size = NETLINK_HEADER.size + ADDRESS_HEADER.size
        netlink.send(NETLINK_HEADER.pack(size, RTM_GETADDR, DUMP_REQUEST, 1, 0).ljust(size, b"\0"))
        while True:
            for kind, body in _records(netlink.recv(1 << 16), NETLINK_HEADER):
                if kind != RTM_NEWADDR:
                    return
                family, prefix, _, _, index = ADDRESS_HEADER.unpack_from(body)
                values = dict(_records(body[ADDRESS_HEADER.size :], ATTRIBUTE))
                if family in (socket.AF_INET, socket.AF_INET6):
                    packed = values.get(IFA_LOCAL) or values[IFA_ADDRESS]
                    yield index, socket.inet_ntop(family, packed), prefix


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    while len(data) >= header.size:
        size, kind = header.unpack_from(data)[:2]
        yield kind, data[header.size : size]
        data = data[(size + 3) & ~3 :]
