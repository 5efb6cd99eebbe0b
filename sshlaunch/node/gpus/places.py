"""The queue on this machine: the places that waiting jobs hold, in files beside the leases.

An agent keeps all its places in one locked file. A place ends when the lock is released, or when
the file has not been touched for a while, because a waiting agent may be frozen. Only this
machine's clock counts. As with leases, any user may write such a file, so no file is trusted.
"""

from __future__ import annotations

import contextlib
import json
import os
import time

from . import leases

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from ...wire.gpus import Place

EXPIRY_SECONDS = 30.0
FILE_LIMIT = 1 << 20
MOST_PLACES = 1000  # read from each file


class Places:
    def __init__(self) -> None:
        self._content = b""
        self._file = ""
        self._descriptor = -1

    def hold(self, owner: str, places: list[Place]) -> None:
        content = json.dumps({"owner": owner, "places": places}).encode()
        if not places:
            self.release()
        elif content == self._content and os.path.lexists(f"{leases.FOLDER}/{self._file}"):
            os.utime(self._descriptor)
        else:
            with leases.behind_gate() as folder:
                name = f"queue-{os.urandom(8).hex()}"
                descriptor = leases.write_locked(folder, name, content)
                self.release()
                self._content, self._file, self._descriptor = content, name, descriptor

    def release(self) -> None:
        name, self._file, self._content = self._file, "", b""
        if name:
            with contextlib.suppress(OSError):
                os.unlink(f"{leases.FOLDER}/{name}")
            os.close(self._descriptor)


def read_places(folder: int) -> list[dict[str, Any]]:
    """`folder` is the open folder of leases. The caller must hold its gate lock."""
    places = []
    for name, info, text in leases.live_files(folder, "queue-", FILE_LIMIT):
        if abs(time.time() - info.st_mtime) < EXPIRY_SECONDS:
            with contextlib.suppress(*leases.BAD_RECORD):
                written = json.loads(text)
                more = {"waits": True, "owner": str(written["owner"])[:64]}
                places += [
                    {**leases.checked(one, name, info), **more, "count": leases.size(one["count"])}
                    for one in written["places"][:MOST_PLACES]
                ]
    return places
