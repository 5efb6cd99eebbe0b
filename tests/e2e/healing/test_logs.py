"""`logs` has every attempt, wherever it is typed."""

import re
import subprocess

import pytest

from tests.harness.jobs import ELSEWHERE, kill_daemon

# Node 1 fails in every attempt for which there is a file, once both nodes have printed.
JOB = """
    n=$SSHLAUNCH_RESTART_COUNT
    echo attempt $n; touch printed.$n.$node_rank
    until [ $node_rank = 1 -a -e fail.$n -a -e printed.$n.0 -o -e end ]; do sleep 0.02; done
    [ -e end ] || exit 1$n
"""
WHOLE = ["0", "0", "restart 1: 10", "1", "1", "restart 2: 11", "2", "2"]


def story(lab, *words, **options):
    shown = lab.call("logs", *words, stderr=subprocess.STDOUT, **options).stdout
    shown = re.sub(r".*(restart \d) begins here.* node2 .* exited with code", r"\1:", shown)
    return re.sub(r"\[\S+\] attempt ", "", shown).splitlines()


def launch(lab):
    return lab.detach("--rank-order", "hostfile", "--max-restarts", 2, "-c", JOB)


def test_a_machine_that_takes_over_gets_the_attempts_before_its_time(lab):
    (lab.folder / "fail.0").touch()
    (lab.folder / "fail.1").touch()
    job = launch(lab)
    lab.until_logged(job, "attempt 2", 2)
    assert story(lab, job) == WHOLE
    assert story(lab, "--tail", 3, job) == WHOLE[-4:]
    assert "restart" not in lab.call("logs", job).stdout
    kill_daemon(lab)
    assert story(lab, *lab.hosts, job, env=ELSEWHERE) == WHOLE
    (lab.folder / "end").touch()
    lab.call("wait", job, env=ELSEWHERE)
    assert story(lab, job, env=ELSEWHERE) == WHOLE
    lab.until_nothing_left()
    assert not list(lab.cluster.path("node2", "/var/tmp").glob("*/*/scratch"))


@pytest.mark.slow
def test_a_machine_that_was_away_for_some_attempts_gets_those(lab):
    job = launch(lab)
    kill_daemon(lab)
    following = lab.start("logs", "-f", *lab.hosts, job, on="node1").until("attempt 0", 2)
    (lab.folder / "fail.0").touch()
    (lab.folder / "fail.1").touch()
    following.until("attempt 2", 2)
    lab.until_logged(job, "attempt 2", 2)
    assert story(lab, job) == WHOLE
    lab.call("stop", job)


@pytest.mark.slow
def test_a_node_keeps_no_more_of_earlier_attempts_than_its_limit(make_lab):
    lab = make_lab(1)
    text = "yes $SSHLAUNCH_RESTART_COUNT | head -300000; [ $SSHLAUNCH_RESTART_COUNT = 2 ] || exit 3"
    limit = {"SSHLAUNCH_SPOOL_LIMIT": "1M"}
    job = lab.detach("--max-restarts", 2, "-c", f"{text}; echo last; sleep 600", env=limit)
    lab.until_logged(job, "] last")
    theirs = lab.call("logs", *lab.hosts, job, env=ELSEWHERE)
    assert [theirs.lines.count(attempt) for attempt in "012"] == [0, 300000, 300000]
    assert "gap in the output: the node no longer has" in theirs.stderr
    lab.call("stop", job)
