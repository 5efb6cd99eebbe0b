"""Other launchers, unedited, on two nodes: one world, or the command that gives one."""

import json
import re
import shlex

import pytest

from tests.e2e.frameworks import venvs
from tests.harness.patches import assert_rows_apply

pytestmark = pytest.mark.timeout(3600)  # the first test installs them

# Each rank has its own samples, so equal weights at the end prove an exchange.
COMMON = """
    import torch
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def samples():
        torch.seed()
        return torch.randn(8, 4)
    def report(label="done"):
        size = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        # One write, since ranks that a framework starts share a pipe with its progress bar.
        print(end=f"\\n{label}: world {size}, weights {model.weight.sum().item():.6f}\\n")
"""
ACCELERATE = """
    from common import *
    from accelerate import Accelerator
    accelerator = Accelerator()
    wrapped, stepper = accelerator.prepare(model, optimizer)
    for _ in range(3):
        accelerator.backward(wrapped(samples()).square().mean())
        stepper.step()
    report()
    accelerator.end_training()
"""
DEEPSPEED = """
    import argparse, deepspeed
    from common import *
    parser = argparse.ArgumentParser()
    parser.add_argument("--local_rank", type=int, default=-1)
    deepspeed.ops.__compatible_ops__.clear()  # or each node compiles C++ for minutes
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 8}
    engine, *_ = deepspeed.initialize(parser.parse_args(), model, optimizer, config=config)
    for _ in range(3):
        engine.backward(engine(samples()).square().mean())
        engine.step()
    report()
"""
LIGHTNING = """
    import json, sys, lightning
    from common import *
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model
        def training_step(self, batch):
            return self.model(samples()).square().mean()
        def configure_optimizers(self):
            return optimizer
    options = dict(max_steps=3, logger=False, enable_checkpointing=False, **json.loads(sys.argv[1]))
    lightning.Trainer(**options).fit(Module(), torch.utils.data.DataLoader(range(99)))
    report()
"""
HYDRA = """
    import hydra
    from common import *
    @hydra.main(version_base=None)
    def main(config):
        torch.distributed.init_process_group("gloo")
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
        wrapped(samples()).square().mean().backward()
        optimizer.step()
        report(f"done {config.lr}")
        del wrapped  # if it outlives its group, gloo's teardown can deadlock on the GIL
        torch.distributed.destroy_process_group()
    main()
"""
PLAIN = """
    from common import *
    torch.distributed.init_process_group("gloo")
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    wrapped(samples()).square().mean().backward()
    optimizer.step()
    report()
    torch.distributed.destroy_process_group()
"""
SHARED_CONFIG = """
    compute_environment: LOCAL_MACHINE
    distributed_type: {}
    machine_rank: 0
    main_process_ip: 10.77.0.99
    main_process_port: 29500
    num_machines: 2
    num_processes: 2
    gpu_ids: 0,1
    use_cpu: {}
"""


@pytest.fixture
def run(lab):
    venv = venvs.ensure("launchers")
    scripts = {"acc": ACCELERATE, "ds": DEEPSPEED, "lit": LIGHTNING, "sweep": HYDRA, "plain": PLAIN}
    for name, text in {"common": COMMON, **scripts}.items():
        lab.write(f"{name}.py", text)
    variables = {"VIRTUAL_ENV": venv, "UV_OFFLINE": 1, "TORCH_COMPILE_DISABLE": 1}
    lab.hosts += ["--python", venv / "bin/python"]
    lab.hosts += [f"--env={name}={value}" for name, value in variables.items()]
    return lab.run


def assert_one_world(job, size, runs=1):
    ends = re.findall(r"(done.*): world (\d+), weights (\S+)", job.stdout)
    assert (len(ends), len(set(ends))) == (size * runs, runs), job
    assert {world for _, world, _ in ends} == {str(size)}, job
    assert "\nwarning:" not in job.stderr and "\nhint:" not in job.stderr, job


def advised(job):
    return shlex.split(re.search(r"use: sshlaunch run (.*)", job.stderr)[1])


@pytest.mark.parametrize("each", [1, 2])
def test_accelerate_launch(run, each):
    assert_one_world(run("--nproc-per-node", each, "accelerate", "launch", "acc.py"), 2 * each)


@pytest.mark.parametrize(("kind", "use_cpu"), [("MULTI_CPU", "true"), ("MULTI_GPU", "false")])
def test_accelerate_launch_with_a_config_that_all_nodes_share(lab, run, kind, use_cpu):
    lab.write("config.yaml", SHARED_CONFIG.format(kind, use_cpu))
    assert_one_world(run("-c", "accelerate launch --config_file config.yaml acc.py"), 2)


def test_accelerate_as_a_module_and_then_for_a_step_on_one_node(run):
    text = "python -m accelerate.commands.launch acc.py; [ $node_rank = 1 ] || accelerate launch"
    job = run("-c", f"{text} --num_processes 1 acc.py")
    assert sorted(re.findall(r"world (\d)", job.stdout)) == ["1", "2", "2"]
    assert "\nwarning:" not in job.stderr


def test_accelerate_with_a_machine_rank_that_all_nodes_share_is_stopped(run):
    job = run("accelerate", "launch", "--num_machines", 2, "--machine_rank", 0, "acc.py", status=1)
    assert "accelerate launch runs with --num_machines 2 --machine_rank 0" in job.stderr


def test_deepspeed(run):
    refused = run("deepspeed", "--num_gpus", "2", "ds.py", status=125)
    assert_one_world(run(*advised(refused)), 4)


def test_deepspeed_in_a_script(run):
    apart = run("-c", "deepspeed --num_gpus 1 --master_port 2950$node_rank ds.py", status=1)
    assert "hint: start ds.py with `torchrun`" in apart.stderr
    assert_one_world(run("-c", "torchrun ds.py"), 2)


@pytest.mark.parametrize("each", [1, 2])
def test_lightning(run, each):
    apart = run("--nproc-per-node", each, "lit.py", "{}", status=1)
    assert "hint: give Lightning's Trainer" in apart.stderr, apart
    found = re.search(r'num_nodes=(\d), devices=(\d), strategy="(\w+)"', apart.stderr)
    options = {"num_nodes": int(found[1]), "devices": int(found[2]), "strategy": found[3]}
    assert_one_world(run("--nproc-per-node", each, "lit.py", json.dumps(options)), 2 * each)


def test_lightning_that_starts_its_own_ranks(run):
    job = run("-c", """python lit.py '{"devices": 2}'""", status=1)
    assert "num_nodes=2" in job.stderr.splitlines()[-1], job
    assert_one_world(run("-c", """python lit.py '{"devices": 2, "num_nodes": 2}'"""), 4)


def test_hydra(run):
    assert_one_world(run("sweep.py", "+lr=1"), 2)
    assert_one_world(run("sweep.py", "--multirun", "+lr=1,2,3"), 2, runs=3)


def test_uv_run(run):
    failed = run("--nproc-per-node", 2, "uv", "run", "plain.py", status=1)
    assert_one_world(run("--nproc-per-node", 2, *advised(failed)), 4)
    assert_one_world(run("uv", "run", "torchrun", "plain.py"), 2)


def test_every_patch_of_the_hook_applies(local):
    python = venvs.ensure("launchers") / "bin/python"
    assert_rows_apply(local, ["torch", "accelerate"], "--python", python)
