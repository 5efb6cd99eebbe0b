"""Real training, with the image's own torch and torchrun."""

import json
import shutil
import sys

import pytest

from tests.e2e.containers import image
from tests.e2e.debugging.scenes import FAULTY
from tests.e2e.world.scripts import TRAIN, assert_silent, run_apart
from tests.harness.launcher import ROOT

CALLER = """
import sys, sshlaunch
def look(word):
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    total = torch.tensor(dist.get_rank() + 1)
    dist.all_reduce(total)
    dist.destroy_process_group()
    return word, total.item(), open("/etc/marker").read().strip()
hostfile, image, *mounts = sys.argv[1:]
print(sshlaunch.call(look, "sum", hostfile=hostfile, image=image, mount=mounts))
"""


@pytest.fixture(scope="session")
def with_torch(shared_site):
    """Loading torch into an engine's store takes minutes, so there it is a mount of the image."""
    tree = shared_site.images / "torch"
    if not tree.exists():
        image.add_torch(image.build(tree))
    if shared_site.runtime == "apptainer":
        return ["--image", tree]
    return ["--image", shared_site.image, f"--mount={tree}{image.PACKAGES}:{image.PACKAGES}:ro"]


def test_the_example_trains_one_model(site, with_torch):
    shutil.copy(ROOT / "examples/ddp_train.py", site.folder)
    assert_silent(job := site.run(*with_torch, "ddp_train.py"))
    sums = [line.split()[-1] for line in job.lines if "weights sum" in line]
    assert len(sums) == 2 and sums[0] == sums[1], job


def test_a_function_is_called_inside_the_image(site, with_torch):
    site.write("caller.py", CALLER)
    words = [str(word).removeprefix("--mount=") for word in with_torch[1:]]
    caller = site.call("caller.py", site.cluster.hostfile, *words, program=[sys.executable])
    assert caller.stdout.splitlines()[-1] == str([("sum", 3, "inside")] * 2), caller


def test_the_culprit_is_named(site, with_torch):
    site.write("faulty.py", FAULTY)
    job = site.run(*with_torch, "--rank-order=hostfile", "faulty.py", "raises", 1, "gloo", status=1)
    last = job.stderr.splitlines()[-1]
    assert last == "error: rank 1 on node2 raised ValueError: bad batch"


def test_nodes_that_train_apart_are_warned_of(site, with_torch):
    site.write("train.py", TRAIN)
    site.write("job.sh", "export PYTHONPATH=$PWD\ntorchrun --standalone train.py")
    assert "in a world of 1" in run_apart(site, *with_torch, "job.sh")


def test_check_looks_into_the_image(site, with_torch):
    report = site.call("check", *site.hosts, *with_torch)
    for words in (f"starts, with {site.runtime}", image.PREFIX, "all-reduce"):
        assert words in report.stdout, report
    report = site.call("check", *site.hosts, "--image", site.image, "--json", status=125)
    assert "torch" in [one["check"] for one in json.loads(report.stdout)["findings"]]
    report = site.call("check", *site.hosts, "--image", "./typo.sif", status=125)
    assert "typo.sif does not exist" in report.stdout
