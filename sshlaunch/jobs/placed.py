"""Where a job has run, for --in and for `pull`."""

from __future__ import annotations

from dataclasses import replace

from sshlaunch.jobs.catalogue import Catalogue
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.model import Host, InputWarning, JobSpec
from sshlaunch.wire.errors import InputError


def find_placed(wanted: str, *, may_be_queued: bool = False) -> JobSpec:
    """Return a job's spec with the hosts that it ran on, for --in. Only local records are read."""
    catalogue = Catalogue.of_this_machine()
    if not (catalogue.knows(wanted) or any(one.startswith(wanted) for one in catalogue.unreadable)):
        raise InputError(
            f"there is no job {wanted}",
            "see `sshlaunch ps --all`; a job launched elsewhere is known here after"
            " `sshlaunch logs JOB -H HOSTFILE`",
        )
    manifest = catalogue.manifest(wanted)
    if may_be_queued and catalogue.is_unstarted(manifest.id):
        spec = manifest.read_spec()
        hosts = tuple(replace(host, workdir=".") for host in spec.hosts)
        return replace(spec, hosts=hosts, in_job=manifest.id, awaits_place=True, warnings=())
    return with_later_use(as_placed(manifest), catalogue)


def with_later_use(placed: JobSpec, catalogue: Catalogue) -> JobSpec:
    """Warn if a later job has reused this job's synced copy, which holds its code and outputs."""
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
    return replace(
        placed,
        warnings=(InputWarning(text, "that job may have replaced the code and the outputs"),),
    )


def as_placed(manifest: Manifest, spec: JobSpec | None = None) -> JobSpec:
    """The job's spec with the hosts that it ran on, in rank order, each with its own folder."""
    spec, plan = spec or manifest.read_spec(), manifest.plan
    if plan is None or plan.attempt < 0:
        raise InputError(
            f"job {manifest.id} has not started, so it has no hosts and no folder",
            "`sshlaunch ps --all` shows its state",
        )
    unused, hosts = list(spec.hosts), []
    for node in plan.nodes:
        login = Host(node.host, node.user, node.port)
        same = (one for one in unused if Host(one.host, one.user, one.port) == login)
        host = next(same, login)
        if host in unused:
            unused.remove(host)
        host = replace(host, slots=node.nproc, slots_from_repeats=False, workdir=node.workdir)
        hosts.append(replace(host, defaulted=tuple(set(host.defaulted) - {"workdir"})))
    return replace(spec, hosts=tuple(hosts), in_job=manifest.id, awaits_place=False, warnings=())
