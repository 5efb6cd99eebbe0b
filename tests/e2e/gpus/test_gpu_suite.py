"""Runs the tests of `make test-gpu` against simulated GPUs, so that they work when a GPU comes."""

import shutil
import site
import sys
import venv

import pytest

from tests.harness.launcher import ROOT
from tests.harness.nvidia import Gpus

pytestmark = pytest.mark.slow


def python_with_simulated_cuda(folder):
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    shutil.copy(ROOT / "tests/harness/nvidia/cuda.py", packages / "simulated_cuda.py")
    (packages / "cuda.pth").write_text(f"{site.getsitepackages()[0]}\nimport simulated_cuda\n")
    return folder / "bin/python"


@pytest.mark.timeout(600)
@pytest.mark.parametrize("count", [1, 3])
def test_the_suite_passes(make_cluster, count):
    cluster = make_cluster(1)
    gpus = Gpus(cluster.bin("node1"), count)
    gpus.occupy(0, name="/usr/bin/kwin_wayland", memory=25, kind="C+G")
    env = {"GPU_PYTHON": python_with_simulated_cuda(cluster.shared / "venv")}
    argv = [sys.executable, "-m", "pytest", "-s", "-p", "no:cacheprovider", "tests/e2e/gpu_real"]
    done = cluster.run("node1", argv, cwd=ROOT, env=env, timeout=500)
    assert (done.returncode, "5 passed" in done.stdout) == (0, True), done.stdout
    assert done.stdout.count("(NVIDIA H100") == min(count, 2)
