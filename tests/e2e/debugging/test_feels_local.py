"""Ctrl-C, exceptions and pdb behave as they would on one machine."""

import re
import signal
import termios

import pytest

from tests.harness.terminal import Terminal

STOPPED_IN = """
    import ctypes, os, signal, sys, time
    kind = sys.argv[1 + int(os.environ["RANK"])]
    def say(text):
        print(kind, text)
    if kind == "handler":
        signal.signal(signal.SIGTERM, lambda *_: exit(say("got SIGTERM")))
    try:
        say("ready")
        if kind == "stuck":  # as in a collective: signals do not end the wait
            libc, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64)
            libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)
        for _ in range(2 if kind == "swallows" else 1):
            try:
                time.sleep(5 if _ else 600)
            except KeyboardInterrupt:
                say("interrupted")
                if kind != "swallows":
                    raise
    finally:
        if kind == "slow":
            time.sleep(5)
        say("saved")
"""


def test_ctrl_c_runs_finally_blocks_and_only_a_stuck_rank_is_cut_short(local):
    local.hosts = ["--local", "1", "--nproc-per-node", "4", "--grace", "1h"]
    job = local.begin(local.write("job.py", STOPPED_IN), "slow", "handler", "stuck", "swallows")
    job.until("ready", 4).send(signal.SIGINT).finish(130)
    assert sorted(job.lines[4:]) == [
        *("handler got SIGTERM", "handler saved", "slow interrupted", "slow saved"),
        *("swallows interrupted", "swallows saved"),
    ]
    assert job.stderr.count("Traceback") == 1, job


def test_a_logger_gets_to_write_the_last_lines(local):
    local.hosts = ["--local", "1"]
    logger = 'while read -r line; do sleep 0.5; echo "$line" | tee -a log; done'
    job = local.run("-c", f"exec > >({logger}); sleep 600 & seq 5")
    assert job.lines == (local.folder / "log").read_text().split() == list("12345")


def test_one_exception_gives_one_traceback_and_the_logs_keep_all(lab):
    lab.write(
        "job.py",
        """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        if str(dist.get_rank()) in sys.argv[1]:
            {}["label"]
        dist.all_reduce(torch.ones(1))
        """,
    )
    words = ["--name", "it", "--nproc-per-node", "2"]
    job = lab.run(*words, "job.py", "13", status=1)
    assert (job.stderr.count("Traceback"), job.stderr.count("\n") < 30) == (1, True), job
    assert "KeyError: 'label'" in job.stderr
    assert "] [rank" in lab.call("logs", "it").stderr


def test_a_failed_rank_finishes_its_saves_and_a_logged_exception_is_no_failure(local):
    local.write(
        "job.py",
        """
        import atexit, sys, time
        try:
            1 / 0
        except ZeroDivisionError:
            sys.excepthook(*sys.exc_info())
        time.sleep(2)
        atexit.register(lambda: print(time.sleep(2) or "saved"))
        raise ValueError
        """,
    )
    local.hosts = ["--local", "1"]
    assert local.run("--per-rank", "job.py", status=1).lines == ["saved"]


def test_a_traceback_that_a_healthy_job_prints_is_shown_in_its_place(local):
    local.hosts = ["--local", "1"]
    local.write(
        "job.py",
        """
        import os, sys, time, traceback
        try:
            1 / 0
        except ZeroDivisionError:
            traceback.print_exc()
        print("going on", file=sys.stderr)
        while not os.path.exists("go"):
            time.sleep(0.02)
        """,
    )
    job = local.begin("--per-rank", "job.py").until("going on")
    (local.folder / "go").touch()
    assert re.search(r"Traceback.*ZeroDivisionError.*going on", job.finish(0).stderr, re.S)


WAYS_IN = {
    "set_trace": ["job.py", "import pdb; pdb.set_trace()\npass"],
    "post_mortem": ["job.py", "import pdb\ntry: 1 / 0\nexcept Exception: pdb.post_mortem()"],
    "distributed": [
        "job.py",
        "import torch.distributed as d; d.init_process_group('gloo'); d.breakpoint()",
    ],
    "module": ["-m", "pdb", "job.py", "import os; os._exit(0)"],
}


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("way", WAYS_IN)
def test_every_way_into_pdb_gives_a_prompt_with_history(local, way):
    *words, text = WAYS_IN[way]
    local.write("job.py", text)
    with Terminal(local, "run", "--local", "1", "--per-rank", *words) as screen:
        screen.until("(Pdb)")
        screen.type("p 1200 + 34\n")
        screen.until("1234\n(Pdb)")
        screen.type("\x1b[A\n")
        screen.until("1234\n(Pdb)", 2)
        screen.type("c\n")
        screen.finish(0)
    assert "^[[A" not in screen.text


def test_ctrl_c_at_a_prompt_ends_the_job_and_leaves_the_terminal_as_it_was(local):
    words = [
        "--local",
        "1",
        "--grace",
        "1h",
        "--per-rank",
        local.write("job.py", "breakpoint()\n0"),
    ]
    with Terminal(local, "run", *words) as screen:
        screen.until("(Pdb)")
        screen.type("\x03")
        screen.finish(130)
        assert termios.tcgetattr(screen._master)[3] & termios.ECHO
