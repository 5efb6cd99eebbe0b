"""Faults that come together, or at a bad moment."""

import os
import re
import signal
import time

import pytest

from sshlaunch.node.agent.agent import TICK_SECONDS
from tests.harness.cluster.processes import SSHD_NAMES, signal_all, wait_until
from tests.harness.gpus import SHOW, census, equip, hold, shown
from tests.harness.jobs import (
    ELSEWHERE,
    FAILING,
    assert_each_line_once,
    counting,
    daemons,
    kill_daemon,
    let_count,
)

# rm fails if an agent writes a file again while its folder is being emptied.
WIPE = "rm -r /var/tmp/* || rm -r /var/tmp/* || rm -r /var/tmp/*"


def kill_sessions(lab, *hosts):
    for host in hosts or lab.cluster.names:
        signal_all(lab.cluster.pids_named(host, *SSHD_NAMES), signal.SIGKILL)


def drop_packets(lab, host, match, how="drop"):
    chains = (
        f"chain {hook} {{ type filter hook {hook} priority 0; {rule} {how}; }};"
        for hook, rule in match.items()
    )
    lab.cluster.run(host, ["nft", f"table inet t {{ {' '.join(chains)} }}"], check=True)


def freeze_in_a_pause(lab, *words):
    """Returns the job, its frozen coordinator, and how many attempts there have been."""
    launch = lab.begin(*words, "--name", "x", "--max-restarts", "9", "-c", FAILING)
    wait_until(lambda: lab.jobs(), "the job's record")
    lab.start("attach", "x").until("restart 3 of 9").send(signal.SIGKILL).finish()
    (frozen,) = daemons(lab) if "-d" in words else [launch.process.pid]
    os.kill(frozen, signal.SIGSTOP)
    return frozen, (lab.folder / "attempts").read_text()


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("detach", [["-d"], []])
@pytest.mark.parametrize("where", ["elsewhere", "here"])
def test_a_stop_holds_when_the_coordinator_sleeps_through_it(lab, where, detach):
    frozen, attempts = freeze_in_a_pause(lab, *detach)
    kill_sessions(lab)
    lab.until_nothing_left()
    lab.call("stop", *lab.hosts, "x", env=ELSEWHERE if where == "elsewhere" else {})
    for _ in ("frozen", "awake"):
        lab.call("wait", "x", status=143)
        for env in ({}, ELSEWHERE)[: 1 + len(detach)]:
            assert [job["state"] for job in lab.jobs(*lab.hosts, env=env).values()] == ["stopped"]
        if os.path.exists(f"/proc/{frozen}"):
            os.kill(frozen, signal.SIGCONT)
    wait_until(lambda: not lab.cluster.processes("head"), "the coordinator to end")
    assert (lab.folder / "attempts").read_text() == attempts
    lab.assert_nothing_left()


@pytest.mark.slow
def test_a_stop_through_a_stale_record_finds_the_latest_attempt(lab):
    job = lab.detach("--max-restarts", "1", *counting(lab))
    (frozen,) = daemons(lab)
    os.kill(frozen, signal.SIGSTOP)
    following = lab.start("logs", "-f", *lab.hosts, job, on="node2").until("] 0.node1")
    (lab.folder / "node1.fail").touch()
    following.until("] 0.node1", 2)
    os.kill(*daemons(lab, "node2"), signal.SIGSTOP)
    lab.call("stop", job)
    assert not [one for one in lab.leftovers() if "counter.py" in one.argv]
    signal_all((frozen, *daemons(lab, "node2")), signal.SIGCONT)
    lab.call("wait", job, on="node2", status=143)
    lab.call("wait", job, status=143)


@pytest.mark.slow
def test_a_job_that_waits_for_gpus_is_stopped_while_its_launcher_is_frozen(make_lab):
    lab = make_lab(1)
    (gpus,) = equip(lab, 1)
    gpus.occupy(0)
    waiting = lab.begin("--name", "x", "--wait", "touch", "ran").until("waiting for room")
    waiting.send(signal.SIGSTOP)
    lab.call("stop", "x")
    stopped = time.monotonic()
    wait_until(lambda: time.monotonic() > stopped + 2 * TICK_SECONDS, "the agent to notice")
    gpus.vacate(0)
    waiting.send(signal.SIGCONT).finish(143)
    assert not (lab.folder / "ran").exists()


