"""What the ranks run: `job.py reduce`, `hold` or `overflow`. It needs only torch."""

import os
import sys
import time

import torch
import torch.distributed as dist

HELD_BYTES = 3 << 29  # 1.5 GiB
TOO_MANY_BYTES = 1 << 42


def main(what):
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if what == "hold":
        held = torch.empty(HELD_BYTES, dtype=torch.uint8, device="cuda")
        print("holding", held.numel(), flush=True)
        time.sleep(300)
        return
    dist.init_process_group("nccl")
    rank, world = dist.get_rank(), dist.get_world_size()
    total = torch.full((1 << 20,), rank + 1, device="cuda")
    dist.all_reduce(total)
    uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    print("sum", total[-1].item(), "on", uuid, flush=True)
    if what == "overflow":
        if rank == world - 1:
            torch.empty(TOO_MANY_BYTES, dtype=torch.uint8, device="cuda")
        dist.all_reduce(total)  # the others wait here for the rank that has failed
        total[-1].item()
    dist.destroy_process_group()


main(sys.argv[1])
