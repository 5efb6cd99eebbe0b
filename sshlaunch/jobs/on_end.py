"""Runs the --on-end command once, on this machine: only the process that removes the entry may."""

from __future__ import annotations

import asyncio
import contextlib
import os
import subprocess
import tempfile
import threading
from typing import IO

from sshlaunch.diagnose.model import Outcome
from sshlaunch.jobs.pending import Queue
from sshlaunch.jobs.record import Record
from sshlaunch.notice import Notice
from sshlaunch.output.terminal import for_terminal
from sshlaunch.plan.manifest import Manifest
from sshlaunch.ssh.caller import caller
from sshlaunch.tasks import in_thread, settle

PATIENCE = 10.0  # the job counts as ended after this, even if the command still runs
MOST_SHOWN = 4096
LONGEST_MESSAGE = 10_000  # a variable cannot be much longer than 100 KB
# The new process removes the entry. If we removed it and were killed, the command would never run.
_ONCE = 'command -p rm -- "$1" 2>&- || exit 0; command -p sync "${1%/*}" 2>&-; shift; exec "$@"'


async def run_on_end(
    record: Record, manifest: Manifest, outcome: Outcome, *, is_unrecorded: bool = False
) -> list[Notice]:
    """Run the command and return notices. A job that `is_unrecorded` has no entry."""
    text, folder = manifest.spec.get("on_end"), manifest.spec["origin"]["folder"]
    queue = Queue((manifest.spec.get("queued") or {}).get("machine"))
    queue = queue if queue.is_here else Queue()
    entry = os.path.join(queue.path("on-end"), record.id)
    has_entry = bool(text) and await in_thread(lambda: os.path.exists(entry))
    if not text or not (has_entry or is_unrecorded):
        return []
    message = outcome.report[-1].text.replace("\0", "")[:LONGEST_MESSAGE]
    variables = {
        "SSHLAUNCH_JOB_ID": record.id,
        "SSHLAUNCH_JOB_NAME": manifest.name or "",
        "SSHLAUNCH_STATE": outcome.state,
        "SSHLAUNCH_EXIT_CODE": str(outcome.exit_code),
        "SSHLAUNCH_MESSAGE": os.fsdecode(for_terminal(message)),
    }
    argv = [caller().which("bash") or "/bin/sh", "-c", text]
    argv = ["/bin/sh", "-c", _ONCE, "sh", entry, *argv] if has_entry else argv
    env = {**caller().env, **variables, "PWD": folder}

    def run() -> list[Notice]:
        try:
            with _open_log(record) as log:
                status = subprocess.call(
                    argv,
                    cwd=folder,
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )
                said = os.pread(log.fileno(), MOST_SHOWN, 0).decode(errors="replace").rstrip()
        except OSError as error:
            queue.remove("on-end", record.id)
            return [
                Notice("warning", f"--on-end could not run: {error.filename}: {error.strerror}")
            ]
        failure = [Notice("warning", f"--on-end failed with status {status}")] if status else []
        return [*([Notice("detail", said)] if said else []), *failure]

    ended: asyncio.Future[list[Notice]] = asyncio.get_running_loop().create_future()
    threading.Thread(target=settle, args=(ended, run), daemon=True).start()
    if (await asyncio.wait([ended], timeout=PATIENCE))[0]:
        return ended.result()
    return [Notice("info", f"--on-end is still running; its output goes to {record.on_end_log}")]


def _open_log(record: Record) -> IO[bytes]:
    with contextlib.suppress(OSError):
        return record.on_end_log.open("a+b")
    return tempfile.TemporaryFile()
