"""The queue's commands as one user types them."""

import re

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.gpus import equip
from tests.harness.launcher import ROOT
from tests.harness.prompts import require_password
from tests.harness.queue import (
    GATED,
    NOTE,
    User,
    end,
    ends,
    started,
    sweep_id,
    until_all_is_over,
    until_started,
)
from tests.harness.terminal import Terminal

ONE = ("--local", "1")


def test_a_sweep_outlasts_a_failure_and_is_summed_up(local):
    me, odd = User(local), "[b]$(touch bad) 'x"
    text = 'echo {v}; test "{v}" != fail'
    done = me.call("submit", *ONE, "--sweep", f"v=fail,{odd}", "--on-end", NOTE, "-c", text)
    failed, passed = done.stdout.split()
    sweep = sweep_id(done)
    assert done.stderr.count("holds the later ones") == 1
    assert "only while this machine is up" in done.stderr
    assert "warning" not in done.stderr

    _, first, second = me.call("wait", sweep, status=1).stdout.splitlines()
    assert re.match(rf"{failed} +v=fail +failed +1 +\d+s .*exited with code 1", first)
    assert re.match(rf"{passed} +'v=\[b\]\$\(touch bad\).* succeeded +0 ", second)
    assert me.call("logs").lines == [odd]
    assert not (local.folder / "bad").exists()
    _, row = me.call("ps", "--all").stdout.splitlines()
    assert re.match(rf"{sweep} +1 failed, 1 succeeded ", row)
    assert [(job["sweep"], job["values"]) for job in me.jobs().values()] == [
        (sweep, {"v": "fail"}),
        (sweep, {"v": odd}),
    ]
    assert [line.split()[:2] for line in ends(local, 2)] == [["failed", "1"], ["succeeded", "0"]]


def test_stop_takes_jobs_out_and_those_after_them_never_start(local):
    me, words = User(local), (*ONE, "--on-end", NOTE)
    me.gated("s{n}", *words, "--sweep", "n=1,2")
    me.gated("then", *words, "--after", "s2")
    until_started(local, "s1")
    assert "it has not ended" in me.call("rm", "s2", status=1).stderr
    assert "took 1 job out of the queue" in me.call("stop", "s*").stderr
    assert (
        "did not succeed, so this job was not started" in me.call("wait", "then", status=143).stderr
    )
    assert [line.split()[:3] for line in ends(local, 3)] == [
        [name, "stopped", "143"] for name in ("s1", "s2", "then")
    ]
    assert started(local) == ["s1"]


@pytest.mark.slow
def test_what_is_sure_to_fail_is_refused_and_leaves_no_job(lab):
    equip(lab, 2, 2)
    me = User(lab)
    for words, status, text in [
        (("--gpu", "3", "true"), 125, "needs 3 GPUs, has 2"),
        (("missing.py",), 125, "missing.py"),
        (("--sync", "missing.py"), 125, "missing.py does not exist"),
        (("--after", "nobody", "true"), 2, "there is no job nobody"),
        (("--sweep", "lr=1,2", "-c", "echo $lr"), 2, "the command has no {lr}"),
        (("--forward", "6006", "true"), 2, "has no terminal"),
        (("--ssh-port", "1", "true"), 255, "connection refused"),
    ]:
        assert text in me.call("submit", *lab.hosts, *words, status=status).stderr
    assert me.jobs() == {}
    until_all_is_over(lab)


def test_synced_code_is_frozen_and_outputs_stay_apart_until_removed(lab):
    me, project = User(lab), lab.folder / "project"
    lab.write("project/job.sh", "echo old $1 > out")
    wait = f"until test -e {lab.folder}/go; do sleep 0.05; done"
    words = ("-w", "node1", "--sync", "--sweep", "n=1,2", "--name", "s{n}")
    done = me.call("submit", *words, "-c", f"{wait}; bash job.sh {{n}}", cwd=project)
    assert "holds the later" not in done.stderr
    me.submit("--in", "s2", "--after", "s2", "--name", "eval", "cat", "out")
    lab.write("project/job.sh", "echo new $1 > out")
    (lab.folder / "go").touch()
    me.call("wait", sweep_id(done), "eval")
    assert me.call("logs", "eval").lines == ["old 2"]

    def outputs():
        return sorted(one.read_text() for one in lab.cluster.path("node1", ".").rglob("out"))

    assert outputs() == ["old 1\n", "old 2\n"]
    me.call("rm", "--outputs", "s1", "eval")
    assert outputs() == ["old 2\n"]
    assert "outputs, if there are any, remain in" in me.call("rm", "--older-than", "0").stderr
    assert (me.jobs(), outputs()) == ({}, ["old 2\n"])
    until_all_is_over(lab)


