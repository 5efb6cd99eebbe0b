"""Which folder a launch gets, and who must wait for whom."""

import json
import signal

import pytest

from tests.harness.cluster.processes import signal_all, wait_until
from tests.harness.files import Project
from tests.harness.gpus import equip
from tests.harness.launcher import cold_only

HERE = {"cwd": "/tmp/proj"}
ELSEWHERE = {"env": {"XDG_STATE_HOME": "/tmp/desktop"}}  # a launcher with no records


def in_background(project, text, *words):
    """A job that runs `text`, and then stays."""
    job = project.run(f"{text}; echo holding; exec sleep 600", "-d", *words).stdout.strip()
    project.lab.until_logged(job, "] holding", len(project.lab.cluster.names))
    return job


def submit(project, *words, **options):
    return project.lab.call("submit", *words, **HERE, **options).stdout.strip()


def lines_of(lab, job):
    lab.call("wait", job)
    return lab.call("logs", job).lines


@pytest.mark.parametrize("shared_home", [False, True])
def test_a_job_that_has_not_ended_keeps_the_projects_folder(make_lab, shared_home):
    project = Project(make_lab(2, shared_home=shared_home))
    lab = project.lab
    project.write({"version": "1\n"})
    first = in_background(project, "pwd")
    usual = lab.call("logs", first).lines[0]
    project.write({"version": "2\n"})
    beside = project.run("cat version; echo other > ckpt; pwd")
    assert usual not in beside.lines and "warning" not in beside.stderr
    assert lab.call("run", "--in", first, "-c", "cat version; echo 1 > ckpt").lines == ["1", "1"]

    for launcher in ({}, ELSEWHERE):
        said = project.run("true", status=125, **launcher).stderr
        assert all(way in said for way in (f"stop {first}", "--fresh", f"--in {first}"))
    lab.call("run", "--in", first, "--sync", "true", status=125, **HERE)
    assert set(project.run("ls", "--fresh").lines) == {"version"}
    lab.call("stop", first)
    assert set(project.run("echo $PWD $(cat ckpt version)").lines) == {f"{usual} 1 2"}


def test_launches_at_the_same_moment_never_share_a_folder(project):
    gate = project.lab.folder / "go"
    text = f"echo in $PWD; until [ -e {gate} ]; do sleep 0.05; done"
    jobs = [project.lab.begin("--sync", "-c", text, **HERE) for _ in range(3)]
    folders = [set(job.until("] in ", 2).lines) for job in jobs]
    gate.touch()
    assert [len(one) for one in folders] == [1, 1, 1] and len(set.union(*folders)) == 3
    assert not any("warning" in job.finish(0).stderr for job in jobs)


def test_check_and_refused_launches_leave_no_folder(alone):
    lab = alone.lab
    alone.write({"version": "1"})
    lab.call("check", *lab.hosts, "--sync", "--python", "/usr/bin/python3", status=None, **HERE)
    alone.run("true", "--fresh", "--setup", "false", status=125)
    lab.until_nothing_left()
    assert list(lab.cluster.path("node1", ".local/share/sshlaunch/sync").glob("*/*")) == []


def test_a_launch_that_is_refused_beside_a_job_does_not_take_its_name(alone):
    lab = alone.lab
    job = in_background(alone, "echo a > ckpt", "--name", "a")
    alone.run("true", "--name", "a", status=125)
    lab.call("stop", "a")
    lab.call("pull", "a", "--to", "/tmp/results")
    assert lab.cluster.path("head", "/tmp/results/ckpt").read_text() == "a\n"
    assert list(lab.jobs("a")) == [job]
    lab.run("--name", "a", "missing.py", status=125)  # this one is the latest word on that name
    lab.call("wait", "a", status=125)


def test_a_queued_job_holds_its_folder_across_a_reboot(alone):
    lab = alone.lab
    (gpus,) = equip(lab, 1)
    alone.write({"eval.sh": "echo A evaluates $(cat ckpt)"})
    alone.run("echo a > ckpt", "--name", "a")
    gpus.occupy(0)
    queued = submit(alone, "--in", "a", "--name", "eval", "eval.sh")
    lab.cluster.reboot("node1")
    alone.write({"eval.sh": "echo B"})
    for launcher in ({}, ELSEWHERE):
        said = alone.run("echo b > ckpt", "--gpu", "none", status=125, **launcher).stderr
        assert "job eval has not ended" in said
    (folder,) = json.loads(lab.call("folders", *lab.hosts, "--json", **ELSEWHERE).stdout)
    lab.call("folders", *lab.hosts, "--remove", folder["name"], status=1, **ELSEWHERE)
    gpus.vacate(0)
    assert lines_of(lab, queued) == ["A evaluates a"]
    alone.run("true", **ELSEWHERE)


