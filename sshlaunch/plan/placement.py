"""Chooses hosts, GPUs and CPUs, by LSF's rules."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from sshlaunch.notice import count
from sshlaunch.plan.demand import Demand, is_model
from sshlaunch.plan.inventory import Gpu, Holder, Inventory, describe_holder
from sshlaunch.spec.ranges import fold_numbers
from sshlaunch.spec.units import format_size

LOGIN_SCREEN_MEMORY = 16 << 20  # an X server keeps a few MiB on the cards that it does not use

Obstacles = tuple[tuple[int, str], ...]  # a GPU's index, and why it was not chosen


@dataclass(frozen=True)
class Grant:
    ranks: int
    gpus: tuple[Gpu, ...] = ()
    cpus: tuple[int, ...] = ()  # leased, so that no other job is pinned to them
    affinity: tuple[int, ...] = ()
    memory: int = 0
    obstacles: Obstacles = ()


@dataclass(frozen=True)
class Shortfall:
    text: str
    about: str  # "gpus", "cpus", "memory" or "mps"
    obstacles: Obstacles = ()
    holders: tuple[str, ...] = ()  # the jobs that hold the CPUs or the memory
    lasting: bool = False  # the job would not fit even on an empty node


def place_job(
    job_id: str, hosts: Sequence[tuple[Demand, Inventory]], wanted: int, needed: Sequence[int] = ()
) -> dict[int, Grant | Shortfall]:
    """Try the hosts in order, or in gpack's order, until `wanted` fit. Keys index `hosts`.

    The `needed` hosts come first, and no other takes the place of one that does not fit.
    """
    order = list(range(len(hosts)))
    if any(demand.request and demand.request.gpack for demand, _ in hosts):
        order.sort(key=lambda position: packing(hosts[position][1]), reverse=True)
    order.sort(key=lambda position: position not in needed)
    machines: dict[str, list[int]] = {}
    for position in order:
        machines.setdefault(hosts[position][1].machine_key, []).append(position)
    results: dict[int, Grant | Shortfall] = {}
    own: dict[int, Holder] = {}
    pools = [[gpu.uuid for gpu in _pool(*host)] for host in hosts]
    for position in order:
        if wanted == 0:
            break
        demand, inventory = hosts[position]
        # One machine may be several nodes, which must not be promised the same things.
        machine = machines[inventory.machine_key] if inventory.machine_key else [position]
        rivals = sum(pools[other] == pools[position] for other in machine if other not in results)
        earlier = [own[other] for other in machine if other in own]
        results[position] = result = place(demand, inventory, earlier, min(rivals, wanted))
        if isinstance(result, Grant):
            own[position] = as_holder(job_id, demand, result)
        wanted -= position in own or position in needed
    return results


def packing(inventory: Inventory) -> tuple[int, int]:
    """What gpack sorts hosts by: shared GPUs that have jobs, then GPUs that are not exclusive."""
    locks = [gpu.lock for gpu in inventory.gpus if gpu.visible and not gpu.fault]
    return locks.count("shared"), len(locks) - locks.count("exclusive")


def place(
    demand: Demand, inventory: Inventory, own: Sequence[Holder] = (), portions: int = 1
) -> Grant | Shortfall:
    """Place the job on one node.

    `own` is what the job already has on this machine. A node that asks for all free GPUs gets one
    of `portions` equal parts of them.
    """

    def attempt(state: Inventory) -> Grant | Shortfall:
        for holder in own:
            state = state.with_job(holder)
        return _place(demand, state, portions)

    result = attempt(inventory)
    if isinstance(result, Shortfall):
        at_best = attempt(inventory.emptied())
        if isinstance(at_best, Shortfall):
            return replace(at_best, lasting=True)
    return result


def as_holder(job_id: str, demand: Demand, grant: Grant) -> Holder:
    request = demand.request
    return Holder(
        job_id,
        user="this one",
        gpus=tuple(gpu.uuid for gpu in grant.gpus),
        exclusive=demand.is_exclusive,
        gmem=(request and request.gmem) or 0,
        cpus=grant.cpus,
        memory=grant.memory,
        mps=demand.mps_key,
        mine=True,
    )


def usable_gpus(demand: Demand, inventory: Inventory) -> list[Gpu]:
    """Return the GPUs that the job could use if all other jobs left."""
    empty = inventory.emptied()
    return [gpu for gpu in _pool(demand, empty) if not _obstacle(demand, empty, gpu)]


def _pool(demand: Demand, inventory: Inventory) -> list[Gpu]:
    among = demand.among
    return [g for g in inventory.gpus if g.visible and (among is None or g.index in among)]


def _place(demand: Demand, inventory: Inventory, portions: int) -> Grant | Shortfall:
    grant = _choose_gpus(demand, inventory, portions)
    if isinstance(grant, Shortfall):
        return grant
    units = len(grant.gpus) or grant.ranks
    cpus, memory = units * demand.cpus_per_gpu, units * demand.mem_per_gpu
    each = count(units, "GPU" if grant.gpus else "rank")
    spare = spare_cpus(inventory)
    if cpus > len(spare):
        has = f"{len(spare)} of {len(inventory.cpus)} free"
        has = str(len(spare)) if len(spare) == len(inventory.cpus) else has
        holders = tuple(describe_holder(job) for job in inventory.jobs if job.cpus)
        return Shortfall(f"needs {count(cpus, 'CPU')} for {each}, has {has}", "cpus", (), holders)
    left = max(0, inventory.memory - sum(job.memory for job in inventory.jobs))
    if memory > left:
        has = format_size(left) + (" unreserved" if left < inventory.memory else "")
        holders = tuple(describe_holder(job) for job in inventory.jobs if job.memory)
        text = f"needs {format_size(memory)} of memory for {each}, has {has}"
        return Shortfall(text, "memory", (), holders)
    chosen: list[int] = []
    for gpu in grant.gpus:
        chosen += _near(gpu, spare, chosen)[: demand.cpus_per_gpu]
    chosen += [cpu for cpu in spare if cpu not in chosen][: cpus - len(chosen)]
    affinity = set(chosen)
    if not chosen and demand.request and demand.request.aff:
        affinity = {cpu for gpu in grant.gpus for cpu in _near(gpu, spare, [])}
    return replace(
        grant, cpus=tuple(sorted(chosen)), affinity=tuple(sorted(affinity)), memory=memory
    )


def _choose_gpus(demand: Demand, inventory: Inventory, portions: int) -> Grant | Shortfall:
    request = demand.request
    if request is None:
        return Grant(demand.ranks or 1)
    if request.mps == "per_gpu" and (demand.gpus or 0) > (demand.ranks or 0):
        text = f"has {count(demand.ranks or 0, 'rank')} for {demand.gpus} GPUs"
        return Shortfall(f"{text}, but a rank can use only one MPS daemon", "mps")
    pool = _pool(demand, inventory)
    obstacles = {gpu.index: why for gpu in pool if (why := _obstacle(demand, inventory, gpu))}
    for index in set(demand.among or ()) - {gpu.index for gpu in inventory.gpus}:
        obstacles[index] = "does not exist"
    fit: list[Gpu] = []
    spare, promised = spare_cpus(inventory), list[int]()
    need = demand.cpus_per_gpu or 1
    for gpu in _by_preference(demand, inventory, [g for g in pool if g.index not in obstacles]):
        if request.aff and len(fit) != demand.gpus:
            near = _near(gpu, spare, promised)
            if len(near) < need:
                obstacles[gpu.index] = f"{count(len(near), 'free CPU')} near it, and aff=yes"
                continue
            promised += near[: demand.cpus_per_gpu]
        fit.append(gpu)
    number = demand.gpus or max(1, len(fit) // portions)
    if len(fit) >= number:
        chosen = tuple(sorted(fit[:number], key=lambda gpu: gpu.index))
        return Grant(demand.ranks or number, chosen, obstacles=tuple(sorted(obstacles.items())))
    for gpu in inventory.gpus:
        if not gpu.visible and (demand.among is None or gpu.index in demand.among):
            obstacles[gpu.index] = "outside its CUDA_VISIBLE_DEVICES"
    has = str(len(fit) or "none")
    if len(fit) < len(pool):
        busy = any(gpu.index in obstacles and inventory.users_of(gpu) for gpu in pool)
        word = "usable" if not busy else "free" if request.j_exclusive else "available"
        has = f"{len(fit)} of {len(pool)} {word}"
    among = f" among {fold_numbers(demand.among)}" if demand.among else ""
    text = f"needs {count(number, 'GPU')}{among}, has {has}"
    return Shortfall(text, "gpus", tuple(sorted(obstacles.items())))


def _obstacle(demand: Demand, inventory: Inventory, gpu: Gpu) -> str | None:
    request = demand.request
    assert request is not None
    if gpu.fault:
        return gpu.fault
    if not is_model(gpu, request):
        return f"{gpu.name}, {format_size(gpu.memory or 0)}: not that gmodel"
    one_context = gpu.compute_mode == "Exclusive_Process"
    if one_context and request.mps == "no" and (demand.ranks or 0) > (demand.gpus or 0):
        return "in compute mode Exclusive_Process, which only mps=yes can share"
    joins = any(_shares_daemon(demand, job) for job in inventory.jobs_on(gpu))
    alone = request.j_exclusive or (one_context and not joins)
    is_barred = not request.joins_others and inventory.has_others_on(gpu)
    if gpu.lock == "exclusive" or is_barred or (alone and not gpu.is_free):
        return ", ".join(inventory.users_of(gpu))
    room = _room(inventory, gpu)
    if request.gmem and room is not None and room < request.gmem:
        users = ", ".join(inventory.users_of(gpu))
        text = f"{format_size(room)} to spare, less than gmem"
        return f"{text}; {users}" if users else text
    return None


def _room(inventory: Inventory, gpu: Gpu) -> int | None:
    """Return the GPU's free memory, minus what jobs have reserved with gmem but do not use yet."""
    if gpu.memory_free is None:
        return None
    unused = sum(
        max(0, job.gmem - sum(one.memory or 0 for one in gpu.processes if one.job == job.job))
        for job in inventory.jobs_on(gpu)
    )
    return max(0, gpu.memory_free + gpu.cached_memory - unused)


