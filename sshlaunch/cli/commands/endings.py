"""`wait`, `stop` and `rm`, which take several jobs."""

from __future__ import annotations

import asyncio
import contextlib
import signal
import time
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any, NoReturn

from sshlaunch.cli.commands.listing import print_sweep
from sshlaunch.cli.render.screen import leave
from sshlaunch.coordinator.lifecycle.decide import STOPPED
from sshlaunch.diagnose.verdict import stopped_by_user
from sshlaunch.jobs import queue_link
from sshlaunch.jobs.catalogue import Catalogue, read_catalogue
from sshlaunch.jobs.handle import Handle
from sshlaunch.jobs.record import Damaged, Record
from sshlaunch.jobs.submission import withdraw
from sshlaunch.notice import Notice, count
from sshlaunch.output.terminal import Outlet
from sshlaunch.spec.given import Given
from sshlaunch.spec.ranges import fold_names
from sshlaunch.tasks import TaskOwner, in_thread
from sshlaunch.wire.errors import InputError, LaunchError, Unreachable

TROUBLE_SECONDS = 3.0


def carry_out(command: Coroutine[Any, Any, int]) -> NoReturn:
    leave(asyncio.run(command))


async def wait(options: Mapping[str, object], wanted: Sequence[str], everything: bool) -> int:
    catalogue, jobs = await _choose(options, wanted, everything, with_failures=True)
    status, sweeps, watching = 0, dict[str, list[str]](), TaskOwner()
    known = [catalogue.jobs[job] for job in jobs if job in catalogue.jobs]
    if batches := {
        one.manifest.batch for one in known if not one.outcome and one.manifest.spec.get("queued")
    }:
        watching.start(_tell_of_troubles(batches))
    for job in jobs:
        sweep = catalogue.jobs[job].manifest.sweep if job in catalogue.jobs and jobs[1:] else None
        if sweep and (ended := catalogue.jobs[job].outcome) and not ended.unreached:
            sweeps.setdefault(sweep, []).append(job)
            status = status or ended.exit_code
            Record(job).note_collected()
            continue
        try:
            handle = await _open(catalogue, job)
            handle.on_warning = Outlet(2).tell
            outcome = await handle.wait()
            await handle.note_collected()
            if sweep:
                catalogue.jobs[job] = await handle.load()
                sweeps.setdefault(sweep, []).append(job)
            _tell(handle.warnings + ([] if sweep else outcome.report), job if jobs[1:] else None)
            status = status or outcome.exit_code
        except LaunchError as error:
            status = status or error.exit_code
            _tell([Notice("error", error.message, error.hint)], job if jobs[1:] else None)
    await watching.close()
    for members in sweeps.values():
        print_sweep([catalogue.jobs[job] for job in members])
    return status


async def _tell_of_troubles(batches: set[str]) -> None:
    told: set[Notice] = set()
    while True:
        await asyncio.sleep(TROUBLE_SECONDS)
        found = queue_link.as_warnings((await in_thread(queue_link.describe))[1], batches)
        _tell([notice for notice in found if notice not in told])
        told.update(found)


async def stop(options: Mapping[str, object], wanted: Sequence[str], everything: bool) -> int:
    """Stop jobs. Queued jobs are stopped first, or they would take the GPUs of the others."""
    try:
        catalogue, jobs = await _choose(options, wanted, everything)
    except LaunchError:
        _tell(await in_thread(queue_link.resume))
        raise
    known = {job: catalogue.jobs[job] for job in jobs if job in catalogue.jobs}
    queued = [job for job, stored in known.items() if stored.state == "queued"]
    withdrawn: set[str] = set()
    if queued:
        withdrawn, notices = await in_thread(lambda: withdraw(queued, stopped_by_user(STOPPED)))
        text = f"took {count(len(withdrawn), 'job')} out of the queue"
        _tell([*notices, *([Notice("info", text)] if withdrawn else [])])
    else:
        _tell(await in_thread(queue_link.resume))
    is_one_of_many = {job for job, one in known.items() if one.manifest.sweep and one.outcome}
    skipped = withdrawn | (is_one_of_many if jobs[1:] else set())
    skipped -= {job for job, one in known.items() if one.outcome and one.outcome.unreached}
    handles = [await _open(catalogue, job) for job in jobs if job not in skipped]
    if jobs and not (handles or withdrawn):
        _tell([Notice("info", "those jobs had already ended")])
    hurrying = TaskOwner()

    def hurry() -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, leave, 128 + signal.SIGINT)
        _tell([Notice("info", "killing the job")])
        for handle in handles:
            hurrying.start(handle.stop(hurry=True), LaunchError)

    async def stop_one(handle: Handle) -> int:
        own = known[handle.id].manifest.name if handle.id in known else None
        is_by_id = own not in wanted and any(map(handle.id.startswith, wanted))
        name = own if own and not is_by_id else handle.id
        try:
            await _stop(handle, name)
        except LaunchError as error:
            _tell([*handle.warnings, Notice("error", error.message, error.hint)], name)
            return error.exit_code
        return 0

    asyncio.get_running_loop().add_signal_handler(signal.SIGINT, hurry)
    statuses = await asyncio.gather(*map(stop_one, handles))
    await hurrying.close()
    return max(statuses, default=0)


