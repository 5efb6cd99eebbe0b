"""One running container, from the agent's side."""

from __future__ import annotations

import contextlib
import importlib.util
import marshal
import os
import socket
import struct
import threading
import time
import zlib
from typing import Callable, Sequence

from ...files import disk
from ...wire.container import Greet
from ...wire.errors import Refused
from ...wire.local import BlockingLink
from .. import processes
from . import images, removal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.link import R, Request

START_PATIENCE = 1800.0  # a runtime may first copy or unpack a huge image
SPAWN_PATIENCE = 30.0
PACKAGE = __name__.partition(".")[0]
BOOT = f"""\
import os, sys
here = os.path.dirname(__file__)
sys.path.insert(0, here)
from {PACKAGE}.node.container_init import main
main(here + "/socket")
"""


class StartFailure(Exception):
    """The container did not start. The text is what the runtime printed."""


def write_init(folder: str) -> None:
    """Write the agent's own modules, which are only in memory, where init can import them."""
    modules: dict[str, bytes] = __spec__.loader.modules  # type: ignore[union-attr]
    packages = {name.rpartition(".")[0] for name in modules}
    for name, packed in modules.items():
        body = marshal.loads(zlib.decompress(packed))
        path = os.path.join(folder, *name.split("."), *["__init__"] * (name in packages))
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        with open(path + (".py" if isinstance(body, str) else ".pyc"), "wb") as file:
            is_source = isinstance(body, str)
            file.write(
                body.encode() if is_source else importlib.util.MAGIC_NUMBER + bytes(12) + body
            )
    with open(f"{folder}/init.py", "w") as script:
        script.write(BOOT)


class Instance:
    """`start` and `call` block. `close` may come from another thread at any time."""

    def __init__(self, folder: str, record: str, env: dict[str, str]) -> None:
        """`folder` has init's code, `record` is the guardian's file, `env` is for the runtime."""
        self.pid = 0  # the pid of init
        self.news = socket.socket(socket.AF_UNIX)
        self._calls = BlockingLink(socket.socket(socket.AF_UNIX))
        self._folder = folder
        self._log = f"{folder}/log"
        self._record = record
        self._env = env
        self._lock = threading.Lock()
        self._is_closed = False

    def start(self, argv: Sequence[str], remove: Sequence[str]) -> None:
        """Raises StartFailure if the runtime ends first."""
        path = f"{self._folder}/socket"
        disk.remove_tree(path)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen(2)
            listener.settimeout(0.05)
            with self._lock:
                self._refuse_if_closed()
                removal.note(self._record, remove)
                client = images.start_logged(argv, self._env, self._log)
                removal.note(self._record, remove, client.pid)
            calls = self._accept(listener, client.poll)
            news = self._accept(listener, client.poll)
        with self._lock:
            self._calls, self.news = BlockingLink(calls), news
            if self._is_closed:
                self._hang_up()
            self._refuse_if_closed()
            credentials = calls.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            self.pid, uid, _ = struct.unpack("iII", credentials)
        if uid != os.getuid():
            hint = "leave out any --runtime-arg that sets the user"
            raise Refused(f"the container runs as uid {uid}, so we could not stop the job", hint)

    def greet(self, env: dict[str, str]) -> None:
        """Send init its environment. Refuse a container with its own pid or network namespace."""
        with open("/proc/self/status") as file:
            umask = int(file.read().partition("Umask:")[2].partition("\n")[0].strip() or "22", 8)
        theirs = self.call(Greet(env=env, umask=umask))["namespaces"]
        for kind, what in (("pid", "process ids"), ("net", "network")):
            if theirs[kind] != os.readlink(f"/proc/self/ns/{kind}"):
                raise Refused(
                    f"the container does not share the {what} of the ssh session",
                    "this happens with rootless Docker, or with an engine on another machine;"
                    " use Podman or Apptainer instead",
                )
        with self._lock:
            self._refuse_if_closed()
            processes.look_below(self.pid)

    def call(self, request: Request[R], patience: float | None = None) -> R:
        try:
            self._calls.patience = patience
            return self._calls.call(request)
        except OSError:
            hint = "see whether something else stops containers there"
            said = images.read_log(self._log)
            raise images.complaint(
                "the container has ended, or does not answer", said, hint
            ) from None

    def close(self) -> str | None:
        """Remove the container. Return a warning if it may still exist."""
        with self._lock:
            self._is_closed = True
            self._hang_up()
            processes.look_below(None)
            return removal.remove(self._record, self._env)

    def _hang_up(self) -> None:
        for connection in (self.news, self._calls.socket):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _refuse_if_closed(self) -> None:
        if self._is_closed:
            raise Refused("the launcher cancelled the launch", temporary=True)

    def _accept(self, listener: socket.socket, poll: Callable[[], int | None]) -> socket.socket:
        deadline = time.monotonic() + START_PATIENCE
        while poll() is None and time.monotonic() < deadline:
            self._refuse_if_closed()
            with contextlib.suppress(socket.timeout):
                return listener.accept()[0]
        raise StartFailure(images.read_log(self._log) or "it printed nothing")
