"""Makes a CPU build of torch pass for a CUDA build, on the simulated GPUs of this node.

Tensors stay on the CPU and NCCL is gloo. The simulated nvidia-smi lists this process, with what it
has allocated, for as long as it lives.
"""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

STATE = Path(shutil.which("nvidia-smi")).with_name("simulated")
CONTEXT_MIB = 400
chosen = {"device": 0, "mib": CONTEXT_MIB}


def visible():
    gpus = json.loads((STATE / "machine.json").read_text())["gpus"]
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    return gpus if setting is None else [gpus[int(index)] for index in setting.split(",")]


def on_the_cpu(make):
    def allocate(*arguments, device=None, **options):
        if device != "cuda":
            return make(*arguments, device=device, **options)
        gpu = visible()[chosen["device"]]
        chosen["mib"] += make(*arguments, device="meta", **options).nbytes >> 20
        if chosen["mib"] > gpu["memory"]:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        draft = STATE / f"draft-{os.getpid()}"
        draft.write_text(json.dumps([gpu["uuid"], chosen["mib"]]))
        draft.replace(STATE / f"process-{os.getpid()}")
        return make(*arguments, **options)

    return allocate


def join_with_gloo(backend, join=dist.init_process_group, **options):
    torch.cuda.is_available = lambda: False  # or torch itself would reach for CUDA
    join("gloo", **options)


torch.empty, torch.full, torch.tensor = map(on_the_cpu, (torch.empty, torch.full, torch.tensor))
torch.cuda.is_available = dist.is_nccl_available = lambda: True
torch.cuda.device_count = lambda: len(visible())
torch.cuda.set_device = lambda device: chosen.update(device=device)
torch.cuda.current_device = lambda: chosen["device"]
torch.cuda.get_device_properties = lambda n: SimpleNamespace(uuid=visible()[n]["uuid"][4:])
torch.cuda.nccl.version = lambda: (2, 28, 0)
dist.init_process_group = join_with_gloo
