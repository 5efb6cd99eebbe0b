"""What a node remembers of the files that it exchanges with other nodes, in one root.

A change is noted before it is made. So after an exchange that was cut short, the next listing can
still tell our copies from what a job has written.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import TYPE_CHECKING, Any, Callable, Mapping, Sequence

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


def setup_of(
    setups: list[list[int]], row: list[Any] | None, info: os.stat_result
) -> list[int] | None:
    """Return the --setup that wrote the file. One may also change just the mode of an output."""
    if row and row[6][:2] == [info.st_size, info.st_mtime_ns]:
        return None
    found = (one for one in setups if one[0] <= info.st_ctime_ns <= one[1])
    return next((one for one in found if not one[2] <= info.st_mtime_ns < one[0]), None)


def ledger_path(root: str, folder: JobFolder | None, places: Sequence[str] = ()) -> str:
    """Hosts may share the disk of the ledger, and not those `places` that are on another."""
    path = folder.file(".shared") if folder else f"{os.path.expanduser(LEDGERS)}/{key_of(root)}"
    home = folder.root if folder else os.path.expanduser("~")
    disks = {os.stat(one).st_dev for one in (home, *places) if os.path.exists(one)}
    return f"{path}-{disk.short_name(os.uname().nodename)}" if len(disks) > 1 else path


class Ledger:
    def __init__(self, path: str, root: str) -> None:
        self.path, self.root = path, root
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
        self.began: int = stored.get("began", 0)  # the last start, by this node's clock
        # When each --setup began and ended, and when the job before it began.
        self.setups: list[list[int]] = stored.get("setups", [])

    def save(self) -> None:
        used = {str(float(row[3])) for row in (*self.rows.values(), *self.expected.values()) if row}
        used.add(str(float(self.start)))
        self.starters = {start: one for start, one in self.starters.items() if start in used}
        fields = (
            "rows",
            "start",
            "last_exchange",
            "starters",
            "expected",
            "folders",
            "began",
            "setups",
        )
        content = json.dumps({"format": 1, **{name: getattr(self, name) for name in fields}})
        if content.encode() != self._saved:
            disk.make_private(os.path.dirname(self.path))
            disk.write_atomically(self.path, content.encode(), durable=bool(self.expected))
            self._saved = content.encode()

    def is_by_a_job(self, name: str, stamp: list[int]) -> bool:
        """False for a copy, and for what --setup has written."""
        row = self.rows.get(name)
        if row and row[4] == "copy" and (row[6][2] or row[6][:2] == stamp):
            return False
        with contextlib.suppress(OSError):
            return not (self.setups and setup_of(self.setups, row, os.lstat(f"{self.root}/{name}")))
        return False

    def forget(self, tops: Sequence[str]) -> None:
        """These folders have gone, but not with a job. So a disk was wiped, or is not mounted."""
        for name in self._live_below(tops):
            del self.rows[name]

    def note_removal(self, tops: Sequence[str]) -> None:
        for name in self._live_below(tops):
            self._note_gone(name)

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
        self, entries: Mapping[str, Entry], is_pushed: Callable[[str], bool]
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
                kind = "pushed" if is_pushed(name) else "own"
                self.rows[name] = [*now, self.start, kind, bool(row and row[5]), now]
        for name in self.rows.keys() - entries.keys():
            if self.rows[name][4] != "gone" and not os.path.lexists(f"{self.root}/{name}"):
                self._note_gone(name)
        gone = sorted((row[3], name) for name, row in self.rows.items() if row[4] == "gone")
        for _, name in gone[:-MOST_GONE]:
            del self.rows[name]
        rows = self.rows.items()
        return {name: row[:6] for name, row in rows if name in entries or row[4] == "gone"}

    def _live_below(self, tops: Sequence[str]) -> list[str]:
        prefixes = tuple(top and f"{top}/" for top in tops)
        rows = self.rows.items()
        return [name for name, row in rows if row[4] != "gone" and f"{name}/".startswith(prefixes)]

    def _note_gone(self, name: str) -> None:
        row = self.rows[name]
        self.rows[name] = [*row[:3], self.start, "gone", row[5], []]
