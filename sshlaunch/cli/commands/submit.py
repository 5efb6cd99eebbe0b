"""`sshlaunch submit` and `sshlaunch rerun`."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NoReturn

from sshlaunch.cli.render.screen import leave, until_signal
from sshlaunch.cli.unsent_input import note_unsent_input
from sshlaunch.jobs import queue_link
from sshlaunch.jobs.catalogue import Catalogue
from sshlaunch.jobs.placed import continued, find_placed
from sshlaunch.jobs.record import Record, new_job_id
from sshlaunch.jobs.submission import enqueue
from sshlaunch.notice import Notice, count
from sshlaunch.output.terminal import Outlet, for_terminal
from sshlaunch.plan.manifest import Manifest
from sshlaunch.queue.holds import find_outputs, hold_folders
from sshlaunch.queue.precheck import precheck
from sshlaunch.spec import again
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.injob import on_hosts_of
from sshlaunch.spec.model import Continued, JobSpec
from sshlaunch.spec.options import sweep
from sshlaunch.spec.options.sweep import Variant
from sshlaunch.wire.errors import InputError


def submit(options: Mapping[str, object]) -> NoReturn:
    spec = build_spec(options, lambda job: find_placed(job, may_be_queued=True))
    variants = [one._replace(continues=spec.continues) for one in sweep.variants(spec)]
    _queue(note_unsent_input(spec), variants)


def rerun(wanted: str, options: Mapping[str, object]) -> NoReturn:
    catalogue = Catalogue.of_this_machine()
    members = catalogue.sweep(wanted)
    jobs = [catalogue.manifest(job) for job in members or [wanted]]
    waiting = [one for one in jobs if catalogue.jobs[one.id].state == "queued"]
    described = queue_link.describe() if waiting else None
    if described and jobs[0].batch in described["lacking"]:
        _supply(waiting, options)
    name = str(options["name"]).strip() if "name" in options else None
    if jobs[0].sweep:  # the name may have placeholders, and is checked when they are filled
        options = {key: value for key, value in options.items() if key != "name"}
    restored = again.for_rerun(jobs[0].spec, options)
    if restored.lacking:
        text = f"job {wanted} needs {', '.join(restored.lacking)}, and values are not stored"
        raise InputError(text, queue_link.how_to_supply(wanted, restored.lacking))
    spec = restored.spec
    _tell(spec, queue_link.about_values([restored]))
    if restored.dropped:
        text = f"the job had {', '.join(restored.dropped)}, which this shell has not set"
        _tell(spec, [Notice("warning", text, "to keep a variable, add -x NAME=VALUE")])
    if spec.awaits_place and not catalogue.is_unstarted(spec.in_job or ""):
        spec = on_hosts_of(spec, find_placed(spec.in_job or ""))
    if "after" not in options and (gone := [job for job in spec.after if not catalogue.knows(job)]):
        _tell(spec, [Notice("info", f"not waiting for {', '.join(gone)}, which has been removed")])
        spec = replace(spec, after=tuple(job for job in spec.after if job not in gone))
    variants = [_variant(one, name, spec) for one in jobs]
    if spec.queued and spec.queued.values:
        command = replace(spec.command, argv=spec.queued.command)
        spec = replace(spec, command=command, name=name or spec.queued.name)
    for job in jobs:  # whoever reruns a job knows how it ended
        if catalogue.jobs[job.id].outcome:
            Record(job.id).note_collected()
    _queue(spec, variants)


def _variant(manifest: Manifest, name: str | None, again: JobSpec) -> Variant:
    """`again` is the spec of the rerun."""
    spec, earlier = manifest.read_spec(), continued(manifest)
    values = spec.queued.values if spec.queued else ()
    # With --sync where there was none, or another --workdir, the job does not run where it ran.
    is_same_place = again.sync == spec.sync and (spec.sync or again.workdir == spec.workdir)
    is_continued = earlier.logins and is_same_place and not again.fresh
    continues = again.continues if spec.in_job else earlier if is_continued else None
    return Variant(
        spec.command, sweep.fill_name(name, dict(values)) or spec.name, values, continues
    )


def _supply(jobs: list[Manifest], options: Mapping[str, object]) -> NoReturn:
    """Give the missing values of variables to jobs that are still queued."""
    batch = jobs[0].batch
    if options.keys() - {"env", "env_file", "quiet", "allow"}:
        raise InputError(
            f"{batch} is still queued, so it can be given only its variables",
            "to change other options, `sshlaunch stop` it first",
        )
    restored = again.restore(jobs[0].spec, again.read_supplied(options).explicit)
    if restored.lacking:
        text = f"{batch} also needs {', '.join(restored.lacking)}"
        raise InputError(text, "give all its variables at once, each as -x NAME=VALUE")
    with queue_link.our_turn():
        notices = queue_link.scan({batch: queue_link.as_orders(restored)})
    notices += queue_link.about_values([restored])
    notices.append(Notice("info", f"{batch} was still queued, and now has its variables"))
    _tell(replace(restored.spec, quiet="quiet" in options), notices)
    _print_ids([one.id for one in jobs])


def _queue(spec: JobSpec, variants: Sequence[Variant]) -> NoReturn:
    if spec.stdin is not None or spec.forward:
        raise InputError(
            "a submitted job has no terminal, so it cannot have --stdin or --forward",
            "let it read a file; for a port, use `sshlaunch attach JOB --forward PORT` later",
        )
    spec = _with_earlier_jobs(spec)
    variants = _with_outputs_found(spec, variants)
    spec = replace(spec, continues=variants[0].continues)
    first = replace(spec, command=variants[0].command, name=variants[0].name)
    if spec.dry_run:
        _dry_run(first, variants)

    def say(notice: Notice) -> None:
        _tell(spec, [notice] if notice.level == "warning" else [])

    environment = asyncio.run(until_signal(precheck(first, say)))
    if isinstance(environment, int):
        leave(128 + environment)
    spec = replace(spec, environment=environment)
    batch, jobs, notices, spec = enqueue(spec, variants)
    pairs = list(zip(jobs, variants, strict=True))
    earlier = {job: one.continues for job, one in pairs if one.continues}
    names = {job: one.name or job for job, one in pairs}
    asyncio.run(hold_folders(spec, batch, earlier, names))
    if not (spec.sync or spec.in_job):
        text = "the job runs the files as they are at its start, so later edits will be picked up"
        notices.append(Notice("info", f"{text}; --sync keeps them as they are now"))
    _tell(spec, notices)
    if batch not in jobs:  # also with --quiet, since nothing else shows this id
        Outlet(2).tell(Notice("info", f"sweep {batch}: {count(len(jobs), 'job')}"))
    text = f"queued; see `sshlaunch ps`, or `sshlaunch wait {batch}`. Note that {queue_link.LIMIT}"
    _tell(spec, [Notice("info", text)])
    _print_ids(jobs)


def _with_outputs_found(spec: JobSpec, variants: Sequence[Variant]) -> Sequence[Variant]:
    earlier = list(dict.fromkeys(one.continues for one in variants if one.continues))
    if spec.awaits_place or not earlier:
        return variants
    found = asyncio.run(until_signal(find_outputs(spec, earlier)))
    if isinstance(found, int):
        leave(128 + found)
    settled: dict[Continued | None, Continued] = dict(zip(earlier, found, strict=True))
    return [one._replace(continues=settled.get(one.continues)) for one in variants]


def _with_earlier_jobs(spec: JobSpec) -> JobSpec:
    """--after is stored as ids, since a name may come to mean another job."""
    if spec.after:
        catalogue, after = Catalogue.of_this_machine(), dict[str, list[str]]()
        for wanted in spec.after:
            chosen = [catalogue.manifest(job) for job in catalogue.select([wanted])]
            sweep_id, ids = chosen[0].batch, [one.id for one in chosen]
            is_whole_sweep = ids == catalogue.sweep(sweep_id)
            after |= {sweep_id: ids} if is_whole_sweep else {job: [job] for job in ids}
        spec = replace(spec, after=tuple(after))
        earlier = [job for jobs in after.values() for job in jobs]
        for job in earlier:
            if (outcome := catalogue.jobs[job].outcome) and outcome.state != "succeeded":
                text = f"--after: job {job} did not succeed, so this one will never start"
                _tell(spec, [Notice("warning", text, "name another job with --after")])
                break
        if not spec.awaits_place or spec.in_job in earlier:
            return spec
    if spec.awaits_place:
        raise InputError(
            f"--in: job {spec.in_job} has not started, so it has no hosts and no folder yet",
            f"add --after {spec.in_job}, to run there once it has succeeded",
        )
    return spec


def _dry_run(spec: JobSpec, variants: Sequence[Variant]) -> NoReturn:
    from sshlaunch.coordinator.prepare.steps import dry_run
    from sshlaunch.coordinator.prepare.waiting import Waiting
    from sshlaunch.queue.precheck import as_checked

    plan = dry_run(as_checked(spec), new_job_id(), lambda one: _tell(spec, [one]), Waiting("check"))
    lines = [asyncio.run(plan)]
    if variants[0].values:
        lines.append(f"That is the first of {count(len(variants), 'job')}:")
        lines += ["  " + shlex.join(map("=".join, one.values)) for one in variants]
    Outlet(1).write([for_terminal("\n".join(lines) + "\n")])
    leave(0)


def _tell(spec: JobSpec, notices: Sequence[Notice]) -> None:
    for notice in notices:
        if not (spec.quiet and notice.level == "info"):
            Outlet(2).tell(notice)


def _print_ids(jobs: Sequence[str]) -> NoReturn:
    Outlet(1).write(["".join(f"{job}\n" for job in jobs).encode()])
    leave(0)
