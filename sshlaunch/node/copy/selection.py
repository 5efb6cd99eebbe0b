"""Which files of a folder the nodes exchange."""

from __future__ import annotations

import os
import re
import stat
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Iterator, Mapping, Sequence

from ...files.tree import walk
from ...wire.share import MOST_NAMES
from ..folder.ledger import setup_of
from ..folder.record import PUSHED, is_environment
from ..folder.update import SET_ASIDE

if TYPE_CHECKING:
    from ...wire.copy import Entry
    from ..folder.record import CodeRecord


class Selection:
    def __init__(self, root: str, patterns: Sequence[str], record: CodeRecord | None) -> None:
        """The patterns start from the root, and "." is all of it. A job folder has a `record`."""
        self.root, self.patterns = root, patterns
        self.tops = [_literal_part(one) for one in patterns]
        self.setups: list[list[int]] = []  # as in the ledger
        self.known: Mapping[str, list[Any]] = {}  # its rows
        self.used_setups: list[list[int]] = []
        self._record = record
        # So many pushed files are a data set, which the user has put where it is needed.
        self._skips_pushed = bool(record and len(record.pushed) > MOST_NAMES // 2)

    def top_paths(self) -> list[str]:
        return [os.path.normpath(f"{self.root}/{top}") for top in self.tops]

    def has(self, name: str) -> bool:
        return any(_matches(name, pattern) for pattern in self.patterns)

    def entries(self) -> Iterator[tuple[str, Entry]]:
        """What we may not read is left out: on a shared disk, no node could read it either."""
        for pattern, top, path in zip(self.patterns, self.tops, self.top_paths()):
            is_wanted = os.path.exists(path) and self._is_output(top, os.stat(path))
            roots = {self.root: "", path: top}
            for entry in (
                walk(path, top, [], roots, lambda *_: False, self._is_output) if is_wanted else ()
            ):
                if _matches(entry.name, pattern) and self._is_item(entry):
                    yield entry.name, entry

    def is_pushed(self, name: str) -> bool:
        record = self._record
        return bool(record and name in record.pushed and record.ours(name) == PUSHED)

    def may_replace(self, name: str, info: os.stat_result) -> bool:
        """For a file that is not listed: whether it is still as --sync or --setup left it."""
        is_code = self._record and self._record.ours(name) not in (None, PUSHED)
        return bool(is_code) or self._is_by_setup(name, info)

    def _is_by_setup(self, name: str, info: os.stat_result) -> bool:
        span = setup_of(self.setups, self.known.get(name), info)
        if span and span not in self.used_setups:
            self.used_setups.append(span)
        return span is not None

    def _is_output(self, name: str, info: os.stat_result) -> bool:
        if not stat.S_ISDIR(info.st_mode):
            return not (self.setups and self._is_by_setup(name, info))
        is_ours = name == SET_ASIDE or os.path.basename(name) == "__pycache__"
        return not (is_ours or (name and is_environment(f"{self.root}/{name}")))

    def _is_item(self, entry: Entry) -> bool:
        record, path = self._record, f"{self.root}/{entry.name}"
        if not entry.link and not os.access(path, os.R_OK):
            return False
        if entry.is_folder:
            return not (record and entry.name in record.code["folders"]) and not os.listdir(path)
        if self._skips_pushed and self.is_pushed(entry.name):
            return False
        return not (record and entry.name in record.files) or record.ours(entry.name) in (
            None,
            PUSHED,
        )


def _literal_part(pattern: str) -> str:
    """Return the folders at the start of the pattern that have no wildcard, or all of a path."""
    literal = re.split(r"[*?[]", pattern)[0]
    return "" if pattern == "." else pattern if literal == pattern else os.path.dirname(literal)


def _matches(name: str, pattern: str) -> bool:
    if pattern == "." or f"{name}/".startswith(f"{pattern}/"):
        return True
    forms = {pattern, pattern.replace("**/", "")}
    return any(fnmatchcase(name, form + below) for form in forms for below in ("", "/*"))