@pytest.mark.slow
def test_jobs_without_gpus_run_one_a_host_unless_told(lab):
    me, words = User(lab), (*lab.hosts, "--nnodes", "1")
    me.gated("a{n}", *words, "--sweep", "n=1,2,3")
    wait_until(lambda: sorted(started(lab)) == ["a1", "a2"], "a job on each host")
    assert "--max-running N runs more at once" in me.jobs()["a3"]["reason"]
    me.gated("b{n}", *words, "--sweep", "n=1,2,3,4", "--max-running", "3")
    wait_until(lambda: len(started(lab)) == 5, "three more")
    assert me.jobs()["b4"]["reason"] == "held by --max-running 3"
    me.call("stop", "--all")
    assert len(started(lab)) == 5
    until_all_is_over(lab)


@pytest.mark.slow
def test_a_real_training_job_runs_warm_from_the_queue(lab):
    me = User(lab)
    (job,) = me.submit(*lab.hosts, "--warm", ROOT / "examples/ddp_train.py")
    me.call("wait", job)
    assert "loss" in me.call("logs", job).stdout
    me.call("warm", "--stop")
    until_all_is_over(lab)


@pytest.mark.slow
def test_a_login_that_needs_the_user_is_refused(lab):
    require_password(lab.cluster, "node1")
    with Terminal(lab, "submit", "-w", "node1", "true", columns=400) as terminal:
        terminal.until("assword")
        terminal.type("hunter2\n")
        terminal.finish(125)
        assert "logging in to node1 needs a password" in terminal.text
    assert User(lab).jobs() == {}


@pytest.mark.slow
def test_a_forwarded_agent_is_warned_of_only_if_it_is_needed(lab):
    script = """
        eval $(ssh-agent) && ssh-add
        submit="cd $PWD; $(which sshlaunch) submit -w node2,node1 true"
        ssh -A node2 "$submit; echo then >&2; rm ~/.ssh/id_ed25519; $submit"
    """
    with_key, without = lab.cluster.run("head", ["bash", "-c", script]).stderr.split("then\n")
    assert "warning" not in with_key
    assert "warning: logging in needs your forwarded ssh-agent" in without


def test_on_end_also_follows_run(local):
    done = local.run("--name", "j", "--on-end", f"{NOTE}; exit 4", "-c", "exit 3", status=3)
    assert "warning: --on-end failed with status 4" in done.stderr
    assert [line.split()[:3] for line in ends(local, 1)] == [["j", "failed", "3"]]


@pytest.mark.slow
def test_a_sweep_in_progress_is_readable_and_counts_whole(lab):
    me, text = User(lab), "test {n} != 1 || exit 7; " + GATED.format("s{n}")
    words = (*lab.hosts, "--nnodes", "1", "--max-running", "1", "--name", "s{n}")
    me.submit(*words, "--sweep", "n=1,2,3", "-c", text)
    me.submit(*lab.hosts, "--after", "s[23]", "--name", "then", "true")
    until_started(lab, "s2")
    with Terminal(lab, "ps", "s*") as terminal:
        terminal.finish(0)
        rows = terminal.text.splitlines()
    assert [row.split()[1] for row in rows[1:] if row[0] != " "][-3:] == ["s1", "s2", "s3"]
    assert rows[-1] == "  held by --max-running 1"
    waiting = me.start("wait", "--all")
    me.call("ps")
    end(lab, "s2", "s3")
    assert "1 failed, 2 succeeded" in waiting.finish(7).stderr

    again = me.call("rerun", me.jobs()["s3"]["sweep"], "--name", "t{n}", "--max-running", "2")
    me.call("wait", "t?", status=7)
    assert [name for name in me.jobs() if name[0] == "t"] == ["then", "t1", "t2", "t3"]
    assert len(again.stdout.split()) == 3
