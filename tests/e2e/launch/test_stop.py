"""Stop means stopped, and only this job."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.jobs import SAVER, SLEEPER, STUBBORN
from tests.harness.launcher import SSHLAUNCH
from tests.harness.terminal import Terminal


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_ends_all_that_ignores_term_or_called_setsid(lab, number):
    job = lab.begin("--grace", "1", "--per-rank", lab.write("job.py", STUBBORN)).until("ready", 2)
    job.send(number).finish(128 + number)
    lab.assert_nothing_left()


INTERRUPTED_IN_AN_IMPORT = """
    import os, signal, sys
    from sshlaunch import cli

    class Interrupter:
        def find_spec(self, name, *_):
            if name == os.environ["MODULE"]:
                sys.meta_path.remove(self)
                signal.raise_signal(signal.SIGINT)

    sys.meta_path.insert(0, Interrupter())
    cli.main()
"""


@pytest.mark.parametrize(
    "module", ["asyncio.locks", "asyncio.unix_events", "sshlaunch.cli.keyboard"]
)
def test_ctrl_c_in_the_middle_of_an_import_exits_with_130_and_no_traceback(local, module):
    words = [local.write("launcher.py", INTERRUPTED_IN_AN_IMPORT), "run", *local.hosts, "true"]
    env = {"MODULE": module, "SSHLAUNCH_WARM": "0"}
    assert not local.call(*words, program=[sys.executable], env=env, status=130).stderr


INTERRUPTED_AT_THE_RECORD = """
    import os, signal, sys, time
    from sshlaunch import cli
    from sshlaunch.jobs.record import Record

    def save_and_interrupt(record, stored, save=Record.save):
        Record.save = save
        save(record, stored)
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(float(os.environ["STALL"]))

    Record.save = save_and_interrupt
    cli.main()
