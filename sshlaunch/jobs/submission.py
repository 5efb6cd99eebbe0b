"""Puts jobs into the queue, and takes them out before they start."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import NamedTuple, TypeVar

from sshlaunch.diagnose.model import Outcome
from sshlaunch.files.disk import flush_to_disk
from sshlaunch.jobs import pending, queue_link
from sshlaunch.jobs.record import Record, Stored, cannot_store, new_job_id, unlock
from sshlaunch.notice import Notice
from sshlaunch.paths import machine_name, record_path
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.again import Restored
from sshlaunch.spec.codec import spec_to_json
from sshlaunch.spec.model import JobSpec, Queued
from sshlaunch.spec.options.sweep import Variant
from sshlaunch.wire.errors import InputError, LaunchError

T = TypeVar("T")
WRITERS = 16  # a disk can do many flushes at once in about the time of one


class Submitted(NamedTuple):
    batch: str  # the sweep's id, or that of the only job
    jobs: list[str]
    notices: list[Notice]
    spec: JobSpec


def enqueue(spec: JobSpec, variants: Sequence[Variant]) -> Submitted:
    """Queue all the jobs, or none. The command and name in `spec` still have their placeholders."""
    jobs = _new_ids(len(variants) + 1)
    batch = jobs.pop() if variants[0].values else jobs[0]
    del jobs[len(variants) :]
    queued = Queued(batch, machine_name(), (), spec.command.argv, spec.name, time.time())
    spec = replace(spec, detach=True, wait=False, sweep=(), queued=queued)
    shared, now = spec_to_json(spec, values=False), time.time()

    def save(position: int) -> None:
        command, name, values, continues = variants[position]
        own = {
            "command": asdict(command),
            "name": name,
            "continues": continues and asdict(continues),
        }
        own["queued"] = {**shared["queued"], "values": values}
        manifest = Manifest(jobs[position], now + position * 1e-6, {**shared, **own})
        Record(manifest.id).save(Stored(manifest, "queued"))

    try:
        with queue_link.our_turn(), contextlib.ExitStack() as undo:
            undo.callback(queue_link.discard, jobs)
            pending.add("unsaved", jobs)
            pending.add("jobs", jobs)  # list first: a record with no entry would wait forever
            if spec.on_end:
                pending.add("on-end", jobs)
            notices = _freeze_code(spec, batch) if spec.sync else []
            _in_threads(save, range(len(jobs)))
            flush_to_disk(record_path())
            pending.clear("unsaved")
            notices += queue_link.scan({batch: queue_link.as_orders(Restored(spec, [], [], []))})
            undo.pop_all()
    except OSError as error:
        raise cannot_store(error) from None
    except LaunchError as error:
        error.message = f"nothing was queued: {error.message}"
        raise
    return Submitted(batch, jobs, notices, spec)


def withdraw(job_ids: Sequence[str], outcome: Outcome) -> tuple[set[str], list[Notice]]:
    """End the jobs that are still waiting. Return their ids, and notices for the user."""
    with queue_link.our_turn():
        ended = _in_threads(lambda job: end_unstarted(Record(job), outcome), job_ids)
        with contextlib.suppress(LaunchError):  # the jobs have ended, whatever the daemon does
            if pending.has_daemon():
                queue_link.scan({})
    withdrawn = {job for job, is_ended in zip(job_ids, ended, strict=True) if is_ended}
    return withdrawn, queue_link.resume()


def end_unstarted(record: Record, outcome: Outcome) -> bool:
    """End a queued job, or return False if it has had its turn. The daemon runs its --on-end."""
    deadline = time.monotonic() + 0.2  # another command may be testing the lock
    while (lock := record.try_lock()) is None:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    try:
        stored = record.load()
        if stored.state != "queued" or stored.manifest.plan:
            return False
        record.save(Stored(stored.manifest, outcome.state, outcome, time.time()))
        pending.remove("jobs", record.id, stored.manifest.spec["queued"]["machine"])
        return True
    except InputError:
        return False
    finally:
        unlock(lock)


def _new_ids(number: int) -> list[str]:
    """Return unused ids. An id has about 30 bits, so two large sweeps would often collide."""
    taken, ids = set(), dict[str, None]()
    with contextlib.suppress(OSError):
        taken = set(os.listdir(record_path()))
    while len(ids) < number:
        if (job_id := new_job_id()) not in taken:
            ids[job_id] = None
    return list(ids)


def _freeze_code(spec: JobSpec, batch: str) -> list[Notice]:
    from sshlaunch.coordinator.prepare.snapshot import snapshot_folder
    from sshlaunch.coordinator.prepare.sync import scan_remarks, take_snapshot

    snapshot = take_snapshot(spec)
    snapshot.keep_for(batch)
    _in_threads(flush_to_disk, [str(path) for path in snapshot_folder(batch).rglob("*")])
    return scan_remarks(snapshot.tree)


def _in_threads(work: Callable[[T], object], items: Sequence[T]) -> list[object]:
    with ThreadPoolExecutor(WRITERS) as pool:
        return list(pool.map(work, items))
