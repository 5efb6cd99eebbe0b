"""At each start, a folder that the nodes do not share looks as if they did."""

import os
import re
import signal

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.files import MIB, Project, small_disk, tree
from tests.harness.gpus import equip

HERE = {"cwd": "/tmp/proj"}
IN_ORDER = ["--rank-order", "hostfile"]
RESUME = "echo $(cat out/ckpt); [ $node_rank != 0 ] || { mkdir -p out; echo $STEP > out/ckpt; }"
LARGE = "[ $node_rank != 0 ] || head -c 20M /dev/urandom > model"


def folders_of(project, job):
    return [project.copy_on(name, job) for name in project.lab.cluster.names]


def test_each_start_resumes_from_the_latest_save_also_on_a_host_that_is_added(make_lab):
    project = Project(make_lab(3))
    lab = project.lab
    for step, hosts, found in [(1, 1, ""), (2, 2, "1"), (3, 2, "2"), (4, 3, "3")]:
        lab.hosts = ["-w", f"node[1-{hosts}]"]
        job = project.run(RESUME, "-x", f"STEP={step}", "--name", "x")
        assert job.lines == [found] * hosts
        assert "warning" not in job.stderr
    assert lab.call("run", "--in", "x", "-c", "cat out/ckpt", **HERE).lines == ["4"] * 3
    lab.call("rerun", "x", "-x", "STEP=5", **HERE)
    lab.call("rerun", "x", "-x", "STEP=6", **HERE)
    lab.call("pull", "x", "--to", "/tmp/results", **HERE)
    assert tree(lab.cluster.path("head", "/tmp/results")) == {"out/ckpt": b"6\n"}


def test_a_job_may_move_to_other_ranks_and_hosts_but_not_away_from_the_only_copy(make_lab):
    project = Project(make_lab(3))

    def on(hosts, step, **options):
        project.lab.hosts = ["-w", hosts]
        return project.run(RESUME, "-x", f"STEP={step}", *IN_ORDER, **options)

    on("node1,node2", 1)
    assert on("node2,node1", 2).lines == ["1", "1"]
    assert "on node2, which is not listed" in on("node1,node3", 3, status=125).stderr
    assert on("node2,node3", 3).lines == ["2", "2"]
    assert on("node1,node2,node3", 4).lines == ["3"] * 3


def test_a_restart_has_every_shard_with_its_times_and_each_node_keeps_its_log(project):
    text = f"""
        echo $node_rank >> train.log
        if [ $SSHLAUNCH_RESTART_COUNT = 0 ]; then
            mkdir -p step1 empty; echo $node_rank > step1/shard$node_rank
            [ $node_rank = 1 ] || {{ ln -s step1 latest; mkdir old; touch -d @1000 old/x old; }}
            touch {project.lab.folder}/$node_rank
            until [ -e {project.lab.folder}/$((1 - node_rank)) ]; do sleep 0.02; done; exit 1
        fi
        echo $(cat latest/* train.log; stat -c %Y old old/x)
    """
    job = project.run(text, "--max-restarts", 1)
    assert sorted(job.lines) == ["0 1 0 0 1000 1000", "0 1 1 1 1000 1000"]


def test_a_checkpoint_that_rank_0_deletes_goes_everywhere_but_for_what_others_wrote(project):
    project.run(
        "mkdir a; echo x > a/rng$node_rank; [ $node_rank = 1 ] || echo x > a/model", *IN_ORDER
    )
    project.run("[ $node_rank = 1 ] || rm -r a")
    for _ in range(2):
        job = project.run("true")
        assert [tree(one) for one in folders_of(project, job)] == [{}, {"a/rng1": b"x\n"}]


def test_large_outputs_go_from_node_to_node_or_else_through_the_launcher(project):
    lab = project.lab
    for words in ([], ["--nnodes", 1]):
        saved = project.run("[ $node_rank = 0 ] || head -c 20M /dev/urandom > model", *IN_ORDER)
        if words:
            lab.cluster.cut_between("node1", "node2")
        before = lab.cluster.bytes_sent("head")
        project.run("true", *words)
        taker, giver = folders_of(project, saved)
        assert tree(taker) == tree(giver)
        assert (lab.cluster.bytes_sent("head") - before > 20 * MIB) == bool(words)
    lab.assert_nothing_left()


