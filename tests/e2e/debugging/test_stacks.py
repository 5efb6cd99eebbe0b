"""Where every rank is, without harm to the job."""

import asyncio
import re

import pytest

from sshlaunch.jobs import control
from sshlaunch.jobs.record import Record
from sshlaunch.wire.control import ShowStacks
from tests.harness.cluster.processes import wait_until

HANG = """
    import time
    import torch, torch.distributed as dist

    def load_batch():
        print("here")
        time.sleep(600)

    dist.init_process_group("gloo")
    if dist.get_rank() == 2:
        load_batch()
    print("here")
    dist.all_reduce(torch.ones(1))
"""

BUSY = """
    import os, signal, sitecustomize, torch.utils.data as data

    caught = []
    signal.signal(signal.SIGUSR1, lambda *_: caught.append(1))
    print("ready", sitecustomize.MINE)
    epochs = 0
    while not os.path.exists("go"):
        batches = data.DataLoader(range(200), 20, num_workers=1, multiprocessing_context="fork")
        assert sum(batch.sum() for batch in batches) == 19900
        os.kill(os.getpid(), signal.SIGUSR1)
        epochs += 1
    print("unharmed", len(caught) == epochs > 0)
"""


def test_the_odd_rank_stands_out(lab):
    lab.hosts = ["-w", "node1:2,node2:1", "--rank-order", "hostfile"]
    job = lab.begin("--name", "x", lab.write("hang.py", HANG)).until("here", 3)
    expected = ["ranks 0-1 on node1: all_reduce", "rank 2 on node2: load_batch"]
    wait_until(lambda: lab.call("stacks", "x").stdout.splitlines()[-2:] == expected, "the stacks")
    assert "  hang.py:6 in load_batch" in lab.call("stacks", "x").stdout
    job.send(2).finish(130)


def test_a_silent_job_is_shown_and_not_killed_even_when_native_code_holds_the_gil(local):
    local.write(
        "stuck.py",
        """
        import ctypes, os
        def spin():
            while not os.path.exists("go"):
                ctypes.PyDLL(None).system(b"echo in; until [ -e go ]; do sleep 0.05; done")
        spin()
        """,
    )
    job = local.begin("--idle-warning", "2", "--per-rank", "stuck.py").until("stuck.py:4 in spin")
    assert re.search(
        r"no output for 2s.*\nranks? .*: spin \(native code holds the GIL\)", job.stderr
    )
    (local.folder / "go").touch()
    job.finish(0)


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("requests", [200, 5000])
def test_requests_leave_the_job_and_its_own_hooks_alone(local, monkeypatch, requests):
    local.write("site/sitecustomize.py", "MINE = 'mine'")
    local.hosts = ["--local", "1", "-x", "PYTHONPATH=site"]
    job = local.begin("--per-rank", local.write("busy.py", BUSY)).until("ready mine")
    monkeypatch.setenv("XDG_STATE_HOME", local.env["XDG_STATE_HOME"])
    (record,) = Record.all()

    async def ask_often():
        async def ask():
            answers = [await control.ask(record, ShowStacks()) for _ in range(requests // 10)]
            return [answer["stacks"] for answer in answers]

        return [one for some in await asyncio.gather(*(ask() for _ in range(10))) for one in some]

    async def is_seen_in_the_loader():
        return "dataloader.py" in (await control.ask(record, ShowStacks()))["stacks"]

    wait_until(lambda: asyncio.run(is_seen_in_the_loader()), "a stack inside the DataLoader")
    answers = asyncio.run(ask_often())
    assert len([answer for answer in answers if answer.startswith("rank 0 on local0")]) == requests
    (local.folder / "go").touch()
    assert job.finish(0).lines[-1] == "unharmed True"
