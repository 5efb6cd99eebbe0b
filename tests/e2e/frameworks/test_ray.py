"""examples/ray_job.sh with real Ray, on CPUs."""

import signal

import pytest

from tests.e2e.frameworks import venvs
from tests.harness.launcher import ROOT

pytestmark = pytest.mark.timeout(1800)  # the first test installs Ray

# Each node's actor trains a model of its own, in a process group of its own.
DRIVER = """
    import os, sys, time, ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as On

    @ray.remote(num_cpus=0)
    class Learner:
        def step(self):
            import socket, torch, torch.distributed as dist
            if not dist.is_initialized():
                dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
            model = torch.nn.Linear(2, 2)
            model(torch.ones(2)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
            return socket.gethostname()

    ray.init()
    places = [On(node["NodeID"], soft=False) for node in ray.nodes()]
    learners = [Learner.options(scheduling_strategy=one).remote() for one in places]
    def step():
        print("stepped on", *sorted(ray.get([one.step.remote() for one in learners])))
    step()
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.1)
    step()
    sys.exit(int(sys.argv[2]))
"""


def begin(lab, go, status):
    python = venvs.ensure("ray") / "bin/python"
    words = ["--python", python, "--end-with-master", ROOT / "examples/ray_job.sh"]
    return lab.start(
        "run", *lab.hosts, *words, "python", lab.write("driver.py", DRIVER), go, status
    )


def ray_folders(lab):
    folders = (lab.cluster.path(name, "/tmp").glob("ray-*") for name in lab.cluster.names)
    return [one.name for found in folders for one in found]


def test_ctrl_c_leaves_nothing_of_one_job_and_does_not_touch_the_other(lab):
    kept = begin(lab, "go", 0).until("stepped on node1 node2")
    before, folders = {one.pid for one in lab.leftovers()}, ray_folders(lab)
    stopped = begin(lab, "never", 0).until("stepped on node1 node2")
    stopped.send(signal.SIGINT).finish(130)
    left = [" ".join(one.argv) for one in lab.leftovers() if one.pid not in before]
    assert [one for one in left if "ray" in one] == []
    assert ray_folders(lab) == folders

    lab.write("go", "")
    kept.finish(0)
    assert kept.stdout.count("stepped on node1 node2") == 2
    for job in (kept, stopped):
        assert "\nwarning:" not in job.stderr and "apart" not in job.stderr, job
    assert "left running" not in kept.stderr
    assert ray_folders(lab) == []
    lab.assert_nothing_left()


def test_the_job_ends_with_the_status_of_the_driver(lab):
    begin(lab, ".", 7).until("stepped on", 2).finish(7)
    assert ray_folders(lab) == []
    lab.assert_nothing_left()
