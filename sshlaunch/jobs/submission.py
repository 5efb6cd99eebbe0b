"""Puts jobs into the queue, and takes them out before they start."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import NamedTuple, TypeVar

from sshlaunch.diagnose.model import Outcome
from sshlaunch.files.disk import flush_to_disk
from sshlaunch.jobs import queue_link
from sshlaunch.jobs.pending import Queue
from sshlaunch.jobs.record import Record, Stored, cannot_store, new_job_id, unlock
from sshlaunch.notice import Notice
from sshlaunch.paths import record_path
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.codec import spec_to_json
from sshlaunch.spec.kept import keep
from sshlaunch.spec.model import Environment, JobSpec, Queued
from sshlaunch.spec.options.sweep import Variant
from sshlaunch.wire.errors import InputError, LaunchError

T = TypeVar("T")
WRITERS = 16  # a disk can do many flushes at once in about the time of one


class Part(NamedTuple):
    """Jobs that have the same options and hosts. The spec still has its placeholders."""

    spec: JobSpec
    variants: Sequence[Variant]
    jobs: Sequence[str] = ()  # once they are queued


def enqueue(parts: Sequence[Part]) -> tuple[list[Part], list[Notice]]:
    """Queue all the jobs, or none. Several parts count as one sweep."""
    ids = iter(_new_ids(1 + sum(len(one.variants) + 1 for one in parts)))
    group = next(ids) if parts[1:] else None
    try:
        with queue_link.queue_for_new_jobs() as queue, contextlib.ExitStack() as undo:
            parts = [_with_ids(one, ids, queue, group) for one in parts]
            jobs = [job for one in parts for job in one.jobs]
            undo.callback(queue_link.discard, queue, jobs)
            queue.add("unsaved", jobs)
            queue.add("jobs", jobs)  # list first: a record with no entry counts as stopped
            if ending := [job for one in parts if one.spec.on_end for job in one.jobs]:
                queue.add("on-end", ending)
            notices = [notice for one in parts for notice in _store(one)]
            flush_to_disk(record_path())
            queue.clear("unsaved")
            orders = {
                p.spec.queued.batch: queue_link.as_orders(p.spec) for p in parts if p.spec.queued
            }
            notices += queue_link.scan(queue, orders)
            undo.pop_all()
    except OSError as error:
        raise cannot_store(error) from None
    except LaunchError as error:
        error.message = f"nothing was queued: {error.message}"
        raise
    return parts, list(dict.fromkeys(notices))


def _with_ids(part: Part, ids: Iterator[str], queue: Queue, group: str | None) -> Part:
    spec, jobs = part.spec, [next(ids) for _ in part.variants]
    batch = next(ids) if part.variants[0].values else jobs[0]
    queued = Queued(batch, queue.name, (), spec.command.argv, spec.name, time.time(), group=group)
    return Part(
        replace(spec, detach=True, wait=False, sweep=(), queued=queued), part.variants, jobs
    )


def _store(part: Part) -> list[Notice]:
    shared, kept, now = spec_to_json(part.spec, values=False), keep(part.spec), time.time()

    def save(position: int) -> None:
        command, name, values, continues, repeats = part.variants[position]
        own = {
            "command": asdict(command),
            "name": name,
            "continues": continues and asdict(continues),
            "queued": {**shared["queued"], "values": values, "repeats": repeats},
        }
        created = now + position * 1e-6
        manifest = Manifest(part.jobs[position], created, {**shared, **own}, variables=kept)
        Record(manifest.id).save(Stored(manifest, "queued"))

    notices = _freeze_code(part.spec) if part.spec.sync else []
    _in_threads(save, range(len(part.jobs)))
    return notices


def give_values(jobs: Sequence[str], spec: JobSpec, supplied: Environment) -> None:
    """Give the variables of `spec` to these waiting jobs of one submission."""
    assert spec.queued
    queue = Queue(spec.queued.machine)
    with queue_link.our_turn(queue):
        if queue.has_daemon():  # one that cannot be asked must not find its records changed
            queue_link.scan(queue, {})
        for record in map(Record, jobs if supplied.explicit else ()):
            with _while_waiting(record) as stored:
                if stored:
                    stored.manifest.note_supplied(supplied)
                    record.save(stored)
        queue_link.scan(queue, {spec.queued.batch: queue_link.as_orders(spec)})


def withdraw(job_ids: Sequence[str], outcome: Outcome) -> tuple[set[str], list[Notice]]:
    """End the jobs that are still waiting. Return their ids, and notices for the user."""
    ended = _in_threads(lambda job: end_unstarted(Record(job), outcome), job_ids)
    queue_link.note_stops()
    withdrawn = {job for job, is_ended in zip(job_ids, ended, strict=True) if is_ended}
    return withdrawn, queue_link.resume()


def end_unstarted(record: Record, outcome: Outcome) -> bool:
    """End a queued job, or return False if it has had its turn. The daemon runs its --on-end."""
    with contextlib.suppress(InputError), _while_waiting(record) as stored:
        if stored:
            with contextlib.suppress(OSError):  # on a full disk, the missing entry is enough
                record.save(Stored(stored.manifest, outcome.state, outcome, time.time()))
            Queue(stored.manifest.spec["queued"]["machine"]).remove("jobs", record.id)
            return True
    return False


@contextlib.contextmanager
def _while_waiting(record: Record) -> Iterator[Stored | None]:
    """Lock the record of a job that waits. Yield None if the job has had its turn."""
    deadline, lock = time.monotonic() + 0.2, None  # another command may be testing the lock
    with contextlib.suppress(OSError):  # if there is no room for the lock's file, nobody has it
        while (lock := record.try_lock()) is None and time.monotonic() < deadline:
            time.sleep(0.02)
    try:
        stored = record.load() if lock is not None or not record.is_attended() else None
        yield stored if stored and stored.state == "queued" and not stored.manifest.plan else None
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


def _freeze_code(spec: JobSpec) -> list[Notice]:
    from sshlaunch.coordinator.prepare.snapshot import snapshot_folder
    from sshlaunch.coordinator.prepare.sync import scan_remarks, take_snapshot

    assert spec.queued
    snapshot = take_snapshot(spec)
    snapshot.keep_for(spec.queued)
    _in_threads(flush_to_disk, [str(path) for path in snapshot_folder(spec.queued).rglob("*")])
    return scan_remarks(snapshot.tree)


def _in_threads(work: Callable[[T], object], items: Sequence[T]) -> list[object]:
    with ThreadPoolExecutor(WRITERS) as pool:
        return list(pool.map(work, items))
