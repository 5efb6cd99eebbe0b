"""--in JOB: what a new command takes over from an earlier job."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from sshlaunch.spec.model import Continued, Host, JobSpec
from sshlaunch.spec.options.jobfile import Options
from sshlaunch.wire.errors import InputError


def without_overruled(given: Options) -> Options:
    """Drop a job file's folder and node options, which --in overrides. Refuse real conflicts."""
    source = given["in"]
    placing = (
        "sync",
        "deps",
        "deps_arg",
        "fresh",
        "workdir",
        "rank_order",
        "nnodes",
        "include",
        "exclude",
        "master_addr",
    )
    kept = {
        key: value
        for key, value in given.items()
        if source.file or not (value.file and key in placing)
    }
    if "fresh" in kept and kept["fresh"].flag():
        raise kept["fresh"].error(
            f"cannot be used with {source.label}", "leave out one: they ask for different folders"
        )
    if "rank_order" in kept:
        raise kept["rank_order"].error(
            f"cannot be used with {source.label}", "leave it out: the order is that job's"
        )
    return kept


def inherit(spec: JobSpec, earlier: JobSpec, ssh: Mapping[str, Any]) -> JobSpec:
    """Fill in `spec` from `earlier`, whose hosts it uses. `ssh` has the SSH options given."""

    def settle(host: Host) -> Host:
        folder = host.workdir or "."
        if spec.workdir:
            is_at_home = spec.workdir.startswith("~")
            folder = spec.workdir if is_at_home else os.path.join(folder, spec.workdir)
        return replace(
            host,
            workdir=folder,
            python=None if spec.python else host.python,
            setup=None if spec.setup else host.setup,
        )

    project = earlier.origin.folder
    if (
        spec.sync
        and earlier.sync
        and os.path.basename(project) != os.path.basename(spec.origin.folder)
    ):
        raise InputError(
            f"--sync would replace the code of job {earlier.in_job} with another project's",
            f"launch from {project}, as that job was",
        )
    keeps_master = spec.hosts[0].host == earlier.hosts[0].host
    return replace(
        spec,
        in_job=earlier.in_job,
        awaits_place=earlier.awaits_place,
        continues=_on_first_hosts(earlier.continues, spec.hosts, spec.nnodes),
        sync_root=earlier.sync_root,
        share=spec.share or earlier.share or (("none",) if earlier.independent else ()),
        hosts=tuple(map(settle, spec.hosts)),
        local=earlier.local,
        rank_order="hostfile",
        keeps_order=False,
        workdir=None,
        origin=replace(spec.origin, pythons=earlier.origin.pythons),
        python=spec.python or earlier.python,
        setup=spec.setup or earlier.setup,
        network=spec.network or earlier.network,
        master_addr=spec.master_addr or (earlier.master_addr if keeps_master else None),
        ssh=replace(earlier.ssh, **ssh),
    )


def with_deps_of(spec: JobSpec, earlier: JobSpec) -> JobSpec:
    """The environment is the earlier job's, unless --sync brings new code."""
    return replace(
        spec,
        deps=earlier.deps,
        deps_arg=earlier.deps_arg,
        deps_may_build=earlier.deps_may_build,
        deps_name=None if spec.sync else earlier.deps_name,
        import_paths=earlier.import_paths,
    )


def on_hosts_of(spec: JobSpec, placed: JobSpec) -> JobSpec:
    """Give a job that `awaits_place` its hosts and folders, once its --in job is `placed`."""
    ours, hosts = {(host.host, host.user, host.port): host for host in spec.hosts}, []
    for theirs in placed.hosts:
        if host := ours.get((theirs.host, theirs.user, theirs.port)):
            folder = host.workdir or "."
            if not folder.startswith("~"):
                folder = os.path.normpath(os.path.join(theirs.workdir or ".", folder))
            hosts.append(
                replace(host, slots=theirs.slots, slots_from_repeats=False, workdir=folder)
            )
    if len(hosts) < (spec.nnodes or 1):
        raise InputError(f"job {spec.in_job} ran on too few of the hosts that this job asks for")
    continues = _on_first_hosts(placed.continues, hosts, spec.nnodes)
    return replace(spec, hosts=tuple(hosts), awaits_place=False, continues=continues)


def _on_first_hosts(
    earlier: Continued | None, hosts: Sequence[Host], nnodes: int | None
) -> Continued | None:
    """A job on fewer of the hosts needs the outputs of only as many, from rank 0 on."""
    if earlier is None or not earlier.logins:
        return earlier
    logins = tuple(host.login for host in hosts[:nnodes])
    writers = tuple(range(len(logins))) if earlier.writers else ()
    only = logins if earlier.hosts else ()
    return replace(earlier, logins=logins, writers=writers, hosts=only)
