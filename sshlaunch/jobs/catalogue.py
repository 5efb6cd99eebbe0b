"""Which jobs there are, and which one the user means."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from sshlaunch.coordinator.agents.discovery import Discovery, FoundJob, discover, discover_job
from sshlaunch.coordinator.agents.node import combine
from sshlaunch.coordinator.manifest import Manifest
from sshlaunch.diagnose.model import Outcome
from sshlaunch.diagnose.verdict import summarise
from sshlaunch.errors import InputError, LaunchError
from sshlaunch.jobs.handle import Handle
from sshlaunch.jobs.record import Damaged, Record, Stored, state_folder
from sshlaunch.notice import Notice, fold_by_text
from sshlaunch.spec.build import build_hosts, build_ssh
from sshlaunch.spec.model import Host, InputWarning, JobSpec, SshOptions
from sshlaunch.tasks import in_thread


@dataclass
class Catalogue:
    jobs: dict[str, Stored] = field(default_factory=dict)
    recorded: set[str] = field(default_factory=set)  # those of them that are known from records
    unreadable: dict[str, LaunchError] = field(default_factory=dict)
    salvaged: dict[str, Manifest] = field(default_factory=dict)  # from the journals of those
    read_only: str | None = None
    discovery: Discovery = field(default_factory=Discovery)
    ssh: SshOptions | None = None

    @classmethod
    def of_this_machine(cls) -> Catalogue:
        self = cls()
        for record in Record.all():
            try:
                self.jobs[record.id] = record.load()
                self.recorded.add(record.id)
            except InputError as error:
                self.unreadable[record.id] = error
                if isinstance(error, Damaged) and (manifest := record.salvage()):
                    self.salvaged[record.id] = manifest
        folder = next(
            one for one in (state_folder(), *state_folder().parents) if os.path.exists(one)
        )
        if not os.access(folder, os.W_OK):
            self.read_only = f"{folder} is read-only, so new jobs get no record; set XDG_STATE_HOME"
        return self

    async def ask_nodes(self, hosts: Sequence[Host], ssh: SshOptions) -> None:
        """Add the jobs that only the nodes know."""
        from sshlaunch.transport.dialer import make_dialer

        self.ssh, dialer = ssh, make_dialer(ssh)
        try:
            self.discovery = await discover(dialer, hosts, [sys.executable], ssh.connect_timeout)
        finally:
            await dialer.close()
        self._add(self.discovery)

    def warnings(self) -> list[str]:
        failures = [(name, error.message) for name, error in self.discovery.failures]
        unreadable = [error.message for error in self.unreadable.values()]
        on_nodes = fold_by_text([*failures, *self.discovery.damaged])
        return [*unreadable, *filter(None, [self.read_only]), *on_nodes]

    def knows(self, wanted: str) -> bool:
        names = (job.manifest.name for job in self.jobs.values())
        return wanted in names or any(job_id.startswith(wanted) for job_id in self.jobs)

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
            self._add(found)
            is_over = job_id not in self.jobs and not found.failures
        if job_id in self.jobs and job_id not in self.recorded:
            manifest = self.jobs[job_id].manifest
            spec = {**manifest.spec, **({"ssh": vars(self.ssh)} if self.ssh else {})}
            if not damage:  # the launcher's --log-dir is another machine's
                spec["log_dir"] = None
            self.jobs[job_id] = stored = Stored(replace(manifest, spec=spec), "running")
            with contextlib.suppress(OSError):  # the handle can do without, and says why
                await in_thread(lambda: Record(job_id).save(stored))
        handle = self.handle(job_id)
        handle.left_nothing = is_over
        texts = [damage.message] if damage and job_id in self.jobs else []
        texts += fold_by_text(one for one in self.discovery.damaged if f"/{job_id}." in one[1])
        handle.warnings += [Notice("warning", text) for text in texts]
        return handle

    def _add(self, found: Discovery) -> None:
        for job_id, job in found.jobs.items():
            if isinstance(self.unreadable.get(job_id), Damaged | None):
                self.jobs.setdefault(job_id, _as_stored(job))

    def _identify(self, wanted: str) -> str:
        manifests = {**self.salvaged, **{key: job.manifest for key, job in self.jobs.items()}}
        named = [manifest for manifest in manifests.values() if manifest.name == wanted]
        if named and wanted not in manifests:
            # A name may be used again: it means the job that runs, else the latest.
            running = [
                one.id for one in named if one.id in self.jobs and not self.jobs[one.id].outcome
            ]
            matches = running or [max(named, key=lambda manifest: manifest.created).id]
        else:
            matches = [
                one for one in {*self.jobs, *self.unreadable} if wanted and one.startswith(wanted)
            ]
        if len(matches) > 1:
            raise InputError(f"{wanted} may be any of {', '.join(sorted(matches))}", "give its id")
        if matches:
            return matches[0]
        if self.discovery.failures:
            raise combine(self.discovery.failures, f"found no job {wanted}, but could not ask")
        hint = "see `sshlaunch ps --all`; for a job launched elsewhere, add -H HOSTFILE"
        raise InputError(f"there is no job {wanted}", "; ".join([hint, *self.warnings()]))


async def read_catalogue(options: Mapping[str, object], wanted: str | None = None) -> Catalogue:
    """The nodes are asked if hosts are named. $SSHLAUNCH_HOSTFILE counts where records fail."""
    catalogue = await in_thread(Catalogue.of_this_machine)
    named = "hostfile" in options or "hosts" in options
    unknown = wanted is None or not catalogue.knows(wanted)
    if named or (os.environ.get("SSHLAUNCH_HOSTFILE") and unknown):
        await catalogue.ask_nodes(build_hosts(options), build_ssh(options))
    elif options.keys() - {"include", "exclude"}:
        catalogue.ssh = build_ssh(options)
    return catalogue


async def find_job(wanted: str, options: Mapping[str, object]) -> Handle:
    handle = await (await read_catalogue(options, wanted)).open(wanted)
    await handle.revisit()
    return handle


def find_placed(wanted: str) -> JobSpec:
    """For --in, which reads only this machine's records."""
    catalogue = Catalogue.of_this_machine()
    if not (catalogue.knows(wanted) or any(one.startswith(wanted) for one in catalogue.unreadable)):
        raise InputError(
            f"there is no job {wanted}",
            "see `sshlaunch ps --all`; a job launched elsewhere is known here after"
            " `sshlaunch logs JOB -H HOSTFILE`",
        )
    return with_later_use(as_placed(catalogue.manifest(wanted)), catalogue)


