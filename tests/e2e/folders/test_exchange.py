"""At each start, a folder that the nodes do not share looks as if they did."""

import os
import re
import shutil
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


SHARDS = "mkdir -p ck; echo $STEP > ck/shard$node_rank"


def test_a_job_on_fewer_hosts_gets_the_latest_shards_of_the_others(make_lab):
    project = Project(make_lab(3))
    lab, read = project.lab, "echo $(cat ck/*)"

    def save(step):
        lab.hosts = ["-w", "node[1-3]"]
        project.run(SHARDS, "-x", f"STEP={step}", "--name", f"s{step}", *IN_ORDER)

    save(1)
    for step, command in enumerate(["run", "exec"], start=2):
        save(step)
        job = lab.call(command, "--in", f"s{step}", "--include", "node1", "-c", read, **HERE)
        assert job.lines == [f"{step} {step} {step}"]
    save(4)
    lab.hosts = ["-w", "node[1-2]"]
    lab.write("down", "Host node3\n HostName 127.0.0.1\n Port 1\n")
    refused = project.run(read, "--ssh-config", lab.folder / "down", status=125)
    assert "node3 has outputs that this job's nodes lack" in refused.stderr
    assert project.run(read).lines == ["4 4 4"] * 2


@pytest.mark.parametrize("words", [["--sync"], ["--workdir", "/tmp", "--share", "/tmp/ck"]])
def test_a_wiped_disk_gets_its_outputs_back(project, words):
    lab, folder = project.lab, "ck" if "--sync" in words else "/tmp/ck"

    def run(text):
        return lab.run(*words, *IN_ORDER, "-c", text, **HERE)

    run(f"[ $node_rank = 1 ] || {{ mkdir {folder}; echo saved > {folder}/model; }}")
    where = run("pwd" if "--sync" in words else f"echo {folder}").lines[0]
    lab.until_nothing_left()
    shutil.rmtree(lab.cluster.path("node1", where))
    assert run(f"cat {folder}/model; [ $node_rank = 1 ] || rm -r {folder}").lines == ["saved"] * 2
    assert run(f"echo $(cat {folder}/model 2>&-)").lines == ["", ""]


def test_what_was_pushed_to_one_node_or_set_up_there_stays_its_own(project):
    lab, setup = project.lab, "[ -e part ] || hostname > part; chmod -R g+w ."
    project.run("true", "--setup", f"{setup}; [ $(hostname) = node1 ]", status=125)
    project.run(RESUME, "--setup", setup, "--name", "x", "-x", "STEP=1")
    for name in lab.cluster.names:
        lab.write(f"{name}/data", name)
        lab.call("push", "--in", "x", "--include", name, lab.folder / name / "data", "./")
    job = project.run("echo $(hostname; cat part out/ckpt data)", "--setup", setup)
    assert sorted(job.lines) == ["node1 node1 1 node1", "node2 node2 1 node2"]


def test_a_checkpoint_that_each_node_keeps_for_itself_is_refused_once_they_differ(project):
    project.run("echo $node_rank > last.pt")
    assert "warning" not in project.run("[ $node_rank = 1 ] || echo 20 > last.pt").stderr
    refused = project.run("cat last.pt", status=125)
    assert "only some nodes have the latest save of last.pt" in refused.stderr
    allowed = project.run("cat last.pt; rm last.pt", "--allow", "different-saves")
    assert sorted(allowed.lines) == ["1", "20"] and "warning" not in allowed.stderr
    project.run("[ $node_rank = 1 ] || echo 30 > last.pt")
    assert project.run("cat last.pt").lines == ["30", "30"]


def test_a_checkpoint_that_all_nodes_save_each_time_resumes_without_a_word(project):
    for _ in range(3):
        job = project.run("echo $node_rank >> last.pt; echo $(cat last.pt)")
        assert "warning" not in job.stderr
    assert sorted(job.lines) == ["0 0 0", "1 1 1"]


@pytest.mark.slow
def test_pushing_one_save_to_all_nodes_lets_the_job_go_on(project):
    lab = project.lab
    project.run("echo $node_rank > last.pt")
    project.run("[ $node_rank = 1 ] || echo 20 > last.pt", "--name", "x")
    lab.write("last.pt", "20\n")
    lab.call("push", "--in", "x", "--overwrite", lab.folder / "last.pt", "./")
    job = project.run("cat last.pt")
    assert job.lines == ["20", "20"] and "warning" not in job.stderr


@pytest.mark.slow
def test_a_restart_does_not_resume_from_different_saves(project):
    project.run("echo $node_rank > last.pt")
    text = (
        "[ -e crashed ] && exit 0; [ $node_rank = 1 ] || { echo 20 > last.pt; >crashed; exit 3; }"
    )
    job = project.run(text, "--max-restarts", "1", status=125)
    assert "only some nodes have the latest save of last.pt" in job.stderr


def test_a_project_file_stays_though_a_job_once_deleted_that_name(make_lab):
    project = Project(make_lab(3))
    project.lab.hosts = ["-w", "node[1-2]"]
    for text in ("[ $node_rank = 1 ] || touch vocab", "rm vocab", "true"):
        project.run(text)
    project.write({"vocab": "words"})
    project.lab.hosts = ["-w", "node[1-3]"]
    assert project.run("echo $(cat vocab)").lines == ["words"] * 3


def test_share_follows_a_link_from_a_shared_folder_to_local_disks(lab):
    (lab.folder / "out").symlink_to("/tmp/local")
    for step, found in [(1, ""), (2, "1"), (3, "2")]:
        job = lab.run("--share", "out", *IN_ORDER, "-x", f"STEP={step}", "-c", RESUME)
        assert job.lines == [found] * 2


@pytest.mark.slow
def test_a_job_may_run_beside_one_whose_table_keeps_growing(project):
    lab = project.lab
    grow = "head -c 3M /dev/zero > m.jsonl; echo growing; while :; do echo 1 >> m.jsonl; done"
    text = f"[ $node_rank = 0 ] || exec sleep 600; {grow}"
    lab.begin("--sync", "--name", "x", "-c", text, **HERE).until("] growing")
    lab.call("run", "--in", "x", "test", "-s", "m.jsonl", **HERE)
