"""Records which job holds which resources on this machine, for all users, with no server.

A job holds a GPU with an flock on the file named after the GPU's UUID. Each job also keeps a locked
record that says who it is and what else it took. The kernel releases both locks when their holder
exits. To test a lock, we must take it for a moment, so all of this happens under a lock on the
folder, called the gate.

Anyone may write to the folder, so we follow no link and trust no record.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import stat
import time

from ...files import disk
from ...files.locations import LEASES
from ...wire.errors import Refused
from .tools import one_line, user_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

    from ...wire.gpus import LeaseRecord

FOLDER = LEASES
GATE_PATIENCE = 10.0
RECORD_LIMIT = 1 << 16
SETTLED = b"\nsettled"  # until a record ends with this, its job may still release everything
BAD_RECORD = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


class Lease:
    """What one job holds. It lasts while any process has these descriptors open."""

    def __init__(self) -> None:
        self.descriptors: list[int] = []  # the last one belongs to the record
        self._file = ""

    def take(self, record: LeaseRecord, seen: list[str]) -> bool:
        """Take everything or nothing. Fail if another job has a record that is not in `seen`."""
        try:
            with behind_gate() as folder:
                news = [one for one in read_records(folder) if one["file"] not in seen]
                if any(one["job"] != record["job"] for one in news):
                    return False
                how = fcntl.LOCK_EX if record["exclusive"] else fcntl.LOCK_SH
                for uuid in record["gpus"]:
                    self.descriptors.append(_open_gpu(folder, uuid))
                    if not try_lock(self.descriptors[-1], how):
                        return False
                name = f"job-{os.urandom(8).hex()}"
                content = json.dumps({**record, "pid": os.getpid()}).encode()
                self.descriptors.append(write_locked(folder, name, content))
                self._file = name
                return True
        finally:
            if not self._file:
                self.release()

    def settle(self) -> None:
        os.write(self.descriptors[-1], SETTLED)

    def restore(self) -> None:
        """Rewrite the record if a cleaner deleted it: it keeps other jobs off the GPUs."""
        if self._file and not os.path.lexists(f"{FOLDER}/{self._file}"):
            with behind_gate(patience=0) as folder:
                content = os.pread(self.descriptors[-1], RECORD_LIMIT, 0)
                self.descriptors.append(write_locked(folder, self._file, content))

    def release(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop(0))
        if self._file:
            with contextlib.suppress(OSError):
                os.unlink(f"{FOLDER}/{self._file}")
        self._file = ""


def read_leases(folder: int, uuids: list[str]) -> dict[str, Any]:
    """The live records, how each GPU is locked, and a name for this folder on this machine."""
    locks = {uuid: _read_lock(folder, uuid) for uuid in uuids}
    records = read_records(folder)
    for record in records:  # a cleaner of /var/tmp may remove an old file while it is locked
        for uuid in set(record["gpus"]).intersection(locks):
            locks[uuid] = "exclusive" if record["exclusive"] else locks[uuid] or "shared"
    return {"jobs": records, "locks": locks, "machine_key": _identity(folder)}


def stamp() -> int:
    """Return a value that changes when a lease or a queue place is added or removed."""
    try:
        return os.lstat(FOLDER).st_mtime_ns
    except OSError:
        return 0


def write_locked(folder: int, name: str, content: bytes) -> int:
    fd = _create(folder, name)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        os.write(fd, content)
    except OSError:
        os.close(fd)
        raise
    return fd


def try_lock(fd: int, how: int) -> bool:
    try:
        fcntl.flock(fd, how | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def behind_gate(patience: float | None = None) -> Iterator[int]:
    folder = None
    try:
        if not os.path.lexists(FOLDER):
            _make_folder()
        folder = os.open(FOLDER, _READ | os.O_DIRECTORY)
        deadline = time.monotonic() + (GATE_PATIENCE if patience is None else patience)
        while not try_lock(folder, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                raise Refused(
                    f"{FOLDER} stays locked", "find the process with lslocks", temporary=True
                )
            time.sleep(0.005)
        yield folder
    except OSError as error:
        path = os.path.join(FOLDER, error.filename or "").rstrip("/")
        reason = "it is a symbolic link" if os.path.islink(path) else error.strerror
        hint = f"{FOLDER} must be a folder of plain files, with mode 1777; --gpu none needs none"
        raise Refused(f"cannot keep leases in {path}: {reason}", hint) from None
    finally:
        if folder is not None:
            os.close(folder)


def _make_folder() -> None:
    """Create the folder atomically, with its mode set and a README so no rename can replace it."""
    draft = f"{FOLDER}.{os.urandom(4).hex()}"
    os.mkdir(draft, 0o700)
    try:
        with open(draft + "/README", "w") as file:
            file.write("GPU leases of sshlaunch. `sshlaunch gpus` shows who holds them.\n")
        os.chmod(draft, 0o1777)
        os.rename(draft, FOLDER)
    except OSError:
        disk.remove_tree(draft)
        if not os.path.lexists(FOLDER):
            raise


def _identity(folder: int) -> str:
    boot = ""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as file:
        boot = file.read().strip()
    info = os.fstat(folder)
    return f"{boot} {info.st_dev} {info.st_ino}"


def _create(folder: int, name: str) -> int:
    fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o644, dir_fd=folder)
    os.fchmod(fd, 0o644)  # whatever the umask
    return fd


def _open_gpu(folder: int, uuid: str) -> int:
    try:
        # With O_CREAT, fs.protected_regular would deny us another user's file.
        return os.open(uuid, _READ, dir_fd=folder)
    except FileNotFoundError:
        return _create(folder, uuid)


def _read_lock(folder: int, uuid: str) -> str | None:
    fd = _open_gpu(folder, uuid)
    try:
        if try_lock(fd, fcntl.LOCK_EX):
            return None
        return "shared" if try_lock(fd, fcntl.LOCK_SH) else "exclusive"
    finally:
        os.close(fd)


def read_records(folder: int) -> list[dict[str, Any]]:
    records = []
    for name, info, text in live_files(folder, "job-", RECORD_LIMIT):
        with contextlib.suppress(*BAD_RECORD):
            written = json.loads(text.partition(b"\n")[0])
            more = {"pid": size(written["pid"]), "settled": text.endswith(SETTLED)}
            records.append({**checked(written, name, info), **more})
    return records


def live_files(folder: int, prefix: str, limit: int) -> Iterator[tuple[str, os.stat_result, bytes]]:
    for name in sorted(os.listdir(folder)):
        if not name.startswith(prefix):
            continue
        with contextlib.suppress(OSError), open(os.open(name, _READ, dir_fd=folder), "rb") as file:
            info = os.fstat(file.fileno())
            if try_lock(file.fileno(), fcntl.LOCK_SH) or not stat.S_ISREG(info.st_mode):
                os.unlink(name, dir_fd=folder)  # the holder has died
            else:
                yield name, info, file.read(limit)


def checked(written: dict[str, Any], name: str, info: os.stat_result) -> dict[str, Any]:
    """Validate the fields that leases and queue places share. Raises one of BAD_RECORD."""
    return {
        **{key: one_line(written[key].strip(), 64) for key in ("job", "name", "mps")},
        **{key: size(written[key]) for key in ("gmem", "memory")},
        "ticket": size(written.get("ticket", 0)),  # a lease of an early release has none
        "file": name,
        "user": user_name(info.st_uid),
        "mine": info.st_uid == os.getuid(),
        "gpus": [uuid for uuid in written["gpus"] if isinstance(uuid, str)],
        "cpus": [cpu for cpu in written["cpus"] if isinstance(cpu, int)],
        "exclusive": bool(written["exclusive"]),
    }


def size(value: object) -> int:
    if not (isinstance(value, int) and 0 <= value < 1 << 63):
        raise ValueError("not a size")
    return value
