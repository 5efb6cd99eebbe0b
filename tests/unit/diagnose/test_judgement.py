"""Worlds and rendezvous that are hard to stage, as the statuses that nodes would send."""

import pytest

from sshlaunch.diagnose.model import NodeState
from sshlaunch.diagnose.rendezvous import find_deadlock
from sshlaunch.diagnose.symptoms import hint_for, is_communication_error
from sshlaunch.diagnose.world import find_split, review_world
from sshlaunch.plan.launchers import refuse_deepspeed
from sshlaunch.spec.build import build_spec
from sshlaunch.spec.model import Command
from sshlaunch.wire.errors import Refused
from tests.harness.plans import plan_of

BUSY, ENDED = {}, {"ended": True}


def judge(function, *worlds, **options):
    plan = plan_of(len(worlds))
    hosts = ",".join(node.host for node in plan.nodes)
    empty = {"waiting": [], "is_stuck": False, "joined": [], "trainers": [], "impossible": None}
    nodes = [
        NodeState(node, {"world": empty | one, "phase": "finished" if one is ENDED else "running"})
        for node, one in zip(plan.nodes, worlds, strict=True)
    ]
    return function(plan, nodes, build_spec({"hosts": hosts, "command": ["job.sh"], **options}))


def waits(rank, size=2, at="192.0.2.1", here=None, **more):
    meeting = {"backend": "static", "rank": rank, "sizes": [size, size], "flags": "torchrun"}
    meeting |= {"host": at, "port": "1", "addresses": [at], "since": 0}
    return {
        "waiting": [meeting | {"is_here": rank == 0 if here is None else here, **more}],
        "is_stuck": True,
    }


def trains(rank, size, before=()):
    def member(rank, size):
        facts = {"rank": rank, "size": size, "is_grouped": True, "is_rank": True, "flags": ""}
        return facts | {"is_mute": False, "library": "", "program": "train.py"}

    joined = [member(*one) for one in (*before, (rank, size))]
    return {"trainers": joined[-1:], "joined": joined}


@pytest.mark.parametrize(
    "worlds",
    [
        [waits(0), waits(1)],
        [BUSY, waits(1)],
        [waits(0, at="localhost"), waits(1)],
        [waits(0), waits(1), ENDED],
        [waits(0), waits(1), waits(0, at="192.0.2.3"), waits(1, at="192.0.2.3")],
        [waits(0, at="ib-name"), waits(1, at="ib-name")],
        [waits(None, at="store", backend="etcd-v2")] * 2,
    ],
)
def test_nodes_that_may_yet_meet_are_left_alone(worlds):
    assert judge(find_deadlock, *worlds) is None


@pytest.mark.parametrize(
    ("worlds", "why", "is_soon"),
    [
        ([waits(0, 3), waits(1, 3), waits(1, 3)], "several of them say that they are rank 1", True),
        ([waits(0), waits(1, port="2")], "different ports", True),
        ([waits(0), ENDED], "already ended on gpu02", True),
        ([BUSY, waits(1, size=1)], "rank 1 in a group of 1", True),
        ([waits(0, at="nat", here=False), waits(1, at="nat")], "nothing answers at nat", False),
    ],
)
def test_those_that_cannot_are_stopped_with_the_reason(worlds, why, is_soon):
    found = judge(find_deadlock, *worlds)
    assert (why in found.notice.text, found.patience < 5) == (True, is_soon)


def test_independent_nodes_may_wait_for_others_from_outside():
    worlds = waits(0, size=4), waits(1, size=4)
    assert "wait for 4 nodes" in judge(find_deadlock, *worlds).notice.text
    assert judge(find_deadlock, *worlds, independent=True) is None


@pytest.mark.parametrize(
    ("worlds", "is_split"),
    [
        ([trains(0, 2), trains(1, 2)], False),
        ([trains(0, 1, before=[(0, 2)]), trains(1, 2)], False),
        ([trains(0, 2), trains(0, 1, before=[(1, 2)])], False),
        ([trains(0, 1, before=[(0, 2)]), trains(0, 1, before=[(1, 2)])], True),
        ([trains(0, 2), trains(1, 2), trains(0, 1)], True),
        ([trains(0, 2), trains(1, 2)] * 2, True),
    ],
)
def test_only_separate_runs_fail(worlds, is_split):
    assert (judge(review_world, *worlds) is not None) == is_split
    assert judge(review_world, *worlds, independent=True) is None
    assert judge(review_world, *worlds, allow="apart") is None


