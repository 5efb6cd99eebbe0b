"""The last screen names the rank that caused the failure."""

import re

import pytest

from tests.e2e.debugging import scenes


@pytest.mark.slow
def test_the_culprit_is_named_when_its_victims_die_first(lab):
    scenes.skew_clock(lab, "node2", 100000)
    job = scenes.assert_culprit_is_named(lab, scenes.UNDER_TORCHRUN, "raises", 3, nproc=2)
    report = job.stderr.partition("traceback of rank 3")[2]
    assert 'raise ValueError("bad batch")' in report
    assert "ranks 0-2 on node[1-2] ended as a consequence" in report
    assert lab.cluster.path("head", re.search("log: (.*)", report)[1]).exists()


def test_a_ranks_own_status_comes_through_torchrun_in_a_script(lab):
    assert scenes.assert_culprit_is_named(lab, scenes.IN_A_SCRIPT, "7", 1).lines == []


def test_a_rank_that_leaves_early_with_0_is_blamed(lab):
    scenes.assert_culprit_is_named(lab, scenes.PER_RANK, "0", 0)


@pytest.mark.slow
def test_a_rank_that_sleeps_while_a_collective_times_out_is_blamed(lab):
    lab.write(
        "job.py",
        """
        import datetime, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
        def load_batch():
            time.sleep(600)
        if dist.get_rank() == 1:
            load_batch()
        dist.all_reduce(torch.ones(1))
        """,
    )
    last = lab.run("--per-rank", "job.py", status=1).stderr.splitlines()[-1]
    assert re.fullmatch(r"error: rank 1 on .* never arrived .* job.py:6 in load_batch", last)


def test_other_nodes_stop_while_the_culprits_sibling_lingers(lab):
    lab.write(
        "job.py",
        """
        import os, signal, time
        rank = os.environ["RANK"]
        if rank == "1":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if rank == "2":
            signal.signal(signal.SIGTERM, lambda *_: open("told", "w"))
        open(f"up{rank}", "w")
        while not os.path.exists("told"):
            if rank == "0" and os.path.exists("up1") and os.path.exists("up2"):
                print("last words")
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(0.02)
        print(rank, "saw it")
        """,
    )
    lab.hosts = ["-w", "node1:2,node2:1", "--rank-order", "hostfile"]
    job = lab.run("--grace", "1h", "job.py", status=137)
    assert "1 saw it" in job.lines
    assert "last output of rank 0 on node1:\n  last words" in job.stderr
    assert "memory" not in job.stderr


def test_neither_a_helper_nor_a_throwing_handler_takes_the_blame(local):
    local.write(
        "job.py",
        """
        import os, signal, time
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        open("up" + os.environ["RANK"], "w")
        while os.environ["RANK"] == "0" or not os.path.exists("up0"):
            time.sleep(0.02)
        os._exit(5)
        """,
    )
    job = local.run("--per-rank", "-c", "python -c 'import optional'; python job.py", status=5)
    assert re.search(r"^error: rank 1 .* exited with code 5$", job.stderr, re.M)
    assert "also failed" not in job.stderr


@pytest.mark.slow
def test_a_worker_of_multiprocessing_spawn_is_named(local):
    local.write(
        "job.py",
        """
        import os, torch, torch.distributed as dist
        def work(_):
            dist.init_process_group("gloo", rank=int(os.environ["node_rank"]), world_size=2)
            dist.barrier()
            assert dist.get_rank() == 0, "bad batch"
            dist.barrier()
        torch.multiprocessing.start_processes(work, start_method="fork")
        """,
    )
    last = local.run("-c", "python job.py", status=1).stderr.splitlines()[-1]
    assert re.fullmatch(r"error: rank 1 .* raised AssertionError: bad batch", last)


@pytest.mark.slow
def test_without_the_hook_the_status_is_still_the_ranks(local):
    local.hosts = ["--local", "1"]
    job = local.run("--no-hook", local.write("job.py", "raise SystemExit(7)"), status=7)
    assert "rank 0 on local0" in job.stderr.splitlines()[-1]


def test_torchruns_own_restarts_are_left_to_it(local):
    local.write(
        "job.py", "import os; raise SystemExit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')"
    )
    local.hosts = ["--local", "1"]
    local.run("torchrun", "--max-restarts", "1", "job.py")


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("import no_such_module", "lacks a module"),
        ("raise RuntimeError('CUDA out of memory. Tried to allocate 2 GiB')", "batch size"),
        ("raise RuntimeError('unable to write to file </torch_1_2>: No space left')", "/dev/shm"),
        ("raise SystemExit('Watchdog caught collective operation timeout')", "sshlaunch stacks"),
    ],
)
def test_well_known_causes_get_a_hint(local, text, hint):
    job = local.run("--per-rank", local.write("job.py", text), status=1)
    assert re.fullmatch(f"hint: .*{hint}.*", job.stderr.splitlines()[-1])


def test_nodes_that_train_apart_and_exit_0_fail(lab):
    lab.write("job.py", "import torch.distributed as dist; dist.init_process_group('gloo')")
    job = lab.run("-c", "RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost python job.py", status=1)
    assert "node[1-2]: a worker is in a world of 1 rank" in job.stderr
