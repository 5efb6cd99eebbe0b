"""Disks that are full, slow, read-only or without locks, and files that are damaged."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.jobs import ELSEWHERE, daemons, kill_daemon, shrink

STATE = "/home/lab/.local/state"
GATE = "until [ -e {} ]; do sleep 0.02; done"


def numbers(last):
    return [str(number) for number in range(1, last + 1)]


def fill(lab, host, folder):
    lab.cluster.run(host, ["sh", "-c", f"cat /dev/zero > {folder}/filler"])


def make_room(lab, host, folder):
    lab.cluster.run(host, ["mount", "-o", "remount,size=100m,nr_inodes=1k", folder], check=True)


def stored(lab, name):
    (path,) = lab.cluster.path("head", STATE).rglob(name)
    return path


def with_startup_code(lab, text):
    """No file system here is slow or lacks locks, so the launcher's system calls are wrapped."""
    lab.write("site/sitecustomize.py", text)
    lab.env["PYTHONPATH"] = str(lab.folder / "site")


def test_nodes_keep_what_a_full_launcher_could_not_store(make_lab):
    lab = make_lab(1)
    shrink(lab, "head", STATE)
    text = f"{GATE.format('go')}; seq 300000; exit $((3 + SSHLAUNCH_RESTART_COUNT))"
    job = lab.detach("--max-restarts", "1", "-c", text)
    lab.cluster.run("head", ["mount", "-o", "remount,nr_inodes=64", STATE], check=True)
    fill(lab, "head", STATE)
    lab.cluster.run("head", ["sh", "-c", f"for n in $(seq 64); do touch {STATE}/$n; done"])
    (lab.folder / "go").touch()
    lab.call("wait", job, status=4)
    for words in ([], ["--tail", "5"], ["-f"]):
        assert "gap in the output" in lab.call("logs", *words, job).stderr
    make_room(lab, "head", STATE)
    shown = lab.call("logs", job, stderr=subprocess.STDOUT)
    assert shown.lines == numbers(300000) * 2
    restart, verdict = [line for line in shown.stdout.splitlines() if not line.startswith("[")]
    assert f"] 300000\n{restart}\n" in shown.stdout and "restart 1 begins here" in restart
    assert shown.stdout.endswith(f"{verdict}\n") and "exited with code 4" in verdict
    assert stored(lab, "*-node1.log").read_text().count(" out ") == 600000
    assert list(lab.cluster.path("node1", "/var/tmp").rglob("spool")) == []


def test_a_detached_job_whose_plan_cannot_be_stored_does_not_start(make_lab):
    lab = make_lab(1)
    shrink(lab, "head", STATE)
    job = lab.begin("-d", "--setup", f"touch up; {GATE.format('go')}", "touch", "ran")
    wait_until((lab.folder / "up").exists, "the setup")
    fill(lab, "head", STATE)
    (lab.folder / "go").touch()
    assert "error: cannot keep job records" in job.finish(125).stderr
    assert not (lab.folder / "ran").exists()


def test_a_running_job_catches_up_when_there_is_room_again(make_lab):
    lab = make_lab(1)
    shrink(lab, "head", STATE)
    text = f"seq 400000; {GATE.format('go')}; seq 400001 400010"
    job = lab.detach("-c", text)
    following = lab.start("logs", "-f", job).until("gap in the output")
    make_room(lab, "head", STATE)
    following.until("] 400000")
    (lab.folder / "go").touch()
    assert following.finish(0).lines == lab.call("logs", job).lines == numbers(400010)


def test_a_log_file_and_stdout_on_a_full_disk_are_marked(make_lab):
    lab = make_lab(1)
    shrink(lab, "head", "/opt/logs")
    shell = "sshlaunch run -H hostfile --log-dir /opt/logs -c 'seq 200000; exit 3' > /opt/logs/out"
    job = lab.call("-c", shell, program=["sh"], status=3)
    assert "cannot write to stdout (No space left on device)" in job.stderr
    assert "cannot write the job's logs" in job.stderr
    (log,) = lab.cluster.path("head", "/opt/logs").glob("*.log")
    assert log.read_text().splitlines()[-1].startswith("# gap: ")


def test_a_full_disk_on_a_node_keeps_the_status_with_no_coordinator(make_lab):
    lab = make_lab(1)
    shrink(lab, "node1", "/var/tmp")
    job = lab.detach("-c", f"{GATE.format('go')}; seq 50000; exit 7")
    kill_daemon(lab)
    fill(lab, "node1", "/var/tmp")
    (lab.folder / "go").touch()
    wait_until(lambda: not lab.cluster.pids_named("node1", "bash"), "the job to end")
    lab.call("wait", job, status=7)
    assert lab.call("logs", job).lines == numbers(50000)
    lab.assert_nothing_left()


