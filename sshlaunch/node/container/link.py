"""Requests and replies between the agent and a container's init. Both ends may block."""

from __future__ import annotations

import os
import socket
import struct
from typing import Any, Mapping, Sequence

from ...wire import frames

# Init reports exits on a separate connection: a pid, and its exit code or negated signal.
NEWS = struct.Struct("ii")
TERMINATED = 0  # in place of a pid: init itself got SIGTERM


def send(connection: socket.socket, message: Mapping[str, Any], fds: Sequence[int] = ()) -> None:
    data = frames.encode(message)
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
    connection.sendall(data[connection.sendmsg([data], rights if fds else []) :])


def receive(connection: socket.socket) -> tuple[Any, list[int]]:
    """Return one message and its descriptors. The sender waits for a reply before the next."""
    decoder, fds = frames.Decoder(), []
    while True:
        data, attachments, _, _ = connection.recvmsg(1 << 16, socket.CMSG_SPACE(3 * 4))
        for _, _, packed in attachments:
            for (fd,) in struct.iter_unpack("i", packed):
                os.set_inheritable(fd, False)
                fds.append(fd)
        if not data:
            raise ConnectionResetError("the other end has gone")
        for _, payload in decoder.feed(data):
            return frames.decode(payload), fds