def test_share_names_paths_without_sync_and_a_failure_suggests_it(lab):
    for name in lab.cluster.names:
        lab.cluster.path(name, "/tmp/work").mkdir()
    place = ["--workdir", "/tmp/work", *IN_ORDER]
    save = "mkdir out /tmp/far; echo 1 | tee out/a.pt out/a.txt other /tmp/far/b.pt"
    lab.run(*place, "-c", f"[ $node_rank = 1 ] || {{ {save}; }}")
    failed = lab.run(*place, "-c", "cat out/a.pt", status=1)
    assert "hint: node1 has out/a.pt, and node2 does not" in failed.stderr
    assert "add --share out" in failed.stderr
    lab.run(
        *place, "--share", "out/*.pt", "--share", "/tmp/far", "-c", "cat out/a.pt /tmp/far/b.pt"
    )
    assert tree(lab.cluster.path("node2", "/tmp/work")) == {"out/a.pt": b"1\n"}


def test_share_narrows_what_a_job_folder_exchanges(project):
    project.run("[ $node_rank = 1 ] || { mkdir out; touch out/ckpt cache; }", *IN_ORDER)
    for words, expected in [("none", []), ("out", ["out/ckpt"])]:
        job = project.run("true", "--share", words)
        assert list(tree(project.copy_on("node2", job))) == expected


def test_what_does_not_fit_is_left_out_or_refused(project):
    lab = project.lab
    small_disk(lab, "12m")
    lab.hosts = ["-w", "node2,node1"]
    save = "[ $node_rank = 1 ] || for n in $0; do head -c $1 /dev/urandom > step$n.pt; done"
    project.run(save.replace("$0", "1 2 3").replace("$1", "5M"), *IN_ORDER)
    job = project.run("echo $(ls)")
    assert sorted(job.lines) == ["step1.pt step2.pt step3.pt", "step2.pt step3.pt"]
    assert "node1: has no room for these older outputs of other nodes: step1.pt" in job.stderr
    project.run(save.replace("$0", "4").replace("$1", "13M"))
    refused = project.run("true", status=125).stderr
    assert re.search(r"node1: has room for 12 MiB .* take 13 MiB", refused), refused
    assert sorted(tree(project.copy_on("node1", job))) == ["step2.pt", "step3.pt"]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("victim", ["launcher", "node1", "node2"])
def test_an_exchange_that_is_cut_short_is_completed_by_the_next_start(project, victim):
    lab = project.lab
    first = project.run(LARGE, *IN_ORDER)
    giver, taker = folders_of(project, first)
    lab.cluster.limit_rate("node1", "20mbit")
    job = lab.begin("--sync", "-c", "echo started", **HERE)
    wait_until(lambda: [one for one in taker.glob(".sshlaunch*") if one.is_file()], "a first block")
    job.send(signal.SIGKILL) if victim == "launcher" else lab.cluster.reboot(victim)
    assert job.finish().lines == []
    lab.cluster.limit_rate("node1", None)
    lab.until_nothing_left()
    project.run("true")
    assert tree(taker) == tree(giver) and os.listdir(taker) == ["model"]


def test_no_gpu_is_held_while_outputs_travel(project):
    lab = project.lab
    equip(lab, 1, 1)
    taker = project.copy_on("node2", project.run(LARGE, *IN_ORDER))
    lab.cluster.limit_rate("node1", "20mbit")
    job = lab.begin("--sync", "-c", "echo GPU $CUDA_VISIBLE_DEVICES", **HERE)
    wait_until(lambda: [one for one in taker.glob(".sshlaunch*") if one.is_file()], "a first block")
    other = lab.call("run", "-w", "node2", "-c", "echo GPU $CUDA_VISIBLE_DEVICES")
    assert (other.lines, job.lines) == (["GPU 0"], [])
    job.until("sharing outputs: ")
    lab.cluster.limit_rate("node1", None)
    assert job.finish(0).lines == ["GPU 0"] * 2
