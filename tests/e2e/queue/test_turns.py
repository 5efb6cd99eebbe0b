"""Whose turn it is, on OpenSSH hosts with simulated GPUs and two Unix users."""

import signal

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.gpus import SHOW, equip
from tests.harness.queue import GATED, User, end, kill_daemon, until_all_is_over, until_started
from tests.harness.terminal import Terminal

ONE_GPU = ("-w", "node1", "--gpu", "1")


def test_a_large_job_is_not_overtaken_and_colleagues_take_turns_with_a_sweep(lab):
    equip(lab, 2, 2)
    kim, lee = User(lab, "kim"), User(lab, "lee")
    (first,) = kim.gated("first", *ONE_GPU)
    until_started(lab, "first")
    (large,) = lee.gated("large", "-w", "node2,node1", "--gpu", "2")
    kim.gated("s{n}", "-w", "node1", "--gpu", "2", "--sweep", "n=1,2")
    lee.gated("small", *ONE_GPU)

    reasons = {name: job["reason"] for name, job in (kim.jobs() | lee.jobs()).items()}
    assert reasons["first"] is None
    assert reasons["large"].startswith("place 1 in the queue; node1: needs 2 GPUs")
    assert f"job {first} (kim, first)" in reasons["large"]
    assert reasons["s1"].startswith("place 2 in the queue")
    assert f"job {large} (lee, large, ahead in the queue)" in reasons["s1"]
    assert reasons["small"].startswith("place 3 in the queue")
    refused = kim.call("run", *ONE_GPU, "-c", SHOW, status=125).stderr
    assert f"job {large} (lee, large, ahead in the queue)" in refused
    assert refused.endswith("--allow queue-jump\n")
    assert "warning" not in kim.call("run", "--allow", "queue-jump", *ONE_GPU, "-c", SHOW).stderr

    order = ["first", "large", "s1", "small", "s2"]
    for number, name in enumerate(order, 1):
        until_started(lab, *order[:number])
        end(lab, name)
    kim.call("wait", "s*", "first")
    lee.call("wait", "large", "small")
    until_all_is_over(lab)


@pytest.mark.slow
def test_a_later_job_takes_other_gpus_and_a_dead_waiter_loses_its_place(lab):
    equip(lab, 2, 1)
    kim, lee = User(lab, "kim"), User(lab, "lee")
    kim.gated("first", *ONE_GPU)
    waiter = lee.start("run", "-w", "node1", "--gpu", "2", "--wait", "--name", "w", "true")
    waiter.until("at place 1 in the queue")
    assert (lee.jobs()["w"]["state"], lee.jobs()["w"]["reason"][:7]) == ("starting", "place 1")
    kim.gated("behind", *ONE_GPU)
    kim.gated("elsewhere", "-w", "node1,node2", "--nnodes", "1", "--gpu", "1")
    until_started(lab, "first", "elsewhere")
    waiter.send(signal.SIGSTOP)  # it keeps its connection, but gives no sign of life
    until_started(lab, "first", "elsewhere", "behind")
    waiter.send(signal.SIGKILL).finish()
    kim.call("stop", "--all")
    until_all_is_over(lab)


@pytest.mark.slow
def test_a_restart_keeps_its_place_and_a_held_job_has_none(lab):
    equip(lab, 1, 1)
    kim, lee = User(lab, "kim"), User(lab, "lee")
    text = GATED.format("try$SSHLAUNCH_RESTART_COUNT") + "; test $SSHLAUNCH_RESTART_COUNT = 1"
    kim.submit(*ONE_GPU, "--name", "twice", "--max-restarts", "1", "-c", text)
    kim.gated("held", *ONE_GPU, "--after", "twice")
    lee.gated("later", *ONE_GPU)
    assert kim.jobs()["held"]["reason"].startswith("held by --after")
    order = ["try0", "try1", "later", "held"]
    for number, name in enumerate(order, 1):
        until_started(lab, *order[:number])
        end(lab, name)
    kim.call("wait", "twice", "held")
    until_all_is_over(lab)


@pytest.mark.slow
def test_jobs_that_list_their_hosts_in_any_order_never_share_and_all_finish(lab):
    equip(lab, 2, 2)
    users = [User(lab, "kim"), User(lab, "lee")]
    text = (
        "own=$(hostname)-$CUDA_VISIBLE_DEVICES; mkdir $own || exit 9; sleep 0.2; rmdir $own # {n}"
    )
    words = ("--gpu", "1", "--sweep", "n=1,2,3,4", "--name", "n{n}", "-c", text)
    orders = ["node1,node2", "node2,node1"]
    submits = [
        one.start("submit", "-w", hosts, *words) for one, hosts in zip(users, orders, strict=True)
    ]
    waiters = [
        lab.start("run", "-w", hosts, "--gpu", "1", "--wait", "-c", text) for hosts in orders
    ]
    for command in submits + waiters:
        command.finish(0)
    for user in users:
        user.call("wait", "n*")
    until_all_is_over(lab)


@pytest.mark.slow
def test_a_detached_waiter_outlives_its_terminal(lab):
    equip(lab, 1, 1)
    me = User(lab)
    me.gated("first", *ONE_GPU)
    until_started(lab, "first")
    words = ("run", *ONE_GPU, "-d", "--wait", "--name", "second", "-c", GATED.format("second"))
    with Terminal(lab, *words) as terminal:
        terminal.until("waiting for room")
    terminal.running.finish()
    end(lab, "first", "second")
    me.call("wait", "first", "second")
    until_started(lab, "first", "second")
    until_all_is_over(lab)


@pytest.mark.slow
def test_a_job_waits_for_a_host_that_is_down_and_for_gpus_used_without_a_lease(lab):
    gpus, _ = equip(lab, 1, 1)
    gpus.occupy(0)
    me = User(lab)
    me.gated("job", *ONE_GPU)
    assert "GPU 0: pid 424242" in me.jobs()["job"]["reason"]
    lab.cluster.cut("node1")
    lab.cluster.reboot("node1")
    gpus.vacate(0)
    wait_until(lambda: "GPU" not in me.jobs()["job"]["reason"], "the host to be missed")
    assert me.jobs()["job"]["state"] == "queued"
    lab.cluster.mend("node1")
    end(lab, "job")
    me.call("wait", "job")
    until_all_is_over(lab)


@pytest.mark.slow
def test_the_places_of_a_killed_daemon_go_at_once(lab):
    equip(lab, 2, 2)
    kim, lee = User(lab, "kim"), User(lab, "lee")
    kim.gated("first", *ONE_GPU)
    kim.gated("large", "-w", "node1", "--gpu", "2")
    until_started(lab, "first")
    kill_daemon(lab)
    lee.gated("small", *ONE_GPU)
    until_started(lab, "first", "small")
    end(lab, "first", "small", "large")
    kim.call("wait", "first", "large")
    until_all_is_over(lab)
