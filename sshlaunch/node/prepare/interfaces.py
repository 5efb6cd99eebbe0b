"""The node's network addresses, straight from the kernel: containers often lack `ip`."""

from __future__ import annotations

import os
import socket
import struct
import sys

from ...wire.prepare import Address

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator


NETLINK_HEADER = struct.Struct("=IHHII")
ADDRESS_HEADER = struct.Struct("=BBBBI")
LINK_HEADER = struct.Struct("=BxHiII")
ATTRIBUTE = struct.Struct("=HH")
RTM_NEWLINK, RTM_GETLINK, RTM_NEWADDR, RTM_GETADDR, DUMP_REQUEST = 16, 18, 20, 22, 0x301
IFA_ADDRESS, IFA_LOCAL, IFA_LABEL = 1, 2, 3
IFLA_LINKINFO, IFLA_INFO_KIND = 18, 1
TYPE_MASK = 0x3FFF  # the bits above are flags

SYSFS = "/sys/class/net"
# Kinds of link, as the kernel names them, that pass packets on to other links unchanged.
BUNDLES = ("bond", "team")
CHILDREN = ("vlan", "macvlan", "macvtap", "ipvlan", "macsec", "ipoib")
MADE_UP_SPEEDS = (10, 10_000)  # what veth, tun and tap report, and the links built on them


def list_interfaces() -> list[Address]:
    """One entry per address. An interface's addresses are in the order in which gloo sees them.

    An address with a label, such as eth0:1, has that as its name. `speed` is in Mb/s, or 0 where
    it is unknown. A veth comes before other virtual links, since it is a container's way out.
    """
    if sys.platform != "linux":
        return [
            {"name": "lo0", "address": "127.0.0.1", "prefix": 8, "speed": 0, "is_virtual": False}
        ]
    names = dict(socket.if_nameindex())
    kinds = {names[index]: kind for index, kind in _kinds() if index in names}
    found: list[Address] = []
    for index, label, address, prefix in _addresses():
        if index in names and not address.startswith("fe80:"):
            name = names[index]
            speed, is_virtual = describe_link(name, kinds)
            found.append(
                {
                    "name": label if label.startswith(f"{name}:") else name,
                    "address": address,
                    "prefix": prefix,
                    "speed": speed,
                    "is_virtual": is_virtual,
                }
            )

    def is_overlay(one: Address) -> bool:
        return one["is_virtual"] and kinds.get(one["name"].partition(":")[0]) != "veth"

    return sorted(found, key=is_overlay)


def describe_link(name: str, kinds: dict[str, str]) -> tuple[int, bool]:
    """Return a link's speed, and whether it is virtual. A link on top of a real NIC is not."""
    kind, folder = kinds.get(name, ""), f"{SYSFS}/{name}"
    try:
        with open(f"{folder}/speed") as file:
            speed = max(0, int(file.read()))
    except (OSError, ValueError):
        speed = 0
    if not kind or os.path.exists(f"{folder}/device"):
        return speed, False
    if kind in (*BUNDLES, *CHILDREN, "bridge"):
        below = [one for one in kinds if os.path.lexists(f"{folder}/lower_{one}")]
        links = [describe_link(one, kinds) for one in below]
        real = [its_speed for its_speed, is_virtual in links if not is_virtual]
        if real:  # a bridge reports its fastest port, which may be a veth
            return speed if kind in BUNDLES else max(real), False
        if kind in CHILDREN and not below:  # a container cannot see the host's NIC below
            return speed, False
    return 0 if speed in MADE_UP_SPEEDS else speed, True


def _kinds() -> Iterator[tuple[int, str]]:
    """Yield each link's index and kind, such as veth or vxlan. A real NIC has no kind."""
    for header, values in _dump(RTM_GETLINK, RTM_NEWLINK, LINK_HEADER):
        info = dict(_records(values.get(IFLA_LINKINFO, b""), ATTRIBUTE))
        yield header[2], _text(info.get(IFLA_INFO_KIND, b""))


def _addresses() -> Iterator[tuple[int, str, str, int]]:
    for (family, prefix, _, _, index), values in _dump(RTM_GETADDR, RTM_NEWADDR, ADDRESS_HEADER):
        if family in (socket.AF_INET, socket.AF_INET6):
            address = socket.inet_ntop(family, values.get(IFA_LOCAL) or values[IFA_ADDRESS])
            yield index, _text(values.get(IFA_LABEL, b"")), address, prefix


def _dump(
    request: int, answer: int, header: struct.Struct
) -> Iterator[tuple[tuple[int, ...], dict[int, bytes]]]:
    """Each entry of one of the kernel's tables: its header's fields, and its attributes."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        size = NETLINK_HEADER.size + header.size
        netlink.send(NETLINK_HEADER.pack(size, request, DUMP_REQUEST, 1, 0).ljust(size, b"\0"))
        while True:
            for kind, body in _records(netlink.recv(1 << 16), NETLINK_HEADER):
                if kind != answer:
                    return
                yield header.unpack_from(body), dict(_records(body[header.size :], ATTRIBUTE))


def _text(value: bytes) -> str:
    return os.fsdecode(value.rstrip(b"\0"))


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    while len(data) >= header.size:
        size, kind = header.unpack_from(data)[:2]
        yield kind & TYPE_MASK, data[header.size : size]
        data = data[(size + 3) & ~3 :]
