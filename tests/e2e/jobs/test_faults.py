"""Links, launchers, agents and nodes that fail, for real."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from tests.harness.cluster.processes import SSHD_NAMES, signal_all, wait_until
from tests.harness.jobs import (
    ELSEWHERE,
    STUBBORN,
    assert_each_line_once,
    counted,
    counting,
    daemons,
    kill_daemon,
    let_count,
)
from tests.harness.launcher import ROOT


@pytest.mark.slow
def test_a_cut_of_20_seconds_and_a_killed_session_go_unnoticed(lab):
    job = lab.begin(*counting(lab)).until("5.node2")
    lab.cluster.cut_from_head("node2")
    let_count(lab, "node2", 2000)
    assert "node2: the link is down" in job.stderr
    lab.cluster.mend_from_head("node2")
    job.until(f" {counted(lab, 'node2')}.node2")
    sessions = lab.cluster.pids_named("node1", *SSHD_NAMES)
    assert sessions
    signal_all(sessions, signal.SIGKILL)
    job.until(f" {counted(lab, 'node1') + 100}.node1")
    (lab.folder / "end").touch()
    assert_each_line_once(lab, job.finish(0).lines)


def test_a_foreground_link_cut_for_good_cleans_both_sides(lab):
    job = lab.begin("--orphan-timeout", "6", *counting(lab)).until("5.node2")
    lab.cluster.cut_from_head("node2")
    assert "error: node2: lost" in job.finish(255).stderr
    wait_until(lambda: not lab.cluster.pids_named("node2", "sshlaunch-agent"), "node2 to clean up")
    assert not [one for one in lab.leftovers() if "counter.py" in one.argv]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("victims", [["agent"], ["guard"], ["guard", "agent"]])
def test_workers_do_not_outlive_a_killed_agent(lab, victims):
    job = lab.begin(*counting(lab)).until("5.node2")
    for pids in [lab.cluster.pids_named("node2", f"sshlaunch-{victim}") for victim in victims]:
        signal_all(pids, signal.SIGKILL)
    assert "error: node2: lost" in job.finish(255).stderr
    lab.assert_nothing_left()


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("words", [["--no-hook"], [], ["--detach"]])
def test_silent_processes_do_not_outlive_their_agent_and_guardian_together(lab, words):
    lab.begin(*words, "--name", "x", "--grace", "1", "--per-rank", lab.write("job.py", STUBBORN))
    wait_until(lambda: lab.cluster.pids_named("node2", "sleep"), "the job")
    both = lab.cluster.pids_named("node2", "sshlaunch-guard", "sshlaunch-agent")
    for number in (signal.SIGSTOP, signal.SIGKILL):
        signal_all(both, number)
    assert "node2: lost: its agent was killed" in lab.call("wait", "x", status=255).stderr
    lab.until_nothing_left()


def test_the_next_command_picks_up_a_job_whose_daemon_was_killed(lab):
    job = lab.detach(*counting(lab))
    for _ in range(2):
        let_count(lab, "node2", 20)
        kill_daemon(lab)
        let_count(lab, "node2", 20)
        assert lab.jobs()[job]["state"] == "running"
    kill_daemon(lab)
    (lab.folder / "end").touch()
    lab.until_nothing_left()
    assert_each_line_once(lab, lab.call("logs", job).lines)
    lab.call("wait", job)
    (log,) = lab.cluster.path("head", ".local/state").rglob("*-1-node2.log")
    assert len(log.read_text().splitlines()) == 3 + counted(lab, "node2")


def test_a_peer_that_never_saw_the_launch_takes_over_and_alone_restarts(lab):
    job = lab.detach("--name", "long", "--max-restarts", "1", "-x", "A=secret", *counting(lab))
    let_count(lab, "node2", 5)
    (sleeper,) = daemons(lab)
    os.kill(sleeper, signal.SIGSTOP)
    assert lab.jobs(*lab.hosts, on="node2")[job]["state"] == "running"
    following = lab.start("logs", "-f", *lab.hosts, "long", on="node2").until("] 0.node1")
    os.kill(sleeper, signal.SIGCONT)
    watching = lab.start("attach", job).until("another coordinator has taken over")
    (lab.folder / "node1.fail").touch()
    following.until("] 0.node1", 2)
    watching.until("] 0.node1", 2)
    (worker,) = [one for one in lab.cluster.processes("node1") if "counter.py" in one.argv]
    assert b"\0A=secret\0" in Path(f"/proc/{worker.pid}/environ").read_bytes()
    lab.call("stop", job)
    watching.finish(143)
    lab.call("wait", "long", on="node2", status=143)
    lab.until_nothing_left()


def test_a_frozen_coordinator_does_not_hold_up_stop_or_stacks(lab):
    job = lab.detach(*counting(lab))
    let_count(lab, "node2", 5)
    (sleeper,) = daemons(lab)
    os.kill(sleeper, signal.SIGSTOP)
    assert "counter.py" in lab.call("stacks", job).stdout
    lab.call("stop", job)
    assert not [one for one in lab.leftovers() if "counter.py" in one.argv]
    os.kill(sleeper, signal.SIGCONT)
    lab.call("wait", job, status=143)


def test_a_peer_finds_the_result_of_a_job_that_has_been_collected(lab):
    job = lab.detach("-c", "exit 5")
    lab.call("wait", job, status=5)
    assert lab.jobs(*lab.hosts, env=ELSEWHERE)[job]["exit_code"] == 5
    lab.call("wait", *lab.hosts, job, env=ELSEWHERE, status=5)


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("failing", ["node1", "node3"])
def test_nodes_fail_together_with_no_coordinator(make_lab, failing):
    lab = make_lab(3)
    job = lab.detach(*counting(lab))
    kill_daemon(lab)
    (lab.folder / f"{failing}.fail").touch()
    lab.until_nothing_left()
    assert lab.jobs(*lab.hosts, env=ELSEWHERE)[job]["exit_code"] == 7
    assert f"on {failing}" in lab.call("wait", job, status=7).stderr.splitlines()[-1]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("lost", ["node1", "node3"])
def test_the_others_stop_when_a_node_is_gone_for_the_orphan_timeout(make_lab, lost):
    lab = make_lab(3)
    job = lab.detach("--orphan-timeout", "5", *counting(lab))
    kill_daemon(lab)
    lab.cluster.reboot(lost)
    lab.until_nothing_left()
    assert f"error: {lost}: lost" in lab.call("wait", job, status=255).stderr


def test_resets_and_strangers_on_the_peer_link_change_nothing(lab):
    job = lab.detach("--orphan-timeout", "6", *counting(lab))
    kill_daemon(lab)
    listening = lab.cluster.run("node1", ["ss", "-Hltn", "src", "10.77.0.11"]).stdout
    (port,) = re.findall(r"10.77.0.11:(\d+)", listening)
    stranger = f"""
