"""Training scripts as people write them."""

# argv[1] says how the gradients are exchanged.
TRAIN = """
    import os, sys, time, torch, torch.distributed as dist
    how = sys.argv[1] if sys.argv[1:] else "all_reduce"
    if how != "ungrouped":
        dist.init_process_group("gloo")
        dist.barrier()
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    model = torch.nn.Linear(2, 2)
    if how == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        model(torch.ones(2)).sum().backward()
        if how == "all_reduce" or (how == "rarely" and step == 4):
            dist.all_reduce(model.weight.grad)
        elif how == "pipeline":
            (dist.recv if rank else dist.send)(model.weight.grad, 1 - rank)
        optimizer.step()
    print(f"rank {rank} of {size} trained on", os.uname().nodename)
    while os.path.exists("hold"):
        time.sleep(0.02)
    if dist.is_initialized():
        dist.destroy_process_group()
"""

# It imports less than TRAIN, for tests that need no optimizer.
JOIN = """
    import os, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    print(f"rank {dist.get_rank()} of {dist.get_world_size()} on", os.uname().nodename)
    dist.destroy_process_group()
"""


def assert_silent(job):
    assert "warning:" not in job.stderr and "hint:" not in job.stderr, job


def run_apart(lab, *words):
    """A short job fails at its end, with no word before. Returns the error with its hint."""
    job = lab.run(*words, status=1)
    assert "warning:" not in job.stderr and "--independent" in job.stderr, job
    return job.stderr[job.stderr.index("error: the workers") :]