def _by_preference(demand: Demand, inventory: Inventory, gpus: list[Gpu]) -> list[Gpu]:
    packs = demand.request and demand.request.gpack
    fit = {gpu.uuid for gpu in gpus}
    peers = [job for job in inventory.jobs if _shares_daemon(demand, job) and fit >= set(job.gpus)]

    def key(gpu: Gpu) -> tuple[int, ...]:
        apart = not (peers and gpu.uuid in peers[0].gpus)
        jobs, strangers = len(inventory.jobs_on(gpu)), len(inventory.strangers_on(gpu))
        strangers = strangers or int(not jobs and not gpu.is_free)
        # Among free GPUs, the one that drives a screen is chosen last.
        idle = (gpu.desktop_memory * (gpu.desktop_memory > LOGIN_SCREEN_MEMORY), 0)
        load = idle if gpu.is_free else (gpu.memory_used or 0, gpu.utilization or 0)
        return (apart, *((-jobs, strangers) if packs else (jobs + strangers,)), *load, gpu.index)

    return sorted(gpus, key=key)


def _shares_daemon(demand: Demand, job: Holder) -> bool:
    return bool(job.mine and job.mps and job.mps == demand.mps_key)


def spare_cpus(inventory: Inventory) -> list[int]:
    taken = {cpu for job in inventory.jobs for cpu in job.cpus}
    return [cpu for cpu in inventory.cpus if cpu not in taken]


def _near(gpu: Gpu, spare: list[int], taken: list[int]) -> list[int]:
    """Return the free CPUs near a GPU. If the machine does not say which are near, all are."""
    near = set(gpu.near_cpus or spare).difference(taken)
    return [cpu for cpu in spare if cpu in near]
