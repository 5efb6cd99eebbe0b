"""Every file name that the agent uses on a node.

Home folders may be on NFS and $XDG_RUNTIME_DIR is removed at logout, so all files are in /var/tmp,
or in /tmp if that cannot be used. Cleanup tools delete old files there, and disks fill up, so a
`AttemptFolder` can write its files again.
"""

from __future__ import annotations

import json
import os
import re
import time

from ..files.disk import _write_new, lock_or_close, read_json, remove_tree, stamp, write_atomically
from ..files.locations import BASES, private_root
from ..wire.local import versioned

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..wire.host import Listing
    from ..wire.status import Status

KEEP_SECONDS = 30 * 86400


class AttemptFolder:
    """The folder of one attempt of one job on one node. One machine may act as several nodes."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.job = name.partition(".")[0]
        self._kept: dict[str, tuple[bytes, object]] = {}  # name -> content, and the file's stamp
        self.locate()

    def locate(self) -> None:
        self.path = os.path.join(private_root(), self.name)
        self.socket = versioned(self.path + "/socket")
        self.status = self.path + "/status.json"
        self.manifest = self.path + "/manifest"
        self.log = self.path + "/agent.log"
        # The scratch folder is removed once the output has been collected.
        self.scratch = self.path + "/scratch"
        self.spool = self.scratch + "/spool"
        self.hook = self.scratch + "/hook"
        self.function = self.scratch + "/function"  # of `sshlaunch.call`, with its results
        self.container = self.scratch + "/container.json"  # says how to remove the job's container

    @property
    def attempt(self) -> int:
        return int(self.name.split(".")[1])

    def spooled(self) -> int:
        """Return the number of bytes of output in the spool."""
        try:
            return sum(one.stat().st_size for one in os.scandir(self.spool))
        except OSError:
            return 0

    def create(self) -> None:
        for path in (self.path, self.scratch, self.spool):
            os.mkdir(path, 0o700)

    def try_lock(self) -> int | None:
        """Lock the folder and return the lock's descriptor, or None if an agent holds the lock."""
        return lock_or_close(os.open(self.path, os.O_RDONLY))

    def is_served(self) -> bool:
        fd = self.try_lock()
        if fd is not None:
            os.close(fd)
        return fd is None

    def keep(self, name: str, content: bytes) -> None:
        """Write a file. If that raises OSError, `restore` tries again."""
        path = f"{self.path}/{name}"
        # Nothing reads scratch files before the job starts, so the first write need not be atomic.
        is_first = "/" in name and name not in self._kept
        self._kept[name] = content, False
        try:
            (_write_new if is_first else write_atomically)(path, content)
        except (FileNotFoundError, FileExistsError):
            if "/" not in name:
                raise
            os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
            write_atomically(path, content)
        self._kept[name] = content, stamp(path)

    def keep_alike(self, names: list[str], content: bytes) -> None:
        """Like `keep`, for equal files in one folder. Hard links are used where they work."""
        for name in names:
            try:
                os.link(f"{self.path}/{names[0]}", f"{self.path}/{name}")
                self._kept[name] = self._kept[names[0]]
            except OSError:
                self.keep(name, content)

    def missing(self) -> list[str]:
        return [
            name for name, kept in self._kept.items() if stamp(f"{self.path}/{name}") != kept[1]
        ]

    def restore(self) -> None:
        for name in self.missing():
            if os.path.isdir(f"{self.path}/{name}"):
                remove_tree(f"{self.path}/{name}")
            self.keep(name, self._kept[name][0])

    def remove_scratch(self) -> None:
        self._kept = {name: kept for name, kept in self._kept.items() if "/" not in name}
        remove_tree(self.scratch)

    def read_status(self) -> Status | None:
        """Return None if the attempt never started here. A damaged file means a lost attempt."""
        try:
            status: Status = read_json(self.status)
            if {"phase", "stop", "code", "warnings", "survivors", "epoch"} <= status.keys():
                return status
        except (OSError, ValueError, AttributeError):
            if not os.path.exists(self.manifest):
                return None
        status = new_status()
        status.update({"phase": "finished", "started": True, "detached": True})
        status["stop"] = {"reason": "lost", "detail": f"{self.status} is damaged or missing"}
        return status

    def listing(self) -> Listing | None:
        """Return None if no attempt has started in this folder."""
        try:
            with open(self.manifest, "rb") as file:
                manifest = file.read().hex()
            live = self.is_served()
        except OSError:
            return None
        return {
            "folder": self.name,
            "path": self.manifest,
            "manifest": manifest,
            "status": self.read_status(),
            "live": live,
        }

    def write_status(self, status: Status) -> None:
        try:
            self.keep("status.json", json.dumps(status).encode())
        except OSError:
            return  # the agent stays until the status is written or a coordinator has it

    def beacon_name(self) -> str:
        """Name the abstract socket that a live agent holds. It takes no data and has no file."""
        return _beacon_prefix() + self.name


def new_status() -> Status:
    return {
        "phase": "preparing",
        "stop": None,
        "code": 0,
        "warnings": [],
        "survivors": [],
        "epoch": [0, ""],
    }


def _beacon_prefix() -> str:
    base = os.stat(next(filter(os.path.isdir, BASES), "/"))  # containers may share a network
    return f"sshlaunch-{os.getuid()}-{base.st_dev}-{base.st_ino}-"


def live_folders() -> set[str]:
    """Return the folder names of all live agents, even if a folder has been deleted."""
    try:
        with open("/proc/net/unix", errors="replace") as sockets:
            return set(re.findall(rf"@{_beacon_prefix()}([\w.]+)\n", sockets.read()))
    except OSError:
        return set()


def attempt_folders() -> list[AttemptFolder]:
    """An attempt's folder is named JOB.ATTEMPT.RANDOM. The root folder also holds other things."""
    return [AttemptFolder(name) for name in os.listdir(private_root()) if name.count(".") == 2]


def remove_expired() -> None:
    root = private_root()
    for name in os.listdir(root):
        try:
            is_old = time.time() - os.lstat(f"{root}/{name}").st_mtime > KEEP_SECONDS
            if is_old and (
                "+" in name or (name.count(".") == 2 and not AttemptFolder(name).is_served())
            ):
                remove_tree(f"{root}/{name}")
        except OSError:
            continue
