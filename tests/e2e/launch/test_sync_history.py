"""Relaunches with no shared disk find their outputs and their shards, or say why not."""

import contextlib
import signal
from functools import partial
from pathlib import Path

import pytest

from tests.harness.cluster.processes import signal_all, wait_until
from tests.harness.files import Project
from tests.harness.gpus import equip
from tests.harness.launcher import cold_only
from tests.harness.pythons import python_with

HERE = {"cwd": "/tmp/proj"}


@pytest.fixture
def project(lab):
    return Project(lab)


def in_background(project, text, *words):
    """A job that runs `text`, and then stays."""
    job = project.run(f"{text}; echo holding; exec sleep 600", "-d", *words).stdout.strip()
    project.lab.until_logged(job, "] holding", len(project.lab.hosts[1].split(",")))
    return job


def test_a_refused_launch_and_a_check_leave_the_outputs_to_the_next_launch(project):
    lab = project.lab
    lab.hosts = ["-w", "node1"]
    equip(lab, 1)
    project.write({"version": "1"})
    job = in_background(project, "echo saved > ckpt")
    project.write({"version": "2"})
    assert "no room" in project.run("true", "--setup", "touch junk", status=125).stderr
    # This check gets as far as starting its trial, whose torchrun leaves a file.
    words = ["--gpu", "none", "--python", python_with(lab, "open('trial', 'w')")]
    lab.call("check", *lab.hosts, "--sync", *words, status=None, **HERE)
    assert list(lab.cluster.path("node1", ".local/share/sshlaunch/sync").glob("*-2/trial"))
    lab.call("stop", job)
    again = project.run("cat ckpt version")
    assert again.lines == ["saved", "2"]
    assert "warning" not in again.stderr


def test_all_nodes_move_to_one_copy_and_come_back_to_the_outputs(project):
    lab = project.lab
    project.write({"version": "1"})
    project.run("touch shard")
    lab.hosts = ["-w", "node1"]
    job = in_background(project, "pwd > ckpt")
    lab.hosts = ["-w", "node1,node2"]
    project.write({"version": "2"})
    moved = project.run("pwd")
    usual = moved.lines[0].removesuffix("-2")
    assert moved.lines == [f"{usual}-2"] * 2
    assert f"warning: node1: a job is running in the usual copy, {usual}," in moved.stderr
    assert f"warning: node2: the latest outputs are in {usual}," in moved.stderr
    lab.call("stop", job)
    back = project.run("pwd")
    assert back.lines == [usual] * 2
    assert "copy" not in back.stderr


@pytest.mark.slow
def test_a_spare_that_is_busy_moves_the_whole_job(make_lab):
    project = Project(make_lab(3))
    lab = project.lab
    lab.hosts = ["-w", "node3"]
    project.write({"version": "1"})
    in_background(project, "true")
    lab.hosts = ["-w", "node[1-3]", "--nnodes", "2", "--rank-order", "hostfile"]
    project.write({"version": "2"})
    job = project.run("echo $PWD $(cat version)", "--setup", '[ "$(hostname)" != node2 ]')
    assert len(job.lines) == 2
    assert job.lines[0] == job.lines[1]
    assert job.lines[0].endswith("-2 2")


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("loses_lock", [False, True])
@cold_only
def test_a_restart_never_runs_edited_code(project, loses_lock):
    lab = project.lab
    lab.hosts = ["-w", "node1"]
    project.write({"sub/version": "1\n"})
    words = ["--workdir", "sub", "--max-restarts", "2"]
    text = "cat version; test $SSHLAUNCH_RESTART_COUNT = 2"
    job = lab.begin("--sync", *words, "-c", text, **HERE).until("restart 2 of 2")
    job.send(signal.SIGSTOP)  # so that the pause lasts
    if loses_lock:
        signal_all(lab.cluster.pids_named("node1", "sshlaunch-agent"), signal.SIGKILL)
        wait_until(lambda: {one.name for one in lab.leftovers()} <= {"sshd"}, "the agents to end")
    project.write({"sub/version": "2\n"})
    assert project.run("cat sub/version").lines == ["2"]
    job.send(signal.SIGCONT)
    if loses_lock:
        job.until("a later launch has changed the code").send(signal.SIGINT).finish(130)
    assert job.finish().lines == ["1"] * (2 if loses_lock else 3)


def has_connected(lab, name):
    """The agent says hello as soon as it has been handed the shell's input."""
    with contextlib.suppress(OSError):
        inputs = {
            Path(f"/proc/{pid}/fd/0").readlink() for pid in lab.cluster.pids_named(name, "sh")
        }
        agents = lab.cluster.pids_named(name, "sshlaunch-agent")
        return any(
            fd.readlink() in inputs for a in agents for fd in Path(f"/proc/{a}/fd").iterdir()
        )
    return False


@cold_only
def test_a_relaunch_keeps_the_ranks_unless_told_otherwise(make_lab):
    project = Project(make_lab(3))
    lab, gates = project.lab, project.lab.folder
    for name in lab.cluster.names:
        wait = f"until [ -e {gates}/{name} ]; do sleep 0.02; done; rm {gates}/{name}\n"
        lab.cluster.path(name, ".bashrc").write_text(wait)

    def launch(order, *words):
        lab.until_nothing_left()
        job = lab.begin("--sync", *words, "-c", "echo $node_rank $(hostname)", **HERE)
        for name in order:
            (gates / name).touch()
            if name != order[-1]:
                wait_until(partial(has_connected, lab, name), f"{name} to connect")
        return [line.split()[1] for line in sorted(job.finish(0).lines)], job.stderr

    first, other = ["node3", "node1", "node2"], ["node3", "node2", "node1"]
    said = "keeping the order of the last launch"
    assert launch(first)[0] == first
    ranks, stderr = launch(other)
    assert ranks == first
    assert said in stderr
    ranks, stderr = launch(other, "--rank-order", "connect")
    assert ranks == other
    assert said not in stderr
    lab.hosts = ["-w", "node2,node3"]
    assert launch(["node2", "node3"])[0] == ["node2", "node3"]
    lab.hosts = ["-w", "node[1-3]", "--nnodes", "2"]
    assert launch(["node1", "node3", "node2"])[0] == ["node2", "node3"]
