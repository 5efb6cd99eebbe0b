"""From the options of a `submit` to jobs in the queue."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from sshlaunch.jobs.catalogue import Catalogue
from sshlaunch.jobs.placed import find_placed, place_of
from sshlaunch.jobs.submission import Part, enqueue
from sshlaunch.notice import Notice, Say
from sshlaunch.queue.holds import find_outputs, hold_folders
from sshlaunch.queue.precheck import precheck
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.model import Continued, JobSpec
from sshlaunch.spec.options import sweep
from sshlaunch.spec.options.environment import forward_too
from sshlaunch.spec.options.jobfile import gather_options
from sshlaunch.wire.errors import InputError


def parts_of(options: Mapping[str, object]) -> list[Part]:
    """With --in and a sweep or a pattern, there is one part for each of those jobs."""
    given = gather_options(options).get("in")
    wanted = given.text() if given else ""
    catalogue = Catalogue.of_this_machine() if wanted else Catalogue()
    if not catalogue.is_several(wanted):
        return [as_part(build_spec(options, lambda job: find_placed(job, may_be_queued=True)))]

    def part_in(job: str, label: str) -> Part:
        manifest = catalogue.manifest(job)
        values = manifest.spec["queued"]["values"] if manifest.sweep else ()
        placed = place_of(catalogue, manifest, may_be_queued=True)
        spec = build_spec(options, lambda _: placed, values=values)
        name = spec.name if not spec.name or "{" in spec.name else f"{spec.name}-{label}"[:64]
        after = tuple(job if one == wanted else one for one in spec.after)
        return as_part(replace(spec, name=name, after=after, warnings=()))

    return [
        part_in(*one)
        for one in catalogue.labels(catalogue.mended(catalogue.select([wanted]))).items()
    ]


def as_part(spec: JobSpec) -> Part:
    return Part(spec, [one._replace(continues=spec.continues) for one in sweep.variants(spec)])


async def submit(parts: Sequence[Part], say: Say) -> tuple[list[Part], list[Notice]]:
    """Refuse the jobs if one is sure to fail. Else queue them, and return them with their ids."""
    checked: dict[object, JobSpec] = {}
    ready = []
    for part in await settle(parts):
        first = first_job(part)
        key = tuple(host.login for host in first.hosts), first.awaits_place, first.deps_name
        if key not in checked:
            checked[key] = await precheck(first, say)
        found = checked[key]
        mentioned = found.environment.forwarded.keys() & first.environment.unsent.keys()
        spec = replace(part.spec, deps_name=found.deps_name, import_paths=found.import_paths)
        ready.append(part._replace(spec=forward_too(spec, mentioned)))
    queued, notices = enqueue(ready)
    for spec, variants, jobs in queued:
        pairs = list(zip(jobs, variants, strict=True))
        earlier = {job: one.continues for job, one in pairs if one.continues}
        await hold_folders(spec, earlier, {job: one.name or job for job, one in pairs})
    return queued, notices


async def settle(parts: Sequence[Part]) -> list[Part]:
    """Find the jobs that these wait for, and the outputs that they need."""
    if any(one.spec.stdin is not None or one.spec.forward for one in parts):
        raise InputError(
            "a submitted job has no terminal, so it cannot have --stdin or --forward",
            "let it read a file; for a port, use `sshlaunch attach JOB --forward PORT` later",
        )
    needs_others = any(one.spec.after for one in parts)
    catalogue = Catalogue.of_this_machine() if needs_others else Catalogue()
    specs = [_with_earlier_jobs(one.spec, catalogue) for one in parts]
    return [
        await _with_outputs(one._replace(spec=spec)) for one, spec in zip(parts, specs, strict=True)
    ]


def first_job(part: Part) -> JobSpec:
    return replace(part.spec, command=part.variants[0].command, name=part.variants[0].name)


async def _with_outputs(part: Part) -> Part:
    spec, variants = part.spec, part.variants
    earlier = list(dict.fromkeys(one.continues for one in variants if one.continues))
    if earlier and not spec.awaits_place:
        found = await find_outputs(spec, earlier)
        settled: dict[Continued | None, Continued] = dict(zip(earlier, found, strict=True))
        variants = [one._replace(continues=settled.get(one.continues)) for one in variants]
    return Part(replace(spec, continues=variants[0].continues), variants)


def _with_earlier_jobs(spec: JobSpec, catalogue: Catalogue) -> JobSpec:
    """--after is stored as ids, since a name may come to mean another job."""
    after: dict[str, list[str]] = {}
    for wanted in spec.after:
        chosen = [catalogue.manifest(job) for job in catalogue.mended(catalogue.select([wanted]))]
        sweep_id, ids = chosen[0].batch, [one.id for one in chosen]
        is_whole_sweep = ids == catalogue.sweep(sweep_id)
        after |= {sweep_id: ids} if is_whole_sweep else {job: [job] for job in ids}
    earlier = [job for jobs in after.values() for job in jobs]
    known = catalogue.with_removed()
    for job in known.mended(known.select(spec.after)):
        if (outcome := known.jobs[job].outcome) and outcome.state != "succeeded":
            raise InputError(
                f"--after: job {job} did not succeed, so this one would never start",
                f"`sshlaunch rerun {job}` first, or name another job with --after",
            )
    if spec.awaits_place and spec.in_job not in earlier:
        raise InputError(
            f"--in: job {spec.in_job} has not started, so it has no hosts and no folder yet",
            f"add --after {spec.in_job}, to run there once it has succeeded",
        )
    return replace(spec, after=tuple(after))