def with_later_use(placed: JobSpec, catalogue: Catalogue) -> JobSpec:
    """Warn if the job's synced copy has since been given to another, with its code and outputs."""
    own = catalogue.jobs.get(placed.in_job or "")
    if own is None or not placed.sync:
        return placed
    folders = {(host.host, host.workdir) for host in placed.hosts}
    later = [
        one
        for one in (stored.manifest for stored in catalogue.jobs.values())
        if one.created > own.manifest.created and one.started and one.plan and one.spec.get("sync")
        if folders & {(node.host, node.workdir) for node in one.plan.nodes}
    ]
    if not later:
        return placed
    last = max(later, key=lambda one: one.created)
    text = f"job {last.name or last.id} has since run in the same synced copy"
    return replace(placed, warnings=(InputWarning(text, "it may have replaced code and outputs"),))


def as_placed(manifest: Manifest, spec: JobSpec | None = None) -> JobSpec:
    """The job's spec with the hosts that it ran on, in rank order, each with its own folder."""
    spec, plan = spec or manifest.read_spec(), manifest.plan
    if plan is None or plan.attempt < 0:
        raise InputError(
            f"job {manifest.id} has not started, so it has no hosts and no folder",
            "`sshlaunch ps --all` shows how it stands",
        )
    unused, hosts = list(spec.hosts), []
    for node in plan.nodes:
        login = Host(node.host, node.user, node.port)
        same = (one for one in unused if Host(one.host, one.user, one.port) == login)
        host = next(same, login)
        if host in unused:
            unused.remove(host)
        hosts.append(
            replace(host, slots=node.nproc, slots_from_repeats=False, workdir=node.workdir)
        )
    return replace(spec, hosts=tuple(hosts), in_job=manifest.id, warnings=())


def _as_stored(job: FoundJob) -> Stored:
    state = summarise(job.manifest.plan, job.statuses, job.live, job.manifest.read_spec())
    if isinstance(state, Outcome):
        return Stored(job.manifest, state.state, state)
    return Stored(job.manifest, state)
