"""Reports lead into the DataLoader worker, and to the user's own line."""

import re

import pytest

JOB = """
    import ctypes, datetime, sys, threading, torch, torch.distributed as dist

    class Samples(torch.utils.data.Dataset):
        def __len__(self):
            return 99

        def __getitem__(self, index):
            if index == 3 and self.rank == 1:
                self.read()
            return index

        def read(self):
            if sys.argv[1] == "missing":
                open("no-such-image.png")
            if sys.argv[1] == "gil":
                ctypes.PyDLL(None).system(b"sleep 600")
            threading.Event().wait()

    if __name__ == "__main__":
        dist.init_process_group("gloo")
        samples = Samples()
        samples.rank = dist.get_rank()
        start = "spawn" if sys.argv[1] == "spawn" else "fork"
        options = {"num_workers": 2, "multiprocessing_context": start}
        for batch in torch.utils.data.DataLoader(samples, **options):
            dist.all_reduce(batch)
            if sys.argv[1] == "timeout":
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
"""
WAITING = "job.py:17 in read, inside wait, in a DataLoader worker"


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("fault", "ending"),
    [
        ("missing", "raised FileNotFoundError: .* 'no-such-image.png', at job.py:14 in read"),
        ("fork", f"which is at {WAITING}"),
        ("spawn", f"which is at {WAITING}"),
        ("gil", "which is at job.py:16 in read, in a DataLoader worker"),
        ("timeout", f"never arrived .* at {WAITING}"),
    ],
)
def test_a_fault_in_a_worker(local, fault, ending):
    guard = ["--hang-timeout", "4"] * ending.startswith("which")
    job = local.run(
        "--per-rank", "--grace", "3", *guard, local.write("job.py", JOB), fault, status=1
    )
    assert re.search(rf"^error: .*rank 1 on \w+,? {ending}", job.stderr, re.M), job
    assert "selectors.py" not in job.stderr
