"""Spares step in, on OpenSSH hosts whose cables are pulled."""

import itertools
import os
import signal

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.files import Project
from tests.harness.gpus import equip
from tests.harness.jobs import ELSEWHERE, daemons, kill_daemon

SHOW = 'echo "$SSHLAUNCH_RESTART_COUNT $(hostname) $node_rank"'
HOLD_FIRST = f"{SHOW}; [ $SSHLAUNCH_RESTART_COUNT != 0 ] || exec sleep 600"
ECC = "echo 'CUDA error: uncorrectable ECC error encountered' >&2; exit 1"
OPTIONS = ["--nnodes", 2, "--rank-order", "hostfile", "--max-restarts", 3]
OPTIONS += ["--orphan-timeout", 4, "--grace", 1, "--connect-timeout", 3]


def on_bad_node(lab, then="true"):
    """node2 fails, once node1 has printed."""
    mark = f"{lab.folder}/printed.$SSHLAUNCH_RESTART_COUNT"
    wait = f"until [ -e {mark} ]; do sleep 0.02; done"
    return f"{SHOW}; case $(hostname) in node1) touch {mark};; node2) {wait}; {ECC};; esac; {then}"


def test_a_lost_node_is_replaced_and_never_runs_on(make_lab):
    lab = make_lab(3)
    job = lab.begin(*OPTIONS, "--name", "x", "-c", HOLD_FIRST).until("] 0 node", 2)
    lab.cluster.cut("node2")
    job.until("the spare node3 replaces node2 (node 1), which is lost")
    assert not lab.cluster.pids_named("node2", "sleep")
    lab.cluster.mend("node2")
    assert sorted(job.finish(0).lines) == ["0 node1 0", "0 node2 1", "1 node1 0", "1 node3 1"]
    assert "Files that were only on node2 are missing on node3" in job.stderr
    assert lab.call("logs", "--node", "node2", "x").stdout == "[node2:1] 0 node2 1\n"
    assert lab.call("logs", "--node", "node3", "x").stdout == "[node3:1] 1 node3 1\n"
    (log,) = lab.cluster.path("head", lab.cluster.home).rglob("*-1-node3.log")
    assert log.read_text().endswith(" 1 node3 1\n")


def test_a_node_with_two_hardware_faults_is_replaced_by_the_first_spare_with_room(make_lab):
    lab = make_lab(4)
    equip(lab, 1, 1, 1, 1)[2].occupy(0)
    job = lab.run(*OPTIONS, "-c", on_bad_node(lab, "echo GPU $CUDA_VISIBLE_DEVICES"))
    assert [x for x in job.lines if x.endswith(" 1")] == ["0 node2 1", "1 node2 1", "2 node4 1"]
    assert "[node4:1] GPU 0" in job.stdout
    assert "node2 (node 1), which failed twice with a sign of faulty hardware" in job.stderr
    lab.assert_nothing_left()
    assert lab.jobs(*lab.hosts, env=ELSEWHERE) == {}


@pytest.mark.slow
def test_a_successor_gets_the_output_of_a_node_that_was_replaced_before_its_time(make_lab):
    lab = make_lab(3)
    job = lab.detach(*OPTIONS, "-c", on_bad_node(lab, "exec sleep 600"))
    lab.until_logged(job, "] 2 node", 2)
    theirs = lab.call("logs", *lab.hosts, job, env=ELSEWHERE)
    assert "[node2:1] 1 node2 1" in theirs.stdout and "[node3:1] 2 node3 1" in theirs.stdout
    assert sorted(theirs.lines) == sorted(lab.call("logs", job).lines)
    lab.call("stop", job)


@pytest.mark.slow
def test_a_faulty_node_stays_if_no_spare_has_the_shared_folder(make_lab):
    lab = make_lab(3)
    lab.cluster.run("node3", ["mount", "-t", "tmpfs", "none", str(lab.folder)], check=True)
    job = lab.run(*OPTIONS, "-c", on_bad_node(lab), status=1)
    assert "is not the shared folder that node2 had" in job.stderr
    assert "node2 stays, though its hardware may be faulty" in job.stderr
    assert "node3" not in job.stdout


