"""The node's end of --warm: the session that stays as the holder, and what an agent tells it.

The holder's own code is in `hook/warm`, and arrives with its request.
"""

from __future__ import annotations

import os
import pwd
import select
import signal
import sys
import time

from ...files import disk
from ...wire import VERSION, frames

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from ...wire import messages

PREFIX = "warm-"
# Files that are read once, at login. Later sessions on the same connection keep the old values.
LOGIN_FILES = ("/etc/environment", "/etc/security/limits.conf", "/etc/security/pam_env.conf")
LIMITS_FOLDER = "/etc/security/limits.d"


def hold(request: messages.Hold, hook_files: dict[str, str], send: Callable[[Any], None]) -> None:
    """Run the holder until the launcher's daemon exits or goes silent, then end all warm state."""
    _remove_abandoned()
    path = os.path.join(disk.private_root(), PREFIX + os.urandom(6).hex())
    os.mkdir(path, 0o700)
    holder = None
    try:
        disk.lock_or_close(os.open(path, os.O_RDONLY))
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: sys.exit())
        holder = _install(path, hook_files)
        send({"op": "hello", "version": VERSION, "holder": path})
        _serve(holder, path, request["orphan_timeout"], send)
    finally:
        if holder:
            holder.close()
        disk.remove_tree(path)


def _install(path: str, files: dict[str, str]) -> Any:
    for name, text in files.items():
        os.makedirs(os.path.dirname(f"{path}/{name}"), exist_ok=True)
        disk.write_atomically(f"{path}/{name}", text.encode())
    from .server import Holder

    return Holder(path)


def _serve(holder: Any, path: str, patience: float, send: Callable[[Any], None]) -> None:
    decoder, login, heard = frames.Decoder(), _login(path), time.monotonic()
    while ready := select.select([0, holder], [], [], max(0, heard + patience - time.monotonic()))[
        0
    ]:
        if holder in ready:
            holder.accept()
        if 0 not in ready:
            continue
        data, heard = os.read(0, 1 << 16), time.monotonic()
        if not data:
            return
        for request in (frames.decode(payload) for _, payload in decoder.feed(data)):
            if request["op"] == "ping":
                send({"op": "pong", "now": heard})
            elif request["op"] == "list_parents":
                send({"op": "reply", "id": request["id"], "parents": holder.describe()})
            elif request["op"] == "check_login":
                send({"op": "reply", "id": request["id"], "is_current": _login(path) == login})
            elif request["op"] == "cool":  # a job may still be using the connection
                holder.close()
                disk.remove_tree(path)
                send({"op": "reply", "id": request["id"]})
            elif request["op"] == "bye":
                return


def _login(path: str) -> object:
    """Return a value that changes if a new login would differ, or if our files were deleted."""
    files = [*LOGIN_FILES, f"{path}/socket", f"{path}/sitecustomize.py"]
    if os.access(LIMITS_FOLDER, os.R_OK):
        files += [f"{LIMITS_FOLDER}/{name}" for name in sorted(os.listdir(LIMITS_FOLDER))]
    try:
        user = pwd.getpwuid(os.getuid())
        account = user, os.getgrouplist(user.pw_name, user.pw_gid)
    except KeyError:
        return [disk.stamp(file) for file in files]
    return account, [disk.stamp(file) for file in files]


def _remove_abandoned() -> None:
    """Remove the folders of killed holders. One with no socket may be new and not yet locked."""
    root = disk.private_root()
    for name in os.listdir(root):
        try:
            if name.startswith(PREFIX) and os.path.exists(f"{root}/{name}/socket"):
                lock = disk.lock_or_close(os.open(f"{root}/{name}", os.O_RDONLY))
                if lock is not None:
                    disk.remove_tree(f"{root}/{name}")
                    os.close(lock)
        except OSError:
            continue
