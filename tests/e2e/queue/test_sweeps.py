"""A sweep is one thing for every command."""

import re

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.files import Project, tree
from tests.harness.queue import GATED, User, end, sweep_id, until_all_is_over

HERE = {"cwd": "/tmp/proj"}
TRAIN = """
    echo $1 $2 $3 >> history
    [ $1 != 2 ] || [ $(wc -l < history) = 2 ] || exit 3
    echo "loss 0.$1"; echo noise >&2
"""


def test_a_sweep_is_waited_for_rerun_read_evaluated_and_pulled_as_one(lab):
    project, me = Project(lab), User(lab)
    project.write({"train.sh": TRAIN})
    words = [*lab.hosts, "--nnodes", 1, "--sync", "--name", "s{n}", "--sweep", "n=1,2,3"]
    sweep = sweep_id(me.call("submit", *words, "train.sh", "{n}", **HERE))
    assert re.search(r"n=3 +succeeded .* loss 0\.3", me.call("wait", sweep, status=3).stdout)

    (again,) = me.call("rerun", "--failed", sweep, "--", "--n", "{n}", **HERE).stdout.split()
    me.call("wait", again)
    assert me.call("rerun", "--failed", sweep).stdout == ""
    lines = me.call("logs", "s*").stdout.splitlines()
    assert [re.sub(r"node\d", "", one) for one in lines] == [
        f"[s{n}/:0] loss 0.{n}" for n in (1, 3, 2)
    ]

    evaluate = ["--in", "s*", "--name", "e{n}", "--max-running", 1]
    done = me.call("submit", *evaluate, "-c", "echo {n} $(wc -l < history) | tee score", **HERE)
    assert re.search(r"n=2 +succeeded .* 2 2\n", me.call("wait", sweep_id(done)).stdout)
    me.call("pull", "s*", "--to", "/tmp/all", **HERE)
    pulled = tree(lab.cluster.path("head", "/tmp/all"))
    assert (len(pulled), pulled["s2/history"]) == (6, b"2\n2 --n 2\n")
    me.call("pull", "s1", "s3", "score", "--to", "/tmp/two", **HERE)
    assert tree(lab.cluster.path("head", "/tmp/two")) == {
        "s1/score": b"1 1\n",
        "s3/score": b"3 1\n",
    }
    until_all_is_over(lab)


@pytest.mark.slow
def test_each_job_in_a_sweep_waits_only_for_its_own(lab):
    me, text = User(lab), f"cd {lab.folder}; {GATED.format('s{n}')}; test {{n}} = 2"
    Project(lab)
    words = [*lab.hosts, "--nnodes", 1, "--sync", "--name", "s{n}", "--sweep", "n=1,2"]
    sweep = sweep_id(me.call("submit", *words, "-c", text, **HERE))
    me.submit("--in", sweep, "--after", sweep, "--name", "eval", "echo", "fine", **HERE)
    following = me.start("logs", "-f", "eval*")
    end(lab, "s2")
    following.until("[eval-s2/node")
    end(lab, "s1")
    me.call("wait", "eval-s1", status=143)
    assert "eval-s2: the job finished" in following.finish(0).stderr


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("has_waited", [True, False])
def test_a_rerun_follows_the_rerun_of_the_job_that_it_came_after(lab, has_waited):
    me, fixed = User(lab), lab.folder / "fixed"
    Project(lab)
    text = f"until [ -e {lab.folder}/go ]; do sleep 0.05; done; cat {fixed} > model"
    me.submit("-w", "node1", "--sync", "--name", "train", "-c", text, **HERE)
    if not has_waited:
        wait_until(lambda: me.jobs()["train"]["state"] == "running", "its start")
    me.submit("--after", "train", "--in", "train", "--name", "eval", "cat", "model", **HERE)
    (lab.folder / "go").touch()
    me.call("wait", "eval", status=143)
    assert "would never start" in me.call("rerun", "eval", status=2, **HERE).stderr
    fixed.write_text("weights\n")
    me.call("rerun", "train", "--fresh", **HERE)
    me.call("wait", me.call("rerun", "eval", **HERE).stdout.strip())
    assert me.call("logs", "eval").lines == ["weights"]


