"""Nothing queued is lost, and nothing runs twice."""

import os
import random
import signal
import time

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.gpus import equip
from tests.harness.queue import (
    GATED,
    NOTE,
    User,
    daemons,
    end,
    ends,
    kill_daemon,
    started,
    until_all_is_over,
    until_started,
)


def test_after_a_reboot_the_next_command_resumes_and_asks_for_what_it_lacks(lab):
    equip(lab, 1, 1)
    me, words = User(lab), ("-w", "node1", "--on-end", NOTE)
    me.gated("first", *words)
    lab.write("env", "A=old\n")
    (second,) = me.submit(
        *words, "--env-file", "env", "-x", "B", "-c", "echo $A$B >> started", env={"B": "b"}
    )
    until_started(lab, "first")
    lab.cluster.reboot("head")
    end(lab, "first")

    resumed = me.call("ps")
    assert "resuming the queue, with 1 job" in resumed.stderr
    assert f"job {second} cannot start without B" in resumed.stderr
    assert ends(lab, 1) == ["first succeeded 0 the job finished"]
    assert f"rerun {second} -x B=VALUE" in me.jobs()[second]["reason"]
    assert me.call("rerun", second, "-x", "B=c").stdout.split() == [second]
    me.call("wait", second)
    assert (lab.folder / "started").read_text() == "first\noldc\n"
    until_all_is_over(lab)
    assert len(ends(lab, 2)) == 2


@pytest.mark.slow
def test_on_end_of_a_detached_job_waits_for_its_launcher(lab):
    job = lab.detach("--on-end", "hostname >> ends", "-c", GATED.format("job"))
    lab.cluster.reboot("head")
    end(lab, "job")
    lab.call("wait", *lab.hosts, job, on="node2")
    assert not (lab.folder / "ends").exists()
    lab.call("ps")
    until_all_is_over(lab)
    assert ends(lab, 1) == ["head"]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_daemon_that_is_killed_at_random_moments_runs_each_job_once(lab, seed):
    equip(lab, 2, 2)
    me, dice, values = User(lab), random.Random(seed), [str(n) for n in range(24)]
    words = ("--nnodes", "1", "--gpu", "1", "--sweep", f"n={','.join(values)}", "--name", "n{n}")
    me.submit(*lab.hosts, *words, "--on-end", NOTE, "-c", "echo {n} >> started")
    kills = 0
    while len(started(lab)) < len(values) and kills < 40:
        time.sleep(dice.uniform(0, 1.5))  # the moment of the fault
        kill_daemon(lab)
        kills += 1
        me.call("ps")
    me.call("wait", "n*")
    until_all_is_over(lab)
    assert kills > 1
    assert sorted((lab.folder / "started").read_text().split(), key=int) == values
    noted = [line.split()[0] for line in ends(lab, len(values))]
    assert sorted(noted) == sorted(f"n{n}" for n in values)


@pytest.mark.slow
def test_a_killed_submit_queues_nothing(lab):
    me = User(lab)
    words = ("--sweep", f"n={','.join(map(str, range(5000)))}", "-c", "echo {n} >> started")
    submitting = me.start("submit", *lab.hosts, *words)
    records = lab.cluster.path("head", ".local/state/sshlaunch/jobs")
    wait_until(lambda: next(records.glob("*/job.json"), None), "the first record")
    submitting.send(signal.SIGKILL).finish()
    assert me.jobs() == {}
    until_all_is_over(lab)
    assert started(lab) == []


@pytest.mark.slow
def test_stop_goes_on_when_the_daemon_dies_under_it(lab):
    me = User(lab)
    me.gated("s{n}", *lab.hosts, "--sweep", "n=1,2")
    until_started(lab, "s1")
    os.kill(daemons(lab)[0], signal.SIGSTOP)
    stopping = me.start("stop", "s*")
    marks = lab.cluster.path("head", ".local/state/sshlaunch/queue/head/jobs")
    wait_until(lambda: len(list(marks.iterdir())) == 1, "the queued job's end")
    kill_daemon(lab)
    stopping.finish(0)
    assert {job["state"] for job in me.jobs().values()} == {"stopped"}
    until_all_is_over(lab)