async def _stop(handle: Handle, name: str) -> None:
    try:
        ended = (await handle.load()).outcome
    except Damaged as damage:
        ended = None
        if handle.left_nothing:
            gone = Notice("info", f"job {name} is not running")
            _tell([Notice("warning", damage.message), gone])
            return
    if ended and not (ended.unreached or ended.survivors):
        text = f"job {name} had already ended: {ended.state}"
        _tell([*handle.warnings, Notice("info", text)])
        return
    outcome = await handle.stop()
    _tell([*handle.warnings, *outcome.report], name)
    handle.warnings.clear()
    if outcome.unreached:
        hosts = fold_names(outcome.unreached)
        raise Unreachable(f"could not reach {hosts}; the job may still be running there")
    if outcome.survivors:
        raise LaunchError("some processes of the job could not be killed")


async def remove(
    options: Mapping[str, object], wanted: Sequence[str], older_than: str | None, outputs: bool
) -> int:
    from sshlaunch.remote.removal import Removal

    if not wanted and older_than is None:
        raise InputError(
            "no job was named", "name one or more, or give an age, as in --older-than 30d"
        )
    age = None if older_than is None else Given(older_than, "--older-than").duration()
    catalogue = await read_catalogue(options, *wanted)
    jobs = catalogue.select(wanted, with_earlier=True) if wanted else list(catalogue.jobs)
    if age is not None:
        ends = {
            job: one.ended or one.manifest.created
            for job, one in catalogue.jobs.items()
            if one.outcome
        }
        jobs = [job for job in jobs if job in ends and ends[job] <= time.time() - age]
    for job in jobs:  # a job whose coordinator died may have ended without a record of it
        stored = catalogue.jobs.get(job)
        if stored and job in catalogue.recorded and stored.state != "queued" and not stored.outcome:
            with contextlib.suppress(LaunchError):
                catalogue.jobs[job] = await catalogue.handle(job).describe()
    removal = Removal(catalogue, outputs)
    await removal.remove(jobs, is_named=age is None)
    _tell(removal.notices)
    return removal.status


async def _choose(
    options: Mapping[str, object],
    wanted: Sequence[str],
    everything: bool,
    *,
    with_failures: bool = False,
) -> tuple[Catalogue, list[str]]:
    """With `with_failures`, "everything" includes failures that no command has reported yet."""
    if not (wanted or everything):
        raise InputError("no job was named", "name one or more, or give --all")
    catalogue = await read_catalogue(options, *wanted)
    if with_failures and not everything:
        catalogue = await in_thread(catalogue.with_removed)
    jobs = catalogue.select(wanted)
    if everything:
        # Take all jobs of a sweep that is still in progress, including those that have failed.
        batches = {one.manifest.batch for one in catalogue.jobs.values() if not one.outcome}
        for job in catalogue.oldest_first():
            stored = catalogue.jobs[job]
            is_news = with_failures and stored.failed_unwatched and not Record(job).is_collected()
            jobs += [job] if is_news or stored.manifest.batch in batches else []
        if not jobs:
            _tell([Notice("info", "no jobs are running or queued")])
    return catalogue, list(dict.fromkeys(jobs))


async def _open(catalogue: Catalogue, job: str) -> Handle:
    handle = await catalogue.open(job)
    await handle.revisit()
    return handle


def _tell(notices: Sequence[Notice], job: str | None = None) -> None:
    """Print notices. Pass `job` to name it in each."""
    for notice in notices:
        is_named = job and notice.level != "detail"
        Outlet(2).tell(notice._replace(text=f"job {job}: {notice.text}") if is_named else notice)
