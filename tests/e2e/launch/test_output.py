"""Lines are whole, in order, and never lost or repeated, whatever the reader does."""

import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from tests.harness.cluster.processes import wait_until
from tests.harness.launcher import SSHLAUNCH
from tests.harness.terminal import Terminal


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


def test_streams_stay_apart_and_the_last_unfinished_line_arrives(local):
    job = local.run("-q", "-c", r"printf 'out\n\xff\xfe [red]x[/red]\nlast'; echo err >&2")
    for rank in (0, 1):
        own = re.findall(rb"^\[local\d:%d\] (.*)$" % rank, job.raw, re.M)
        assert own == [b"out", b"\xff\xfe [red]x[/red]", b"last"]
    assert re.fullmatch(r"(\[local\d:\d\] err\n){2}", job.stderr)


def test_ranks_that_share_a_node_do_not_tear_each_others_lines(local):
    local.write("rank.py", "import os\nfor n in range(20000): print(os.environ['RANK'], n)")
    local.hosts = ["--local", "1"]
    job = local.run("-c", "for r in 0 1 2; do RANK=$r LOCAL_RANK=$r python rank.py & done; wait")
    for rank in "012":
        assert [one for one in job.lines if one[0] == rank] == [f"{rank} {n}" for n in range(20000)]


def test_a_stalled_reader_stalls_nothing_and_loses_nothing_even_of_a_100_mb_line(local):
    local.hosts = ["--local", "1"]
    text = "seq 100000; head -c 100000000 /dev/zero | tr '\\0' x; echo; echo end"
    job = local.begin("--orphan-timeout", "20", "-c", text, stdout=subprocess.PIPE)
    wait_until(lambda: [one["state"] for one in local.jobs().values()] == ["succeeded"], "the end")
    assert peak_memory(job.process.pid) < 120 << 20
    lines = [line.removeprefix(b"[local0:0] ").rstrip() for line in job.process.stdout]
    assert lines[:100000] == [b"%d" % n for n in range(1, 100001)]
    assert sum(line.count(b"x") for line in lines[100000:]) == 100_000_000
    assert lines[-1] == b"end"
    job.finish(0)


def test_ctrl_c_returns_although_the_reader_has_stalled(local):
    job = local.begin("-c", "seq 500000; touch printed; sleep 600", stdout=subprocess.PIPE)
    wait_until((local.folder / "printed").exists, "the output")
    job.send(signal.SIGINT).finish(130)
    local.assert_nothing_left()


def test_a_second_ctrl_c_does_not_wait_for_a_slow_reader(local):
    job = local.begin("-c", "seq 3000000; touch printed; sleep 600", stdout=subprocess.PIPE)
    wait_until((local.folder / "printed").exists, "the output")
    taken = 0
    while job.process.poll() is None:
        taken += len(job.send(signal.SIGINT).process.stdout.read1(1 << 14))
        time.sleep(0.01)  # the reader's pace
    assert (job.status, taken < 30 << 20) == (130, True)


# Ctrl-C comes once the event loop has removed its signal handlers, and again as Python shuts down.
LATE_CTRL_C = """
import asyncio, atexit, signal
from sshlaunch.cli import run_command

def run_and_interrupt(work, run=asyncio.run):
    run(work)
    signal.raise_signal(signal.SIGINT)

asyncio.run = run_and_interrupt
atexit.register(signal.raise_signal, signal.SIGINT)
run_command()
"""


def test_ctrl_c_at_the_very_end_exits_with_130_and_no_traceback(local):
    job = local.run("true", program=[sys.executable, "-c", LATE_CTRL_C], status=130)
    assert "KeyboardInterrupt" not in job.stderr


def test_a_closed_stdout_does_not_change_the_status(local):
    shell = ["sh", "-c", 'exec "$@" >&-', "sh", *SSHLAUNCH]
    local.run("-c", "echo out; exit 7", program=shell, status=7)


def test_head_stops_the_job(local):
    job = local.begin("-c", "while :; do echo line; sleep 0.01; done", stdout=subprocess.PIPE)
    job.process.stdout.readline()
    job.process.stdout.close()
    job.finish(141)
    local.assert_nothing_left()


def test_log_files_open_with_the_wiring_and_have_times(local):
    job = local.run("--log-dir", "logs", "--only", "1", "--timestamps", "echo", "a b")
    assert re.fullmatch(r"[\d-]+ [\d:.]+ \[local\d:1\] a b\n", job.stdout)
    files = sorted((local.folder / "logs").iterdir())
    assert len(files) == 2
    for rank, file in enumerate(files):
        wiring, command, _, line = file.read_text().splitlines()
        assert re.fullmatch(
            rf"# nproc_per_node=1 nnodes=2 node_rank={rank} master_addr=127.0.0.1 master_port=\d+",
            wiring,
        )
        assert command.endswith("echo 'a b'")
        assert re.fullmatch(r"\d{4}-\d\d-\d\d [\d:.]+ out a b", line)
        assert file.stat().st_mode & 0o077 == 0


BARS = """
    import os, time, tqdm
    for epoch in tqdm.trange(2, desc="epoch", mininterval=0):
        for step in tqdm.trange(1000, desc="step", mininterval=0, miniters=1, leave=False):
            while (epoch, step) == (1, 500) and not os.path.exists("go"):
                time.sleep(0.02)
"""


def test_progress_bars_are_thinned_out_in_a_pipe(local):
    (local.folder / "go").touch()
    job = local.run("-q", "--per-rank", local.write("bars.py", BARS))
    assert job.stderr.count("2/2") == 2
    assert len(job.stderr.splitlines()) < 20
    assert not re.search("[\r\x1b]", job.stderr)


def test_progress_bars_update_in_place_on_a_terminal(local):
    with Terminal(local, "run", *local.hosts, "--per-rank", local.write("bars.py", BARS)) as screen:
        screen.until("500/1000", times=2)
        assert len([row for row in screen.rows if "step" in row]) == 2
        assert re.search(rb"\x1b\[\d+m\[local\d:\d\]", screen.raw)
        (local.folder / "go").touch()
        screen.finish(0)
    assert screen.text.count("2/2") == 2
    assert "500/1000" not in screen.text


def test_no_color_is_honoured(local):
    with Terminal(local, "run", *local.hosts, "hostname", env={"NO_COLOR": "1"}) as screen:
        screen.finish(0)
    assert b"[local0:" in screen.raw
    assert b"\x1b" not in screen.raw
