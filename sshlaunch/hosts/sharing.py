"""The one test of whether hosts share a folder: they race to make the same link in it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from sshlaunch.files import disk
from sshlaunch.hosts.connection import Connection
from sshlaunch.wire.session import Claim


class SharingTest:
    """Each host removes the marker when its session ends, or when its job starts."""

    def __init__(self) -> None:
        self.marker = disk.OURS + os.urandom(8).hex()

    async def claim(self, link: Connection, folder: str, number: int) -> int:
        """Return the number of the first host with this very folder."""
        return (await link.call(Claim(folder=folder, marker=self.marker, number=number)))["first"]

    @contextlib.contextmanager
    def claimed_here(self, folder: str, number: int) -> Iterator[None]:
        """Claim a folder of the launcher, before any host does."""
        try:
            disk.claim(f"{folder}/{self.marker}", number)
            yield
        finally:
            disk.remove_tree(f"{folder}/{self.marker}")

    def is_seen_here(self, folder: str) -> bool:
        """Whether a host has claimed this folder of the launcher. May block on a slow disk."""
        return os.path.islink(f"{folder}/{self.marker}")
