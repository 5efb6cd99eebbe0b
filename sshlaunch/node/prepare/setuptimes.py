"""When --setup ran in a folder. What it wrote is no output, even if its launch then failed."""

from __future__ import annotations

import contextlib
import os
import time

from ...files import disk
from ...files.locations import LEDGERS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

MOST_SPANS = 50


class SetupTimes:
    def __init__(self) -> None:
        self.spans: list[list[int]] = []  # in nanoseconds, since the last start
        self._path = ""

    @contextlib.contextmanager
    def noting(self, workdir: str) -> Iterator[None]:
        from ..folder.orders import key_of

        self._path, began = (
            f"{os.path.expanduser(LEDGERS)}/{key_of(workdir)}-setups",
            time.time_ns(),
        )
        try:
            yield
        finally:
            with contextlib.suppress(OSError, ValueError):
                self.spans = disk.read_json(self._path)
            self.spans = [*self.spans, [began, time.time_ns()]][-MOST_SPANS:]
            with contextlib.suppress(OSError):
                disk.write_json(self._path, self.spans)

    def forget(self) -> None:
        """The ledger has them now."""
        if self._path:
            disk.remove_tree(self._path)
