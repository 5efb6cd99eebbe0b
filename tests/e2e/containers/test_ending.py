"""However a job ends, the user is told why, and its container goes. The fixture checks the last."""

import os
import signal

import pytest

from tests.harness.cluster.processes import signal_all, wait_until
from tests.harness.jobs import SLEEPER, STUBBORN

IN_ORDER = ("--rank-order", "hostfile")
SAVER = """
    import os, signal, time
    def train():
        print("ready")
        time.sleep(600)
    signal.signal(signal.SIGTERM, lambda *_: exit(time.sleep(1) or print("saved")))
    train()
"""


def pids(site, host, *names):
    found = site.cluster.pids_named(host, *names)
    assert found, site.cluster.processes(host)
    return found


def test_a_failure_names_its_rank_and_stops_the_rest(site):
    site.write("job.py", "import os, time\ntime.sleep(600 / (1 - int(os.environ['RANK'])))")
    job = site.inside(*IN_ORDER, "--per-rank", "job.py", status=1)
    assert "error: rank 1 on node2 raised ZeroDivisionError" in job.stderr, job
    assert site.containers() == []
    job = site.inside(*IN_ORDER, "-c", "[ $HOSTNAME = node1 ] || exit 125; sleep 600", status=125)
    assert job.stderr.splitlines()[-1] == "error: node2 (node 1) exited with code 125"


def test_stacks_and_then_a_stop_that_lets_the_ranks_save(site):
    site.write("saver.py", SAVER)
    job = site.detach("--image", site.image, "--per-rank", "-c", "python saver.py | cat")
    site.until_logged(job, "ready", 2)
    assert "saver.py:4 in train" in site.call("stacks", job).stdout
    site.call("stop", job)
    assert site.containers() == []
    assert site.call("logs", job).lines.count("saved") == 2


def test_what_ignores_term_is_killed_and_a_twin_is_left_alone(site):
    twin = site.begin_inside("-c", SLEEPER).until("ready", 2)
    others = site.containers()
    job = site.begin_inside("--grace", "1", "--per-rank", site.write("job.py", STUBBORN))
    job.until("ready", 2).send(signal.SIGINT).finish(130)
    assert site.containers() == others
    assert [one.argv for one in site.leftovers()].count(("sleep", "600")) == 2
    twin.send(signal.SIGTERM).finish(143)


def test_after_kill_9_of_the_launcher_the_nodes_stop_gracefully(site):
    job = site.begin_inside("-c", f"trap 'echo $HOSTNAME >> trapped' TERM; {SLEEPER}")
    job.until("ready", 2).send(signal.SIGKILL).finish()
    site.until_all_gone()
    assert sorted((site.folder / "trapped").read_text().split()) == ["node1", "node2"]


@pytest.mark.parametrize(
    "victims",
    [["sshlaunch-agent"], ["sshlaunch-guard"], ["sshlaunch-agent", "sshlaunch-guard"]],
    ids="+".join,
)
def test_kill_9_on_a_node(site, victims):
    job = site.begin_inside("--grace", "1", "--per-rank", site.write("job.py", STUBBORN))
    job.until("ready", 2)
    doomed = pids(site, "node2", *victims)
    for number in (signal.SIGSTOP, signal.SIGKILL):  # so that neither can tidy up for the other
        signal_all(doomed, number)
    assert "node2" in job.finish(255).stderr.rpartition("error:")[2]


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "killed"), (signal.SIGTERM, "stopped from outside")]
)
def test_a_container_that_is_ended_from_outside(site, number, cause):
    job = site.begin_inside("--grace", "1", "--per-rank", site.write("job.py", STUBBORN))
    job.until("ready", 2)
    (init,) = pids(site, "node2", "sshlaunch-init")
    os.kill(init, number)
    assert f"its container was {cause}" in job.finish(255).stderr


def test_ctrl_c_during_the_setup(site):
    job = site.begin_inside("--setup", "echo > $HOSTNAME; sleep 600", "true")
    wait_until((site.folder / "node2").exists, "the setup")
    job.send(signal.SIGINT).finish(130)


def test_a_restart_gets_new_containers(site):
    text = "echo $SSHLAUNCH_RESTART_COUNT $(cat /etc/marker); [ $SSHLAUNCH_RESTART_COUNT = 1 ]"
    job = site.inside("--max-restarts", "1", "-c", text)
    assert job.lines.count("1 inside") == 2
