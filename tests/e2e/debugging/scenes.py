"""Jobs that go wrong in known ways."""

import shutil
from pathlib import Path

FAULTY = """
    import os, sys, time
    import torch, torch.distributed as dist

    how, culprit = sys.argv[1], int(sys.argv[2])
    if sys.argv[3] == "like_nccl":
        import like_nccl
        like_nccl.TIMEOUT = 15
    dist.init_process_group(sys.argv[3])
    rank = dist.get_rank()
    try:
        dist.barrier()
        if rank == culprit:
            if how == "raises":
                raise ValueError("bad batch")
            sys.exit(int(how))
        dist.all_reduce(loss := torch.ones(1))
        loss.item()
    finally:
        dist.destroy_process_group()
        if rank == culprit and how == "raises":
            time.sleep(600)  # its victims are long dead when it would say why
"""

ENDINGS = {
    "raises": (1, "raised ValueError: bad batch"),
    "7": (7, "exited with code 7"),
    "0": (1, "exited with code 0 early, while other ranks still needed it"),
}


def skew_clock(lab, host, seconds):
    """Logins on `host` get a monotonic clock of their own."""
    shell = lab.cluster.bin(host) / "skewed"
    shell.write_text(f'#!/bin/sh\nexec unshare --time --monotonic {seconds} --fork bash "$@"\n')
    shell.chmod(0o755)
    lab.cluster.set_shell(host, "/usr/local/sbin/skewed")


def add_like_nccl(lab):
    shutil.copy(Path(__file__).with_name("like_nccl.py"), lab.folder)


def assert_culprit_is_named(lab, launch, how, culprit, nproc=1, backend="gloo"):
    add_like_nccl(lab)
    lab.write("faulty.py", FAULTY)
    status, ending = ENDINGS[how]
    words = ["--rank-order", "hostfile", "--nproc-per-node", nproc, *launch, how, culprit, backend]
    job = lab.run(*words, status=status)
    node = culprit // nproc
    endings = [ending]
    if (how, backend) == ("0", "like_nccl"):  # its teardown may last until the stop has begun
        endings.append("left the process group early, while other ranks still needed it")
    lasts = [f"error: rank {culprit} on node{node + 1} {one}" for one in endings]
    assert job.stderr.splitlines()[-1] in lasts, job
    lab.assert_nothing_left()
    return job


UNDER_TORCHRUN = ["faulty.py"]
IN_A_SCRIPT = ["-c", 'torchrun faulty.py "$@"; echo next']
PER_RANK = ["--per-rank", "faulty.py"]
