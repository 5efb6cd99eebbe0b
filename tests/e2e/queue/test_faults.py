"""The queue loses nothing to a full disk, an upgrade, a new name or a bad host."""

import os
import shutil
import signal

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.gpus import equip
from tests.harness.launcher import ROOT
from tests.harness.queue import GATED, User, daemons, end, started, until_all_is_over, until_started

STATE = "/home/lab/.local/state"
ECC = "echo 'CUDA error: uncorrectable ECC error encountered' >&2; exit 1"


@pytest.fixture
def fill(lab):
    """Fills the launcher's disk, and returns the file that does so."""
    lab.cluster.path("head", STATE).mkdir(parents=True)
    lab.cluster.run("head", ["mount", "-t", "tmpfs", "-o", "size=8m", "none", STATE], check=True)

    def fill():
        lab.cluster.run("head", ["sh", "-c", f"cat /dev/zero > {STATE}/filler"])
        return lab.cluster.path("head", f"{STATE}/filler")

    return fill


def test_jobs_whose_turn_comes_on_a_full_disk_run_once_when_there_is_room(lab, fill):
    me, gpus = User(lab), equip(lab, 1, 1)[0]
    gpus.occupy(0)
    me.submit("-w", "node1", "--name", "x{n}", "--sweep", "n=1,2", "-c", "echo {n} >> started")
    filler = fill()
    gpus.vacate(0)
    wait_until(lambda: "No space left" in me.jobs()["x1"]["reason"], "a first try")
    filler.unlink()
    me.call("wait", "x*")
    assert (lab.folder / "started").read_text() == "1\n2\n"
    until_all_is_over(lab)


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("faults", ["full frozen", "full", "frozen"])
def test_stop_ends_running_and_waiting_jobs_whatever_the_daemon_can_do(lab, fill, faults):
    me = User(lab)
    me.gated("s{n}", "-w", "node1", "--sweep", "n=1,2")
    wait_until(lambda: me.jobs()["s1"]["state"] == "running", "the first job")
    filler, (daemon,) = fill() if "full" in faults else None, daemons(lab)
    os.kill(daemon, signal.SIGSTOP if "frozen" in faults else 0)
    me.call("stop", "--all")
    assert not lab.cluster.pids_named("node1", "bash")
    if "frozen" in faults:
        os.kill(daemon, signal.SIGCONT)
    if filler:
        filler.unlink()
    wait_until(lambda: not daemons(lab), "the daemon's end")
    assert ({one["state"] for one in me.jobs().values()}, started(lab)) == ({"stopped"}, ["s1"])


def test_a_queue_outlasts_its_installation_and_another_one_submits_beside_it(lab):
    me, copy = User(lab), lab.folder / "other/sshlaunch"
    shutil.copytree(ROOT / "sshlaunch", copy)
    other = {"env": {"PYTHONPATH": str(copy.parent)}}
    me.submit("-w", "node1", "--name", "first", "-c", GATED.format("first"), **other)
    again = "echo $SSHLAUNCH_RESTART_COUNT; test $SSHLAUNCH_RESTART_COUNT = 1"
    words = ["--sync", "--after", "first", "--name", "second", "--max-restarts", 1, "-c", again]
    (lab.folder / "project").mkdir()
    me.submit(*lab.hosts, *words, cwd=lab.folder / "project", **other)
    shutil.rmtree(copy)
    me.submit("-w", "node2", "--after", "second", "--name", "third", "true")
    assert len(daemons(lab)) == 2
    assert me.jobs()["second"]["reason"].startswith("held by --after")
    end(lab, "first")
    me.call("wait", "third")
    assert me.call("logs", "second").lines[-2:] == ["1", "1"]
    until_all_is_over(lab)


@pytest.mark.slow
def test_the_queue_goes_on_when_the_launcher_gets_another_name_and_reboots(lab):
    me = User(lab)
    me.gated("first", "-w", "node1")
    me.gated("second", "-w", "node1", "--after", "first")
    until_started(lab, "first")
    lab.cluster.run("head", ["hostname", "laptop.campus"], check=True)
    lab.cluster.reboot("head")
    end(lab, "first", "second")
    me.call("wait", "second")
    until_all_is_over(lab)
    me.call("wait", *me.submit("-w", "node1", "true"))
    queues = lab.cluster.path("head", f"{STATE}/sshlaunch/queue")
    assert sorted(os.listdir(queues)) == ["head", "laptop.campus"]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["-c", f"[ $(hostname) = node1 ] || {{ {ECC}; }}; {GATED.format('s{n}')}"], "exited"),
        (["--setup", "test $(hostname) = node1", "-c", GATED.format("s{n}")], "--setup failed"),
    ],
    ids=["hardware", "refusal"],
)
def test_a_bad_host_is_passed_over_and_the_others_keep_their_limits(lab, words, said):
    me = User(lab)
    me.submit(*lab.hosts, "--nnodes", 1, "--name", "s{n}", "--sweep", "n=1,2,3,4", *words)
    waiting = me.start("wait", "s*").until("passes over node2, where two of its jobs failed")
    assert said in waiting.stderr
    assert started(lab) == ["s1"]
    end(lab, "s1", "s2", "s3", "s4")
    assert "4 succeeded" in waiting.finish(0).stderr
    assert waiting.stdout.count("it was moved after this: node2") == 2 * (said == "exited")
    assert sorted((lab.folder / "started").read_text().split()) == ["s1", "s2", "s3", "s4"]
    until_all_is_over(lab)


@pytest.mark.slow
def test_a_job_that_fails_on_every_host_fails_and_no_host_is_blamed(lab):
    me, text = User(lab), f"echo {{n}} >> started; [ {{n}} != 1 ] || {{ {ECC}; }}"
    me.submit(*lab.hosts, "--nnodes", 1, "--name", "s{n}", "--sweep", "n=1,2,3", "-c", text)
    assert "passes over" not in me.call("wait", "s*", status=1).stderr
    assert sorted((lab.folder / "started").read_text().split()) == ["1", "1", "2", "3"]


def test_ps_names_a_silent_host_and_does_not_wait_for_it(lab):
    me = User(lab)
    me.gated("first", "-w", "node1")
    lab.cluster.cut_from_head("node2")
    shown = me.call("ps", *lab.hosts)
    assert "first" in shown.stdout and "node2: no answer yet" in shown.stderr
