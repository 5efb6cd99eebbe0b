"""What `top` shows: the hosts, this user's jobs, and the queue, kept up to date."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sshlaunch.diagnose.pace import describe_rate, find_slowest
from sshlaunch.hosts.dialers import plain_dialer
from sshlaunch.hosts.discovery import Discovery, note_listing
from sshlaunch.hosts.node import host_of
from sshlaunch.hosts.session import allow_descriptors
from sshlaunch.jobs.catalogue import Catalogue
from sshlaunch.jobs.record import Record, Stored
from sshlaunch.jobs.top.host_watch import LOOK_SECONDS, HostWatch
from sshlaunch.notice import Notice
from sshlaunch.plan.inventory import Holder
from sshlaunch.spec.model import Host, JobSpec, SshOptions
from sshlaunch.ssh.base import Dialer
from sshlaunch.ssh.reasons import printable
from sshlaunch.tasks import TaskOwner, in_thread

_ESCAPE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(\x07|\x1b\\))")


@dataclass
class JobView:
    stored: Stored
    rate: str = ""
    slowest: int | None = None
    line: str = ""


@dataclass
class Snapshot:
    hosts: Sequence[HostWatch] = ()
    jobs: Sequence[JobView] = ()
    queue: Sequence[Stored] = ()
    others: Sequence[Holder] = ()  # other waiting jobs, which have no record here
    warnings: Sequence[Notice] = field(default_factory=list)


class Overview:
    def __init__(self, named: JobSpec | None, ssh: SshOptions | None) -> None:
        """Without `named` hosts, follow the jobs' hosts. `ssh` then overrides the jobs' options."""
        self._named = named
        self._ssh = ssh
        self._catalogue = Catalogue()
        self._warnings: list[Notice] = []
        self._dialers: dict[str, Dialer] = {}
        self._watches: dict[tuple[str, str], HostWatch] = {}
        self._may_prompt = True
        self._tasks = TaskOwner()

    async def open(self, patience: float | None) -> None:
        """Wait until every host has answered or failed. After `patience`, one host is enough."""
        await self._read_jobs()
        self._tasks.start(self._keep_reading_jobs())
        began = time.monotonic()
        while not all(answered := [one.has_answered.is_set() for one in self._watches.values()]):
            is_late = patience is not None and time.monotonic() - began > patience
            is_asking = any(dialer.is_asking for dialer in self._dialers.values())
            if is_late and any(answered) and not is_asking:
                break
            self._tasks.check()
            await asyncio.sleep(0.02)
        self._may_prompt = False
        for dialer in self._dialers.values():
            dialer.stop_prompting()

    async def close(self) -> None:
        await self._tasks.close()
        await asyncio.gather(*(dialer.close() for dialer in self._dialers.values()))

    def snapshot(self) -> Snapshot:
        self._tasks.check()
        hosts, found = list(self._watches.values()), Discovery()
        for one in hosts:
            for listing in one.overview["jobs"] if one.overview else ():
                note_listing(found, one.host, listing)
        known = Catalogue(dict(self._catalogue.jobs))
        known.add_found(found)
        unended = [known.jobs[one] for one in known.oldest_first() if not known.jobs[one].outcome]
        queue = [job for job in unended if _is_waiting(job)]
        ours = {one for job in unended for one in (job.manifest.id, job.manifest.batch)}
        places = {place.job: place for one in hosts for place in one.inventory.places}
        others = [place for place in places.values() if place.job not in ours]
        jobs = [self._view(job) for job in unended if not _is_waiting(job)]
        others.sort(key=lambda place: place.ticket)
        return Snapshot(hosts, jobs, queue, others, self._warnings)

    def _view(self, job: Stored) -> JobView:
        plan = job.manifest.plan
        overviews = [one.overview for one in self._watches.values() if one.overview]
        by_folder = {folder: it for one in overviews for folder, it in one["summaries"].items()}
        folders = [node.folder for node in plan.nodes] if plan else []
        summaries = [by_folder[folder] for folder in folders if folder in by_folder]
        paces = [pace for summary in summaries for pace in summary["paces"]]
        is_whole = len(summaries) == len(folders) and all(summary["paces"] for summary in summaries)
        lines = [(one["silence"] or 0.0, one["line"]) for one in summaries if one["line"]]
        line = _ESCAPE.sub("", min(lines)[1]).rstrip() if lines else ""
        last = printable(re.split(r"[\r\n]", line)[-1]).strip()
        return JobView(job, describe_rate(paces), find_slowest(paces) if is_whole else None, last)

    async def _keep_reading_jobs(self) -> None:
        took = 0.0
        while True:
            await asyncio.sleep(max(LOOK_SECONDS / 2, min(10 * took, 10.0)))
            began = time.monotonic()
            await self._read_jobs()
            took = time.monotonic() - began

    async def _read_jobs(self) -> None:
        catalogue = await in_thread(Catalogue.of_this_machine)
        catalogue.ssh = self._ssh
        # Each refresh of a job that is out of reach would start a daemon, and log in again.
        unended = [one for one, job in self._catalogue.jobs.items() if not job.outcome]
        errors = await in_thread(lambda: {one: Record(one).last_error() for one in unended})
        unreached = {one: error.message for one, error in errors.items() if error}
        warnings = await catalogue.refresh(catalogue.jobs.keys() - unreached.keys())
        warnings += [Notice("warning", f"job {one}: {why}") for one, why in unreached.items()]
        self._warnings = warnings
        self._catalogue = catalogue
        for spec, hosts in self._wanted_hosts():
            way = repr((spec.local, spec.ssh))
            for host in hosts:
                if (way, host.login) not in self._watches:
                    watch = HostWatch(spec, self._dialer(way, spec), host)
                    self._watches[way, host.login] = watch
                    allow_descriptors(len(self._watches))
                    self._tasks.start(watch.run())

    def _wanted_hosts(self) -> Iterator[tuple[JobSpec, Sequence[Host]]]:
        if self._named:
            yield self._named, self._named.hosts
            return
        batches = set()
        for job_id, job in self._catalogue.jobs.items():
            plan = job.manifest.plan
            if not job.outcome and (plan or job.manifest.batch not in batches):
                spec = self._catalogue.handle(job_id).read_spec(job.manifest)
                batches.update([] if plan else [job.manifest.batch])
                hosts = [host_of(spec, node) for node in plan.nodes] if plan else spec.hosts
                yield spec, hosts[:1] if spec.local else hosts  # with --local, all are this machine

    def _dialer(self, way: str, spec: JobSpec) -> Dialer:
        if way not in self._dialers:
            self._dialers[way] = plain_dialer(spec)
            if not self._may_prompt:
                self._dialers[way].stop_prompting()
        return self._dialers[way]


def _is_waiting(job: Stored) -> bool:
    return job.state == "queued" or (job.state == "starting" and bool(job.reason))
