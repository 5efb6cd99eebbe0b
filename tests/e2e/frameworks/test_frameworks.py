"""The examples, with the real frameworks, through `sshlaunch run` on two nodes with no way out."""

import json
import re
import shutil
import signal
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.e2e.frameworks import venvs
from tests.harness.cluster.processes import wait_until

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[2] / "examples/frameworks"
STEPS = 3
ENDLESS = 10**7
PATIENCE = 900

pytestmark = pytest.mark.timeout(3600)  # the first test of a framework installs it

# What a machine without GPUs or internet has to add. Later options win over the examples' own.
TRAINER = "--use_cpu true --bf16 false --hidden_size 32 --layers 2 --max_steps {steps}"
LLAMAFACTORY = "model_name_or_path=tiny use_cpu=true bf16=false max_steps={steps}"
SWIFT = (
    "--model tiny --model_type qwen2 --template qwen2_5 --check_model false --use_hf true "
    "--use_cpu true --torch_dtype float32 --max_steps {steps}"
)
MEGATRON = (
    "--num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 8 --vocab-size 64 "
    "--lr 0.01 --tensor-model-parallel-size {world} --train-iters {steps}"
)
COMMANDS = {
    "trainer": f"trainer.sh {TRAINER}",
    "llamafactory-long": f"llamafactory.sh {LLAMAFACTORY}",
    "llamafactory-short": f"llamafactory-cli train train.yaml {LLAMAFACTORY}",
    "swift-long": f"swift.sh {SWIFT}",
    "swift-short": f"swift sft --dataset chat.jsonl --tuner_type lora --report_to none {SWIFT}",
    "megatron": f"megatron.sh {MEGATRON}",
}


class Job:
    """One example, copied to a folder that the nodes share, and started from the head."""

    def __init__(self, lab, example, *, nnodes=2, per_node=1, steps=STEPS, extra=()):
        self.framework = example.split("-")[0]
        python = venvs.ensure(self.framework) / "bin/python"
        self.world = nnodes * per_node
        self.folder = shutil.copytree(EXAMPLES, lab.folder / f"{example}-{self.world}")
        (self.folder / "probes").mkdir()
        if self.framework in ("llamafactory", "swift"):
            subprocess.run([python, HERE / "tiny_model.py", self.folder / "tiny"], check=True)
        variables = {
            "PYTHONPATH": HERE / "probe",
            "PROBE_FOLDER": self.folder / "probes",
            "HF_HUB_OFFLINE": 1,
            "OMP_NUM_THREADS": 1,
            "TRAIN_SCRIPT": "megatron_mlp.py",
        }
        self.run = lab.begin(
            *("--python", python, "--nnodes", nnodes, "--nproc-per-node", per_node),
            *(f"--env={name}={value}" for name, value in variables.items()),
            *COMMANDS[example].format(steps=steps, world=self.world).split(),
            *extra,
            cwd=self.folder,
        )

    def finish(self, status=0):
        assert self.run.process.wait(PATIENCE) == status, self.run

    def steps(self):
        """For each step that all ranks took, what the probe saw in each of them."""
        files = (path.read_text().split("\n")[:-1] for path in self.folder.glob("probes/*"))
        ranks = [list(map(json.loads, lines)) for lines in files]
        return list(zip(*ranks, strict=False)) if len(ranks) == self.world else []

    def losses(self, rank):
        found = re.findall(rf"rank {rank} of \d+: step \d+ loss (\S+)", self.run.stdout)
        return list(map(float, found))


def distinct(step, key):
    return len({record[key] for record in step})


def assert_one_world(job, steps):
    for step in steps:
        assert {(r["rank"], r["world"]) for r in step} == {(n, job.world) for n in range(job.world)}
        assert list(Counter(record["node"] for record in step).values()) == [job.world // 2] * 2
        assert all(record["norm"] > 0 for record in step)
        assert distinct(step, "gradients") == 1
        # Equal gradients prove an exchange only if the ranks' own work differs.
        differs = "split_gradients" if job.framework == "megatron" else "tokens"
        assert distinct(step, differs) == job.world, f"ranks have the same {differs}"


@pytest.mark.parametrize(
    ("example", "per_node"),
    [
        ("trainer", 2),
        ("llamafactory-long", 2),
        ("llamafactory-short", 1),
        ("swift-long", 2),
        ("swift-short", 1),
    ],
)
def test_ranks_with_different_samples_step_with_the_same_gradients(lab, example, per_node):
    job = Job(lab, example, per_node=per_node)
    job.finish()
    steps = job.steps()
    assert len(steps) == STEPS
    assert_one_world(job, steps)
    assert list(job.folder.glob("output/**/*.safetensors"))
    assert "\nwarning:" not in job.run.stderr, job.run
    lab.assert_nothing_left()


def test_the_proof_fails_for_ranks_that_train_apart(lab):
    job = Job(lab, "trainer", extra=["--use_cpu", "false"])
    job.finish(1)
    assert "hint: on CPUs, give the Trainer --use_cpu true" in job.run.stderr, job.run
    steps = job.steps()
    assert len(steps) == STEPS
    with pytest.raises(AssertionError, match="ranks have the same tokens"):
        assert_one_world(job, steps)


def test_megatron_split_across_nodes_learns_as_one_process_does(lab):
    alone = Job(lab, "megatron", nnodes=1, steps=10)
    alone.finish()
    split = Job(lab, "megatron", per_node=2, steps=10)
    split.finish()
    steps = split.steps()
    assert len(steps) == len(alone.losses(0)) == 10
    assert_one_world(split, steps)
    assert "\nwarning:" not in split.run.stderr, split.run
    for rank in range(4):
        assert split.losses(rank) == pytest.approx(alone.losses(0), abs=1e-4)
    lab.assert_nothing_left()


@pytest.mark.parametrize("example", COMMANDS)
def test_a_stop_in_the_middle_of_training_leaves_nothing(lab, example):
    job = Job(lab, example, steps=ENDLESS)
    wait_until(lambda: job.steps() or job.run.process.poll() is not None, "a step", PATIENCE)
    assert job.run.process.poll() is None, job.run
    assert_one_world(job, job.steps())
    job.run.send(signal.SIGINT)
    job.finish(130)
    lab.assert_nothing_left()
