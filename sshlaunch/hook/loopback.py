"""With --local, keeps torch's store on loopback. It has no login, and would listen everywhere."""

from __future__ import annotations

import _socket
import os
import sys

from .process import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAMES = ("host_name", "port", "world_size", "is_master")  # TCPStore's first arguments


def is_wanted() -> bool:
    return "_SSHLAUNCH_LOOPBACK" in os.environ


def confine_store() -> None:
    store = sys.modules["torch.distributed"].TCPStore
    real = store.__init__

    def __init__(self: Any, *arguments: Any, **options: Any) -> None:
        options.update(zip(NAMES, arguments))
        if is_wanted() and options.get("is_master") and not options.get("master_listen_fd"):
            quietly(_listen, options)  # this fails if the process has a store on that port already
        first = [options.pop(name) for name in NAMES[: len(arguments)]]
        real(self, *first, *arguments[len(NAMES) :], **options)

    store.__init__ = __init__


def _listen(options: dict[str, Any]) -> None:
    address = _socket.gethostbyname(options["host_name"])
    if address.startswith("127."):  # otherwise, the script has asked for another network
        listener = _socket.socket()
        try:
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.bind((address, options["port"]))
            options.update(port=listener.getsockname()[1], master_listen_fd=listener.detach())
        finally:
            listener.close()
