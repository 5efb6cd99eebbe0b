"""Which jobs there are, and which one the user means."""

from __future__ import annotations

import asyncio
import contextlib
import math
import os
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path

from sshlaunch.diagnose.model import Outcome
from sshlaunch.diagnose.verdict import summarise
from sshlaunch.hosts.discovery import Discovery, FoundJob, discover, discover_job
from sshlaunch.hosts.node import combine
from sshlaunch.jobs import queue_link
from sshlaunch.jobs.handle import Handle
from sshlaunch.jobs.record import Damaged, Record, Stored
from sshlaunch.notice import Notice, count, fold_by_text, some_of
from sshlaunch.paths import state_path
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.build import build_hosts, build_ssh
from sshlaunch.spec.given import suggest
from sshlaunch.spec.model import Host, SshOptions
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import InputError, LaunchError


@dataclass
class Catalogue:
    jobs: dict[str, Stored] = field(default_factory=dict)
    recorded: set[str] = field(default_factory=set)  # the jobs that have a record here
    unreadable: dict[str, LaunchError] = field(default_factory=dict)
    salvaged: dict[str, Manifest] = field(default_factory=dict)  # unreadable jobs, from journals
    read_only: str | None = None
    discovery: Discovery = field(default_factory=Discovery)
    ssh: SshOptions | None = None

    @classmethod
    def of_this_machine(cls, records: Sequence[Record] = ()) -> Catalogue:
        """All jobs that have a record here, or only those of `records`."""
        self = cls()
        for record in records or Record.all():
            try:
                self.jobs[record.id] = record.load()
                self.recorded.add(record.id)
            except InputError as error:
                self.unreadable[record.id] = error
                if isinstance(error, Damaged) and (manifest := record.salvage()):
                    self.salvaged[record.id] = manifest
        folder = next(
            one for one in (Path(state_path()), *Path(state_path()).parents) if os.path.exists(one)
        )
        if not os.access(folder, os.W_OK):
            self.read_only = f"{folder} is read-only, so new jobs get no record; set XDG_STATE_HOME"
        return self

    async def ask_nodes(self, hosts: Sequence[Host], ssh: SshOptions, *, hurry: bool) -> None:
        """Add the jobs that only the nodes know."""
        from sshlaunch.ssh.dialer import make_dialer

        self.ssh, dialer = ssh, make_dialer(ssh)
        try:
            pythons, patience = [sys.executable], ssh.connect_timeout
            self.discovery = await discover(dialer, hosts, pythons, patience, hurry=hurry)
        finally:
            await dialer.close()
        self.add_found(self.discovery)

    async def refresh(self, chosen: Collection[str]) -> list[Notice]:
        """Bring these jobs up to date, each with the reason why it waits. Returns warnings."""
        warnings = [Notice("warning", text) for text in self.warnings()]

        async def refresh(job_id: str) -> None:
            handle = self.handle(job_id)
            try:
                self.jobs[job_id] = await handle.describe(hurry=bool(self.discovery.failures))
            except LaunchError as error:
                warnings.append(Notice("warning", f"job {job_id}: {error.message}"))
            warnings.extend(handle.warnings)

        unended = [one for one in self.recorded.intersection(chosen) if not self.jobs[one].outcome]
        await asyncio.gather(*(refresh(one) for one in unended if self.jobs[one].state != "queued"))
        queued = [self.jobs[one] for one in chosen if self.jobs[one].state == "queued"]
        if queued:
            reasons, troubles = await in_thread(queue_link.describe)
            queue_link.add_reasons(queued, reasons)
            of_hosts = [one for one in troubles if one["kind"] == "host"]  # others are reasons
            warnings += queue_link.as_warnings(of_hosts, {job.manifest.batch for job in queued})
        return list(dict.fromkeys(warnings))

    def warnings(self) -> list[str]:
        failures = [(name, error.message) for name, error in self.discovery.failures]
        unreadable = [error.message for error in self.unreadable.values()]
        on_nodes = fold_by_text([*failures, *self.discovery.damaged])
        return [*unreadable, *filter(None, [self.read_only]), *on_nodes]

    def knows(self, wanted: str) -> bool:
        names = (job.manifest.name for job in self.jobs.values())
        is_id = any(job_id.startswith(wanted) for job_id in self.jobs)
        return is_id or wanted in names or bool(self.sweep(wanted))

    def is_unstarted(self, job_id: str) -> bool:
        job = self.jobs.get(job_id)
        return bool(job and not job.outcome and (job.state == "queued" or not job.manifest.plan))

    def oldest_first(self) -> list[str]:
        return sorted(self.jobs, key=lambda job_id: self.jobs[job_id].manifest.created)

    def latest(self) -> str:
        if not self.jobs:
            raise InputError("there are no jobs", "; ".join(self.warnings()) or None)
        return self.oldest_first()[-1]

    def sweep(self, wanted: str) -> list[str]:
        """The jobs of the sweep with this whole id, in their order. Empty if there is none."""
        jobs = (job.manifest for job in self.jobs.values() if job.manifest.sweep == wanted)
        return [manifest.id for manifest in sorted(jobs, key=lambda manifest: manifest.created)]

    def with_removed(self) -> Catalogue:
        """Add the jobs of sweeps that their own --on-end has lately removed, with their results."""
        removed = (
            Catalogue.of_this_machine(records) if (records := Record.removed()) else Catalogue()
        )
        jobs = {job: one for job, one in removed.jobs.items() if one.manifest.sweep}
        return replace(self, jobs={**jobs, **self.jobs}, recorded={*jobs, *self.recorded})

    def mended(self, jobs: Iterable[str]) -> list[str]:
        """Put in the place of each job that did not succeed its latest `rerun`."""
        states = {job: self.jobs[job].outcome if job in self.jobs else None for job in jobs}
        failed = [job for job, one in states.items() if one and one.state != "succeeded"]
        later = {job: self.latest_reruns([job])[0] for job in failed}
        return list(dict.fromkeys(later.get(job, job) for job in states))

    def latest_reruns(self, jobs: Iterable[str]) -> list[str]:
        """Put in each job's place its latest `rerun`, if it has one."""
        later: dict[str, str] = {}
        for job in reversed(self.oldest_first()):
            if earlier := (self.jobs[job].manifest.spec.get("queued") or {}).get("repeats"):
                newest = [later.get(job, job), later.get(earlier, job)]
                later[earlier] = max(newest, key=lambda one: self.jobs[one].manifest.created)
        return list(dict.fromkeys(later.get(job, job) for job in jobs))

    def is_several(self, word: str) -> bool:
        """Whether the word is a sweep or a pattern, even one that has only a single job."""
        return bool(set(word) & set("*?[") or self.sweep(word) or self._named(word, False)[1:])

    def names_jobs(self, word: str) -> bool:
        return word in self.jobs or bool(self.sweep(word) or self._named(word, False))

    def labels(self, jobs: Sequence[str]) -> dict[str, str]:
        """Tell these jobs apart: by their names, or else by their ids."""
        names = {job: self.jobs[job].manifest.name if job in self.jobs else None for job in jobs}
        times = Counter(names.values())
        return {job: name if name and times[name] == 1 else job for job, name in names.items()}

    def select(self, wanted: Sequence[str], *, with_earlier: bool = False) -> list[str]:
        """Return the jobs that these ids, sweeps and name patterns select, in the order given.

        Names are reused. So unless `with_earlier` is set, a pattern skips an ended job whose name a
        later launch has taken.
        """
        chosen: list[str] = []
        for word in wanted:
            if word in self.jobs:
                chosen.append(word)
            elif set(word) & set("*?["):
                if not (matches := self._named(word, with_earlier)):
                    raise InputError(f"no job's name matches {word}", "see `sshlaunch ps --all`")
                chosen += matches
            else:
                named = self._named(word, with_earlier=False)
                is_sweep = len({self.jobs[job].manifest.batch for job in named}) == 1
                chosen += self.sweep(word) or (named if is_sweep else [self._identify(word)])
        return list(dict.fromkeys(chosen))

    def handle(self, job_id: str) -> Handle:
        return Handle(Record(job_id), self.ssh, self.jobs.get(job_id))

    def manifest(self, wanted: str) -> Manifest:
        job_id = self._identify(wanted)
        if job_id not in self.jobs:
            raise self.unreadable[job_id]
        return self.jobs[job_id].manifest

    async def open(self, wanted: str) -> Handle:
        """`wanted` is an id, a unique prefix of one, or a name. A job from a node gets a record."""
        job_id = self._identify(wanted)
        damage, is_over = self.unreadable.get(job_id), False
        if damage and not isinstance(damage, Damaged):
            raise damage
        if job_id not in self.jobs and (manifest := self.salvaged.get(job_id)):
            found = await discover_job(manifest.read_spec(), manifest.plan)
            self.add_found(found)
            is_over = job_id not in self.jobs and not found.failures
        if job_id in self.jobs and job_id not in self.recorded:
            manifest = self.jobs[job_id].manifest
            spec = {**manifest.spec, **({"ssh": vars(self.ssh)} if self.ssh else {})}
            if not damage:  # the job's --log-dir is a path on another machine
                spec["log_dir"] = None
            self.jobs[job_id] = stored = Stored(replace(manifest, spec=spec), "running")
            with contextlib.suppress(OSError):  # the handle works without a record, and warns
                await in_thread(lambda: Record(job_id).save(stored))
        handle = self.handle(job_id)
        handle.left_nothing = is_over
        texts = [damage.message] if damage and job_id in self.jobs else []
        texts += fold_by_text(one for one in self.discovery.damaged if f"/{job_id}." in one[1])
        handle.warnings += [Notice("warning", text) for text in texts]
        return handle

    def add_found(self, found: Discovery) -> None:
        for job_id, job in found.jobs.items():
            if isinstance(self.unreadable.get(job_id), Damaged | None):
                self.jobs.setdefault(job_id, _as_stored(job))

    def _named(self, pattern: str, with_earlier: bool) -> list[str]:
        jobs = [self.jobs[job_id] for job_id in self.oldest_first()]
        jobs = [
            job for job in jobs if job.manifest.name and fnmatchcase(job.manifest.name, pattern)
        ]
        holders = [job.manifest for job in jobs if not self._came_second(job.manifest.id)]
        latest = {manifest.name: manifest.batch for manifest in holders}
        running = {(job.manifest.name, job.manifest.batch) for job in jobs if not job.outcome}
        names = {name for name, _ in running}
        current = running | {(name, batch) for name, batch in latest.items() if name not in names}
        return [
            one.id
            for one in (job.manifest for job in jobs)
            if with_earlier or (one.name, one.batch) in current
        ]

    def _came_second(self, job_id: str) -> bool:
        """Whether a launch was refused while a job of its name ran. That job keeps the name."""
        job = self.jobs.get(job_id)
        if not (job and job.ended) or job.manifest.started or job.manifest.spec.get("queued"):
            return False
        return any(
            one.manifest.name == job.manifest.name
            and one.manifest.started
            and one.manifest.created < job.manifest.created
            and job.ended < (one.ended or math.inf)
            for one in self.jobs.values()
        )

    def _identify(self, wanted: str) -> str:
        if wanted in self.jobs:
            return wanted
        if members := self.sweep(wanted):
            hint = f"name one of them; `sshlaunch ps {wanted}` lists them"
            raise InputError(f"{wanted} is a sweep of {count(len(members), 'job')}", hint)
        manifests = {**self.salvaged, **{key: job.manifest for key, job in self.jobs.items()}}
        named = [
            one
            for one in manifests.values()
            if one.name == wanted and not self._came_second(one.id)
        ]
        if named and wanted not in manifests:
            # A name may be reused. It means the running job, or else the latest job.
            running = [
                one.id for one in named if one.id in self.jobs and not self.jobs[one.id].outcome
            ]
            matches = running or [max(named, key=lambda manifest: manifest.created).id]
        else:
            matches = [
                one for one in {*self.jobs, *self.unreadable} if wanted and one.startswith(wanted)
            ]
        if len(matches) > 1:
            raise InputError(f"{wanted} may be any of {some_of(sorted(matches))}", "give its id")
        if matches:
            return matches[0]
        if self.discovery.failures:
            raise combine(self.discovery.failures, f"found no job {wanted}, but could not ask")
        raise self._not_found(wanted)

    def _not_found(self, wanted: str) -> InputError:
        matching = [self.jobs[job].manifest.name or job for job in self._named(wanted, False)]
        if matching:
            text = f"this command takes one job, and no pattern such as {wanted}"
            return InputError(text, f"name one of {some_of(matching)}")
        hint = "see `sshlaunch ps --all`; for a job launched elsewhere, add -H HOSTFILE"
        if self.ssh:
            hint = "see `sshlaunch ps --all`; a queued job is known only where it was submitted"
        hint = suggest(wanted, filter(None, (j.manifest.name for j in self.jobs.values())), hint)
        return InputError(f"there is no job {wanted}", "; ".join([hint, *self.warnings()]))


