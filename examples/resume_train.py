"""Training that survives a restart: it saves checkpoints, and resumes from the last one.

    sshlaunch run -H hostfile --sync --max-restarts 3 examples/resume_train.py --kill-rank 1

Rank 0 saves, and every rank loads. With --sync, the nodes need no shared disk for that.
"""

import argparse
import hashlib
import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def save(path: Path, state: dict) -> None:
    """By rename, so that a kill never leaves half a checkpoint."""
    torch.save(state, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    parser.add_argument("--kill-rank", type=int, help="kill this rank in the first attempt")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(0)
    teacher = torch.randn(16, 1)
    model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    first_step = 0
    if options.checkpoint.exists():
        saved = torch.load(options.checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["step"]
        print(f"resuming from step {first_step}")

    first_attempt = os.environ["SSHLAUNCH_RESTART_COUNT"] == "0"
    for step in range(first_step, options.steps):
        if first_attempt and rank == options.kill_rank and step == options.steps // 2 + 5:
            os.kill(os.getpid(), signal.SIGKILL)
        # The data depends only on the step and the rank, so a repeated step repeats exactly.
        generator = torch.Generator().manual_seed(step * dist.get_world_size() + rank)
        inputs = torch.randn(32, 16, generator=generator)
        loss = nn.functional.mse_loss(model(inputs), inputs @ teacher)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and (step + 1) % 10 == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save(options.checkpoint, {**state, "step": step + 1})

    weights = b"".join(parameter.detach().numpy().tobytes() for parameter in model.parameters())
    print(f"final weights {hashlib.sha256(weights).hexdigest()[:16]}")
    del model  # if the model outlives the process group, gloo can deadlock when it is freed
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
