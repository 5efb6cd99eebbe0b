"""--hang-timeout, on real ranks."""

import os
import re
import signal
import subprocess

import pytest

from sshlaunch.plan.environment import leaves_recorder_off
from tests.e2e.debugging import scenes
from tests.harness.jobs import is_daemon

JOB = """
    import os, sys, time, torch, torch.distributed as dist

    def load_batch():
        while True:
            print("still loading")
            time.sleep(0.2)

    backend = sys.argv[1]
    if backend != "gloo":
        import like_nccl
        like_nccl.record()
    dist.init_process_group(backend)
    for step in range(5):
        if step == 3 and os.environ["SSHLAUNCH_RESTART_COUNT"] == "0":
            print("step 3")
            while not os.path.exists("go"):
                time.sleep(0.05)
            if sys.argv[2] == "network":
                like_nccl.is_network_broken = True
            elif dist.get_rank() == 1:
                load_batch()
        loss = torch.ones(1)
        dist.all_reduce(loss)
        loss.item()
    print("done")
    dist.destroy_process_group()
"""
RANK_1 = r"rank 0 waits in all_reduce for rank 1 on \w+, which is at job.py:\d+ in load_batch"
START = """
    import os, sys, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, x = dist.get_rank(), torch.ones(1)
"""


def hanging_job(lab):
    scenes.add_like_nccl(lab)
    (lab.folder / "go").touch()
    return ["--hang-timeout", "3", "--per-rank", lab.write("job.py", JOB)]


@pytest.mark.parametrize("backend", ["gloo", pytest.param("like_nccl", marks=pytest.mark.slow)])
def test_a_rank_that_hangs_and_prints_is_warned_of_and_then_fails_the_job(local, backend):
    job = local.run("--name", "x", *hanging_job(local), backend, "rank", status=1)
    assert re.search(f"^warning: no collective has completed for 1.5s.*{RANK_1}", job.stderr, re.M)
    assert re.search(f"^error: the job hung, with no progress for 3s: {RANK_1}", job.stderr, re.M)
    assert re.search(r"rank 1 on \w+: load_batch", local.call("stacks", "x").stdout)
    local.assert_nothing_left()


@pytest.mark.slow
def test_no_rank_is_accused_when_all_wait(local):
    job = local.run(*hanging_job(local), "like_nccl", "network", status=1)
    assert "every rank is in a collective: ranks 0-1 wait in all_reduce" in job.stderr
    assert "sshlaunch check" in job.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_hang_under_torchrun_is_restarted(local):
    hanging_job(local)
    job = local.run("--hang-timeout", "3", "--max-restarts", "1", "job.py", "gloo", "rank")
    assert re.search(f"^warning: the job hung.*{RANK_1}", job.stderr, re.M), job
    assert job.lines.count("done") == 2


@pytest.mark.slow
def test_a_detached_job_stops_and_saves_its_stacks_with_no_coordinator(lab):
    words = hanging_job(lab)
    (lab.folder / "go").unlink()
    job = lab.detach(*words[:1], "8", *words[2:], "gloo", "rank")
    lab.until_logged(job, "step 3", 2)
    for one in lab.cluster.processes("head"):
        if is_daemon(one):
            os.kill(one.pid, signal.SIGKILL)
    (lab.folder / "go").touch()
    lab.until_nothing_left()
    ended = lab.call("wait", job, status=1)
    assert re.search(RANK_1, ended.stderr) and "in all_reduce\n" in ended.stderr, ended


@pytest.mark.slow
def test_a_healthy_job_is_left_alone_whatever_its_phase(local):
    """Each phase is longer than the limit, and none prints."""
    local.hosts = ["--local", "3"]
    body = """
    time.sleep(5 * (rank == 0))  # the others wait in the first collective
    dist.barrier()
    pair = dist.new_group([0, 1])
    for _ in range(50 * (rank < 2)):  # rank 2 waits, on a node where nothing moves
        dist.all_reduce(x, group=pair)
        time.sleep(0.1)
    dist.barrier()
    for _ in range(50):  # a pipeline
        dist.send(x, rank + 1) if rank < 2 else None
        dist.recv(x, rank - 1) if rank else None
        time.sleep(0.1)
    dist.barrier()
    dist.destroy_process_group()
    time.sleep(5)
    """
    job = local.run("--hang-timeout", "4", "--per-rank", local.write("job.py", START + body))
    assert "warning" not in job.stderr, job


