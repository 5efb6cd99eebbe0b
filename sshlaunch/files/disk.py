"""Small files that we keep for ourselves: written whole, locked, and private to the user."""

from __future__ import annotations

import fcntl
import json
import os
import sys
import zlib

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

OURS = ".sshlaunch-copy-"  # in a user's folder, starts the name of each unfinished file and marker


def write_atomically(path: str, content: bytes | bytearray, durable: bool = False) -> None:
    """With `durable`, the file also survives a power cut."""
    draft = f"{path}.{os.urandom(4).hex()}.new"
    _write_new(draft, content)
    try:
        if durable:
            flush_to_disk(draft)
        os.replace(draft, path)
    except OSError:
        remove_tree(draft)
        raise
    if durable:
        flush_to_disk(os.path.dirname(path))


def flush_to_disk(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def _write_new(path: str, content: bytes | bytearray) -> None:
    mode = 0o700 if content.startswith(b"#!") else 0o600
    fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
    try:
        try:
            rest = memoryview(content)
            while rest:
                rest = rest[os.write(fd, rest) :]
        finally:
            os.close(fd)
    except OSError:
        remove_tree(path)
        raise


def touch(path: str) -> None:
    """An empty file needs no block, so it can be made on a full disk."""
    os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def stamp(path: str) -> tuple[int, int, int, int] | None:
    """Return a value that changes whenever the file is replaced, edited or removed."""
    try:
        info = os.lstat(path)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_mode


def is_open_as(path: str, fd: int) -> bool:
    try:
        return os.path.samestat(os.lstat(path), os.fstat(fd))
    except OSError:
        return False


def lock_or_close(fd: int, how: int = fcntl.LOCK_EX | fcntl.LOCK_NB) -> int | None:
    try:
        fcntl.flock(fd, how)
    except OSError as error:
        os.close(fd)
        if not isinstance(error, BlockingIOError):
            raise
        return None
    return fd


def is_locked(path: str) -> bool:
    """Whether a process holds the lock on this file. False if the file is missing."""
    try:
        fd = lock_or_close(os.open(path, os.O_RDONLY), fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    if fd is not None:
        fcntl.flock(fd, fcntl.LOCK_UN)  # a fork may have a copy of the descriptor
        os.close(fd)
    return fd is None


def claim(marker: str, number: int) -> int:
    """Try to create the marker, and return its creator's number. A symlink is atomic, even on NFS.

    Where no link can be made we cannot tell, and the folder counts as this host's alone.
    """
    try:
        os.symlink(str(number), marker)
        return number
    except FileExistsError:
        return int(os.readlink(marker))
    except OSError:
        return number


def remove_tree(path: str) -> None:
    """Remove what can be removed. Importing shutil for this would slow every node's exit."""
    try:
        if os.path.isdir(path) and not os.path.islink(path):
            for name in os.listdir(path):
                remove_tree(os.path.join(path, name))
            os.rmdir(path)
        else:
            os.unlink(path)
    except OSError:
        return


F_SETPIPE_SZ = 1031


def enlarge_pipe(fd: int) -> None:
    """Enlarge a pipe, so that a busy reader wakes 16 times less often. Ignore other files."""
    if sys.platform == "linux":
        try:
            fcntl.fcntl(fd, F_SETPIPE_SZ, 1 << 20)
        except OSError:
            return


def free_bytes(folder: str) -> int:
    disk = os.statvfs(folder)
    free = (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize
    return free if disk.f_blocks else sys.maxsize  # some file systems do not tell


def lack_of_room(folder: str, size: int) -> str | None:
    """If this many bytes do not fit, say how much is needed and how much is free."""
    free = free_bytes(folder)
    return f"it needs {-(-size >> 20):,} MiB, and {free >> 20:,} are free" if size > free else None


def make_private(folder: str) -> None:
    """Make the folder and its missing parents, all for this user only."""
    if folder and not os.path.isdir(folder):
        make_private(os.path.dirname(folder))
        os.makedirs(folder, 0o700, exist_ok=True)


def read_json(path: str | os.PathLike[str]) -> Any:
    """Raises OSError, or ValueError if the file is damaged."""
    with open(path, "rb") as file:
        return json.load(file)


def write_json(path: str | os.PathLike[str], value: object) -> None:
    """Replace the file in one step. Its folder is made, private, if it is missing."""
    make_private(os.path.dirname(path))
    write_atomically(os.fspath(path), json.dumps(value).encode())


def read_json_lines(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Yield what `append_json` has added. Skip a line that a crash has cut short."""
    try:
        with open(path, "rb") as lines:
            for line in lines:
                try:
                    yield json.loads(line)
                except ValueError:
                    continue
    except FileNotFoundError:
        return


def append_json(path: str | os.PathLike[str], value: object) -> None:
    make_private(os.path.dirname(path))
    with open(path, "a") as lines:
        lines.write("\n" + json.dumps(value, check_circular=False))


def short_name(path: str) -> str:
    """Hash a path of any length to 16 hex digits, for use in a file name."""
    code = os.fsencode(path)
    return f"{zlib.crc32(code):08x}{zlib.adler32(code):08x}"