@pytest.mark.slow
def test_a_wait_for_gpus_outlasts_a_dropped_session_and_a_slow_nvidia_smi(lab):
    first, second = equip(lab, 1, 1)
    second.occupy(0)
    waiting = lab.begin("--wait", "-c", SHOW).until("waiting for room")
    kill_sessions(lab, "node1")
    waiting.until("trying again").until("waiting for room", 2)
    os.kill(*lab.cluster.pids_named("node2", "sshlaunch-agent"), signal.SIGTERM)
    waiting.until("waiting for room", 3)
    first.set(driver="hangs")

    def hanging():
        return {one.pid for one in lab.cluster.processes("node1") if "nvidia-smi" in str(one.argv)}

    wait_until(lambda: any(age(pid) > 2 for pid in hanging()), "nvidia-smi to hang")
    first.set(driver="works")
    second.vacate(0)
    assert shown(waiting.finish(0)) == {"node1": "1 0", "node2": "1 0"}


def age(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            born = int(stat.read().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")
    except OSError:
        return 0
    return time.clock_gettime(time.CLOCK_BOOTTIME) - born


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("awaited", ["a node", "GPUs"])
def test_a_restart_does_not_wait_past_the_timeout(lab, awaited):
    _, gpus = equip(lab, 1, 1)
    text = "echo up; until [ -e fail ]; do sleep 0.02; done; exit 3"
    words = ("--max-restarts", "1", "--timeout", "8", "--orphan-timeout", "1h", "-c", text)
    job = lab.begin(*words).until("up", 2)
    gpus.occupy(0) if awaited == "GPUs" else lab.cluster.cut("node2")
    (lab.folder / "fail").touch()
    assert "ran past its --timeout" in job.finish(124).stderr


@pytest.mark.slow
def test_a_frozen_coordinator_delays_neither_the_timeout_nor_costs_a_line(make_lab):
    lab = make_lab(1)
    text = "until [ -e go ]; do sleep 0.02; done; seq 500000; exit 3"
    job = lab.detach("--max-restarts", "1", "--timeout", "8", "-c", text)
    (frozen,) = daemons(lab)
    os.kill(frozen, signal.SIGSTOP)
    (lab.folder / "go").touch()
    following = lab.start("logs", "-f", job).until("its coordinator is frozen")
    lab.call("wait", job, status=124)
    os.kill(frozen, signal.SIGCONT)
    assert len(following.finish(0).lines) == 500000
    lab.call("wait", job, status=124)


def test_a_restart_of_a_synced_job_keeps_its_pythonpath(lab):
    folder = lab.cluster.path("head", "proj")
    (folder / "lib").mkdir(parents=True)
    (folder / "lib/mine.py").write_text("print('imported')")
    text = "python -c 'import mine'; test $SSHLAUNCH_RESTART_COUNT = 1"
    lab.hosts = ["-w", "node1"]
    words = ("--sync", "--max-restarts", "1", "-c", text)
    job = lab.run(*words, cwd="/home/lab/proj", env={"PYTHONPATH": "/home/lab/proj/lib"})
    assert job.lines == ["imported"] * 2


def test_a_node_that_comes_back_with_an_empty_disk_is_restarted(lab):
    job = lab.detach("--max-restarts", "1", *counting(lab))
    lab.until_logged(job, "] 0.node2")
    lab.cluster.cut("node2")
    lab.cluster.reboot("node2")
    lab.cluster.run("node2", ["rm", "-r", "/var/tmp/sshlaunch-0"], check=True)
    lab.cluster.mend("node2")
    lab.until_logged(job, "] 0.node2", 2)


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    "cleaner",
    [
        "find /var/tmp ! -type d -delete",
        WIPE,
        "for file in /var/tmp/*/*/manifest /var/tmp/*/*/status.json; do echo junk > $file; done",
    ],
)
def test_a_job_outlives_a_cleaner_and_then_a_dropped_session(lab, cleaner):
    equip(lab, 1, 1)
    job = lab.detach(*counting(lab))
    let_count(lab, "node2", 20)
    kill_daemon(lab)
    for host in lab.cluster.names:
        lab.cluster.run(host, ["sh", "-c", cleaner], check=True)
    kill_sessions(lab)
    assert lab.jobs(*lab.hosts, env=ELSEWHERE)[job]["state"] == "running"
    wait_until(lambda: [gpu["free"] for gpu in census(lab, "node1,node2")] == [False] * 2, "leases")
    assert "counter.py" in lab.call("stacks", *lab.hosts, job, env=ELSEWHERE).stdout
    (lab.folder / "end").touch()
    lab.call("wait", job, env=ELSEWHERE)
    assert_each_line_once(lab, lab.call("logs", job, env=ELSEWHERE).lines)
    lab.assert_nothing_left()


def test_a_foreground_job_is_stopped_after_a_cleaner_has_been_to_both_ends(lab):
    job = hold(lab, "node1,node2", "--name", "x", nodes=2)
    for host in ("head", *lab.cluster.names):
        lab.cluster.run(host, ["sh", "-c", WIPE], check=True)
    kill_sessions(lab)
    wait_until(lambda: list(lab.cluster.path("head", "/var/tmp").glob("*/control-*")), "its socket")
    lab.call("stop", "x")
    job.finish(143)
    lab.assert_nothing_left()


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("hook", [[], ["--no-hook"]])
def test_a_torchrun_at_its_exit_barrier_does_not_get_the_grace(lab, hook):
    lab.write(
        "save.py",
        """
        import os, time
        if os.environ["RANK"] == "1":
            while not os.path.exists("go"):
                time.sleep(0.02)
            raise OSError("cannot save")
        print("rank 0 is done")
        """,
    )
    job = lab.begin(*hook, "--rank-order", "hostfile", "--grace", "1h", "save.py").until("is done")
    (torchrun,) = [one for one in lab.cluster.processes("node1") if "--nnodes" in one.argv]

    def is_at_the_barrier():
        with open(f"/proc/{torchrun.pid}/wchan") as waits_in:
            is_alone = all(one.ppid != torchrun.pid for one in lab.cluster.processes("node1"))
            return is_alone and "nanosleep" not in waits_in.read()

    wait_until(is_at_the_barrier, "torchrun to wait for the other node")
    (lab.folder / "go").touch()
    job.process.wait(60)
    assert "error: rank 1 on node2" in job.finish(1).stderr


ALL_REDUCING = """
    import datetime, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
    print("training")
    while True:
        dist.all_reduce(torch.ones(1))
        time.sleep(0.05)
"""


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("cut", ["node1", "node3"])
@pytest.mark.parametrize("noticed_by", ["the agents", "the ranks"])
def test_the_node_that_is_cut_off_from_training_is_blamed(make_lab, noticed_by, cut):
    lab = make_lab(3)
    lab.cluster.add_network("10.88.0.0/16", dict.fromkeys(lab.cluster.names, "ib0"))
    words = ["--network", "ib0", "--rank-order", "hostfile", "--name", "x", "--grace", "1"]
    if noticed_by == "the agents":
        lab.detach(*words, "--orphan-timeout", "5", "sleep", "600")
    else:
        lab.begin(*words, "--per-rank", lab.write("job.py", ALL_REDUCING)).until("training", 3)
    drop_packets(lab, cut, {"input": "iifname ib0", "output": "oifname ib0"})
    last = lab.call("wait", "x", status=255).stderr.splitlines()[-1]
    assert last == f"error: {cut}: lost: it is cut off from the training network"


@pytest.mark.slow
def test_a_foreground_link_that_stays_closed_ends_the_job_and_points_to_detach(lab):
    job = lab.begin(*counting(lab)).until("5.node2")
    drop_packets(lab, "node2", {"input": "tcp dport 22"}, "reject with tcp reset")
    kill_sessions(lab, "node2")
    wait_until(lambda: not lab.cluster.processes("node2"), "node2 to give up")
    lab.cluster.run("node2", ["nft", "flush", "ruleset"], check=True)
    ending = r"error: node2: lost: the link to the launcher closed.*\nhint: .*--detach"
    assert re.search(ending, job.finish(255).stderr)
