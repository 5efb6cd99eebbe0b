"""With no shared disk, outputs hold their hosts and ranks."""

import contextlib
from functools import partial
from pathlib import Path

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.files import Project
from tests.harness.gpus import equip
from tests.harness.launcher import cold_only
from tests.harness.queue import sweep_id

HERE = {"cwd": "/tmp/proj"}
ELSEWHERE = {"env": {"XDG_STATE_HOME": "/tmp/desktop"}}  # a launcher with no records
RESUME = "echo $node_rank $(hostname) $(cat ckpt); [ $node_rank != 0 ] || echo $(hostname) > ckpt"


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


def on(project, hosts, *words, **options):
    project.lab.hosts = ["-w", hosts]
    return project.lab.run(*words, "-c", RESUME, **HERE, **options)


@pytest.mark.parametrize("way", [["--sync", "--share", "none"], []], ids=["synced", "plain"])
def test_outputs_hold_their_host_for_any_launcher(make_lab, way):
    project = Project(make_lab(3))
    lab = project.lab
    for name in lab.cluster.names:
        lab.cluster.path(name, "/tmp/proj").mkdir()
    on(project, "node2,node1", *way, "--rank-order", "hostfile")
    grown = on(project, "node3,node1,node2", *way, **ELSEWHERE)
    assert sorted(grown.lines) == ["0 node2 node2", "1 node1", "2 node3"]
    assert "warning" not in grown.stderr
    assert on(project, "node[1-3]", *way, "--nnodes", 1, **ELSEWHERE).lines == ["0 node2 node2"]
    on(project, "node[1-3]", *way, **ELSEWHERE)

    moved = on(project, "node[1-3]", *way, "--rank-order", "hostfile", status=125)
    assert "rank 0 was on node2 last time" in moved.stderr
    dropped = on(project, "node1,node3", *way, status=125, **ELSEWHERE)
    assert "on node2, which is not listed" in dropped.stderr and "--fresh" in dropped.stderr
    lab.write("down", "Host node2\n HostName 127.0.0.1\n Port 1\n")
    down = [*way, "--nnodes", 2, "--ssh-config", lab.folder / "down"]
    refused = on(project, "node[1-3]", *down, status=255, env={"XDG_STATE_HOME": "/tmp/third"})
    assert "outputs that an earlier one has left on node2" in refused.stderr
    assert "--fresh" in refused.stderr
    assert len(on(project, "node[1-3]", *down, "--fresh").lines) == 2


def test_a_virtual_environment_does_not_hold_its_host(make_lab):
    project = Project(make_lab(3))
    equip(project.lab, 1, 1, 1)
    words = ["--sync", "--gpu", 1, "--setup", "mkdir -p .venv; touch .venv/pyvenv.cfg"]
    on(project, "node1,node2", *words, "--rank-order", "hostfile")
    project.lab.call("run", "-d", "-w", "node2", "--gpu", 1, "sleep", 600)
    moved = on(project, "node[1-3]", *words, "--nnodes", 2)
    assert sorted(moved.lines) == ["0 node1 node1", "1 node3 node1"]


def test_a_busy_host_is_waited_for_only_if_it_has_outputs(project):
    lab = project.lab
    equip(lab, 1, 1)
    one = ["--nnodes", 1, "--gpu", 1]
    host = project.run("hostname", *one).lines[0]

    def occupy(host):
        words = ["run", "-d", "-w", host, "--gpu", 1, "--name", "other", "sleep", 600]
        lab.call(*words)

    occupy(host)
    first = project.run("hostname | tee ckpt", *one)
    assert first.lines != [host] and "warning" not in first.stderr
    lab.call("stop", "other")
    occupy(first.lines[0])
    assert "--fresh" in project.run("true", *one, status=125).stderr
    waiting = lab.begin("--sync", *one, "--wait", "cat", "ckpt", **HERE).until("waiting for room")
    lab.call("stop", "other")
    assert waiting.finish(0).lines == first.lines


def test_hosts_that_share_the_home_stand_in_for_each_other(make_lab):
    project = Project(make_lab(2, shared_home=True))
    equip(project.lab, 1, 1)
    first = project.run("hostname | tee ckpt", "--nnodes", 1, "--gpu", 1)
    project.lab.call("run", "-d", "-w", first.lines[0], "--gpu", 1, "sleep", 600)
    second = project.run("cat ckpt", "--nnodes", 1, "--gpu", 1)
    assert second.lines == first.lines and "warning" not in second.stderr
    assert f"[{first.lines[0]}:" not in second.stdout


def test_each_job_of_a_sweep_is_run_again_where_its_outputs_are(project):
    lab = project.lab
    words = ["--sync", "--nnodes", 1, "--name", "s{n}", "--sweep", "n=1,2,3"]
    text = "echo $(hostname) $(cat ckpt); echo $(hostname) {n} > ckpt"
    done = lab.call("submit", *lab.hosts, *words, "-c", text, **HERE)
    lab.call("wait", "s*")
    lab.call("rerun", sweep_id(done), **HERE)
    lab.call("wait", "s*")
    for number in "123":
        (line,) = lab.call("logs", f"s{number}").lines
        host = line.split()[0]
        assert line == f"{host} {host} {number}"
    other = ({"node1", "node2"} - {host}).pop()
    assert "--fresh" in lab.call("rerun", "s3", "-w", other, status=125, **HERE).stderr
    lab.call("wait", lab.call("rerun", "s3", "-w", other, "--fresh", **HERE).stdout.strip())
    assert lab.call("logs", "s3").lines == [other]


@pytest.mark.slow
@cold_only
def test_a_spare_gets_the_launched_code_and_keeps_its_rank(make_lab):
    project = Project(make_lab(3))
    lab = project.lab
    project.write({"config": "launched\n"})
    first = "echo holding; sleep 600"
    text = f"if [ $SSHLAUNCH_RESTART_COUNT = 0 ]; then {first}; fi; hostname > ckpt; cat config"
    words = ["--nnodes", 2, "--rank-order", "hostfile", "--max-restarts", 1, "--grace", 1]
    job = lab.begin("--sync", *words, "--orphan-timeout", 4, "-c", text, **HERE).until(
        "] holding", 2
    )
    project.write({"config": "edited\n"})
    lab.cluster.cut("node2")
    assert "[node3:1] launched" in job.finish(0).stdout
    lab.cluster.mend("node2")
    again = project.run("echo $node_rank $(cat ckpt)", "--nnodes", 2, **ELSEWHERE)
    assert sorted(again.lines) == ["0 node1", "1 node3"]
