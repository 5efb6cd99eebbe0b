"""Answers one reader's `Read` requests."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Iterator

from ...files.reader import read_batches
from ...files.tree import may_grow
from ...wire.copy import CHANGED, UNFINISHED, Wanted
from .writers import OpenFiles

if TYPE_CHECKING:
    from ...wire.copy import Batch, Read


class Reading:
    def __init__(self) -> None:
        self._batches: list[Iterator[Batch]] = []

    def read(self, request: Read) -> Batch:
        def objection(name: str, info: os.stat_result) -> str | None:
            if request.only_as_listed and not may_grow(name):
                return CHANGED
            return UNFINISHED if OpenFiles().is_growing(name, info) is False else None

        if wanted := list(map(Wanted._make, request.wanted)):
            folder = request.folder
            self._batches.append(read_batches(wanted, lambda name: f"{folder}/{name}", objection))
        while self._batches:
            if batch := next(self._batches[0], None):
                return batch
            del self._batches[0]
        return {"pieces": [], "problems": [], "data": b""}