def test_a_job_that_is_stopped_in_the_queue_lets_go_of_its_folder(alone):
    lab = alone.lab
    alone.run("echo a > ckpt", "--name", "a")
    gate = lab.call("submit", *lab.hosts, "sleep", 600).stdout.strip()
    queued = submit(alone, "--in", "a", "--after", gate, "true")
    assert "--allow queued-job" in alone.run("true", status=125, **ELSEWHERE).stderr
    lab.call("stop", queued)
    alone.run("true")
    queued = submit(alone, "--in", "a", "--after", gate, "true")
    lab.call("stop", queued)
    wait_until(lambda: alone.run("true", status=None, **ELSEWHERE).status == 0, "the hold to end")
    lab.call("stop", gate)


def test_a_rerun_waits_for_its_folder_and_brings_the_current_code(alone):
    lab, gate = alone.lab, alone.lab.folder / "go"
    alone.write({"job.sh": f"until [ -e {gate} ]; do sleep 0.05; done; echo saved > ckpt"})
    first = submit(alone, *lab.hosts, "--sync", "--name", "a", "job.sh")
    wait_until(lambda: lab.jobs()[first]["state"] == "running", "the job to run")
    alone.write({"job.sh": "echo new code finds $(cat ckpt)"})
    again = lab.call("rerun", first, **HERE).stdout.strip()
    wait_until(lambda: "has not ended" in (lab.jobs()[again]["reason"] or ""), "it to wait")
    gate.touch()
    assert lines_of(lab, again) == ["new code finds saved"]
    alone.write({"job.sh": "echo newer"})
    assert lab.call("run", "--in", first, "job.sh").lines == ["new code finds saved"]
    assert lab.call("run", "--in", first, "--sync", "job.sh", **HERE).lines == ["newer"]
    assert alone.run("ls").lines == ["job.sh"]


def test_a_job_is_not_continued_from_another_jobs_checkpoint(alone):
    lab = alone.lab
    alone.run("echo a > ckpt; echo a >> train.log", "--name", "a")
    alone.run("echo b > other; echo b >> train.log", "--name", "b")
    assert lab.call("run", "--in", "a", "cat", "ckpt").lines == ["a"]
    alone.run("echo c > ckpt", "--name", "c", **ELSEWHERE)
    for words in (["run", "--in", "a", "true"], ["exec", "--in", "a", "true"], ["rerun", "a"]):
        assert "job c has run in the folder" in lab.call(*words, status=125, **HERE).stderr
    assert lab.call("run", "--in", "a", "--allow", "overwritten", "cat", "ckpt").lines == ["c"]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("loses_lock", [False, True])
@cold_only
def test_a_restart_never_runs_edited_code(alone, loses_lock):
    lab = alone.lab
    alone.write({"sub/version": "1\n"})
    words = ["--workdir", "sub", "--max-restarts", "2"]
    text = "cat version; test $SSHLAUNCH_RESTART_COUNT = 2"
    job = lab.begin("--sync", *words, "-c", text, **HERE).until("restart 2 of 2")
    job.send(signal.SIGSTOP)  # so that the pause lasts
    if loses_lock:
        signal_all(lab.cluster.pids_named("node1", "sshlaunch-agent"), signal.SIGKILL)
        wait_until(lambda: {one.name for one in lab.leftovers()} <= {"sshd"}, "the agents to end")
    alone.write({"sub/version": "2\n"})
    assert "gets a new one" in alone.run("cat sub/version").stderr
    assert alone.run("cat sub/version", **ELSEWHERE).lines == ["2"]
    job.send(signal.SIGCONT)
    if loses_lock:
        job.until("a later launch has changed the code").send(signal.SIGINT).finish(130)
    assert job.finish().lines == ["1"] * (2 if loses_lock else 3)