def test_on_end_may_pull_and_remove_its_job_while_wait_waits(lab):
    me, job = User(lab), "$SSHLAUNCH_JOB_ID"
    Project(lab)
    on_end = (
        f"sshlaunch pull {job} --to /tmp/out/$SSHLAUNCH_JOB_NAME && sshlaunch rm --outputs {job}"
    )
    text = f"until [ -e {lab.folder}/go{{n}} ]; do sleep 0.05; done; echo {{n}} > result"
    words = [*lab.hosts, "--nnodes", 1, "--sync", "--name", "x{n}", "--sweep", "n=1,2"]
    me.submit(*words, "--on-end", on_end, "-c", text, **HERE)
    waiting = me.start("wait", "x*")
    wait_until(lambda: {one["state"] for one in me.jobs().values()} == {"running"}, "both")
    for n, left in [(2, ["x1"]), (1, [])]:
        (lab.folder / f"go{n}").touch()
        wait_until(lambda left=left: list(me.jobs()) == left, "the job's removal")
    assert "2 succeeded" in waiting.finish(0).stderr
    until_all_is_over(lab)
    assert tree(lab.cluster.path("head", "/tmp/out")) == {"x1/result": b"1\n", "x2/result": b"2\n"}
    assert not list(lab.cluster.path("head", ".local/state/sshlaunch/jobs").iterdir())
    assert not [
        one for name in lab.cluster.names for one in lab.cluster.path(name, ".").rglob("result")
    ]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("way_on", ["allow", "undo"])
def test_an_edit_holds_the_later_jobs_of_a_sweep(lab, way_on):
    me, old = User(lab), f"{GATED.format('$1')}; echo old"
    lab.write("job.sh", old)
    sweep = sweep_id(me.call("submit", "-w", "node1", "--sweep", "n=a,b", "job.sh", "{n}"))
    wait_until((lab.folder / "started").exists, "the first job")
    (lab.folder / "job.sh").unlink()
    lab.write("job.sh", "echo new")
    end(lab, "a", "b")
    waiting = me.start("wait", sweep).until("job.sh on node1 is not what the sweep began with")
    assert f"sshlaunch rerun {sweep} --allow other-code" in me.call("ps").stdout
    if way_on == "undo":
        lab.write("job.sh", old)
    else:
        me.call("rerun", sweep, "--allow", "other-code")
    waiting.finish(0)
    assert me.call("logs", sweep).lines == ["old", "old" if way_on == "undo" else "new"]
    until_all_is_over(lab)


@pytest.mark.slow
def test_giving_to_a_waiting_sweep_queues_no_copy_and_reaches_all_of_it(lab):
    me, text = User(lab), "echo {n} $LR >> started"
    me.gated("first", "-w", "node1")
    words = ["-w", "node1", "--after", "first", "--name", "s{n}", "--sweep", "n=1,2", "-x", "LR=1"]
    sweep = sweep_id(me.call("submit", *words, "-c", text))
    assert "name the whole sweep" in me.call("rerun", "s2", "-x", "LR=5", status=2).stderr
    me.call("rerun", sweep, "-x", "LR=5", "--allow", "other-code")
    end(lab, "first")
    me.call("wait", "--all")
    assert (lab.folder / "started").read_text() == "first\n1 5\n2 5\n"


@pytest.mark.slow
def test_a_failed_job_that_has_removed_itself_still_counts(lab):
    me, on_end = User(lab), "[ $SSHLAUNCH_STATE = succeeded ] || sshlaunch rm $SSHLAUNCH_JOB_ID"
    words = ["-w", "node1", "--on-end", on_end, "--sweep", "n=3,0", "-c", "exit {n}"]
    sweep = sweep_id(me.call("submit", *words))
    until_all_is_over(lab)
    assert len(me.jobs()) == 1
    me.call("wait", sweep, status=3)
    me.call("submit", "-w", "node1", "--after", sweep, "true", status=2)


@pytest.mark.slow
def test_a_sweep_may_write_its_results_and_an_edit_fails_a_restart_at_once(lab):
    lab.write("results.yaml", "")
    lab.write("job.sh", "echo $1 >> $3; [ $1 != 3 ] || { echo >> job.sh; exit 1; }\n")
    words = ["-w", "node1", "--max-restarts", 1, "--sweep", "n=1,2,3", "job.sh", "{n}"]
    sweep = sweep_id(lab.call("submit", *words, "--out", "results.yaml"))
    assert "job.sh on node1 is not what" in lab.call("wait", sweep, status=125).stdout
    assert (lab.folder / "results.yaml").read_text() == "1\n2\n3\n"
