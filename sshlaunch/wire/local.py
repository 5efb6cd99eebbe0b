"""Unix sockets between our processes on one machine, and the descriptors that they carry."""

from __future__ import annotations

import os
import select
import socket
import struct
import sys
import time

from . import VERSION
from .errors import OtherVersion
from .link import Link

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Sequence, TypeVar

    from .link import R, Reply, Request

    Expected = TypeVar("Expected", bound=Request[Any])

READ_SIZE = 1 << 18
MOST_DESCRIPTORS = 253  # the kernel passes no more in one message
LOOK_SECONDS = 0.5  # how often we look whether the process that should answer has been stopped


class Frozen(TimeoutError):
    """The process at the other end is stopped, or has been silent for too long."""


def send_some(connection: socket.socket, data: bytes | memoryview, fds: Sequence[int]) -> int:
    """Send the descriptors, and as many bytes as fit. Return how many that were."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(fds)}i", *fds))]
    return connection.sendmsg([data], rights if fds else [], getattr(socket, "MSG_NOSIGNAL", 0))


def receive_some(connection: socket.socket) -> tuple[bytes, list[int]]:
    data, rights, _, _ = connection.recvmsg(READ_SIZE, socket.CMSG_SPACE(4 * MOST_DESCRIPTORS))
    fds = [fd for *_, packed in rights for (fd,) in struct.iter_unpack("i", packed)]
    for fd in fds:
        os.set_inheritable(fd, False)
    return data, fds


def peer_of(connection: socket.socket) -> int:
    """Return the process at the other end. Raises PermissionError if it is another user's."""
    if sys.platform == "linux":
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, _ = struct.unpack("iII", credentials)
        if uid != os.getuid():
            raise PermissionError(f"the other side runs as uid {uid}")
        return int(pid)
    return connection.getsockopt(0, 2)  # macOS calls these SOL_LOCAL and LOCAL_PEERPID


def is_stopped(pid: int) -> bool:
    """Whether a signal or a debugger has stopped the process. False if we cannot tell."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            return file.read().rpartition(b")")[2].split()[0] in (b"T", b"t")
    except OSError:
        return False


def versioned(path: str) -> str:
    """A socket that may outlive an upgrade has the protocol's version in its name."""
    return f"{path}.{VERSION}"


def connect(path: str) -> socket.socket:
    """Raises OSError if nobody listens, and OtherVersion if only another version does."""
    try:
        return _connect(path)
    except (FileNotFoundError, ConnectionRefusedError):
        folder, name = os.path.split(path)
        for other in os.listdir(folder):
            if other != name and other.partition(".")[0] == name.partition(".")[0]:
                _refuse_if_served(f"{folder}/{other}")
        raise


def _connect(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(LOOK_SECONDS)  # a frozen process's backlog may be full
        connection.connect(path)
        connection.settimeout(None)
    except OSError:
        connection.close()
        raise
    return connection


def _refuse_if_served(path: str) -> None:
    error = OtherVersion(
        "another version of sshlaunch runs this job",
        "use that version, or wait for the job's end. `ps`, `logs` and `stop` work with this one",
    )
    try:
        with _connect(path) as connection:
            error.pid = peer_of(connection)
    except OSError:
        return
    raise error


class Listener:
    """A listening socket that comes back if it is deleted, as by a cleaner of /var/tmp."""

    def __init__(self, path: str) -> None:
        self.path = path
        draft = f"{os.path.dirname(path)}/new-{os.urandom(4).hex()}"
        self.socket = socket.socket(socket.AF_UNIX)
        try:
            self.socket.bind(draft)
            self.socket.listen(1024)
            self._file = os.lstat(draft)
            os.replace(draft, path)
        except OSError:
            self.socket.close()
            raise

    def fileno(self) -> int:
        return self.socket.fileno()

    def is_in_place(self) -> bool:
        try:
            now = os.lstat(self.path)
        except OSError:
            return False
        return os.path.samestat(now, self._file) and now.st_mode == self._file.st_mode

    def remove(self) -> None:
        if self.is_in_place():
            os.unlink(self.path)
        self.socket.close()


class BlockingLink(Link):
    """Every method raises OSError once the other side has gone.

    With a `patience`, a wait raises Frozen after that many seconds of silence, or as soon as the
    process that should answer is seen to be stopped.
    """

    def __init__(self, connection: socket.socket, patience: float | None = None) -> None:
        super().__init__()
        self.socket = connection
        self.patience = patience
        self.answerer = 0  # that process, if it is not the one that accepted the connection
        connection.settimeout(patience)

    def __enter__(self) -> BlockingLink:
        return self

    def __exit__(self, *exception: object) -> None:
        self.socket.close()

    def call(self, request: Request[R]) -> R:
        outcomes: list[R | Exception] = []
        self.ask(request, outcomes.append)
        while not outcomes:
            self.serve_one()
        if isinstance(outcomes[0], Exception):
            raise outcomes[0]
        return outcomes[0]

    def expect(self, kind: type[Expected]) -> tuple[Expected, Reply[Any]]:
        """Wait for a request of this kind. Return it, and the function that answers it."""
        found: list[tuple[Expected, Reply[Any]]] = []
        self.dispatcher.add(kind.served_by(lambda *pair: found.append(pair)))
        while not found:
            self.serve_one()
        return found[0]

    def serve_one(self) -> None:
        while not self._frames:
            data, fds = self._read()
            if not data:
                raise ConnectionResetError("the other side has gone")
            self._store(data, fds)
        self._take_next()

    def _read(self) -> tuple[bytes, list[int]]:
        if self.patience is not None:
            readable, deadline = select.poll(), time.monotonic() + self.patience
            readable.register(self.socket, select.POLLIN)
            while not readable.poll(LOOK_SECONDS * 1000):
                if time.monotonic() > deadline or is_stopped(self.answerer or peer_of(self.socket)):
                    raise Frozen("it does not answer")
        self.socket.settimeout(self.patience)
        return receive_some(self.socket)

    def _write(self, data: bytes, fds: Sequence[int]) -> None:
        rest = memoryview(data)
        try:
            while rest:
                rest, fds = rest[send_some(self.socket, rest, fds) :], ()
        except socket.timeout:
            raise Frozen("it does not read") from None
