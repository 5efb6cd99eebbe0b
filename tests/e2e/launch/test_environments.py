"""Real conda, and an old torch. Both are large downloads, kept between runs."""

import os
import re
import shutil
import subprocess

import pytest

from tests.e2e.debugging import scenes
from tests.harness.launcher import ROOT, require
from tests.harness.patches import assert_rows_apply
from tests.harness.pythons import assert_install_runs_the_main_job, old_python

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def old_torch():
    python = ROOT / ".venv-old-torch/bin/python"
    if not python.with_name("torchrun").exists():
        subprocess.run([old_python(), "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "torch==2.4.1", "numpy"], check=True)
    return python


@pytest.fixture
def old_lab(make_lab, old_torch):
    lab = make_lab(visible=[old_torch.resolve().parents[1]])
    lab.hosts += ["--python", old_torch]
    return lab


def test_torch_2_4_on_python_3_8_trains(old_lab):
    job = old_lab.run(ROOT / "examples/ddp_train.py")
    sums = re.findall(r"of 2 done, weights sum to (\S+)", job.stdout)
    assert (len(sums), len(set(sums))) == (2, 1)
    assert "warning:" not in job.stderr


def test_every_patch_applies_to_torch_2_4(local, old_torch):
    assert_rows_apply(local, ["torch"], "--python", old_torch)


def test_torch_2_4_on_python_3_8_names_the_culprit(old_lab):
    old_lab.write("faulty.py", scenes.FAULTY)
    job = old_lab.run("--rank-order", "hostfile", "faulty.py", "7", "1", "gloo", status=7)
    assert "rank 1 on node2" in job.stderr.splitlines()[-1]


def test_an_install_from_git_runs_the_main_job(local):
    assert_install_runs_the_main_job(local, "git")


def test_conda_activate(lab):
    base = ROOT / ".venv-conda"
    mamba = require(shutil.which("micromamba"), "micromamba, to install conda")
    for prefix, package in ((base, "conda"), (base / "envs/train", "python=3.12")):
        if not (prefix / "bin/python").exists():
            create = [mamba, "create", "-y", "-p", prefix, "-c", "conda-forge", package]
            subprocess.run(create, check=True)
    for name in lab.cluster.names:
        os.symlink(base, lab.cluster.path(name, "miniforge3"))
    lab.write("job.py", "import os, sys; print(sys.version[:4], os.environ['CONDA_DEFAULT_ENV'])")
    assert (
        lab.run("--setup", "conda activate train", "--per-rank", "job.py").lines
        == ["3.12 train"] * 2
    )
    refused = lab.run("--setup", "conda activate nope", "true", status=125)
    assert "Could not find conda environment: nope" in refused.stderr
