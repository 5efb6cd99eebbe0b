"""Where a job has run, for --in, `rerun` and `pull`."""

from __future__ import annotations

import re
import time
from dataclasses import replace

from sshlaunch.jobs.catalogue import Catalogue
from sshlaunch.plan.jobfolder import wanted_name
from sshlaunch.plan.manifest import Manifest
from sshlaunch.spec.again import restore
from sshlaunch.spec.model import Continued, Host, JobSpec
from sshlaunch.wire.errors import InputError

# How a record that names no job folder, as those of earlier versions, shows one in its workdir.
_IN_DEFAULT_ROOT = re.compile(r"/\.local/share/sshlaunch/sync/([^/]+)")


def find_placed(wanted: str, *, may_be_queued: bool = False) -> JobSpec:
    """Return a job's spec with the hosts that it ran on, for --in. Only local records are read."""
    catalogue = Catalogue.of_this_machine()
    if not (catalogue.knows(wanted) or any(one.startswith(wanted) for one in catalogue.unreadable)):
        raise InputError(
            f"there is no job {wanted}",
            "see `sshlaunch ps --all`; a job launched elsewhere is known here after"
            " `sshlaunch logs JOB -H HOSTFILE`",
        )
    return place_of(catalogue, catalogue.manifest(wanted), may_be_queued=may_be_queued)


def place_of(catalogue: Catalogue, manifest: Manifest, *, may_be_queued: bool = False) -> JobSpec:
    kept = manifest.variables  # without these, no value can be known to be the job's own
    spec = restore(manifest.spec, kept).spec if kept else manifest.read_spec()
    if may_be_queued and catalogue.is_unstarted(manifest.id):
        hosts = tuple(replace(host, workdir=".") for host in spec.hosts)
        continues = replace(continued(manifest), logins=(), writers=(), hosts=())
        return replace(
            spec, hosts=hosts, in_job=manifest.id, awaits_place=True, continues=continues
        )
    return as_placed(manifest, spec)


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
        host = next((one for one in unused if one.login == login.login), login)
        if host in unused:
            unused.remove(host)
        host = replace(host, slots=node.nproc, slots_from_repeats=False, workdir=node.workdir)
        hosts.append(replace(host, defaulted=tuple(set(host.defaulted) - {"workdir"})))
    return replace(
        spec,
        hosts=tuple(hosts),
        in_job=manifest.id,
        awaits_place=False,
        continues=continued(manifest),
        warnings=(),
    )


def folder_name(manifest: Manifest) -> str | None:
    """Return the name of the job folder in which the job has run, or is to run."""
    plan = manifest.plan
    if plan is None or plan.attempt < 0:
        return wanted_name(manifest.read_spec(), manifest.id)
    found = _IN_DEFAULT_ROOT.search(plan.nodes[0].workdir)
    return plan.history.job_folder or (found[1] if found else None)


def continued(manifest: Manifest) -> Continued:
    """Describe the job for one that continues it. Until they are asked, all hosts have outputs."""
    earlier, plan = manifest.read_spec().continues, manifest.plan
    began = earlier.began if earlier else manifest.created
    job = Continued(manifest.id, manifest.series, began, folder_name(manifest))
    if plan is None or plan.attempt < 0:
        return replace(earlier, job=manifest.id) if earlier else job
    logins = tuple(Host(node.host, node.user, node.port).login for node in plan.nodes)
    is_shared = plan.history.is_shared
    writers = () if is_shared and not job.folder else tuple(range(len(logins)))
    return replace(job, logins=logins, writers=writers, hosts=() if is_shared else logins)


def jobs_since(manifest: Manifest, catalogue: Catalogue) -> list[tuple[str, float, float]]:
    """Return the job's series and the later jobs in its folder: a name, a start and an end.

    The jobs of the series have no name here.
    """
    nodes, began = manifest.plan.nodes if manifest.plan else [], continued(manifest).began
    places, spans = {(node.host, node.workdir) for node in nodes}, []
    is_shared = bool(manifest.plan and manifest.plan.history.is_shared)
    for stored in map(catalogue.jobs.__getitem__, catalogue.oldest_first()):
        other = stored.manifest
        if not (other.plan and other.started and (stored.ended or time.time()) > began):
            continue
        theirs = {(node.host, node.workdir) for node in other.plan.nodes}
        is_on_same_disk = is_shared and {path for _, path in places} & {path for _, path in theirs}
        if places & theirs or is_on_same_disk:
            name = "" if other.series == manifest.series else other.name or other.id
            spans.append((name, other.created, stored.ended or float("inf")))
    return spans