def test_a_stalled_disk_holds_up_neither_heartbeats_nor_the_terminal(make_lab):
    lab = make_lab(1)
    stall = lab.folder / "stall"
    text = f"""
        import os, time
        def writev(fd, pieces, real=os.writev):
            while os.path.exists("{stall}") and "{STATE}" in os.readlink(f"/proc/self/fd/{{fd}}"):
                time.sleep(0.02)
            return real(fd, pieces)
        os.writev = writev
    """
    with_startup_code(lab, text)
    slowly = "for n in $(seq 60); do echo $n; sleep 0.1; done"
    text = f"echo 0; {GATE.format('stall')}; {slowly}; seq 61 3000000; touch printed"
    job = lab.begin("--name", "x", "--orphan-timeout", "3", "-c", text).until("] 0")
    stall.touch()
    job.until("] 60")
    wait_until((lab.folder / "printed").exists, "the job to print the rest")
    stall.unlink()
    assert job.finish(0).lines == lab.call("logs", "x").lines == ["0", *numbers(3000000)]
    assert "warning" not in job.stderr


SLOW_TO_SAVE_THE_PLAN = """
    import os, time
    from sshlaunch import cli
    from sshlaunch.coordinator.lifecycle import run
    from sshlaunch.jobs.record import Record

    def save_slowly(record, stored, save=Record.save):
        if stored.manifest.plan:
            Record.save = save
            deadline = time.monotonic() + float(os.environ["STALL"])
            while time.monotonic() < deadline and not os.path.exists("ran"):
                time.sleep(0.01)
            print("ran first:", os.path.exists("ran"), flush=True)
        save(record, stored)

    run.PATIENCE_FOR_RECORD, Record.save = float(os.environ["PATIENCE"]), save_slowly
    cli.main()
"""


@pytest.mark.parametrize(("stall", "patience"), [(1, 600), (600, 0.1)])
def test_a_foreground_job_waits_for_its_record_unless_the_disk_stalls(local, stall, patience):
    words = [local.write("launcher.py", SLOW_TO_SAVE_THE_PLAN), "run", *local.hosts, "touch", "ran"]
    env = {"STALL": str(stall), "PATIENCE": str(patience)}
    job = local.call(*words, program=[sys.executable], env=env)
    assert f"ran first: {stall > patience}" in job.stdout


def test_a_home_without_locks(lab):
    text = f"""
        import errno, fcntl, os
        def flock(file, how, real=fcntl.flock):
            fd = file if isinstance(file, int) else file.fileno()
            if "{STATE}" in os.readlink(f"/proc/self/fd/{{fd}}"):
                raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
            return real(file, how)
        fcntl.flock = flock
    """
    with_startup_code(lab, text)
    job = lab.begin("--name", "x", "-c", "echo up; sleep 600").until("up", 2)
    assert [one["state"] for one in lab.jobs().values()] == ["running"]
    assert lab.call("logs", "x").lines == ["up", "up"]
    lab.call("stop", "x")
    job.finish(143)
    starting = lab.begin("--setup", f"touch setting; {GATE.format('go')}", "true")
    wait_until((lab.folder / "setting").exists, "the setup")
    elsewhere = "mount -t tmpfs none /var/tmp; sshlaunch ps"
    assert "starting" in lab.call("--mount", "sh", "-ec", elsewhere, program=["unshare"]).stdout
    (lab.folder / "go").touch()
    starting.finish(0)  # `ps` could not see its socket, as on another login node, and let it be
    refusal = lab.run("-d", "true", status=125).stderr
    assert "has no locks" in refusal
    assert "XDG_STATE_HOME" in refusal


def test_a_read_only_home(lab):
    recorded = lab.detach("sleep", "600")
    kill_daemon(lab)
    unrecorded = lab.detach("sleep", "600", env=ELSEWHERE)
    for words in (["--bind", STATE], ["-o", "remount,bind,ro"]):
        lab.cluster.run("head", ["mount", *words, STATE], check=True)
    listed = lab.call("ps")
    assert "running" in listed.stdout
    assert "XDG_STATE_HOME" in listed.stderr
    lab.call("stop", recorded)
    lab.call("wait", recorded, status=143)
    lab.call("stop", *lab.hosts, unrecorded)
    lab.assert_nothing_left()
    assert "Read-only file system" in lab.run("true").stderr
    assert "XDG_STATE_HOME" in lab.run("-d", "true", status=125).stderr


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("damaged", "hosts", "daemon"),
    [
        (["job.json"], [], "dead"),
        (["job.json"], [], "alive"),
        (["job.json", "journal"], ["-w", "node1"], "dead"),
    ],
)
def test_an_empty_record_does_not_block_stop(lab, damaged, hosts, daemon):
    lab.detach("--name", "x", "-c", "echo up; sleep 600")
    lab.until_logged("x", "up", 2)
    if daemon == "dead":
        kill_daemon(lab)
    for name in damaged:
        stored(lab, name).write_bytes(b"")
    assert "job.json: it is damaged" in lab.call("stop", *hosts, "x").stderr
    lab.assert_nothing_left()
    lab.call("wait", "x", status=143)
    assert lab.call("logs", "x").lines == ["up", "up"]


