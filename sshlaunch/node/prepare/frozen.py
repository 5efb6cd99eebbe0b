"""Keeps the code in a job's synced copy unchanged during all attempts of the job.

A lock stops later syncs from changing the copy. The agent holds the lock until the job has a final
verdict, also between attempts. A reboot releases the lock, so a restart also checks for changes.
"""

from __future__ import annotations

import contextlib
import fcntl
import os

from ...files.copies import CopyRecord, lock
from ...wire.errors import Refused
from ...wire.rules import is_final
from .. import paths
from ..paths import AttemptFolder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ...wire.status import Status

FINGERPRINT = "copy"  # a file in the attempt's folder


class FrozenCopy:
    def __init__(self, copy: str, may_restart: bool) -> None:
        self._use = lock(copy, ".use", fcntl.LOCK_SH)
        self._may_restart = may_restart
        self.record = CopyRecord(copy)

    def compare_with_earlier_attempts(self, folder: AttemptFolder) -> None:
        """Refuse a copy that has changed, and store its fingerprint for later attempts."""
        if not self._may_restart:
            return
        copy, now = os.fsencode(self.record.copy), self.record.fingerprint().encode()
        for other in paths.attempt_folders():
            if other.job != folder.job or not os.path.exists(other.manifest):
                continue
            with contextlib.suppress(OSError), open(f"{other.path}/{FINGERPRINT}", "rb") as file:
                earlier, _, location = file.read().partition(b" ")
                if location == copy and earlier != now:
                    raise Refused(
                        f"a later launch has changed the code in {self.record.copy}, so a restart"
                        " would not be the same job",
                        "launch the job again to continue with the code that you have now",
                    )
        with contextlib.suppress(OSError):  # the file is written later, when the disk has room
            folder.keep(FINGERPRINT, now + b" " + copy)

    def hold_until_verdict(self, status: Status) -> Iterator[float]:
        """Keep the lock after the attempt ends, while a restart is possible. Yields pauses."""
        while self._may_restart and status.get("started") and not is_final(status.get("result")):
            yield 0.05
        self.release()

    def release(self) -> None:
        use, self._use = self._use, None
        if use is not None:
            os.close(use)
