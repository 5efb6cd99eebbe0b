"""What each rank of the all-reduce runs. It is sent as text, and needs only Python 3.8 and torch.

A rank says where it is before each step that may hang, so that a timeout can name the slow node.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
import time
from typing import Any

MARK = "sshlaunch-check:"
CPU_BYTES, GPU_BYTES = 16 << 20, 256 << 20
BACKENDS = {"cuda": "nccl", "xpu": "xccl", "npu": "hccl"}  # AMD's devices count as cuda
MOST_ROUNDS = 10


def say(**words: object) -> None:
    line = json.dumps({"rank": int(os.environ["RANK"]), **words})
    os.write(1, f"\n{MARK}{line}\n".encode())


def find_device(torch: Any, dist: Any) -> str | None:
    """Return the kind of device that this rank can run collectives on."""
    if importlib.util.find_spec("torch_npu"):
        importlib.import_module("torch_npu")
    for device, backend in BACKENDS.items():
        has_device = hasattr(torch, device) and getattr(torch, device).is_available()
        if has_device and getattr(dist, f"is_{backend}_available", bool)():
            return device
    return None


def agree_on_backend(store: Any, world: int, own: str) -> str:
    """Choose one backend for all ranks. If each chose alone, one bad GPU would cause a hang."""
    store.add(f"check/{own}", 1)
    if store.add("check/asked", 1) == world:
        store.set("check/backend", own if store.add(f"check/{own}", 0) == world else "gloo")
    return str(store.get("check/backend").decode())


def main(may_use_gpus: bool) -> None:
    say(stage="importing")
    os.environ.update(
        NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET", NCCL_DEBUG_FILE="/dev/stdout"
    )
    torch = importlib.import_module("torch")
    dist = importlib.import_module("torch.distributed")
    gpu = find_device(torch, dist) if may_use_gpus else None
    if gpu == "cuda":
        say(nccl=".".join(map(str, torch.cuda.nccl.version())))
    if gpu:
        devices = getattr(torch, gpu)
        devices.set_device(int(os.environ["LOCAL_RANK"]) % devices.device_count())

    say(stage="joining", has_gpu=bool(gpu) if may_use_gpus else None)
    store, rank, world = next(dist.rendezvous("env://"))
    backend = agree_on_backend(store, world, BACKENDS.get(gpu or "", "gloo"))
    dist.init_process_group(backend, store=store, rank=rank, world_size=world)

    say(stage="reducing", backend=backend)
    device, size = ("cpu", CPU_BYTES) if backend == "gloo" else (gpu, GPU_BYTES)
    data = torch.full((size // 4,), rank + 1, dtype=torch.int32, device=device)

    def seconds_each(rounds: int) -> float:
        started = time.perf_counter()
        for _ in range(rounds):
            dist.all_reduce(data)
        data[0].item()  # waits for the GPU
        return (time.perf_counter() - started) / rounds

    seconds_each(1)
    sums = [data.min().item(), data.max().item()]
    data.zero_()
    # Run for about a second, measured by the slowest rank.
    rounds = torch.tensor([min(MOST_ROUNDS, int(1 / seconds_each(1)) + 1)], device=device)
    dist.all_reduce(rounds, dist.ReduceOp.MIN)
    seconds = seconds_each(rounds.item())
    say(stage="done", world=dist.get_world_size(), sums=sums, bytes=size, seconds=seconds)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(may_use_gpus=sys.argv[-1] == "gpu")
