"""A temporary folder for packages. Removing an unpacked torch takes seconds."""

from __future__ import annotations

import asyncio
import subprocess
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL

from sshlaunch.tasks import in_thread

PATIENCE_SECONDS = 0.5


@asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    """A process of its own removes the folder, so that neither a launch nor Ctrl-C waits long."""
    folder = tempfile.mkdtemp(prefix="sshlaunch-deps-")
    try:
        yield Path(folder)
    finally:
        removal = subprocess.Popen(
            ["rm", "-rf", "--", folder],
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(in_thread(removal.wait), PATIENCE_SECONDS)
