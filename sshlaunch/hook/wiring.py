"""Where the job's nodes and its store are, as we have planned it and as a script has asked."""

from __future__ import annotations

import _socket
import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ..wire.status import Meeting

NAMES = ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port")

typed: list[str] = ["torchrun"]  # the launcher, and the flags that affect the rendezvous


def ours() -> dict[str, str]:
    """Return our original values for NAMES. The result is empty if we started the ranks."""
    return dict(zip(NAMES, os.environ.get("_SSHLAUNCH_WIRING", "").split()))


def addresses() -> list[str]:
    return os.environ["SSHLAUNCH_NODES"].split(",")


def locate_store(url: str) -> Meeting:
    """Locate the store that `init_process_group` uses. Raises KeyError if it is not on TCP."""
    scheme, _, location = url.partition("?")[0].partition("://")
    if scheme == "env":
        return locate(f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}")
    return locate({"tcp": location}[scheme])


def locate(endpoint: str) -> Meeting:
    host, colon, port = endpoint.rpartition(":")
    host, port = (host.strip("[]"), port) if colon and port.isdigit() else (endpoint, "")
    try:
        found = _socket.getaddrinfo(os.fsencode(host), 9, 0, _socket.SOCK_DGRAM)
    except OSError:
        found = []
    return {
        "host": host,
        "port": port,
        "addresses": [str(entry[4][0]) for entry in found],
        "is_here": any(_is_own(entry[0], entry[4]) for entry in found),
    }


def _is_own(family: int, target: Any) -> bool:
    """Connecting a UDP socket sends nothing. It only picks the address to send from."""
    asking = _socket.socket(family, _socket.SOCK_DGRAM)
    try:
        asking.connect(target)
        return target[0].startswith("127.") or bool(asking.getsockname()[0] == target[0])
    except OSError:
        return False
    finally:
        asking.close()
