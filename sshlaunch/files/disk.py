"""Small files that we keep for ourselves: written whole, locked, and private to the user."""

from __future__ import annotations

import fcntl
import os
import stat
import sys

from ..wire import Refusal

BASES = ("/var/tmp", "/tmp")


def private_root() -> str:
    """Return this user's folder on this machine, created if needed and checked to be private."""
    problems = []
    for base in BASES:
        path = f"{base}/sshlaunch-{os.getuid()}"
        try:
            if not os.path.lexists(path):
                os.makedirs(path, 0o700, exist_ok=True)
            info = os.lstat(path)
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
            continue
        if stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077:
            return path
        problems.append(f"{path} is not a private folder of this user")
    raise Refusal("; ".join(problems), "remove that folder, or make room for it")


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
