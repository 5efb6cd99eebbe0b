"""A job's record on the launcher. This is the one place that knows its files.

Every method here may wait for a slow disk, so none is called on an event loop.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import json
import os
import re
import shutil
import signal
import socket
import time
from dataclasses import dataclass
from pathlib import Path

from sshlaunch.diagnose.model import Outcome
from sshlaunch.diagnose.verdict import stopped_by_user
from sshlaunch.files.disk import (
    lock_or_close,
    make_private,
    read_json,
    write_atomically,
    write_json,
)
from sshlaunch.output.entries import Chunk
from sshlaunch.output.journal import JournalReader
from sshlaunch.paths import control_socket, queue_path, record_path, removed_path, state_path
from sshlaunch.plan.jobfolder import Standing
from sshlaunch.plan.manifest import Manifest, NewerFormat
from sshlaunch.wire import errors
from sshlaunch.wire.errors import InputError, LaunchError, Refused
from sshlaunch.wire.status import JobState

RESERVE_BYTES = 1 << 16
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError)


class Damaged(InputError):
    """A stored file cannot be read."""


def new_job_id() -> str:
    """Return a random id. Its first letter makes YAML and spreadsheets keep it as text."""
    digits = os.urandom(5).hex()
    return "abcdf"[int(digits[:2], 16) % 5] + digits[2:9]


def cannot_store(error: OSError) -> Refused:
    why = "its file system has no locks" if error.errno == errno.ENOLCK else error.strerror
    room = "make room there, or " if error.errno in (errno.ENOSPC, errno.EDQUOT) else ""
    hint = f"{room}set XDG_STATE_HOME to a folder on a local disk"
    return Refused(f"cannot keep job records in {state_path()}: {why}", hint, about="records")


@dataclass
class Stored:
    """`state` is queued, starting, running or restarting until there is an outcome."""

    manifest: Manifest
    state: JobState = "starting"
    outcome: Outcome | None = None
    ended: float | None = None
    journal_size: int = 0  # the size at the job's end, to detect later truncation
    reason: str | None = None  # why the job is waiting
    failed_unwatched: bool = False  # it failed in the background, so `wait --all` must tell of it


class Record:
    def __init__(self, job_id: str) -> None:
        self.id = job_id
        self.folder = Path(record_path(job_id))
        self.journal = self.folder / "journal"
        self.daemon_log = self.folder / "daemon.log"
        self.on_end_log = self.folder / "on-end.log"
        self._file = self.folder / "job.json"
        self._lock = self.folder / "lock"
        self._reserve = self.folder / "reserve"
        self._verdict = self.folder / "verdict.json"
        self._last_error = self.folder / "trouble.json"
        self._collected = self.folder / "collected"

    @classmethod
    def all(cls) -> list[Record]:
        return [
            cls(os.path.dirname(one)) for one in glob.glob("*/job.json", root_dir=record_path())
        ]

    @classmethod
    def removed(cls) -> list[Record]:
        return list(map(cls, glob.glob("*", root_dir=removed_path())))

    def has_result(self) -> bool:
        with contextlib.suppress(InputError):
            return self.load().outcome is not None
        return False

    def log_path(self, log_dir: str | None, rank: int, host: str) -> Path:
        name = f"{self.id}-{rank}-{re.sub(r'[^A-Za-z0-9._-]', '_', host)}.log"
        return Path(log_dir or self.folder, name)

    def control_socket(self) -> str:
        return control_socket(self.id)

    def is_listening(self) -> bool:
        """Whether the job's coordinator is on this machine. A frozen one still counts."""
        with contextlib.suppress(Refused), socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            return probe.connect_ex(self.control_socket()) in (0, errno.EAGAIN)
        return False

    def make_folder(self) -> None:
        make_private(str(self.folder))

    def try_lock(self) -> int | None:
        """Take the write lock, which ends with its holder. Return None if it is taken."""
        self.make_folder()
        return lock_or_close(os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600))

    def is_attended(self) -> bool:
        try:
            with self._lock.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                fcntl.flock(file, fcntl.LOCK_UN)
        except BlockingIOError:
            return True
        except OSError:  # if locks or the lock file are missing, test the coordinator's socket
            return self.is_listening()
        return False

    def has_room(self) -> bool:
        """Test for room by writing a file, since free space says nothing about a quota."""
        trial = self.folder / "trial"
        with contextlib.suppress(OSError):
            write_atomically(str(trial), bytes(1 << 20))
            trial.unlink()
            return True
        return False

    def note_last_error(self, error: LaunchError | None) -> None:
        """Store why the last daemon exited without an outcome."""
        with contextlib.suppress(OSError):
            self._last_error.unlink(missing_ok=True)
            if error:
                write_json(self._last_error, errors.describe(error))

    def last_error(self) -> LaunchError | None:
        with contextlib.suppress(OSError, *_DAMAGE):
            return errors.revive(read_json(self._last_error))
        return None

    def note_collected(self) -> None:
        """Note that a command has given the job's result to the user."""
        with contextlib.suppress(OSError):
            self._collected.touch()

    def is_collected(self) -> bool:
        return os.path.exists(self._collected)

    def note_verdict(self, outcome: Outcome) -> None:
        """Store the nodes' verdict while the coordinator, which alone writes job.json, hangs."""
        with contextlib.suppress(OSError):
            write_json(self._verdict, outcome.to_json())

    def verdict(self) -> Outcome | None:
        with contextlib.suppress(OSError, *_DAMAGE):
            return Outcome.from_json(read_json(self._verdict))
        return None

    def load(self) -> Stored:
        """A queued job that has lost its entry in the queue was stopped while the disk was full."""
        stored = self._read()
        queued = stored.manifest.spec["queued"] if stored.state == "queued" else None
        if queued and not os.path.exists(queue_path(queued["machine"], "jobs", self.id)):
            stored = self._read()  # it may have ended just now
            if stored.state == "queued":
                outcome = stopped_by_user(128 + signal.SIGTERM)
                return Stored(stored.manifest, outcome.state, outcome, stored.manifest.created)
        return stored

    def remove(self, *, keeps_result: bool = False) -> None:
        """With `keeps_result`, a command that already knows the job can still load it for a day."""
        with contextlib.suppress(OSError):
            for old in Path(removed_path()).iterdir():
                if old.stat().st_ctime < time.time() - 86400:
                    old.unlink()
        if keeps_result:
            with contextlib.suppress(OSError):
                write_json(removed_path(self.id), {**read_json(self._file), "variables": None})
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def _read(self) -> Stored:
        try:
            try:
                data = read_json(self._file)
            except FileNotFoundError:
                data = read_json(removed_path(self.id))
            manifest = Manifest.from_json(data)
            outcome = Outcome.from_json(data["result"]) if data["result"] else None
            size, reason = data.get("journal_size", 0), data.get("reason")
            unwatched = data.get("failed_unwatched", False)
            return Stored(manifest, data["state"], outcome, data["ended"], size, reason, unwatched)
        except (OSError, *_DAMAGE) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is damaged"
            hint = "if the job may still be running, name its hosts with -H or -w"
            raise Damaged(f"cannot read {self._file}: {reason}", hint) from None

    def salvage(self) -> Manifest | None:
        """Recover the manifest from the journal."""
        with contextlib.suppress(OSError, NewerFormat, *_DAMAGE):
            for entry in JournalReader(self.journal).read():
                if not isinstance(entry, Chunk) and entry["op"] == "nodes":
                    return Manifest.from_json(entry["manifest"])
        return None

    def save(self, stored: Stored) -> None:
        """Write job.json. A running job reserves room, so that its result fits on a full disk."""
        has_failed = stored.outcome and stored.outcome.state not in ("succeeded", "stopped")
        data = {
            **stored.manifest.to_json(),
            "variables": stored.manifest.variables,
            "failed_unwatched": bool(has_failed and stored.manifest.spec.get("detach")),
            "state": stored.state,
            "ended": stored.ended,
            "result": stored.outcome and stored.outcome.to_json(),
            "journal_size": stored.journal_size,
            "reason": None if stored.outcome else stored.reason,
        }
        content = json.dumps(data, indent=1).encode()
        self.make_folder()
        if stored.outcome and self._reserve.exists():
            # Write in place. If we freed the reserved room, another writer could take it.
            with self._reserve.open("r+b") as reserve:
                reserve.truncate(reserve.write(content))
                if stored.manifest.spec.get("queued"):
                    os.fsync(reserve.fileno())
            self._reserve.replace(self._file)
            return
        # Flush a submitted job to disk. After a power cut, it could otherwise be lost or run twice.
        write_atomically(str(self._file), content, bool(stored.manifest.spec.get("queued")))
        if not stored.outcome and stored.state != "queued":
            with contextlib.suppress(OSError):
                write_atomically(str(self._reserve), bytes(len(content) + RESERVE_BYTES))


def standing(job_id: str) -> Standing:
    """Say what this machine knows of whether a job has ended."""
    record = Record(job_id)
    try:
        stored = record.load()
    except InputError:
        return "unsure" if record.folder.exists() else "unknown"
    if stored.outcome or record.verdict():
        return "ended"
    return "going" if stored.state == "queued" or record.is_attended() else "unsure"


def unlock(lock: int | None) -> None:
    """Unlock, then close. Closing alone would not release the lock if the program has forked."""
    if lock is not None:
        fcntl.flock(lock, fcntl.LOCK_UN)
        os.close(lock)
