"""What this code does with the jobs, leases, copies and queue of each earlier release."""

import json
import os
import signal
import subprocess
import sys
import sysconfig

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.files import Project, tree
from tests.harness.gpus import SHOW, equip
from tests.harness.jobs import (
    ELSEWHERE,
    FAILING,
    assert_each_line_once,
    counting,
    daemons,
    kill_daemon,
    let_count,
)
from tests.harness.launcher import ROOT
from tests.harness.queue import GATED, User, end, started, until_all_is_over

pytestmark = pytest.mark.slow

FIRST, LAST = "ec95216", "89d7e24"


@pytest.fixture(scope="module", params=[FIRST, LAST])
def old(request):
    return install(request.param)


def install(release):
    """The release, installed from git history. It borrows this environment's libraries."""
    venv = ROOT / f".venv-{release}"
    if not (venv / "bin/sshlaunch").exists():
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
        (site,) = venv.glob("lib/*/site-packages")
        (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
        offline = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
        install = [venv / "bin/python", "-m", "pip", "install", *offline]
        subprocess.run([*install, f"git+file://{ROOT}@{release}"], check=True, cwd=venv)
    assert not list(venv.glob("lib/*/site-packages/sshlaunch/wire"))
    return {"program": [str(venv / "bin/sshlaunch")]}


def test_its_job_is_listed_followed_and_stopped_while_its_daemon_lives(lab, old):
    job = lab.detach(*counting(lab), **old)
    following = lab.start("logs", "-f", job).until("] 20.node2")
    assert lab.jobs()[job]["state"] == "running"
    assert "] 20.node2" in lab.call("logs", job).stdout
    assert "another version" in lab.call("stacks", job, status=125).stderr
    lab.call("stop", job)
    following.finish(0)
    lab.call("wait", job, status=143)
    lab.assert_nothing_left()


def test_its_leases_hold_and_every_line_is_collected_after_its_end(lab, old):
    equip(lab, 1, 1)
    job = lab.detach(*counting(lab), **old)
    let_count(lab, "node2", 20)
    kill_daemon(lab)
    assert f"job {job}" in lab.run("-c", SHOW, status=125).stderr
    assert lab.jobs()[job]["state"] == "running"
    assert "another version" in lab.call("wait", job, status=125).stderr
    assert "] 0.node2" in lab.call("logs", job).stdout
    (lab.folder / "end").touch()
    lab.until_nothing_left()
    lab.call("wait", job)
    assert_each_line_once(lab, lab.call("logs", job).lines)
    assert lab.jobs(*lab.hosts, env=ELSEWHERE)[job]["state"] == "succeeded"
    lab.assert_nothing_left()


def test_its_job_is_stopped_from_another_machine_when_its_daemon_is_gone(lab, old):
    job = lab.detach("--max-restarts", "2", *counting(lab), **old)
    kill_daemon(lab)
    lab.call("stop", *lab.hosts, job, on="node2")
    assert not [one for one in lab.leftovers() if "counter.py" in one.argv]
    lab.until_nothing_left()
    lab.call("wait", job, status=143)
    lab.until_nothing_left()


def test_its_job_is_stopped_while_its_daemon_is_frozen(lab, old):
    job = lab.detach("--max-restarts", "2", *counting(lab), **old)
    (frozen,) = daemons(lab)
    os.kill(frozen, signal.SIGSTOP)
    lab.call("stop", job)
    assert not [one for one in lab.leftovers() if "counter.py" in one.argv]
    lab.call("wait", job, status=143)
    assert frozen not in daemons(lab)
    lab.until_nothing_left()
    lab.call("wait", job, status=143)


def test_its_job_is_stopped_between_attempts(lab, old):
    job = lab.detach("--max-restarts", "9", "-c", FAILING, **old)
    watching = lab.start("attach", job).until("restart 4 of 9")
    lab.call("stop", job)
    attempts = (lab.folder / "attempts").read_text()
    lab.call("wait", job, status=143)
    watching.finish()
    assert (lab.folder / "attempts").read_text() == attempts
    lab.until_nothing_left()


def test_its_synced_copy_is_honoured_while_in_use_and_then_taken_up(lab, old):
    project = Project(lab)
    project.write({"version": "1\n"})
    job = project.run("pwd > ckpt; echo holding; sleep 600", "-d", **old).stdout.strip()
    lab.until_logged(job, "] holding", 2)
    project.write({"version": "2\n"})
    assert "has not ended" in project.run("true", status=125).stderr
    lab.call("stop", job)
    lab.until_nothing_left()
    again = project.run("test $(cat ckpt) = $PWD && cat version")
    assert again.lines == ["2", "2"]
    assert "synced 1 file " in again.stderr


def test_its_numbered_copies_keep_their_outputs_and_their_ranks(lab):
    project, old, here = Project(lab), install(LAST), {"cwd": "/tmp/proj"}
    project.write({"version": "1\n"})
    first = project.run("echo holding; sleep 600", "-d", **old).stdout.strip()
    lab.until_logged(first, "] holding", 2)
    project.write({"version": "2\n"})
    lab.hosts = ["-w", "node2,node1", "--rank-order", "hostfile"]
    saved = project.run("echo $node_rank > shard$node_rank", "--name", "saved", **old)
    assert project.copy_on("node1", saved).name.endswith("-2")
    lab.call("stop", first, **old)
    lab.hosts = ["-w", "node1,node2"]
    lab.call("pull", "saved", "--to", "got")
    assert tree(lab.folder / "got") == {"shard0": b"0\n", "shard1": b"1\n"}
    own = "cat shard$node_rank"
    assert sorted(lab.call("run", "--in", "saved", "-c", own).lines) == ["0", "1"]
    lab.cluster.path("node2", ".bashrc").write_text("sleep 1")
    for _ in range(2):
        assert sorted(project.run(own).lines) == ["0", "1"]
    lab.call("wait", lab.call("rerun", "saved", **here).stdout.strip())
    lab.call("pull", "saved", "--to", "got")
    project.run("echo later > shard$node_rank")
    lab.call("pull", "saved", "--to", "got", status=1)
    lab.call("rm", "--outputs", first)
    assert len(json.loads(lab.call("folders", *lab.hosts, "--json").stdout)) == 1


def test_its_queued_job_runs_the_code_that_was_submitted(lab):
    project, old = Project(lab), install(LAST)
    gpus = equip(lab, 1, 1)
    gpus[0].occupy(0)
    project.write({"job.sh": "cat link", "version": "submitted\n"})
    (project.folder / "link").symlink_to("version")
    job = lab.call("submit", *lab.hosts, "--sync", "job.sh", cwd="/tmp/proj", **old).stdout.strip()
    (daemon,) = lab.cluster.pids_named("head", "sshlaunch-queue")
    os.kill(daemon, signal.SIGTERM)
    wait_until(lambda: not lab.cluster.pids_named("head", "sshlaunch-queue"), "its end")
    project.write({"version": "edited\n"})
    gpus[0].vacate(0)
    lab.call("wait", job)
    assert lab.call("logs", job).lines == ["submitted"] * 2


def test_its_job_is_waited_for_in_the_queue_and_then_run_again_and_removed(lab, old):
    equip(lab, 1, 1)
    first = lab.detach("-x", "A", "-c", GATED.format("$A"), env={"A": "old"}, **old)
    (queued,) = User(lab).gated("queued", *lab.hosts)
    assert f"job {first}" in lab.jobs()[queued]["reason"]
    end(lab, "old", "queued", "new")
    lab.call("wait", first, queued)
    lab.call("wait", lab.call("rerun", first, env={"A": "new"}).stdout.strip())
    assert started(lab) == ["old", "queued", "new"]
    lab.call("rm", "--older-than", "0")
    assert lab.jobs(*lab.hosts) == {}
    until_all_is_over(lab)


def test_its_queue_goes_on_beside_ours_and_is_taken_over_when_its_daemon_has_ended(lab):
    equip(lab, 1, 1)
    old = install(LAST)
    first, second, third = (
        lab.call("submit", *lab.hosts, "-c", GATED.format(name), **old).stdout.strip()
        for name in "abc"
    )
    wait_until(lambda: started(lab) == ["a"], "the first job")
    assert "another version" in lab.jobs()[second]["reason"]
    (daemon,) = lab.cluster.pids_named("head", "sshlaunch-queue")
    (ours,) = User(lab).gated("d", *lab.hosts, "--after", second)
    lab.call("stop", third)
    os.kill(daemon, signal.SIGTERM)
    wait_until(lambda: daemon not in lab.cluster.pids_named("head", "sshlaunch-queue"), "its end")
    end(lab, "a", "b", "d")
    lab.call("wait", second)
    lab.call("wait", first, ours)
    assert started(lab) == ["a", "b", "d"]
    until_all_is_over(lab)
