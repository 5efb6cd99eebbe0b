"""`sshlaunch rerun`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NoReturn

from sshlaunch.cli.commands.submit import print_ids, queue_jobs
from sshlaunch.cli.render.screen import leave, teller
from sshlaunch.coordinator.prepare.version import allow_any_version
from sshlaunch.jobs import queue_link
from sshlaunch.jobs.catalogue import Catalogue
from sshlaunch.jobs.placed import continued, place_of
from sshlaunch.jobs.record import Record
from sshlaunch.jobs.submission import Part, give_values
from sshlaunch.notice import Notice, Say
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec import again
from sshlaunch.spec.injob import on_hosts_of
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.options import sweep
from sshlaunch.spec.options.command import with_arguments
from sshlaunch.spec.options.sweep import Variant
from sshlaunch.wire.errors import InputError

_FOR_WAITING_JOBS = {"env", "env_file", "quiet", "allow"}


def rerun(wanted: Sequence[str], given: Mapping[str, Any]) -> NoReturn:
    options = {key: value for key, value in given.items() if key not in ("failed", "command")}
    added, say = given["command"], teller(bool(given.get("quiet")))
    if not wanted:
        raise InputError("no job was named", "`sshlaunch ps --all` lists the jobs")
    if added and not added[0].startswith("-"):
        raise InputError(
            f"words after -- are added to the command, so {added[0]} cannot be the first",
            "start them with an option, or use `sshlaunch submit --in JOB COMMAND`",
        )
    catalogue = Catalogue.of_this_machine()
    jobs = [catalogue.manifest(job) for job in catalogue.select(wanted)]
    if given.get("failed"):
        known = catalogue.with_removed()
        latest = (known.jobs[job] for job in known.latest_reruns(one.id for one in jobs))
        jobs = [one.manifest for one in latest if one.outcome and one.state != "succeeded"]
        jobs = [one for one in jobs if one.id in catalogue.jobs]
        if not jobs:
            say(Notice("info", "none of those jobs has failed"))
    is_waiting = any(catalogue.jobs[one.id].state == "queued" for one in jobs)
    troubles = queue_link.describe()[1] if is_waiting else []
    lacking = {one["batch"] for one in troubles if one["kind"] == "variables"}
    gives = options.keys() & {"env", "env_file"} or "other-code" in options.get("allow", ())
    only_gives = gives and not added and options.keys() <= _FOR_WAITING_JOBS
    for number, members in enumerate(_grouped(jobs, lambda job: job.batch)):
        catalogue = Catalogue.of_this_machine() if number else catalogue  # --after follows these
        waiting = [one for one in members if catalogue.jobs[one.id].state == "queued"]
        if waiting and (only_gives or waiting[0].batch in lacking):
            _refuse_a_part(waiting, catalogue)
            _let_go_on(waiting, {**options, **({"command": added} if added else {})}, say)
            continue
        alike = _grouped(members, lambda job: job.submission)
        queue_jobs([_Rerun(catalogue, one, options, say).part(added) for one in alike])
        for job in members:  # whoever reruns a job knows how it ended
            if catalogue.jobs[job.id].outcome and not options.get("dry_run"):
                Record(job.id).note_collected()
    leave(0)


def _grouped(jobs: Sequence[Manifest], key: Callable[[Manifest], str]) -> list[list[Manifest]]:
    groups: dict[str, list[Manifest]] = {}
    for job in sorted(jobs, key=lambda job: job.created):
        groups.setdefault(key(job), []).append(job)
    return list(groups.values())


def _refuse_a_part(waiting: list[Manifest], catalogue: Catalogue) -> None:
    named, submissions = {one.id for one in waiting}, {one.submission for one in waiting}
    for job in (one.manifest for one in catalogue.jobs.values() if one.state == "queued"):
        if job.submission in submissions and job.id not in named:
            raise InputError(
                f"the waiting jobs of sweep {job.batch} have their variables and code in common",
                f"name the whole sweep: sshlaunch rerun {job.batch} ...",
            )


def _let_go_on(jobs: list[Manifest], options: Mapping[str, Any], say: Say) -> None:
    """Give jobs that are still queued their variables, or let them run the changed code."""
    batch = jobs[0].batch
    if options.keys() - _FOR_WAITING_JOBS:
        raise InputError(
            f"{batch} is still queued, so it takes only its variables and --allow other-code",
            "to change other options, `sshlaunch stop` it first",
        )
    supplied = again.read_supplied(options)
    for alike in _grouped(jobs, lambda job: job.submission):
        first = alike[0]
        spec = again.restore(first.spec, first.variables, supplied).spec
        if "other-code" in options.get("allow", ()):
            allow_any_version(spec)
        give_values([one.id for one in alike], spec, supplied)
    troubles = [one for one in queue_link.describe()[1] if one["kind"] == "variables"]
    for lack in queue_link.as_warnings(troubles, [batch]):
        raise InputError(lack.text, lack.hint)
    say(Notice("info", f"{batch} was still queued, and goes on with what you have given"))
    print_ids([one.id for one in jobs])


class _Rerun:
    """Of jobs that were submitted with the same options."""

    def __init__(
        self, catalogue: Catalogue, jobs: list[Manifest], options: Mapping[str, object], say: Say
    ) -> None:
        self._catalogue, self._jobs, self._options, self._say = catalogue, jobs, options, say

    def part(self, added: Sequence[str]) -> Part:
        first, options = self._jobs[0], self._options
        name = str(options["name"]).strip() if "name" in options else None
        if first.sweep:  # the name may have placeholders, and is checked when they are filled
            options = {key: value for key, value in options.items() if key != "name"}
        restored = again.for_rerun(first.spec, first.variables, options)
        spec = restored.spec if "after" in options else self._following(restored.spec)
        for notice in queue_link.about_unchecked([restored]):
            self._say(notice)
        if names := ", ".join(again.passed_over(spec)):
            text = f"the job keeps its own variables. For this shell's {names}, add -x NAME"
            self._say(Notice("info", text))
        if spec.awaits_place and not self._catalogue.is_unstarted(spec.in_job or ""):
            spec = on_hosts_of(spec, self._place_of(spec.in_job or ""))
        variants = [_variant(one, name, spec, added) for one in self._jobs]
        if spec.queued and spec.queued.values:
            command = replace(spec.command, argv=spec.queued.command)
            spec = replace(spec, command=command, name=name or spec.queued.name)
        return Part(replace(spec, command=with_arguments(spec.command, added)), variants)

    def _following(self, spec: JobSpec) -> JobSpec:
        """Let the job wait for the latest reruns of its --after jobs, and run --in that."""
        catalogue = self._catalogue
        if gone := [job for job in spec.after if not catalogue.knows(job)]:
            self._say(Notice("info", f"not waiting for {', '.join(gone)}, which has been removed"))
        earlier = catalogue.select([job for job in spec.after if job not in gone])
        latest = catalogue.latest_reruns(earlier)
        if latest == earlier:
            return replace(spec, after=tuple(job for job in spec.after if job not in gone))
        spec = replace(spec, after=tuple(latest))
        if spec.in_job not in set(earlier) - set(latest):
            return spec
        assert spec.in_job
        hosts = spec.hosts
        if not spec.awaits_place:  # each host's folder must start from that of the new job
            tops = {one.login: one.workdir or "" for one in self._place_of(spec.in_job).hosts}
            hosts = tuple(
                replace(one, workdir=os.path.relpath(one.workdir, tops[one.login]))
                if one.workdir and one.workdir.startswith(tops[one.login])
                else one
                for one in hosts
            )
        (new,) = catalogue.latest_reruns([spec.in_job])
        continues = self._place_of(new).continues
        return replace(spec, hosts=hosts, in_job=new, awaits_place=True, continues=continues)

    def _place_of(self, job: str) -> JobSpec:
        return place_of(self._catalogue, self._catalogue.manifest(job), may_be_queued=True)


def _variant(manifest: Manifest, name: str | None, again: JobSpec, added: Sequence[str]) -> Variant:
    """`again` is the spec of the rerun."""
    spec, earlier = manifest.read_spec(), continued(manifest)
    values = spec.queued.values if spec.queued else ()
    # With --sync where there was none, or another --workdir, the job does not run where it ran.
    is_same_place = again.sync == spec.sync and (spec.sync or again.workdir == spec.workdir)
    is_continued = earlier.logins and is_same_place and not again.fresh
    continues = again.continues if spec.in_job else earlier if is_continued else None
    command = with_arguments(spec.command, sweep.fill_words(added, dict(values)))
    name = sweep.fill_name(name, dict(values)) or spec.name
    return Variant(command, name, values, continues, manifest.id)
