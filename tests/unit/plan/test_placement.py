"""Placement is pure, so its rules are checked on thousands of random nodes."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from sshlaunch.plan.demand import demand_of, is_model
from sshlaunch.plan.devices import mps_daemons, rank_table
from sshlaunch.plan.inventory import Gpu, Holder, Occupant
from sshlaunch.plan.placement import Grant, Shortfall, as_holder, place, place_job
from sshlaunch.plan.placement_words import list_hosts
from sshlaunch.spec.model import Environment, Host
from tests.harness.placement import BARE, GIB, indices, job, node, placed, share, with_jobs


def random_node(dice):
    states = [
        *[{}] * 8,
        {"processes": (Occupant(7),)},
        {"memory_used": 30 * GIB, "memory_free": 50 * GIB},
        {"visible": False},
        {"mig": True},
        {"failure": "ECC"},
        {"name": "NVIDIA A10"},
        {"memory": None, "memory_used": None, "memory_free": None, "near_cpus": ()},
    ]
    count = dice.randint(1, 8)
    return node(count, **{f"gpu{index}": dice.choice(states) for index in range(count)})


def random_job(dice):
    keys = ["j_exclusive=yes", "gmodel=A100", "gmem=30G", "aff=yes", "block=yes", "mps=yes,shared"]
    keys = [key for key in keys if dice.random() < 0.3]
    keys += ["gpack=yes"] * ("j_exclusive=yes" not in keys and dice.random() < 0.3)
    request = ":".join([f"num={dice.choice(['1', '2', '3', '1/task', '2/task'])}", *keys])
    spec = job(
        dice.choice(["auto", request, request]),
        cpus_per_gpu=dice.choice([None, 13, 30]),
        mem_per_gpu=dice.choice([None, 200 * GIB]),
    )
    among = dice.choice([None, None, tuple(dice.sample(range(8), 4))])
    return spec, Host("ash", slots=dice.choice([None, None, 1, 2, 7]), gpus=among)


def test_no_sequence_of_jobs_breaks_a_promise():
    outcomes = Counter()
    for seed in range(500):
        dice = random.Random(seed)
        empty = inventory = random_node(dice)
        for number in range(8):
            spec, host = random_job(dice)
            demand = demand_of(spec, host, inventory)
            result = place(demand, inventory)
            outcomes[getattr(result, "lasting", "fits")] += 1
            if isinstance(result, Shortfall):
                at_best = place(demand, inventory.emptied())
                assert result.lasting == isinstance(at_best, Shortfall), seed
                assert all(why for _, why in result.obstacles), seed
                continue
            check_grant(spec, host, demand, result)
            holder = replace(as_holder(f"j{number}", demand, result), mine=True)
            inventory = inventory.with_job(holder)
        for gpu in empty.gpus:
            jobs = inventory.jobs_on(gpu)
            assert len(jobs) < 2 or not any(one.exclusive for one in jobs), seed
            assert gpu.memory is None or sum(one.gmem for one in jobs) <= gpu.memory_free, seed
        cpus = [cpu for one in inventory.jobs for cpu in one.cpus]
        assert len(cpus) == len(set(cpus)), seed
        assert sum(one.memory for one in inventory.jobs) <= inventory.memory, seed
    assert min(outcomes[kind] for kind in ("fits", True, False)) > 400


def check_grant(spec, host, demand, grant):
    request = demand.request
    assert len(set(indices(grant))) == len(grant.gpus) == (demand.gpus or len(grant.gpus))
    assert grant.ranks == (host.slots or grant.ranks) > 0
    assert len(grant.cpus) == (spec.cpus_per_gpu or 0) * (len(grant.gpus) or grant.ranks)
    for gpu in grant.gpus:
        assert gpu.visible and not (gpu.mig or gpu.failure or gpu.lock == "exclusive")
        assert host.gpus is None or gpu.index in host.gpus
        assert request.gmodel is None or "A100" in gpu.name
        if request.j_exclusive:
            assert not (gpu.lock or gpu.processes or gpu.memory_used)
    if request and request.aff and all(gpu.near_cpus for gpu in grant.gpus):
        assert set() < set(grant.affinity) <= {cpu for g in grant.gpus for cpu in g.near_cpus}


def test_the_default_is_refused_only_when_too_few_are_free():
    for seed in range(500):
        dice = random.Random(seed)
        inventory, slots = random_node(dice), dice.choice([None, 1, 3, 5])
        free = [gpu.index for gpu in inventory.gpus if gpu.visible and gpu.is_free]
        result = placed(job(), inventory, Host("ash", slots=slots))
        if not any(gpu.visible for gpu in inventory.gpus):
            assert result == Grant(slots or 1)
        elif len(free) >= (slots or 1):
            assert (indices(result), result.ranks) == (free[:slots], slots or len(free))
        else:
            assert isinstance(result, Shortfall)


def test_gpack_takes_the_fullest_gpus_and_its_absence_the_emptiest():
    for seed in range(300):
        dice = random.Random(seed)
        shared = dice.choices(range(6), k=dice.randint(0, 12))
        inventory, num = with_jobs(node(6), shared), dice.randint(1, 6)
        loads = sorted(shared.count(index) for index in range(6))
        for gpack, expected in (("yes", loads[-num:]), ("no", loads[:num])):
            grant = placed(job(f"num={num}:mode=shared:gpack={gpack}"), inventory)
            assert sorted(map(shared.count, indices(grant))) == expected


def test_every_rank_has_a_gpu_and_the_load_is_even():
    for ranks in range(1, 42):
        for gpus in range(1, 10):
            for block in (False, True):
                table = rank_table(ranks, gpus, block)
                flat = [gpu for own in table for gpu in own]
                loads = [flat.count(gpu) for gpu in range(gpus)]
                assert len(table) == ranks and all(table) and len(flat) == max(ranks, gpus)
                assert min(loads) >= max(1, max(loads) - 1)
                assert flat == (sorted(flat) if block else [n % gpus for n in range(len(flat))])


def test_forty_ranks_in_four_blocks():
    result = share(job("num=4:block=yes", nproc_per_node=40), node(8))
    devices = [str(rank // 10) for rank in range(40)]
    assert list(result.rank_env) == [
        {"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": d} for d in devices
    ]
    assert [result.env[f"CUDA_VISIBLE_DEVICES{task}"] for task in range(1, 41)] == devices


def test_gpack_sorts_hosts_by_shared_gpus_then_by_gpus_that_are_not_exclusive():
    nodes = [
        with_jobs(node(8, "a"), exclusive=[0]),
        node(8, "b"),
        with_jobs(node(4, "c"), shared=[0, 0, 0], exclusive=[1]),
        with_jobs(node(4, "d"), shared=[0]),
        with_jobs(node(2, "e"), shared=[0, 1]),
    ]
    for request, order in (("gpack=yes", [4, 3, 2, 1, 0]), ("gpack=no", [0, 1, 2, 3, 4])):
        hosts = [(demand_of(job(f"mode=shared:{request}"), BARE, one), one) for one in nodes]
        assert list(place_job("j", hosts, 5)) == order
        assert list(place_job("j", hosts, 2)) == order[:2]


@pytest.mark.parametrize(
    ("spec", "host", "ranks", "gpus"),
    [
        (job(), BARE, 8, 8),
        (job(nproc_per_node=2), Host("ash", slots=4), 2, 2),
        (job(), Host("ash", slots=64, slots_from_repeats=True), 8, 8),
        (job(), Host("ash", slots=64, slots_from_repeats=True, gpus=(1, 2)), 2, 2),
        (job("none"), Host("ash", slots=64, slots_from_repeats=True), 64, 0),
        (job("-"), BARE, 1, 1),
        (job("num=3"), BARE, 3, 3),
        (job("num=3"), Host("ash", slots=6), 6, 3),
        (job("num=2/task"), Host("ash", slots=3), 3, 6),
        (job("num=2/task"), Host("ash", slots=64, slots_from_repeats=True), 4, 8),
    ],
)
def test_ranks_and_gpus(spec, host, ranks, gpus):
    grant = placed(spec, node(8), host)
    assert (grant.ranks, len(grant.gpus)) == (ranks, gpus)


@pytest.mark.parametrize(
    ("gmodel", "name", "mebibytes", "matches"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB", 81920, True),
        ("A10", "NVIDIA A100-SXM4-80GB", 81920, False),
        ("A100-40G", "NVIDIA A100-SXM4-80GB", 81920, False),
        ("TeslaV100_SXM2_16GB", "Tesla V100-SXM2-16GB", 16160, True),
        ("H100-80G", "NVIDIA H100 80GB HBM3", 81559, True),
        ("A40-48G", "NVIDIA A40", 46068, True),
        ("RTX-4090", "NVIDIA GeForce RTX 4090", 24564, True),
    ],
)
def test_models(gmodel, name, mebibytes, matches):
    assert is_model(Gpu(0, "", name, mebibytes << 20), job(f"gmodel={gmodel}").gpu) == matches


def test_gmem_is_reserved_until_it_is_used_and_then_not_counted_twice():
    holder = Holder("first", gpus=("GPU-ash0",), gmem=50 * GIB, mine=True)
    using = {"memory_free": 40 * GIB, "processes": (Occupant(7, memory=40 * GIB, job="first"),)}
    for inventory in (node(1), node(1, gpu0={"memory_used": 40 * GIB, **using})):
        assert indices(placed(job("gmem=30G"), inventory.with_job(holder))) == [0]
        assert not placed(job("gmem=31G"), inventory.with_job(holder)).lasting
    assert placed(job("gmem=81G"), node(1)).lasting


def test_a_gpu_in_exclusive_compute_mode_is_shared_only_through_mps():
    inventory = node(1, gpu0={"compute_mode": "Exclusive_Process"})
    assert isinstance(placed(job("num=1"), with_jobs(inventory, shared=[0])), Shortfall)
    assert placed(job("num=1", nproc_per_node=2), inventory).lasting
    assert placed(job("mps=yes", nproc_per_node=2), inventory).ranks == 2


def test_only_the_same_user_with_the_same_request_joins_a_daemon():
    spec, inventory = job("mps=yes,shared"), node(2)
    demand = demand_of(spec, BARE, inventory)
    grant = place(demand, inventory)
    first = as_holder("first", demand, grant)
    assert indices(placed(spec, inventory.with_job(replace(first, mine=False)))) == [1]
    inventory = inventory.with_job(first)
    assert indices(placed(spec, inventory)) == [0]
    assert indices(placed(job("mps=yes,shared:gmem=1G"), inventory)) == [1]
    assert mps_daemons(demand, grant, "one") == mps_daemons(demand, grant, "other")
    private = demand_of(job("mps=yes"), BARE, inventory)
    assert mps_daemons(private, grant, "one") != mps_daemons(private, grant, "other")


def test_nocvd_leads_ranks_to_their_gpus_by_local_rank():
    result = share(job("num=2:mps=yes,nocvd:block=yes", nproc_per_node=4), node(2))
    assert result.unset == ("CUDA_VISIBLE_DEVICES",)
    assert "CUDA_VISIBLE_DEVICES" not in result.env
    assert result.env["CUDA_VISIBLE_DEVICES3"] == "GPU-ash1"
    assert list(result.rank_env) == [{"LOCAL_RANK": number} for number in "0011"]
    assert placed(job("num=2:mps=per_gpu", nproc_per_node=1), node(2)).lasting


def test_thirteen_cpus_near_each_gpu():
    spec, host = job(cpus_per_gpu=13), Host("ash", gpus=(3, 4))
    assert placed(spec, node(8), host).cpus == (*range(13), *range(52, 65))
    assert share(spec, node(8), host).env["OMP_NUM_THREADS"] == "13"
    assert (
        share(job("num=1", cpus_per_gpu=13, nproc_per_node=4), node(8)).env["OMP_NUM_THREADS"]
        == "3"
    )
    chosen = replace(spec, environment=Environment({"OMP_NUM_THREADS": "2"}))
    assert "OMP_NUM_THREADS" not in share(chosen, node(8), host).env


def test_aff_insists_on_near_cpus():
    inventory = node(8).with_job(Holder("other", cpus=tuple(range(50))))
    assert placed(job("num=1", cpus_per_gpu=3), inventory).cpus == (50, 51, 52)
    strict = placed(job("aff=yes", cpus_per_gpu=3), inventory)
    assert (indices(strict), strict.cpus) == ([4], (52, 53, 54))


def test_a_refusal_stays_short_on_many_hosts():
    findings = [(f"gpu{number}", f"pid {number % 50}") for number in range(100)]
    lines = list_hosts(findings).strip().splitlines()
    assert (lines[0], len(lines)) == ("gpu[0,50]: pid 0", 9)
    assert "and 84 more hosts" in lines[-1]
