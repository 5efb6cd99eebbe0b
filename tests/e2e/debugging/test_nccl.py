"""Failures that are shaped as NCCL shapes them get the right culprit."""

import re

import pytest

from tests.e2e.debugging import scenes

JOB = """
    import sys, threading, time, torch, torch.distributed as dist, like_nccl
    from torch.distributed.elastic.multiprocessing.errors import record

    def load_batch():
        time.sleep(600)

    @record
    def main(fault):
        dist.init_process_group("like_nccl")
        for _ in range(40):  # faulthandler lists them all
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        try:
            dist.barrier()
            like_nccl.TIMEOUT = float(sys.argv[2]) * (1 + 100 * dist.get_rank())
            like_nccl.is_network_broken = fault == "network"
            if dist.get_rank() == 1 and fault != "network":
                if fault == "memory":
                    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
                if fault == "kernel":
                    like_nccl.cuda_fault = "CUDA error: an illegal memory access was encountered"
                load_batch()
            loss = torch.ones(1)
            dist.all_reduce(loss)
            print(loss.item())
        finally:
            dist.destroy_process_group()

    main(sys.argv[1])
"""


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("fault", "timeout", "status", "error", "hint"),
    [
        ("hang", 1, 1, r"rank 1 on .* never arrived .* job.py:5 in load_batch", None),
        ("memory", 600, 1, r"rank 1 on .* raised OutOfMemoryError: CUDA out of", "batch size"),
        (
            "kernel",
            600,
            134,
            r"rank 1 on .* was aborted: CUDA error: an illegal",
            "LAUNCH_BLOCKING",
        ),
        ("network", 1, 134, r"a collective timed out, although every rank", "sshlaunch check"),
    ],
)
def test_the_right_rank_is_blamed(local, fault, timeout, status, error, hint):
    scenes.add_like_nccl(local)
    job = local.run("--per-rank", local.write("job.py", JOB), fault, timeout, status=status)
    assert re.search(f"^error: {error}", job.stderr, re.M), job
    assert hint is None or hint in job.stderr.splitlines()[-1], job
    assert "  frame #" not in job.stderr


PIPELINE = """
    import sys, time, torch, torch.distributed as dist, like_nccl
    like_nccl.record()
    dist.init_process_group("like_nccl")
    rank = dist.get_rank()

    def load_batch():
        time.sleep(600)

    for _ in range(int(sys.argv[1])):
        dist.barrier()
    for step in range(5):
        if step == 3:
            like_nccl.TIMEOUT = float(sys.argv[2]) * (1 + 100 * rank)
            if rank == 1:
                load_batch()
        like_nccl.batch_isend_irecv(("send", (rank + 1) % 3), ("recv", (rank - 1) % 3))
        torch.ones(1).item()
"""


@pytest.mark.slow
@pytest.mark.parametrize("barriers", [1, 4, 50])  # fewer than the sends, as many, and more
@pytest.mark.parametrize("guard", ["--hang-timeout", "the watchdog"])
def test_the_right_rank_of_a_pipeline_is_blamed(local, guard, barriers):
    scenes.add_like_nccl(local)
    local.hosts = ["--local", "3", "--per-rank", *[guard, "4"] * (guard == "--hang-timeout")]
    timeout = 600 if guard == "--hang-timeout" else 2
    job = local.run(local.write("job.py", PIPELINE), barriers, timeout, status=1)
    assert re.search(r"^error: .*rank 1 on \w+,? .* at job.py:7 in load_batch$", job.stderr, re.M)
    assert not re.search(r"ranks [\d,-]+ on", job.stderr.partition("error: ")[2]), job


@pytest.mark.slow
def test_a_slow_teardown_after_an_exception_that_is_caught_is_no_failure(local):
    scenes.add_like_nccl(local)
    local.write(
        "job.py",
        """
        import time, torch.distributed as dist, like_nccl
        RETRYABLE = (MemoryError,)
        def attempt():
            dist.init_process_group("like_nccl")
            try:
                time.sleep(3 * dist.get_rank())
                raise MemoryError
            finally:
                dist.destroy_process_group()
        try:
            attempt()
        except RETRYABLE:
            print("going on with a smaller batch")
        """,
    )
    assert len(local.run("--per-rank", "job.py").lines) == 2
