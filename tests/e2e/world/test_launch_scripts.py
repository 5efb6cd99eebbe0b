"""People's launch scripts form one world, or we say why not. test_launch_forms.py has more."""

import pytest

from tests.e2e.world.scripts import JOIN, TRAIN, assert_silent, run_apart
from tests.harness.jobs import kill_daemon

IN_ORDER = ("--rank-order", "hostfile")


@pytest.mark.slow
def test_nodes_that_train_apart_fail_though_the_script_replaces_pythonpath(lab):
    lab.write("train.py", TRAIN)
    lab.write("job.sh", "export PYTHONPATH=$PWD\ntorchrun --nnodes ${WORLD_SIZE:-1} train.py")
    said = run_apart(lab, "job.sh")
    assert "node[1-2]: torchrun runs with --nnodes 1, so a worker is in a world of 1" in said
    assert "write --nnodes $nnodes" in said


def test_a_wrapped_python_gets_a_true_banner_and_the_command_that_works(local):
    local.write("join.py", JOIN)
    words = ["--nproc-per-node", "2", "env", "A=1", "python", "join.py"]
    job = local.run(*words, status=1)
    assert "4 rank slots on 2 nodes, where the command runs once per node" in job.stderr
    assert job.stderr.endswith("use: sshlaunch run --per-rank env A=1 python join.py\n")


@pytest.mark.slow
def test_preparation_everywhere_and_an_evaluation_on_one_node_are_healthy(lab):
    lab.write("train.py", TRAIN)
    lab.write("eval.py", "import os; print('world of', os.environ['WORLD_SIZE'])")
    lab.write(
        "job.sh",
        """
        set -e
        python -c 'print("prepared")'
        torchrun --rdzv_backend c10d --rdzv_endpoint $MASTER_ADDR:$MASTER_PORT train.py
        if [ $node_rank = 0 ]; then torchrun --standalone eval.py; fi
        """,
    )
    lab.hosts = ["-w", "node2,node1", *IN_ORDER]
    job = lab.run("job.sh")
    assert sorted(job.lines) == [
        *["prepared"] * 2,
        *("rank 0 of 2 trained on node2", "rank 1 of 2 trained on node1", "world of 1"),
    ]
    assert_silent(job)


def test_a_master_that_is_not_rank_0_stops_the_job_with_the_fix(lab):
    lab.write("join.py", JOIN)
    job = lab.run("--master-addr", "node2", "-c", "torchrun --master_addr=node1 join.py", status=1)
    assert "they look for rank 0 on node1, but it is on node2" in job.stderr
    assert "torchrun runs with --master_addr node1" in job.stderr
    assert "--rank-order hostfile" in job.stderr
    assert "Traceback" not in job.stderr
    lab.assert_nothing_left()


def test_torchruns_failure_is_the_jobs_behind_tee(local):
    local.hosts = ["--local", "1"]
    job = local.run("-c", 'torchrun --node_rank="$RANK" train.py 2>&1 | tee log', status=2)
    assert "failed: torchrun: error: argument --node-rank/--node_rank: invalid int" in job.stderr
    assert "$node_rank" in job.stderr.splitlines()[-1]
    assert "invalid int" in (local.folder / "log").read_text()


def test_a_torchrun_in_the_background_is_waited_for_and_other_leftovers_are_named(local):
    local.hosts = ["--local", "1"]
    local.write("train.py", "import time; time.sleep(2); print('trained'); raise SystemExit(0)")
    job = local.run("-c", "sleep 600 & nohup torchrun train.py >log 2>&1 &")
    assert (local.folder / "log").read_text().endswith("trained\n")
    assert "sshlaunch: local0: ended sleep, which the command left running" in job.stderr
    local.assert_nothing_left()


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("has_coordinator", [True, False])
def test_a_workers_daemon_lives_until_the_whole_job_ends(lab, has_coordinator):
    lab.write(
        "job.sh",
        """
        if [ $node_rank = 1 ]; then
            setsid sh -c 'sleep 3; touch served; exec sleep 600' >/dev/null 2>&1 &
        else
            until [ -e served ] && [ -e go ]; do sleep 0.02; done
        fi
        """,
    )
    job = lab.detach("job.sh")
    if not has_coordinator:
        kill_daemon(lab)
    (lab.folder / "go").touch()
    lab.until_nothing_left()
    assert "ended sleep" in lab.call("wait", job).stderr


def test_a_script_on_stdin_runs_with_the_option(local):
    with (local.folder / local.write("prepare.sh", "echo ran")).open() as script:
        job = local.run("--stdin", "0", "bash", "-s", stdin=script)
    assert job.lines == ["ran"]
    assert_silent(job)


def test_c10d_for_one_node_is_stopped_on_two(lab):
    lab.write("join.py", JOIN)
    flags = "--nnodes=1 --rdzv_backend c10d --rdzv_endpoint $MASTER_ADDR:$MASTER_PORT"
    job = lab.run("--grace", "1", "-c", f"torchrun {flags} join.py", status=1)
    assert "hint: --nnodes 1 is wrong for this job's 2: write --nnodes $nnodes" in job.stderr


def test_deepspeed_is_refused_with_the_command_that_works(local):
    local.write("bin/deepspeed", "#!/bin/sh\ntouch ran")
    (local.folder / "bin/deepspeed").chmod(0o755)
    job = local.run("bin/deepspeed", "--num_gpus", "2", "ds.py", "--lr", "1 2", status=125)
    assert "use: sshlaunch run --nproc-per-node 2 ds.py --lr '1 2'\n" in job.stderr


def test_a_job_that_we_cannot_see_into_is_said_to_be(local):
    local.hosts = ["--local", "1"]
    local.write(
        "job.py", "import os, time, torch\nwhile not os.path.exists('go'): time.sleep(0.02)"
    )
    job = local.begin("-c", "python -I job.py").until("cannot see into `python job.py`")
    (local.folder / "go").touch()
    assert "since it runs with -I" in job.finish(0).stderr


def test_a_dash_dash_that_reaches_argparse_gets_a_hint(local):
    local.write("mod.py", "import argparse; argparse.ArgumentParser().parse_args()")
    job = local.run("--per-rank", "-m", "mod", "--", "--depth=20", status=2)
    assert "hint: leave out the `--`" in job.stderr