@pytest.mark.slow
def test_a_spare_gets_the_code_that_the_job_was_launched_with(make_lab):
    lab = make_lab(3)
    large = os.urandom(2 << 20)
    (lab.folder / "project/empty").mkdir(parents=True)
    (lab.folder / "project/large").write_bytes(large)
    (lab.folder / "project/link").symlink_to("large")
    lab.write("project/nothing", "")
    lab.write("project/job.sh", f"echo old; [ $node_rank = 1 ] || touch output; {HOLD_FIRST}")
    job = lab.begin(*OPTIONS, "--sync", "job.sh", cwd=lab.folder / "project").until("] 0 node", 2)
    lab.write("project/job.sh", "echo new")
    lab.cluster.cut("node2")
    assert job.finish(0).lines.count("old") == 4 and "1 node3 1" in job.lines
    (found,) = lab.cluster.path("node3", lab.cluster.home).rglob("link")
    assert (os.readlink(found), found.read_bytes()) == ("large", large)
    assert " ".join(sorted(os.listdir(found.parent))) == "empty job.sh large link nothing output"


@pytest.mark.slow
def test_the_only_checkpoint_is_not_left_behind_though_no_coordinator_saw_it_written(make_lab):
    lab = make_lab(3)
    text = f"until [ -e {lab.folder}/go ]; do sleep 0.02; done; mkdir run; touch run/last.pt"
    for name in lab.cluster.names:
        lab.cluster.path(name, "/tmp/work").mkdir()
    text = f"[ $node_rank = 0 ] || {{ {text}; }}; exec sleep 600"
    job = lab.detach(*OPTIONS, "--orphan-timeout", 8, "--workdir", "/tmp/work", "-c", text)
    kill_daemon(lab)
    (lab.folder / "go").touch()
    (status,) = lab.cluster.path("node1", "/var/tmp").glob("*/*/status.json")
    wait_until(lambda: '"writers": [1]' in status.read_text(), "node1 to hear of it")
    lab.cluster.cut("node2")
    ended = lab.call("wait", job, status=255)
    assert "node2: no spare takes its place: the job has written files in /tmp/work" in ended.stderr


@pytest.mark.slow
def test_a_successor_replaces_rank_0_and_the_sleeper_follows(make_lab):
    lab = make_lab(4)
    job = lab.detach(*OPTIONS, "-c", f"{SHOW}; exec sleep 600")
    lab.until_logged(job, "] 0 node", 2)
    (sleeper,) = daemons(lab)
    os.kill(sleeper, signal.SIGSTOP)
    following = lab.start("logs", "-f", *lab.hosts, job, env=ELSEWHERE).until("] 0 node", 2)
    lab.cluster.cut("node1")
    following.until("[node3:0] 1 node3 0")
    lab.cluster.mend("node1")
    os.kill(sleeper, signal.SIGCONT)
    lab.until_logged(job, "[node3:0] 1 node3 0")
    assert lab.jobs()[job]["hosts"] == ["node3", "node2"]
    lab.cluster.cut("node2")
    following.until("[node4:1] 2 node4 1")  # and not node1, which is back
    lab.cluster.mend("node2")
    lab.call("stop", job, env=ELSEWHERE)
    lab.call("wait", job, status=143)
    assert not [one for one in lab.leftovers() if one.name == "sleep"]


@pytest.mark.slow
@pytest.mark.parametrize("request_", ["auto", "num=1:j_exclusive=no"])
def test_a_restart_waits_until_the_gpu_memory_is_free(make_lab, request_):
    lab = make_lab(1)
    (gpus,) = equip(lab, 1)
    text = f"{SHOW}; until [ -e go ]; do sleep 0.02; done; [ $SSHLAUNCH_RESTART_COUNT = 1 ]"
    job = lab.begin("--gpu", request_, "--max-restarts", 1, "-c", text).until("] 0 node1")
    gpus.change(0, used=40000)
    (lab.folder / "go").touch()
    job.until("waiting for room" if request_ == "auto" else "waits until the driver has freed")
    assert job.lines == ["0 node1 0"]
    gpus.vacate(0)
    assert job.finish(0).lines == ["0 node1 0", "1 node1 0"]