"""


@pytest.mark.parametrize("mode", [[], ["--detach"]])
def test_ctrl_c_while_the_record_is_made_is_recorded_as_a_stop(local, mode):
    launcher = local.write("launcher.py", INTERRUPTED_AT_THE_RECORD)
    words = [launcher, "run", *local.hosts, *mode, "--name", "early", "sleep", "600"]
    local.call(*words, program=[sys.executable], env={"STALL": "0"}, status=130)
    local.call("wait", "early", status=130)


def test_ctrl_c_does_not_wait_for_a_stalled_disk(local):
    words = [local.write("launcher.py", INTERRUPTED_AT_THE_RECORD), "run", *local.hosts, "true"]
    local.call(*words, program=[sys.executable], env={"STALL": "600"}, status=130)


def test_a_second_ctrl_c_on_a_terminal_skips_the_grace(local):
    words = ["run", *local.hosts, "--grace", "1h", "--per-rank", local.write("job.py", STUBBORN)]
    with Terminal(local, *words) as screen:
        screen.until("ready", 2)
        screen.type("\x03")
        screen.until("Ctrl-C again")
        screen.type("\x03")
        screen.finish(130)
    local.assert_nothing_left()


def test_a_closed_terminal_stops_the_job(local):
    with Terminal(local, "run", *local.hosts, "-c", SLEEPER) as screen:
        screen.until("ready", 2)
    screen.running.finish(129)
    local.assert_nothing_left()


def test_under_nohup_the_job_goes_on(local):
    text = "echo ready; until [ -e go ]; do sleep 0.02; done; echo done"
    job = local.begin("-c", text, program=["nohup", *SSHLAUNCH]).until("ready", 2)
    job.send(signal.SIGHUP)
    (local.folder / "go").touch()
    assert job.finish(0).lines.count("done") == 2


def test_the_first_failure_stops_the_others_with_its_own_status(lab):
    text = "if [ $(hostname) = node2 ]; then echo why >&2; exit 7; fi; sleep 600"
    job = lab.run("--rank-order", "hostfile", "-c", text, status=7)
    assert job.stderr.splitlines()[-1] == "error: node2 (node 1) exited with code 7"
    lab.assert_nothing_left()


def test_a_leftover_child_that_holds_stdout_does_not_hold_the_launcher(lab):
    job = lab.run("--grace", "1h", "-c", "trap '' TERM; setsid sleep 600 & echo done")
    assert job.lines == ["done"] * 2
    lab.assert_nothing_left()


def test_timeout(local):
    assert "--timeout" in local.run("--timeout", "1", "sleep", "600", status=124).stderr
    local.assert_nothing_left()


def test_a_scripts_trap_runs_and_its_next_step_does_not(local):
    text = "trap 'echo trapped; exit' TERM; sh -c 'echo ready; exec sleep 600'; echo next"
    job = local.begin("-c", text).until("ready", 2).send(signal.SIGTERM).finish(143)
    assert sorted(job.lines) == ["ready", "ready", "trapped", "trapped"]


def test_each_rank_saves_once_with_its_loaders_under_torchrun_in_a_script(local):
    local.write("saver.py", SAVER)
    local.hosts = ["--local", "1", "--nproc-per-node", "2"]
    job = local.begin("--grace", "2m", "-c", "torchrun saver.py | cat; echo next").until("ready", 2)
    job.send(signal.SIGINT).until("saved 0")
    pids = [line.split()[1] for line in job.lines if line.startswith("ready")]
    # Once torchrun has reaped the first rank, it would signal the second again.
    wait_until(lambda: not all(Path("/proc", pid).exists() for pid in pids), "rank 0's end")
    (local.folder / "go").touch()
    assert sorted(job.finish(130).lines[2:]) == ["TERM 0", "TERM 1", "saved 0", "saved 1"]
    local.assert_nothing_left()


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    "words",
    [
        ["python", "-c", "import subprocess; subprocess.run(['python', 'save.py'])"],
        ["--per-rank", "-c", "python save.py | python -c 'for x in open(0): print(x, end=\"\")'"],
        ["-c", "(python save.py &); sleep 600"],
        ["--no-hook", "-c", "python - <<EOF\nimport save\nEOF"],
    ],
)
def test_a_slow_handler_finishes_however_the_program_is_wrapped(local, words):
    local.write(
        "save.py",
        """
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: exit(time.sleep(4) or print("saved")))
        print("ready")
        time.sleep(600)
        """,
    )
    local.hosts = ["--local", "1"]
    job = local.begin(*words).until("ready").send(signal.SIGTERM).finish(143)
    assert job.lines == ["ready", "saved"]


def test_stopping_one_job_leaves_its_twin(lab):
    first, second = (lab.begin("-c", SLEEPER).until("ready", 2) for _ in range(2))
    first.send(signal.SIGTERM).finish(143)
    assert [one.argv for one in lab.leftovers()].count(("sleep", "600")) == 2
    second.send(signal.SIGTERM).finish(143)


def test_after_kill_9_of_the_launcher_the_nodes_stop_gracefully(lab):
    job = lab.begin("-c", f"trap 'hostname >> trapped' TERM; {SLEEPER}").until("ready", 2)
    job.send(signal.SIGKILL).finish()
    lab.until_nothing_left()
    assert sorted((lab.folder / "trapped").read_text().split()) == ["node1", "node2"]
    (listed,) = lab.jobs()
    assert "the link to the launcher closed" in lab.call("wait", listed, status=255).stderr


def test_ctrl_c_during_setup_leaves_nothing(lab):
    job = lab.begin("--setup", "touch $(hostname); sleep 600", "true")
    wait_until((lab.folder / "node2").exists, "the setup")
    job.send(signal.SIGINT).finish(130)
    lab.assert_nothing_left()


def test_a_process_that_cannot_be_killed_is_named_and_not_waited_for(make_lab):
    lab = make_lab(1)
    lab.cluster.add_user("kim")
    tool = lab.cluster.path("node1", "/opt/setpriv")
    tool.write_bytes(Path("/usr/bin/setpriv").read_bytes())
    os.chmod(tool, 0o4755)  # as sudo would, it puts a process of the job out of the user's reach
    text = "/opt/setpriv --reuid 0 sh -c 'touch up; exec sleep 600' & until [ -e up ]; do :; done"
    job = lab.run("-c", text, user="kim")
    assert "(sleep, state S) could not be killed" in job.stderr