async def read_catalogue(
    options: Mapping[str, object], *wanted: str, hurry: bool = False
) -> Catalogue:
    """Read the records, and ask the nodes if hosts are named.

    The hosts in $SSHLAUNCH_HOSTFILE are also asked, unless the records have the wanted jobs. With
    `hurry`, a host that is far slower than the others is not waited for.
    """
    catalogue = await in_thread(Catalogue.of_this_machine)
    named = "hostfile" in options or "hosts" in options
    unknown = not wanted or not all(map(catalogue.knows, wanted))
    if named or (os.environ.get("SSHLAUNCH_HOSTFILE") and unknown):
        hurry = hurry and "connect_timeout" not in options
        await catalogue.ask_nodes(build_hosts(options), build_ssh(options), hurry=hurry)
    elif options.keys() - {"include", "exclude"}:
        catalogue.ssh = build_ssh(options)
    return catalogue


def has_record(word: str) -> bool:
    return word.isalnum() and Record(word).folder.is_dir()


async def find_job(wanted: str | None, options: Mapping[str, object]) -> Handle:
    """Open the wanted job, or the latest job if `wanted` is None."""
    if wanted and not options and has_record(wanted):  # do not read thousands of other records
        catalogue = await in_thread(lambda: Catalogue.of_this_machine([Record(wanted)]))
    else:
        catalogue = await read_catalogue(options, *([] if wanted is None else [wanted]))
    handle = await catalogue.open(catalogue.latest() if wanted is None else wanted)
    await handle.revisit()
    return handle


def _as_stored(job: FoundJob) -> Stored:
    state = summarise(job.manifest.plan, job.statuses, job.live, job.manifest.read_spec())
    if isinstance(state, Outcome):
        return Stored(job.manifest, state.state, state)
    return Stored(job.manifest, state)
