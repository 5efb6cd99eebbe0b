"""Repairs the agent's folder if something else deletes or changes it."""

from __future__ import annotations

import os
import socket
import sys

from ...files import disk
from ...wire.errors import Refused
from ...wire.local import Listener
from .. import paths
from ..job.spool import Spool
from ..loop import Loop
from ..paths import AttemptFolder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator


def listen(folder: AttemptFolder) -> Listener:
    if os.path.isdir(folder.socket):
        disk.remove_tree(folder.socket)
    return Listener(folder.socket)


class Upkeep:
    def __init__(
        self, loop: Loop, folder: AttemptFolder, spool: Spool, lock: int, listener: Listener
    ) -> None:
        self.on_connection: Callable[[socket.socket], object] = lambda connection: None
        self.released = False  # a coordinator has stored the output
        self._loop = loop
        self._folder = folder
        self._spool = spool
        self._lock = lock
        self._removed = False
        self._beacon = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._listen_on(listener)

    def show_alive(self) -> None:
        """Bind the beacon, so a session that finds no folder knows the job is alive, and waits."""
        if sys.platform == "linux":
            try:
                self._beacon.bind("\0" + self._folder.beacon_name())
                self._beacon.shutdown(socket.SHUT_RD)
            except OSError:
                return

    def is_stored(self) -> bool:
        """Whether a later agent could tell a coordinator all that this one can."""
        return self.released or (not self._folder.missing() and self._spool.is_on_disk())

    def release(self, is_detached: bool, is_last: bool) -> None:
        """Delete the job's files that are no longer needed.

        A detached job keeps its result for other machines to read, and its output until it ends.
        """
        own = self._folder
        self.released, self._removed = True, is_last and not is_detached
        room = self._spool.cap if is_detached and not is_last else -1
        if room < 0:
            own.remove_scratch()
        if self._removed:
            self._beacon.close()
        attempts = [folder for folder in paths.attempt_folders() if folder.job == own.job]
        for folder in sorted(attempts, key=lambda folder: -folder.attempt):
            if self._removed:
                disk.remove_tree(folder.path)
            elif folder.attempt < own.attempt or folder.name == own.name:
                room -= folder.spooled()
                if room < 0 and folder.name != own.name:
                    folder.remove_scratch()

    def restore(self) -> Iterator[float]:
        """Repair the folder. What fails now, as on a full disk, is tried again at the next call."""
        if self._removed:
            return
        try:
            self._folder.locate()
            self._restore_folder()
            if self._listener.path != self._folder.socket or not self._listener.is_in_place():
                old = self._listener
                self._listen_on(listen(self._folder))
                self._loop.on_readable(old.fileno(), None)
                old.socket.close()
            self._folder.restore()
            for pause in self._spool.restore(self._folder.spool) if not self.released else ():
                yield pause
                if self.released:
                    break
        except (OSError, Refused):
            return

    def close(self) -> None:
        self._listener.socket.close()
        self._beacon.close()

    def _restore_folder(self) -> None:
        path = self._folder.path
        if not disk.is_open_as(path, self._lock):
            disk.remove_tree(path)
            self._folder.create()
            lock = self._folder.try_lock()
            if lock is not None:
                os.close(self._lock)
                self._lock = lock
        if os.fstat(self._lock).st_mode & 0o777 != 0o700:
            os.fchmod(self._lock, 0o700)

    def _listen_on(self, listener: Listener) -> None:
        def accept() -> None:
            try:
                connection = listener.socket.accept()[0]
            except OSError:
                return
            self.on_connection(connection)

        self._listener = listener
        self._loop.on_readable(listener.fileno(), accept)