@pytest.mark.slow
def test_the_clock_stands_still_on_every_node_at_a_prompt(local):
    body = """
    dist.barrier()
    if rank == 1:
        breakpoint()
    dist.barrier()
    """
    words = ["--hang-timeout", "2", "--per-rank", local.write("job.py", START + body)]
    job = local.begin(*words, stdin=subprocess.PIPE).until("(Pdb)")
    job.process.stdin.write(b"import time; time.sleep(6)\ncontinue\n")
    job.process.stdin.flush()
    assert "warning" not in job.finish(0).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prelude", "command", "reason"),
    [
        ("", "TORCH_FR_BUFFER_SIZE=0 python", "flight recorder is off for gloo"),
        ("import torch; del torch._C._distributed_c10d._dump_fr_trace_json", "python", "too old"),
        ("", "python -I", "`python job.py` lacks the hook, since it runs with -I"),
    ],
)
def test_a_job_whose_progress_cannot_be_seen_is_not_left_unguarded(local, prelude, command, reason):
    body = """
    dist.barrier()
    time.sleep(float(sys.argv[1]))
    """
    local.write("job.py", f"    {prelude}{START}{body}")
    words = ["--hang-timeout", "2", "--per-rank", "-c", f'{command} job.py "$@"']
    job = local.run(*words, "600", status=1)
    assert re.search(f"^error: .*cannot see progress.*{reason}", job.stderr, re.M), job
    assert job.stderr.endswith("--allow unguarded\n"), job
    local.run("--allow", "unguarded", *words, "4")


@pytest.mark.slow
@pytest.mark.parametrize(
    "start",
    [
        "",
        "dist.init_process_group('gloo'); dist.barrier()",
        "import torch.testing._internal.distributed.fake_pg; dist.init_process_group('gloo');"
        " dist.new_group(backend='fake')",
    ],
)
def test_steps_are_progress_and_their_end_is_a_hang(local, start):
    text = f"""
    import time, torch, torch.distributed as dist
    optimizer = torch.optim.SGD([torch.ones(1)])
    {start}
    for _ in range(50):
        optimizer.step()
        time.sleep(0.1)
    print("stepped")
    time.sleep(600)
    """
    words = ["--hang-timeout", "3", "--independent", "--per-rank"]
    job = local.run(*words, local.write("job.py", text), status=1)
    assert (job.lines, "error: the job hung" in job.stderr) == (["stepped"] * 2, True), job


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hosts", "last", "backend"),
    [("2", 0, "gloo"), ("3", 2, "gloo"), ("1 --nproc-per-node 2", 0, "like_nccl")],
)
def test_one_rank_may_go_on_after_the_others_have_ended(local, hosts, last, backend):
    scenes.add_like_nccl(local)
    text = f"""
    import time, torch, torch.distributed as dist
    if {backend!r} != "gloo":
        import like_nccl
        like_nccl.record()
    dist.init_process_group({backend!r})
    dist.barrier()
    if dist.get_rank() == {last}:
        time.sleep(10)
        print("uploaded")
    dist.destroy_process_group()
    """
    local.hosts = ["--local", *hosts.split()]
    job = local.run("--hang-timeout", "6", local.write("job.py", text))
    assert (job.lines, "warning" in job.stderr) == (["uploaded"], False), job


@pytest.mark.slow
def test_a_rank_that_waits_for_one_that_has_ended_has_hung(local):
    scenes.add_like_nccl(local)
    text = """
    import os, torch, torch.distributed as dist, like_nccl
    like_nccl.record()
    dist.init_process_group("like_nccl")
    dist.barrier()
    os._exit(0) if dist.get_rank() else dist.barrier()
    """
    job = local.run("--hang-timeout", "3", "--per-rank", local.write("job.py", text), status=1)
    assert re.search(r"for rank 1 on \w+, which has ended with code 0", job.stderr), job


def test_no_hook_is_refused(local):
    words = ["--hang-timeout", "1m", "--no-hook", "true"]
    assert local.run(*words, status=2).stderr.endswith("--allow unguarded\n")
    assert "warning" not in local.run("--allow", "unguarded", *words).stderr


@pytest.mark.parametrize(
    ("version", "is_off"),
    [("2.4.1+cu121", True), ("2.9.0", True), ("", True), ("2.9.1", False), ("2.13.0+cpu", False)],
)
def test_which_torch_needs_its_recorder_turned_on(version, is_off):
    assert leaves_recorder_off(version) == is_off
