"""How waiting jobs take turns, on hosts that have no server to ask.

A job takes a ticket that is one higher than any on its hosts, and shows the same ticket on all of
them. Equal tickets go by the job's id. So all launchers agree on one order without any clock, and
no two jobs can each wait for the other.

With its ticket, a job shows its claims, which later jobs treat as leases. Where it fits, it claims
what it would take. Where it does not, it claims every GPU that it could use, or small jobs would
take each one as it comes free.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from sshlaunch.plan.demand import Demand
from sshlaunch.plan.inventory import Holder, Inventory
from sshlaunch.plan.placement import Grant, Shortfall, as_holder, place, spare_cpus, usable_gpus
from sshlaunch.wire.gpus import LeaseRecord, Place

Turn = tuple[int, str]  # a ticket and a job's id
LAST_TICKET = 1 << 62  # nodes ignore tickets from twice this; a forged one cannot make ours invalid


def next_ticket(views: Iterable[Inventory]) -> int:
    """Return a ticket above all others. Running jobs count, since a restart keeps its ticket."""
    seen = (one for view in views for one in (*view.jobs, *view.places))
    return min(max((one.ticket + one.count for one in seen), default=1), LAST_TICKET)


def places_before(view: Inventory, turn: Turn, owner: str = "") -> list[Holder]:
    """Return the places ahead of `turn`, earliest first, without `owner`'s and the job's own."""
    has_started = {(job.user, job.job) for job in view.jobs if job.settled}
    earlier = [
        one
        for one in view.places
        if (one.ticket, one.job) < turn
        and (one.user, one.job) not in has_started
        and not (one.mine and (one.owner == owner or one.job == turn[1]))
    ]
    return sorted(earlier, key=lambda one: (one.ticket, one.job))


def behind(view: Inventory, claims: Iterable[Holder]) -> Inventory:
    """Return the host as a later job must see it.

    A GPU is shown under its first exclusive claim.
    """
    claimed: set[str] = set()
    for claim in claims:
        gpus = tuple(uuid for uuid in claim.gpus if uuid not in claimed)
        if gpus or claim.cpus or claim.memory:
            view = view.with_job(replace(claim, gpus=gpus))
        claimed.update(gpus if claim.exclusive else ())
    return view


def claims_of(
    job_id: str,
    hosts: Sequence[tuple[Demand, Inventory]],
    results: Mapping[int, Grant | Shortfall],
    wanted: int,
) -> dict[int, Holder]:
    """Return the job's claim on each host. Keys index `hosts`, as in the results of `place_job`."""
    fits = sum(isinstance(result, Grant) for result in results.values()) >= wanted
    claims = {}
    for position, result in results.items():
        if isinstance(result, Grant):
            claims[position] = as_holder(job_id, hosts[position][0], result)
        elif not (fits or result.lasting):
            claims[position] = _claim_while_short(job_id, *hosts[position])
    return {position: replace(one, user="", waits=True) for position, one in claims.items()}


def as_lease(holder: Holder) -> LeaseRecord:
    return {
        "job": holder.job,
        "name": holder.name,
        "gpus": list(holder.gpus),
        "exclusive": holder.exclusive,
        "gmem": holder.gmem,
        "cpus": list(holder.cpus),
        "memory": holder.memory,
        "mps": holder.mps,
        "ticket": holder.ticket,
    }


def as_place(claim: Holder) -> Place:
    return {**as_lease(claim), "count": claim.count}


def _claim_while_short(job_id: str, demand: Demand, view: Inventory) -> Holder:
    gpus = place(replace(demand, cpus_per_gpu=0, mem_per_gpu=0), view)
    if isinstance(gpus, Grant):  # only CPUs or memory are lacking
        claim, units = as_holder(job_id, demand, gpus), len(gpus.gpus) or gpus.ranks
    else:
        uuids = tuple(gpu.uuid for gpu in usable_gpus(demand, view))
        claim, units = Holder(job_id, gpus=uuids, exclusive=True), demand.gpus or 1
    spare, needed = spare_cpus(view), units * demand.cpus_per_gpu
    cpus = tuple(spare[:needed]) if needed <= len(spare) else view.cpus
    return replace(claim, cpus=cpus, memory=units * demand.mem_per_gpu)
