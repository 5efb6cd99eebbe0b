"""Status 0 comes only when no work, input or output was lost."""

import subprocess

import pytest

from tests.e2e.checks.helpers import assert_healthy, assert_names_check
from tests.harness.cluster.processes import wait_until
from tests.harness.launcher import SSHLAUNCH

TRAINING = """
    import time, torch
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters(), 0.1)
    optimizer.step()
    open("up", "w")
    time.sleep(6)
    open("saved", "w")
"""
BUSY = "import time\nend = time.time() + 2\nwhile time.time() < end: pass\nopen('saved', 'w')"


@pytest.fixture
def alone(local):
    local.hosts = ["--local", "1"]
    return local


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("script", "text"),
    [
        ("import time; time.sleep(2); open('saved', 'w')", "nohup python job.py >log 2>&1 &"),
        (BUSY, "python job.py & sleep 0.6"),
        (TRAINING, "python job.py & until [ -e up ]; do sleep 0.05; done; sleep 1"),
        ("", "(sh -c 'i=0; while [ $i -lt 2000000 ]; do i=$((i+1)); done'; touch saved) &"),
    ],
)
def test_work_in_the_background_is_waited_for(alone, script, text):
    alone.write("job.py", script)
    assert_healthy(alone.run("-c", text))
    assert (alone.folder / "saved").exists()


def test_so_are_the_later_steps_of_a_shell_script(alone):
    alone.write("work.sh", "sleep 2; touch saved")
    assert_healthy(alone.run("-c", "nohup bash work.sh >log 2>&1 &"))
    assert (alone.folder / "saved").exists()


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    "text", ["python job.py &", "python -m job &", "python job.py & sleep 0.6"]
)
def test_its_failure_is_the_jobs(alone, text):
    alone.write("job.py", BUSY.replace("+ 2", "+ 3") + "\nraise SystemExit(7)")
    alone.run("-c", text, status=7)


def test_a_helper_that_the_command_kills_has_not_failed(alone):
    alone.write(
        "helper.sh", "trap 'sleep 0.3; exit 143' TERM; touch up; while :; do sleep 0.02; done"
    )
    assert_healthy(alone.run("-c", "sh helper.sh & until [ -e up ]; do sleep 0.01; done; kill $!"))


def test_an_idle_helper_is_ended_without_a_warning(alone):
    alone.write("helper.py", "import time; open('up', 'w'); time.sleep(600)")
    job = alone.run("-c", "python helper.py & until [ -e up ]; do sleep 0.05; done; sleep 0.6")
    assert_healthy(job)
    assert "ended python helper.py" in job.stderr


@pytest.mark.slow
def test_work_that_does_not_end_fails_the_job(alone):
    alone.write("job.py", "while True: pass")
    job = alone.run("-c", "python job.py &", status=1)
    assert "ended python job.py, which the command started in the background" in job.stderr
    assert_names_check(job, "background")
    assert_healthy(alone.run("--allow", "background", "-c", "python job.py &"))
    alone.assert_nothing_left()


def test_exec_fails_if_it_has_to_end_what_the_command_started(alone):
    assert_names_check(
        alone.call("exec", *alone.hosts, "-c", "sleep 600 &", status=1), "background"
    )


@pytest.mark.parametrize(
    ("words", "status"),
    [
        (["python", "-c", "import sys; sys.stdin.read()"], 1),
        (["-c", "while read line; do echo $line; done"], 1),
        (["-c", "while read line; do echo $line; done; seq 20000 >&2"], 1),
        (["sh", "-s"], 2),
    ],
)
def test_a_job_that_reads_unsent_input_does_not_succeed(alone, words, status):
    with (alone.folder / alone.write("input", "echo ran")).open() as stdin:
        job = alone.run(*words, stdin=stdin, status=status)
    assert "--stdin 0" in job.stderr
    assert_names_check(job, "unsent-input")


def test_a_reader_with_input_of_its_own_runs(alone):
    with (alone.folder / alone.write("input", "echo ran")).open() as stdin:
        assert alone.run("-c", "bash -s < input", stdin=stdin).lines == ["ran"]


def test_a_loop_keeps_its_input_and_an_ended_pipe_is_an_empty_input(alone):
    loop = 'seq 2 | while read n; do "$0" run -q --local 1 echo $n; done'
    text = f'{loop}; true | (sleep 0.1; "$0" run -q --local 1 wc -l)'
    job = alone.call("-ec", text, *SSHLAUNCH, program=["bash"], stdin=subprocess.DEVNULL)
    assert (job.lines, job.stderr) == (["1", "2", "0"], "")


@pytest.mark.parametrize("command", ["run", "exec"])
def test_lines_that_stdout_cannot_take_fail_the_command(alone, command):
    with open("/dev/full", "w") as full:
        job = alone.call(command, *alone.hosts, "echo", "result", stdout=full, status=1)
        assert_names_check(job, "lost-output")
        alone.call(command, *alone.hosts, "--allow", "lost-output", "echo", "result", stdout=full)


def test_wait_all_tells_once_of_a_failure_that_nobody_has_seen(alone):
    alone.run("false", status=1)  # its status was seen
    job = alone.detach("-c", "until [ -e go ]; do sleep 0.02; done; exit 7")
    (alone.folder / "go").touch()
    wait_until(lambda: alone.jobs()[job]["state"] == "failed", "the job to fail")
    alone.call("wait", "--all", status=7)
    alone.call("wait", "--all")
