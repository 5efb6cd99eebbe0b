"""The session that stays as this node's warm server, while the launcher's daemon is there."""

from __future__ import annotations

import os
import pwd

from ...files import disk, locations
from ...wire.warm import CheckLogin, EndParents, ListParents, Parents, Serving, StartServer
from .server import WarmServer

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...node.loop import Loop
    from ...wire.link import Route

PREFIX = "warm-"
# Files that are read once, at login. Later sessions on the same connection keep the old values.
LOGIN_FILES = ("/etc/environment", "/etc/security/limits.conf", "/etc/security/pam_env.conf")
LIMITS_FOLDER = "/etc/security/limits.d"


class WarmSession:
    def __init__(self, loop: Loop, hook_files: dict[str, str]) -> None:
        self._loop = loop
        self._hook_files = hook_files
        self._path = os.path.join(locations.private_root(), PREFIX + os.urandom(6).hex())
        self._warm_server: WarmServer | None = None
        self._login: object = None

    def routes(self) -> list[Route]:
        return [
            StartServer.answered_by(self._start),
            ListParents.answered_by(self._list_parents),
            CheckLogin.answered_by(lambda _: {"is_current": _login(self._path) == self._login}),
            EndParents.heard_by(lambda _: self.close()),
        ]

    def close(self) -> None:
        if self._warm_server:
            self._warm_server.close()
        disk.remove_tree(self._path)

    def _start(self, _: StartServer) -> Serving:
        _remove_abandoned()
        os.mkdir(self._path, 0o700)
        disk.lock_or_close(os.open(self._path, os.O_RDONLY))
        for name, text in self._hook_files.items():
            os.makedirs(os.path.dirname(f"{self._path}/{name}"), exist_ok=True)
            disk.write_atomically(f"{self._path}/{name}", text.encode())
        self._warm_server = warm_server = WarmServer(self._path)
        self._loop.on_readable(warm_server.fileno(), warm_server.accept)
        self._login = _login(self._path)
        return {"folder": self._path}

    def _list_parents(self, _: ListParents) -> Parents:
        return {"parents": self._warm_server.describe() if self._warm_server else []}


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
    """Remove the folders of killed servers. One with no socket may be new and not yet locked."""
    root = locations.private_root()
    for name in os.listdir(root):
        try:
            if name.startswith(PREFIX) and os.path.exists(f"{root}/{name}/socket"):
                lock = disk.lock_or_close(os.open(f"{root}/{name}", os.O_RDONLY))
                if lock is not None:
                    disk.remove_tree(f"{root}/{name}")
                    os.close(lock)
        except OSError:
            continue
