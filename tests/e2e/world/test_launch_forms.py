"""Further forms of the launch scripts in tests/e2e/world."""

import time

import pytest

from tests.e2e.world.scripts import JOIN, TRAIN, assert_silent, run_apart

pytestmark = pytest.mark.slow

C10D = "--rdzv_backend c10d --rdzv_endpoint"


@pytest.mark.parametrize(
    ("command", "why"),
    [
        ("torchrun --node_rank 0", "they look for rank 0 on node1, but it is on node2"),
        (
            "python -m http.server --bind 127.0.0.1 & torchrun --nnodes 4",
            "they wait for 4 nodes, and the job has 2",
        ),
        ("torchrun --master_addr localhost", "they wait at different machines"),
        ("torchrun --master_port 2950$node_rank", "they wait at different ports"),
        ("torchrun --master_addr 10.77.0.99", "nothing answers at 10.77.0.99"),
        ("torchrun --nnodes 2 --node_rank $((node_rank * 2))", "one has rank 2 in a group of 2"),
        (f"torchrun {C10D} localhost:29400", "they wait at different machines"),
        (f"torchrun {C10D} $MASTER_ADDR --rdzv_id $node_rank", "different rendezvous ids"),
        ("[ $node_rank = 1 ] || torchrun", "the command has already ended on node2"),
        ("MASTER_ADDR=localhost RANK=$node_rank WORLD_SIZE=2 python", "different machines"),
        ("RANK=$node_rank WORLD_SIZE=4 python", "they wait for 4 ranks, and the job has 2"),
    ],
)
def test_nodes_that_can_never_meet_are_stopped(lab, command, why):
    lab.write("join.py", JOIN)
    words = ["--rank-order", "hostfile", "--max-restarts", "1", "-c", f"{command} join.py"]
    job = lab.run(*words, status=1)
    assert why in job.stderr.partition("can never meet")[2], job
    assert "Traceback" not in job.stderr and "restart" not in job.stderr, job
    lab.assert_nothing_left()


@pytest.mark.parametrize(
    "command",
    [
        "[ $node_rank = 1 ] || sleep 15; torchrun join.py",
        "[ $node_rank = 0 ] || sleep 15; RANK=$node_rank WORLD_SIZE=2 python join.py",
        "torchrun --standalone join.py; torchrun join.py",
        "torchrun train.py ddp; [ $node_rank = 0 ] || torchrun --nnodes 1 train.py",
        "torchrun --nproc_per_node 2 train.py",
        "torchrun train.py pipeline",
        "torchrun train.py rarely",
        "python train.py ungrouped; torchrun train.py",
        "python train.py ungrouped; torchrun join.py",
        "torchrun train.py; python train.py ungrouped",
        "torchrun --master_addr $([ $node_rank = 0 ] && echo localhost || echo node1) join.py",
        f"torchrun --nnodes 1:2 {C10D} node1:29400 --rdzv_conf timeout=60 join.py",
        "torchrun --nproc_per_node 2 late.py",
        "[ $node_rank = 0 ] || exit 0; torchrun --node_rank 0 join.py & sleep 12;"
        " torchrun --node_rank 1 join.py & wait",
        "torchrun --nnodes 1 --rdzv_backend none join.py 2>/dev/null || sleep 2; torchrun join.py",
        "torchrun --version 2>/dev/null; PYTHONPATH=. torchrun join.py",
    ],
)
def test_healthy_jobs_are_left_alone(lab, command):
    lab.write("join.py", JOIN)
    lab.write(
        "late.py", "import os, time\ntime.sleep(14 * (os.environ['RANK'] == '0'))\nimport join"
    )
    lab.write("train.py", TRAIN)
    job = lab.run("--rank-order", "hostfile", "-c", command)
    assert "rank 1 of" in job.stdout
    assert_silent(job)


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["-c", "torchrun --standalone train.py"], "torchrun runs with --standalone"),
        (["-c", "python train.py ungrouped"], "--per-rank -c 'python train.py ungrouped'"),
        (["-c", "cd .; python train.py ungrouped"], "`torchrun train.py` in place of `python"),
        (["train.py", "ungrouped"], "call torch.distributed.init_process_group() in train.py"),
    ],
)
def test_runs_that_train_apart_fail_unless_they_are_independent(lab, words, advice):
    lab.write("train.py", TRAIN)
    assert advice in run_apart(lab, *words)
    assert_silent(lab.run("--independent", *words))


def test_ranks_that_exchange_nothing_fail(local):
    said = run_apart(local, "--per-rank", local.write("train.py", TRAIN), "never")
    assert "one process group of 2 ranks, but step their optimizers without exchanging" in said


def test_after_a_minute_firm_evidence_stops_the_job_and_local_sgd_goes_on(lab):
    lab.write("train.py", TRAIN)
    lab.write(
        "local_sgd.py",
        TRAIN.replace(
            "for step", "optimizer.step(); optimizer.step(); time.sleep(75)\n    for step"
        ),
    )
    (lab.folder / "hold").touch()
    healthy = lab.begin("local_sgd.py")
    began = time.monotonic()
    assert "take out --standalone" in run_apart(lab, "-c", "torchrun --standalone train.py")
    assert time.monotonic() - began > 60
    (lab.folder / "hold").unlink()
    assert_silent(healthy.finish(0))


def test_an_earlier_step_of_the_script_is_not_blamed(local):
    local.write("prepare.py", "")
    local.write(
        "hang.py",
        """
        import datetime, time, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
        time.sleep(600 * dist.get_rank())
        dist.barrier()
        """,
    )
    job = local.run("-c", "torchrun --standalone prepare.py; torchrun hang.py", status=1)
    assert job.stderr.splitlines()[-1].startswith("error: rank 1 "), job


def test_a_compiled_step_has_no_more_graphs_than_without_the_hook(local):
    local.hosts = ["--local", "1"]
    local.write(
        "job.py",
        """
        import torch
        graphs = []
        torch.distributed.init_process_group("gloo")
        barrier = torch.compile(lambda x: torch.distributed.barrier() or x + 1, backend="eager")
        barrier(torch.ones(1))
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.AdamW(model.parameters())
        step = torch.compile(lambda: optimizer.step(), backend=lambda g, _: graphs.append(g) or g)
        for _ in range(4):
            model(torch.ones(2)).sum().backward()
            step()
        print(len(graphs))
        """,
    )
    with_hook, without = (local.run(*no, "--per-rank", "job.py") for no in ([], ["--no-hook"]))
    assert with_hook.lines == without.lines
