"""The one test of whether hosts share a folder: they race to make the same link in it."""

from __future__ import annotations

import os
from collections.abc import Sequence

from sshlaunch.files import disk
from sshlaunch.hosts.connection import Connection
from sshlaunch.wire.session import Claim


class SharingTest:
    """Each host removes the marker when its session ends, or when its job starts."""

    def __init__(self) -> None:
        self.marker = disk.OURS + os.urandom(8).hex()

    async def claim(self, link: Connection, folder: str, number: int) -> int | None:
        """Return the number of the first host with this very folder, or None if it is read-only."""
        return (await link.call(Claim(folder=folder, marker=self.marker, number=number)))["first"]

    def is_seen_here(self, folder: str) -> bool:
        """Whether a host has claimed this folder of the launcher. May block on a slow disk."""
        return os.path.islink(f"{folder}/{self.marker}")


def lowest_sharers(firsts: Sequence[int | None]) -> list[int]:
    """From the claims of all hosts, give each the lowest number of a host with the same folder.

    Read-only folders count as one, since nothing can be saved in them.
    """
    return [firsts.index(first) for first in firsts]
