"""`make test-gpu`: this machine's own GPUs, with no root and no sshd. It takes only free ones.

The jobs run in $GPU_PYTHON, which needs a CUDA build of torch, and does not need sshlaunch.
"""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.launcher import Launcher

PYTHON = os.environ.get("GPU_PYTHON", "")
JOB = str(Path(__file__).with_name("job.py"))
ASK_TORCH = """
import torch
print(f"torch {torch.__version__}, built for CUDA {torch.version.cuda}")
assert torch.cuda.is_available(), "torch cannot use CUDA"
assert torch.distributed.is_nccl_available(), "torch has no NCCL"
"""

pytestmark = pytest.mark.skipif(not PYTHON, reason="run these with `make test-gpu`")


class Machine(Launcher):
    """A launcher whose only host is this machine, with one or two of its free GPUs."""

    def __init__(self, folder, python):
        super().__init__(folder)
        self.python = python
        free = [gpu for gpu in self.census().values() if gpu["free"]]
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            allowed = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            free = [gpu for gpu in free if str(gpu["index"]) in allowed or gpu["uuid"] in allowed]
        self.gpus = free[:2]
        indices = ",".join(str(gpu["index"]) for gpu in self.gpus)
        self.hosts = ["-w", f"localhost slots={len(self.gpus)} gpus={indices}"]
        self.hosts += ["--python", python, "--gpu", len(self.gpus)]
        if "LD_LIBRARY_PATH" in os.environ:
            self.hosts += ["-x", f"LD_LIBRARY_PATH={os.environ['LD_LIBRARY_PATH']}"]

    def census(self):
        listed = json.loads(self.call("gpus", "-w", "localhost", "--json").stdout)
        return {gpu["uuid"]: gpu for gpu in listed}

    def ours(self):
        """How our GPUs stand now."""
        now = self.census()
        return [now[gpu["uuid"]] for gpu in self.gpus]

    def until_free(self):
        wait_until(lambda: all(gpu["free"] for gpu in self.ours()), "the GPUs to be free")


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    python = shutil.which(os.path.expanduser(PYTHON))
    advice = "name a Python with a CUDA build of torch: make test-gpu GPU_PYTHON=/path/to/python"
    if not python:
        pytest.exit(f"there is no Python at {PYTHON}; {advice}", 1)
    python = os.path.abspath(python)
    asked = subprocess.run([python, "-c", ASK_TORCH], capture_output=True, text=True)
    if asked.returncode:
        said = ": ".join([*asked.stdout.splitlines(), *asked.stderr.splitlines()[-1:]])
        pytest.exit(f"{python}: {said}; {advice}", 1)
    machine = Machine(tmp_path_factory.mktemp("gpu").resolve(), python)
    if not machine.gpus:
        pytest.exit("no GPU is free; `sshlaunch gpus -w localhost` shows who has them", 1)
    names = ", ".join(f"GPU {gpu['index']} ({gpu['model']})" for gpu in machine.gpus)
    print(f"\nThe jobs run in {python} ({asked.stdout.strip()}), on {names}.")
    return machine


@pytest.fixture(autouse=True)
def leave_the_gpus_free(machine):
    yield
    for job in machine.jobs().values():
        if job["state"] in ("starting", "running"):
            machine.call("stop", job["id"])
    machine.until_free()


def test_nccl_adds_up_on_the_leased_gpus(machine):
    total = sum(range(len(machine.gpus) + 1))
    expected = [f"sum {total} on {gpu['uuid'].removeprefix('GPU-')}" for gpu in machine.gpus]
    done = machine.run(JOB, "reduce")
    assert sorted(line for line in done.lines if line.startswith("sum")) == sorted(expected)


def test_a_lease_keeps_others_off_and_a_stop_frees_the_memory(machine):
    job = machine.detach(JOB, "hold")
    machine.until_logged(job, "holding", len(machine.gpus))
    for before, gpu in zip(machine.gpus, machine.ours(), strict=True):
        assert (gpu["lease"], [one["id"] for one in gpu["jobs"]]) == ("exclusive", [job])
        grown = (gpu["memory_used_bytes"] or 0) - (before["memory_used_bytes"] or 0)
        assert grown > 1 << 30 or job in [one["job"] for one in gpu["processes"]]
    assert f"job {job}" in machine.run("true", status=125).stderr

    machine.call("stop", job)
    assert [gpu["lease"] for gpu in machine.ours()] == [None] * len(machine.gpus)
    machine.until_free()  # a free GPU has no process, and no memory that is unaccounted for
    machine.run("true")


def test_a_process_from_outside_makes_its_gpu_busy(machine):
    index = machine.gpus[0]["index"]
    env = {**os.environ, "CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": str(index)}
    with subprocess.Popen([machine.python, JOB, "hold"], env=env, stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline().startswith(b"holding")
            assert [gpu["free"] for gpu in machine.ours()] == [False, True][: len(machine.gpus)]
            assert f"GPU {index}: " in machine.run("true", status=125).stderr
        finally:
            other.kill()


def test_the_rank_that_runs_out_of_memory_is_blamed(machine):
    report = machine.run("--grace", 5, JOB, "overflow", status=1).stderr
    verdict = next(line for line in report.splitlines() if line.startswith("error:"))
    assert f"rank {len(machine.gpus) - 1} " in verdict
    assert "CUDA out of memory" in report


def test_check_runs_its_all_reduce_with_nccl(machine):
    report = json.loads(machine.call("check", *machine.hosts, "--json").stdout)
    assert report["all_reduce"]["backend"] == "nccl", report
    assert report["all_reduce"]["world_size"] == len(machine.gpus)