import socket
for words in (b"", b"stop 1\\n", b"nonce\\nstop 1 00\\n", bytes(range(256)) * 20):
    with socket.create_connection(("10.77.0.11", {port})) as connection:
        connection.sendall(words)
"""
    lab.cluster.run("head", [sys.executable, "-c", stranger], check=True)
    rule = f"type filter hook input priority 0; tcp dport {port} counter reject with tcp reset"
    lab.cluster.run("node1", ["nft", f"table inet t {{ chain c {{ {rule}; }}; }}"], check=True)
    wait_until(
        lambda: "packets 0" not in lab.cluster.run("node1", ["nft", "list", "ruleset"]).stdout,
        "a reset",
    )
    lab.cluster.run("node1", ["nft", "flush", "ruleset"], check=True)
    let_count(lab, "node2", 800)
    (lab.folder / "end").touch()
    lab.call("wait", job)


def test_a_detached_job_goes_on_while_its_coordinator_is_cut_off(lab):
    job = lab.detach("--orphan-timeout", "4", *counting(lab))
    lab.cluster.cut_from_head("node2")
    let_count(lab, "node2", 700)
    lab.cluster.mend_from_head("node2")
    (lab.folder / "end").touch()
    lab.call("wait", job)
    assert_each_line_once(lab, lab.call("logs", job).lines)


def test_restarts_keep_the_ranks_take_a_fresh_port_and_run_out(lab):
    text = """
        n=$SSHLAUNCH_RESTART_COUNT
        echo $n $(hostname) $node_rank $master_port > $node_rank.$n
        until [ -s 0.$n -a -s 1.$n ]; do sleep 0.02; done
        exit 4
    """
    job = lab.run("--max-restarts", "2", "-c", text, status=4)
    attempts = [path.read_text().split() for path in lab.folder.glob("[01].?")]
    assert len(attempts) == 6
    assert len({(host, rank) for _, host, rank, _ in attempts}) == 2
    assert len({port for *_, port in attempts}) == 3
    assert "restart 2 of 2" in job.stderr


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("detach", [[], ["--detach"]])
def test_a_reboot_is_survived_and_a_stop_is_not_restarted(lab, detach):
    lab.begin(*detach, "--name", "x", "--max-restarts", "3", *counting(lab))
    let_count(lab, "node2", 5)
    lab.until_logged("x", "] 0.node2")
    lab.cluster.reboot("node2")
    lab.until_logged("x", "] 0.node2", 2)
    lab.call("stop", "x")
    (listed,) = lab.jobs().values()
    assert (listed["exit_code"], listed["restarts"]) == (143, 1)
    lab.assert_nothing_left()


@pytest.mark.slow
def test_a_stop_from_another_machine_between_attempts_is_final(lab):
    job = lab.detach("--max-restarts", "9", "-c", "echo . >> attempts; exit 3")
    watching = lab.start("attach", job).until("restart 4 of 9")
    attempts = (lab.folder / "attempts").read_text()
    lab.call("stop", *lab.hosts, job, env=ELSEWHERE)
    watching.finish(143)
    assert (lab.folder / "attempts").read_text() == attempts
    assert lab.jobs(*lab.hosts, on="node1")[job]["state"] == "stopped"


def test_the_first_coordinator_restarts_the_job_when_its_successor_has_gone(lab):
    job = lab.detach("--max-restarts", "1", *counting(lab))
    lab.call("logs", *lab.hosts, job, on="node2")
    (successor,) = daemons(lab, "node2")
    os.kill(successor, signal.SIGKILL)
    (lab.folder / "node1.fail").touch()
    lab.until_logged(job, "] 0.node1", 2)


def test_a_restart_waits_for_a_folder_that_is_late(lab):
    (lab.folder / "work").mkdir()
    text = "[ $SSHLAUNCH_RESTART_COUNT = 1 ] || { rmdir $PWD; exit 3; }"
    job = lab.begin("--max-restarts", "1", "--workdir", "work", "-c", text).until("trying again")
    (lab.folder / "work").mkdir()
    job.finish(0)


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("victim", ["node1", "node2"])
def test_a_killed_agent_stops_the_others_at_once_with_no_coordinator(lab, victim):
    job = lab.detach(*counting(lab))
    kill_daemon(lab)
    os.kill(*lab.cluster.pids_named(victim, "sshlaunch-agent"), signal.SIGKILL)
    lab.until_nothing_left()
    assert f"{victim}: lost: its agent was killed" in lab.call("wait", job, status=255).stderr


def test_a_verdict_made_without_a_node_is_made_again_when_it_is_back(lab):
    text = "[ $node_rank = 0 ] || { until [ -e go ]; do sleep 0.02; done; echo why; exit 7; }"
    job = lab.detach("--rank-order", "hostfile", "--orphan-timeout", "4", "-c", text)
    lab.cluster.cut_from_head("node2")
    (lab.folder / "go").touch()
    lab.call("wait", job, status=255)
    lab.cluster.mend_from_head("node2")
    lab.call("wait", job, status=7)
    assert lab.call("logs", job).lines == ["why"]


@pytest.mark.slow
def test_a_resumed_run_ends_at_the_weights_of_an_unbroken_one(lab):
    example = ["--per-rank", ROOT / "examples/resume_train.py"]
    unbroken = lab.run(*example, "--checkpoint", "a.pt")
    broken = lab.run("--max-restarts", "1", *example, "--checkpoint", "b.pt", "--kill-rank", "1")
    assert "resuming from step 30" in broken.stdout
    assert re.search(r"rank 1 on \S+ was killed by SIGKILL\n", broken.stderr)
    finals = [line for line in unbroken.lines + broken.lines if line.startswith("final")]
    assert (len(finals), len(set(finals))) == (4, 1)


def test_a_guardian_that_is_killed_before_the_start_counts_as_a_lost_node(lab):
    setup = "touch $HOSTNAME.ready; until [ $HOSTNAME = node2 -o -e go ]; do sleep 0.05; done"
    job = lab.begin("--setup", setup, "true")
    wait_until((lab.folder / "node2.ready").exists, "the setup")
    wait_until(lambda: not lab.cluster.pids_named("node2", "bash"), "the setup's end")
    (guardian,) = lab.cluster.pids_named("node2", "sshlaunch-guard")
    os.kill(guardian, signal.SIGKILL)
    lab.write("go", "")
    assert "node2: lost before the start" in job.finish(255).stderr
    lab.until_nothing_left()
