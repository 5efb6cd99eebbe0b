"""What a node remembers of the files that it exchanges with other nodes, in one root.

A change is noted before it is made. So after an exchange that was cut short, the next listing can
still tell our copies from what a job has written.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import TYPE_CHECKING, Any, Callable, Mapping

from ...files import disk
from ...files.locations import LEDGERS
from ...wire.share import FOLDER, Item, item_of
from .orders import key_of
from .place import JobFolder

if TYPE_CHECKING:
    from ...wire.copy import Entry
    from ...wire.share import Starter

MOST_GONE = 20_000  # deletions that are remembered


def version_of(entry: Entry) -> list[Any]:
    return [FOLDER if entry.is_folder else entry.size, entry.mtime, entry.link]


class Ledger:
    def __init__(self, root: str, folder: JobFolder | None) -> None:
        """`folder` is set if the root is a job folder."""
        self.root = root
        self.path = self.path_of(root, folder)
        stored: dict[str, Any] = {}
        self._saved = b""
        with contextlib.suppress(OSError, ValueError), open(self.path, "rb") as file:
            self._saved = file.read()
            stored = json.loads(self._saved)
        # Name -> an item, and then its version as this node's file system shows it.
        self.rows: dict[str, list[Any]] = stored.get("rows", {})
        self.start: float = stored.get("start", 0)
        self.last_exchange: float = stored.get("last_exchange", 0)
        self.starters: dict[str, Starter] = stored.get("starters", {})
        # What the exchange that is under way is to leave. None is for a name to forget.
        self.expected: dict[str, list[Any] | None] = stored.get("expected", {})
        self.folders: dict[str, list[int]] = stored.get("folders", {})

    @staticmethod
    def path_of(root: str, folder: JobFolder | None) -> str:
        return folder.file(".shared") if folder else f"{os.path.expanduser(LEDGERS)}/{key_of(root)}"

    def save(self) -> None:
        used = {str(float(row[3])) for row in (*self.rows.values(), *self.expected.values()) if row}
        used.add(str(float(self.start)))
        self.starters = {start: one for start, one in self.starters.items() if start in used}
        fields = ("rows", "start", "last_exchange", "starters", "expected", "folders")
        content = json.dumps({"format": 1, **{name: getattr(self, name) for name in fields}})
        if content.encode() != self._saved:
            disk.make_private(os.path.dirname(self.path))
            disk.write_atomically(self.path, content.encode(), durable=bool(self.expected))
            self._saved = content.encode()

    def is_by_a_job(self, name: str, stamp: list[int]) -> bool:
        """False for a copy, and for what --setup has written."""
        row = self.rows.get(name)
        is_known = row and row[4] in ("copy", "setup") and (row[6][2] or row[6][:2] == stamp)
        return not is_known

    def settle(self, versions: Mapping[str, list[Any]]) -> dict[str, Item | None]:
        """Take in those expected changes that have happened, by what is there. Return them."""
        done: dict[str, Item | None] = {}
        for name, row in self.expected.items():
            item, now = item_of(row) if row else None, versions.get(name)
            if item and item.kind != "gone" and now == list(item.version):
                self.note(name, item, now)
                done[name] = item
            elif now is None and not os.path.lexists(f"{self.root}/{name}"):
                if item and item.kind == "gone":
                    self.note(name, item, [])
                elif name in self.rows and self.rows[name][4] != "gone":
                    del self.rows[name]
                done[name] = None
        self.expected = {}
        return done

    def note(self, name: str, item: Item, version: list[Any]) -> None:
        self.rows[name] = [*item, version]

    def update(
        self, entries: Mapping[str, Entry], kind_of: Callable[[str], str]
    ) -> dict[str, list[Any]]:
        """Note what has changed since the last start. Return the listed and the removed items."""
        for name, entry in entries.items():
            row, now = self.rows.get(name), version_of(entry)
            if row and row[6] == now:
                continue
            is_cut = row and row[4] == "copy" and entry.is_file and row[6][1] == entry.mtime
            if is_cut and row and entry.size < row[0]:  # by a power cut, before it was flushed
                self.rows[name] = [*now, -1, "copy", row[5], now]
            else:
                self.rows[name] = [*now, self.start, kind_of(name), bool(row and row[5]), now]
        for name in self.rows.keys() - entries.keys():
            row = self.rows[name]
            if row[4] != "gone" and not os.path.lexists(f"{self.root}/{name}"):
                if row[4] == "setup":
                    del self.rows[name]
                else:
                    self.rows[name] = [*row[:3], self.start, "gone", row[5], []]
        gone = sorted((row[3], name) for name, row in self.rows.items() if row[4] == "gone")
        for _, name in gone[:-MOST_GONE]:
            del self.rows[name]
        rows = self.rows.items()
        return {name: row[:6] for name, row in rows if name in entries or row[4] == "gone"}