def changed(world, **facts):
    return {**world, "trainers": [world["trainers"][0] | {"is_sure": False} | facts]}


@pytest.mark.parametrize(
    ("facts", "is_firm"),
    [
        ({}, True),
        ({"is_grouped": False, "library": "lightning"}, True),
        ({"is_grouped": False}, False),
        ({"is_mute": True, "size": 2, "is_sure": True}, True),
        ({"is_mute": True, "size": 2}, False),
    ],
)
def test_a_job_is_stopped_only_after_a_minute_and_on_firm_evidence(facts, is_firm):
    ranks = (0, facts.get("size", 1) - 1)
    early = [changed(trains(rank, facts.get("size", 1)), **facts) for rank in ranks]
    late = [changed(one, **facts, is_lasting=True) for one in early]
    assert judge(find_split, *early) is None
    assert (judge(find_split, *late) is not None) == is_firm
    assert judge(review_world, *late) is not None


@pytest.mark.parametrize(
    ("group", "fit", "is_split"),
    [
        ({"since": 2}, {}, False),
        ({"since": 0, "has_trained": True}, {}, False),
        ({"since": 0}, {}, True),
        ({"since": 2}, {"is_lasting": True}, True),
    ],
)
def test_a_small_fit_beside_the_common_work_is_healthy(group, fit, is_split):
    fitting = changed(trains(0, 1), is_grouped=False, since=1, **fit)
    worlds = [fitting | {"joined": [trains(n, 2)["joined"][0] | group]} for n in range(2)]
    assert (judge(review_world, *worlds) is not None) == is_split


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        (["--nnodes 1 --node_rank 0", "--nnodes 1 --node_rank 1"], "--nnodes 1 is wrong"),
        (["--nnodes 2 --node-rank 0"] * 2, "--node_rank 0 is wrong"),
        (["--nnodes 2 --master_addr localhost"] * 2, "--master_addr localhost is wrong"),
        (["--master_port 1", "--master_port 2"], "--master_port differs"),
        (["--rdzv_backend c10d"] * 2, "--rdzv_backend needs --rdzv_endpoint"),
        ([f"--rdzv_backend c10d --rdzv_endpoint gpu01:1 --rdzv_id {n}" for n in "12"], "--rdzv_id"),
        (["--nnodes 1:2 --master_addr gpu01 --master_port 1"] * 2, "in Python, let init_process"),
    ],
)
def test_the_advice_names_what_is_wrong(flags, advice):
    worlds = [changed(trains(0, 1), flags=f"torchrun {one}") for one in flags]
    hint = judge(review_world, *worlds).hint
    assert hint.startswith(advice) and ";" not in hint


NCCL = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, "


@pytest.mark.parametrize(
    ("text", "is_of_others", "hint"),
    [
        (f"{NCCL}ncclUnhandledCudaError\nCuda failure 2 'out of memory'", False, "batch size"),
        (f"{NCCL}ncclInvalidUsage\nDuplicate GPU detected : rank 0", False, "set_device"),
        (f"{NCCL}ncclRemoteError: A call failed", True, "sshlaunch check"),
        (
            "CUDA out of memory, skipped\nWatchdog caught collective operation timeout",
            True,
            "check",
        ),
        ("    os.environ['DATA']\n    ~~~^^^\n  File x\nKeyError: 'DATA'", False, "-x DATA"),
        ("job.sh: line 3: DATA: unbound variable", False, "-x DATA"),
        ("job.sh: line 3: conda: command not found", False, "--setup"),
    ],
)
def test_an_error_is_told_by_its_last_cause(text, is_of_others, hint):
    assert (is_communication_error(text), hint in hint_for(text)) == (is_of_others, True)


@pytest.mark.parametrize(("number", "ours", "others"), [("1", "0", "1"), ("2", "0-1", "0")])
def test_deepspeed_on_one_node_runs_only_if_it_would_take_our_gpus(number, ours, others):
    command = Command("program", ("deepspeed", "--num_gpus", number, "ds.py"))
    refuse_deepspeed(command, 1, ours)
    with pytest.raises(Refused, match="would choose GPUs by itself"):
        refuse_deepspeed(command, 1, others)
