"""--gpu N, and what a job is told when it shares a GPU."""

from dataclasses import replace

import pytest

from sshlaunch import make_spec
from sshlaunch.plan.demand import demand_of
from sshlaunch.plan.inventory import Holder, Occupant
from sshlaunch.plan.placement import place
from sshlaunch.plan.placement_words import Placed, remarks
from sshlaunch.spec.codec import spec_from_json, spec_to_json
from sshlaunch.spec.model import GpuRequest, Host
from sshlaunch.wire.errors import InputError
from tests.harness.gpus import SHOW, equip, run, shown
from tests.harness.placement import BARE, indices, job, node, placed, share, with_jobs

TWO = GpuRequest(num=2, rank_each=True, j_exclusive=True)


def spec(**options):
    return make_spec(command=["train.py"], hosts="ash", **options)


def test_every_way_to_give_the_number(tmp_path):
    (tmp_path / "job.yaml").write_text("gpu: 2\n")
    assert spec(gpu=2).gpu == spec(gpu=" 2").gpu == spec(job=tmp_path / "job.yaml").gpu == TWO
    assert spec_from_json(spec_to_json(spec(gpu=2), values=False)).gpu == TWO


@pytest.mark.parametrize(
    ("value", "hint"),
    [(0, "index 0"), ("0,1", "--include"), (-1, "--gpu none"), (0.5, "number"), (True, "number")],
)
def test_what_is_no_count(value, hint):
    with pytest.raises(InputError, match="--gpu") as caught:
        spec(gpu=value)
    assert hint in caught.value.hint


def test_another_number_of_ranks_is_refused():
    assert spec(gpu=2, nproc_per_node=2).gpu == TWO
    with pytest.raises(InputError, match="so 2 on each node, but --nproc-per-node is 4"):
        spec(gpu=2, nproc_per_node=4)


@pytest.mark.parametrize("slots", [None, 1, 8])
def test_it_takes_free_gpus_whatever_the_slots(slots):
    inventory = with_jobs(node(4, gpu0={"processes": (Occupant(7),)}), shared=[2])
    host = Host("ash", slots=slots, slots_from_repeats=slots == 8)
    given = share(job(2), inventory, host)
    assert (given.nproc, given.gpus, given.rank_env) == (2, "1,3", ())
    assert given.env == {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": "1,3"}
    assert placed(job(3), inventory, host).text == "needs 3 GPUs, has 2 of 4 free"
    assert indices(placed(job(1), inventory, replace(host, gpus=(0, 3)))) == [3]


def test_sharing_says_with_whom():
    inventory = node(4, gpu0={"processes": (Occupant(7, "python", "lee"),)})
    inventory = inventory.with_job(Holder("j1", "kim", gpus=("GPU-ash1",), mine=True))
    inventory = inventory.with_job(Holder("j2", "lee", gpus=("GPU-ash2",)))

    def said(request):
        demand = demand_of(job(request), BARE, inventory)
        nodes = [Placed("ash", demand, inventory, place(demand, inventory), {})]
        return [notice[:2] for notice in remarks(job(request), nodes)]

    assert said("num=1") == []
    assert said("num=2") == [("info", "ash: GPU 1: shared with job j1 (kim, shared)")]
    short = place(demand_of(job("num=3"), BARE, inventory), inventory)
    assert [index for index, _ in short.obstacles] == [0, 2]
    assert said("num=4:mode=shared") == [
        ("info", "ash: GPU 0: shared with pid 7 (lee, python)"),
        ("info", "ash: GPU 1: shared with job j1 (kim, shared)"),
        ("info", "ash: GPU 2: shared with job j2 (lee, shared)"),
    ]


def test_the_key_of_a_shared_daemon_is_that_of_the_first_release():
    assert demand_of(job("mps=yes,shared"), BARE, node(1)).mps_key == "cbd41e1c65904b4a"


def test_a_job_and_its_restart_on_a_workstation(make_lab):
    lab = make_lab(1)
    (gpus,) = equip(lab, 3)
    gpus.occupy(0, name="/usr/bin/kwin_wayland", memory=25, kind="C+G")
    gpus.occupy(1, pid=424243)
    command = f"{SHOW}; test $SSHLAUNCH_RESTART_COUNT = 1"
    done = run(lab, "node1:8", "--gpu", 2, "--max-restarts", 1, "-c", command)
    assert done.lines == ["node1 2 0,2"] * 2
    assert "GPU 1" not in done.stderr

    assert "--allow busy-gpu" in run(lab, "node1", "--gpu", "num=3", "true", status=125).stderr
    done = run(lab, "node1", "--gpu", "num=3:mode=shared", "-c", SHOW)
    assert shown(done) == {"node1": "3 0,1,2"}
    assert "sshlaunch: node1: GPU 1: shared with pid 424243 (python)" in done.stderr