@pytest.mark.slow
@pytest.mark.parametrize("how", [["--warm"], ["--sweep", "n=1"]], ids=["warm", "sweep"])
def test_a_submitted_job_gets_a_spare(make_lab, how):
    lab = make_lab(3)
    job = lab.call("submit", *lab.hosts, *OPTIONS, *how, "-c", HOLD_FIRST + " # {n}").stdout.strip()
    lab.until_logged(job, "] 0 node", 2)
    lab.cluster.cut("node2")
    lab.call("wait", job)
    assert lab.jobs()[job]["hosts"] == ["node1", "node3"]


def test_a_spare_gets_the_outputs_of_a_faulty_node(make_lab):
    project = Project(make_lab(3))
    save = "[ $node_rank = 0 ] || echo $SSHLAUNCH_RESTART_COUNT >> shard"
    job = project.run(f"{save}; {on_bad_node(project.lab, 'echo $(cat shard)')}", *OPTIONS)
    assert "[node3:1] 0 1 2" in job.stdout and "are missing" not in job.stderr


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("lost", "how"), [("node1", "--detach"), ("node2", "--detach"), ("node1", "--quiet")]
)
def test_a_lost_node_is_replaced_if_all_that_it_wrote_is_elsewhere_or_a_log(make_lab, lost, how):
    project = Project(make_lab(3))
    lab = project.lab
    project.run("echo $node_rank > shard$node_rank", *OPTIONS)
    text = f"echo >> train.log; echo $(cat shard*); {HOLD_FIRST}"
    job = lab.begin("--sync", *OPTIONS, "--name", "x", how, "-c", text, cwd="/tmp/proj")
    if how == "--detach":
        job.finish(0)
        job = lab.start("logs", "-f", "x")
    job.until("] 0 node", 2)
    lab.cluster.cut(lost)
    assert job.finish(0).lines.count("0 1") == 4 and "] 1 node3" in job.stdout


@pytest.mark.slow
def test_a_lost_node_that_has_saved_since_the_start_is_not_replaced(make_lab):
    project = Project(make_lab(3))
    lab = project.lab
    job = lab.begin(
        "--sync", *OPTIONS, "-c", f"touch shard$node_rank; {HOLD_FIRST}", cwd="/tmp/proj"
    )
    job.until("] 0 node", 2)
    (status,) = lab.cluster.path("node2", "/var/tmp").glob("*/*/status.json")
    wait_until(lambda: '"written": "shard1"' in status.read_text(), "node2 to notice")
    lab.cluster.cut("node2")
    assert "node2: no spare takes its place" in job.finish(255).stderr


@pytest.mark.slow
def test_only_one_side_of_a_split_network_restarts_the_job(make_lab):
    """Each coordinator reaches one node of the job, and one spare."""
    lab = make_lab(4)
    job = lab.detach(*OPTIONS, "-c", f"{SHOW}; exec sleep 600")
    lab.until_logged(job, "] 0 node", 2)
    (first,) = daemons(lab)
    os.kill(first, signal.SIGSTOP)
    second = lab.start("logs", "-f", *lab.hosts, job, on="node4", env=ELSEWHERE)
    second.until("] 0 node", 2)
    for ours, theirs in itertools.product(["head", "node1", "node3"], ["node2", "node4"]):
        lab.cluster.cut_between(ours, theirs)
    os.kill(first, signal.SIGCONT)
    ended = lab.call("wait", job, on="node4", env=ELSEWHERE, status=255)
    assert "no spare steps in while only 2 of the job's 4 hosts answer" in ended.stderr
    lab.until_logged(job, "[node3:1] 1 node3 1")
    assert not lab.cluster.pids_named("node4", "sleep")


@pytest.mark.slow
@pytest.mark.parametrize(("shared", "status"), [("shard*", 0), ("other", 1)])
def test_with_share_a_spare_steps_in_only_if_that_names_all_outputs(make_lab, shared, status):
    project = Project(make_lab(3))
    text = f"mkdir -p env; touch env/pyvenv.cfg shard$node_rank; {on_bad_node(project.lab)}"
    job = project.run(text, *OPTIONS, "--share", shared, status=status)
    assert ("node2: no spare takes its place" in job.stderr) == bool(status)