def test_the_output_of_an_ended_job_outlives_its_record(local):
    local.run("--name", "x", "echo", "kept")
    (record,) = local.folder.rglob("job.json")
    record.write_bytes(b"\0" * 100)
    shown = local.call("logs", "x")
    assert (shown.lines, str(record) in shown.stderr) == (["kept", "kept"], True)
    assert "is not running" in local.call("stop", "x").stderr


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("damage", ["zeros", "noise", "cut"])
def test_a_damaged_journal_is_named_and_costs_only_its_damaged_part(local, damage):
    local.hosts = ["--local", "1"]
    local.run("--name", "x", "-c", "for n in $(seq 100); do echo $n; sleep 0.01; done")
    (journal,) = local.folder.rglob("journal")
    data = journal.read_bytes()
    middle = data.index(b"50\n")
    patch = bytes(100) if damage == "zeros" else random.Random(1).randbytes(100)
    rest = b"" if damage == "cut" else patch + data[middle + 100 :]
    journal.write_bytes(data[:middle] + rest)
    shown = local.call("logs", "x")
    assert f"{journal} is damaged" in shown.stderr
    assert shown.lines[:30] == numbers(30)
    assert damage == "cut" or shown.lines[-30:] == numbers(100)[-30:]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("field", [b'"host"', b'"text"'])
def test_a_damaged_event_in_the_journal_is_named(local, field):
    local.run("--name", "x", "echo", "kept")
    (journal,) = local.folder.rglob("journal")
    journal.write_bytes(journal.read_bytes().replace(field, field.upper()))
    shown = local.call("attach", "x")
    assert (shown.lines, f"{journal} is damaged" in shown.stderr) == (["kept", "kept"], True)


def test_the_api_says_when_it_cannot_store_the_output(local):
    code = "import sshlaunch as s; job = s.launch_blocking(s.make_spec(local=1, shell='echo lost'))"
    code += "; print(*{line.text[:28] for line in job.lines()}, job.wait().exit_code)"
    shown = local.call("-c", code, program=[sys.executable], env={"XDG_STATE_HOME": "/proc/none"})
    assert shown.stdout == "sshlaunch: gap in the output 0\n"


def test_damaged_files_on_a_node_are_named_and_cost_only_themselves(lab):
    text = f"{GATE.format('go')}; for n in $(seq 100); do echo $node_rank.$n; sleep 0.01; done"
    job = lab.detach("--rank-order", "hostfile", "-c", text)
    kill_daemon(lab)
    (lab.folder / "go").touch()
    lab.until_nothing_left()
    (folder,) = lab.cluster.path("node2", "/var/tmp/sshlaunch-0").iterdir()
    for name in ("status.json", "manifest"):
        (folder / name).write_bytes(b"")
    spool = folder / "scratch/spool/0"
    data = spool.read_bytes()
    middle = data.index(b"1.50\n")
    spool.write_bytes(data[:middle] + bytes(100) + data[middle + 100 :])
    assert "manifest is damaged" in lab.call("ps", *lab.hosts, env=ELSEWHERE).stderr
    assert "status.json is damaged" in lab.call("wait", job, status=255).stderr
    shown = lab.call("logs", job)
    assert "node2: gap in the output" in shown.stderr
    assert {"0.100", "1.1", "1.100"} <= set(shown.lines)
    assert not daemons(lab)


@pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("format1*/*")), ids=lambda p: p.name
)
def test_records_of_the_first_release_read_whole(local, folder):
    expected = json.loads((Path(__file__).parent / "format1.json").read_text())[folder.name]
    shutil.copytree(folder, local.folder / ".state/sshlaunch/jobs" / folder.name)
    listed = local.jobs()[folder.name]
    assert {key: listed[key] for key in expected["ps"]} == expected["ps"]
    for command in ("logs", "wait", "attach"):
        status, stdout, stderr = expected[command]
        shown = local.call(command, folder.name, status=status)
        if command == "logs":  # it ends with the verdict of a job that failed
            stderr += "".join(expected["wait"][2].partition("error: ")[1:])
        assert (shown.stdout, shown.stderr) == (stdout, stderr)


@pytest.mark.slow
def test_a_job_catches_up_while_a_host_that_a_spare_has_replaced_is_down(make_lab):
    lab = make_lab(3)
    shrink(lab, "head", STATE)
    options = ["--nnodes", 2, "--rank-order", "hostfile", "--max-restarts", 1]
    options += ["--orphan-timeout", 4, "--grace", 1, "--connect-timeout", 3]
    first = "[ $SSHLAUNCH_RESTART_COUNT = 1 ] || { echo first; exec sleep 600; }"
    job = lab.detach(*options, "-c", f"{first}; [ $node_rank = 0 ] || seq 400000")
    lab.until_logged(job, "] first", 2)
    lab.cluster.cut("node2")
    lab.call("wait", job)
    make_room(lab, "head", STATE)
    shown = lab.call("logs", job)
    assert shown.lines == ["first", "first", *numbers(400000)]
    assert "cannot fetch" not in shown.stderr and "gap in the output" not in shown.stderr
