"""Adapts a torchrun that a script has started to the job, and records the script's flags."""

from __future__ import annotations

import _socket
import os
import sys

from . import loopback, reporter
from .process import surround

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAMES = ("nproc_per_node", "nnodes", "node_rank", "master_addr", "master_port")
OTHER_FLAGS = ("standalone", "rdzv_backend", "rdzv_endpoint", "rdzv_id")

typed: list[str] = ["torchrun"]  # the launcher, and the flags that affect the rendezvous


def ours() -> dict[str, str]:
    """Return our original values for NAMES. The result is empty if we started the ranks."""
    return dict(zip(NAMES, os.environ.get("_SSHLAUNCH_WIRING", "").split()))


def locate(endpoint: str) -> dict[str, Any]:
    host, colon, port = endpoint.rpartition(":")
    host, port = (host.strip("[]"), port) if colon and port.isdigit() else (endpoint, "")
    try:
        found = _socket.getaddrinfo(os.fsencode(host), 9, 0, _socket.SOCK_DGRAM)
    except OSError:
        found = []
    return {
        "host": host,
        "port": port,
        "addresses": [entry[4][0] for entry in found],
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


def watch_torchrun_flags(actions: Any) -> None:
    """Record torchrun's flags. A one-node run must not get the defaults from our PET_* values."""
    usual: dict[str, object] = {}
    given: set[str] = set()

    def declare(action: Any, dest: str, default: object = None, **_: Any) -> None:
        usual[dest] = default

    def read(action: Any, parser: Any, flags: Any, value: Any, name: str) -> None:
        given.add(action.dest)
        if action.dest in NAMES + OTHER_FLAGS:
            typed.append(name if action.dest == "standalone" else f"{name} {value}")
        wiring = ours()
        is_alone = action.dest == "standalone" or (action.dest, value) == ("nnodes", "1")
        if is_alone and wiring.get("nnodes", "1") != "1":
            kept = given if action.dest == "standalone" else given | {"nproc_per_node"}
            for dest in set(NAMES) - kept:
                if os.environ.get(f"PET_{dest.upper()}") == wiring[dest]:
                    setattr(flags, dest, usual[dest])

    def refuse(parser: Any, message: str) -> None:
        is_torchrun = any(isinstance(action, actions.env) for action in parser._actions)
        if is_torchrun and "--version" not in sys.argv:
            reporter.tell("refused", message=message)

    surround(actions.env, "__init__", declare)
    surround(actions.env, "__call__", read)
    surround(actions.check_env, "__call__", read)
    surround(sys.modules["argparse"].ArgumentParser, "error", refuse)


def fit_c10d(config: Any) -> None:
    """Give c10d our addresses. The hostname often resolves to 127.0.1.1 or the wrong network."""
    wiring = ours()
    if not wiring or config.rdzv_backend != "c10d":
        return
    addresses = os.environ["SSHLAUNCH_NODES"].split(",")
    if config.max_nodes > 1 or loopback.is_wanted():
        config.local_addr = config.local_addr or addresses[int(wiring["node_rank"])]
    package = sys.modules["torch.distributed.elastic.rendezvous"]
    __import__(f"{package.__name__}.c10d_rendezvous_backend")  # torchrun is about to do the same
    backend = package.c10d_rendezvous_backend
    is_this_machine = backend._matches_machine_hostname
    backend._matches_machine_hostname = lambda host: (
        locate(f"{host}:0")["is_here"] or is_this_machine(host)
    )

    def place(node: Any) -> tuple[object, ...]:
        listed = addresses.index(node.addr) if node.addr in addresses else len(addresses)
        return listed, node.addr, node.pid, node.local_id

    # torchrun ranks the nodes by sorting them. Sort in our order, so that rank 0 is our node 0.
    participant = package.dynamic_rendezvous._NodeDesc
    participant.__lt__ = lambda one, other: place(one) < place(other)
