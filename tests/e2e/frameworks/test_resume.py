"""Unedited scripts crash and resume on nodes that share no disk, and end with the same weights."""

import re
import textwrap

import pytest

from tests.e2e.frameworks import venvs
from tests.harness.files import Project

pytestmark = pytest.mark.timeout(3600)  # the first test installs the frameworks

# Each step's samples depend on the step and the rank, so a wrong step gives other weights.
COMMON = """
    import hashlib, os, torch, torch.distributed as dist
    STEPS = 12
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
    def samples(step):
        seed = 100 * step + dist.get_rank()
        return torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))
    def may_crash(step):
        crashes = os.environ["CRASHES"].split() + ["-1"]
        print(f"\\nstep {step}.")
        if step == int(crashes[int(os.environ["SSHLAUNCH_RESTART_COUNT"])]):
            dist.barrier()
            os._exit(3)
    def report(tensors):
        numbers = [one.detach().flatten().tolist() for one in tensors]
        print(f"\\nweights {hashlib.sha256(str(numbers).encode()).hexdigest()}")
"""
NANOGPT = """
    from common import *
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    dist.init_process_group("gloo")
    first = 0
    if os.path.exists("out/ckpt.pt"):
        saved = torch.load("out/ckpt.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first = saved["step"] + 1
    wrapped = torch.nn.parallel.DistributedDataParallel(model)
    for step in range(first, STEPS):
        may_crash(step)
        optimizer.zero_grad()
        wrapped(samples(step)).square().mean().backward()
        optimizer.step()
        if step % 2 and dist.get_rank() == 0:
            os.makedirs("out", exist_ok=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save({**state, "step": step}, "out/ckpt.pt")
    report(model.parameters())
    del wrapped
    dist.destroy_process_group()
"""
DCP = """
    from common import *
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    dist.init_process_group("gloo")
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    def state(step):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}
    first = 0
    if os.path.exists("ckpt"):
        dcp.load(saved := state(0), checkpoint_id="ckpt")
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"] + 1
    for step in range(first, STEPS):
        may_crash(step)
        optimizer.zero_grad()
        model(samples(step)).square().mean().backward()
        optimizer.step()
        if step % 2:
            dcp.save(state(step), checkpoint_id="ckpt")
    report(one.full_tensor() for one in model.parameters())
    dist.destroy_process_group()
"""
DEEPSPEED = """
    import deepspeed
    from common import *
    deepspeed.ops.__compatible_ops__.clear()  # or each node compiles C++ for minutes
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 1}}
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.load_checkpoint("ckpt")
    for step in range(engine.global_steps, STEPS):
        may_crash(step)
        engine.backward(engine(samples(step)).square().mean())
        engine.step()
        if step % 2:
            engine.save_checkpoint("ckpt")
    report(model.parameters())
"""
# With dropout, a rank that misses its saved random state ends with other weights.
TRAINER = """
    from common import *
    import transformers
    from transformers.trainer_utils import get_last_checkpoint
    config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": one, "labels": one} for one in torch.randint(32, (200, 8))]
    class Crash(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            may_crash(state.global_step)
    arguments = transformers.TrainingArguments(
        "out", max_steps=STEPS, save_steps=2, save_total_limit=2, use_cpu=True, report_to="none",
        learning_rate=0.01, per_device_train_batch_size=2, disable_tqdm=True,
    )
    last = get_last_checkpoint("out") if os.path.isdir("out") else None
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Crash])
    trainer.train(resume_from_checkpoint=last)
    report(model.parameters())
    if dist.get_rank() == 0:
        print("\\nkept", *sorted(one for one in os.listdir("out") if "checkpoint" in one))
"""


@pytest.mark.parametrize("script", ["NANOGPT", "DCP", "DEEPSPEED", "TRAINER"])
def test_a_job_that_crashes_twice_ends_as_one_that_never_did(lab, script):
    python = venvs.ensure("trainer" if script == "TRAINER" else "launchers") / "bin/python"
    project = Project(lab)
    project.write({"common.py": textwrap.dedent(COMMON)})
    project.write({"train.py": textwrap.dedent(globals()[script])})

    def train(crashes):
        words = ["--sync", "--fresh", "--python", python, "--max-restarts", 2, "--grace", 5]
        words += ["-x", f"CRASHES={crashes}", "-x", "HF_HUB_OFFLINE=1", "train.py"]
        job = lab.begin(*words, cwd="/tmp/proj")
        assert job.process.wait(900) == 0, job
        return job

    whole, crashed = train(""), train("5 9")
    weights = re.findall(r"weights (\w+)", whole.stdout + crashed.stdout)
    assert len(weights) == 4 and len(set(weights)) == 1, crashed
    for rank in (0, 1):
        steps = re.findall(rf"^\[\S+:{rank}\] step (\d+)\.", crashed.stdout, re.MULTILINE)
        assert list(map(int, steps)) == [*range(6), *range(4, 10), *range(8, 12)], crashed
    assert "\nwarning:" not in whole.stderr, whole
    if script == "TRAINER":
        assert "kept checkpoint-10 checkpoint-12" in crashed.stdout
