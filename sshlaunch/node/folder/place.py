"""Where job folders are, the names of their own files, and their locks.

A root holds job folders, and beside them `.sshlaunch`, which no job sees. It has for each folder:

    NAME.json, NAME.pushed   the code that we have put there (`record`)
    NAME.jobs, NAME.outputs  the jobs that ran or wait there, and what each wrote (`history`)
    NAME.order               the ranks of the last start (`orders`)
    NAME.shared              the outputs that it has exchanged with other nodes (`ledger`)
    NAME.turn                a lock for all changes, so that hosts that share a home take turns
    NAME.use                 a shared lock that each job holds
    NAME.open                a shared lock that `exec` and `push` hold too
    NAME.staging             code on its way in
"""

from __future__ import annotations

import contextlib
import fcntl
import os

from ...files import disk
from ...files.locations import JOB_FOLDERS, ROOTS
from ...wire.errors import Refused

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

OWN = ".sshlaunch"


class JobFolder:
    def __init__(self, path: str) -> None:
        self.path = path
        self.root, self.name = os.path.split(path)

    def file(self, suffix: str) -> str:
        return f"{self.root}/{OWN}/{self.name}{suffix}"

    def forget_exchanges(self) -> None:
        own, start = os.path.split(self.file(".shared"))
        for name in os.listdir(own) if os.path.exists(self.file(".json")) else ():
            if name == start or name.startswith(f"{start}-"):
                disk.remove_tree(f"{own}/{name}")

    def is_known(self) -> bool:
        return any(map(os.path.lexists, (self.path, self.file(".json"), self.file(".jobs"))))

    def inside(self, path: str) -> str:
        return os.path.relpath(os.path.realpath(path), os.path.realpath(self.path))

    def lock(self, suffix: str, how: int) -> int | None:
        disk.make_private(f"{self.root}/{OWN}")
        while True:
            fd = disk.lock_or_close(os.open(self.file(suffix), os.O_RDWR | os.O_CREAT, 0o600), how)
            if fd is None or disk.is_open_as(self.file(suffix), fd):
                return fd
            os.close(fd)  # the folder was removed while we waited

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            fd = self.lock(".turn", fcntl.LOCK_EX)
            assert fd is not None
            stack.callback(os.close, fd)
            stack.callback(self._remove_unused_locks)
            yield

    def is_busy(self) -> bool:
        """Whether anyone uses or changes the folder. This does not wait for the turn."""
        turn = self.lock(".turn", fcntl.LOCK_EX | fcntl.LOCK_NB)
        if turn is None:
            return True
        with os.fdopen(turn):
            return self.is_open()

    def is_locked(self, suffix: str) -> bool:
        """Call this in the folder's turn, or it could mistake another such test for a user."""
        fd = self.lock(suffix, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if fd is not None:
            os.close(fd)
        return fd is None

    def is_open(self) -> bool:
        return self.is_locked(".open") or self.is_locked(".use")

    def remove(self, *, keeps_holds: bool = False) -> None:
        import shutil

        def open_up(folder: str) -> None:  # a job may have made a folder read-only
            with contextlib.suppress(OSError):
                os.chmod(folder, 0o700)

        for top, folders, _ in os.walk(self.path):
            for path in (os.path.join(top, name) for name in folders):
                if not os.path.islink(path):
                    open_up(path)
        if os.path.lexists(self.path):
            shutil.rmtree(self.path)
        self.forget_exchanges()
        for suffix in (".staging", ".order", ".outputs", ".pushed", ".json"):
            disk.remove_tree(self.file(suffix))
        if not keeps_holds:
            disk.remove_tree(self.file(".jobs"))

    def _remove_unused_locks(self) -> None:
        if not self.is_known():
            for suffix in (".staging", ".use", ".open", ".turn"):
                disk.remove_tree(self.file(suffix))


def folder_around(path: str) -> JobFolder | None:
    """Return the job folder that is `path` or contains it. The path need not exist."""
    for above in (os.path.normpath(path), os.path.realpath(path)):
        while above != os.path.dirname(above):
            if os.path.exists(JobFolder(above).file(".json")):
                return JobFolder(above)
            above = os.path.dirname(above)
    return None


def root_for(sync_root: str | None) -> str:
    """Several users may name one --sync-root, so each has a private folder in it."""
    if not sync_root:
        return os.path.expanduser(JOB_FOLDERS)
    base = os.path.join(os.path.expanduser("~"), os.path.expanduser(sync_root))
    return os.path.normpath(f"{base}/sshlaunch-sync-{os.getuid()}")


def all_roots(sync_root: str | None) -> list[str]:
    """Return the root that is asked for, and then all others that this user has had here."""
    notes, roots = os.path.expanduser(ROOTS), [root_for(sync_root), root_for(None)]
    with contextlib.suppress(OSError):
        roots += [os.readlink(f"{notes}/{name}") for name in sorted(os.listdir(notes))]
    distinct: dict[str, str] = {}
    for root in roots:
        distinct.setdefault(os.path.realpath(root), root)
    return list(distinct.values())


def make_root(root: str) -> None:
    """Make the root if it is missing, and note it, so that it is found without --sync-root."""
    if root == root_for(None):
        return
    import tempfile

    try:
        os.makedirs(root, 0o700, exist_ok=True)
        with tempfile.TemporaryFile(dir=root) as probe:  # a network volume may change all owners
            is_ours = os.lstat(root).st_uid in (os.getuid(), os.fstat(probe.fileno()).st_uid)
    except OSError as error:
        text = f"cannot keep job folders in {os.path.dirname(root)}: {error.strerror}"
        raise Refused(text, "give --sync-root a folder in which you may write") from None
    if not is_ours:
        raise Refused(f"{root} belongs to another user", "give another --sync-root")
    notes = os.path.expanduser(ROOTS)
    with contextlib.suppress(OSError):  # it is noted already, or the home is full
        disk.make_private(notes)
        os.symlink(root, f"{notes}/{disk.short_name(root)}")


def names_in(root: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(root) if not name.startswith(OWN))
    except OSError:
        return []
