"""breakpoint() and --stdin, in a real pseudo-terminal."""

import hashlib
import os

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.terminal import Terminal

BREAKS = """
    import os, time
    answer = 42
    if os.environ["RANK"] == "1":
        breakpoint()
        answer += 1
        print("answer", answer)
    else:
        while not os.path.exists("go"):
            time.sleep(0.02)
        print("chatter")
        open("chattered", "w")
"""


def test_a_breakpoint_on_the_second_node_gives_a_prompt_and_holds_other_output(lab):
    # Tall, as torchrun logs a long trace when rank 0 is the quicker to leave its exit barrier.
    with Terminal(lab, "run", *lab.hosts, lab.write("job.py", BREAKS), lines=400) as screen:
        screen.until("(Pdb)")
        (lab.folder / "go").touch()
        wait_until((lab.folder / "chattered").exists, "rank 0's output")
        screen.type("until 6\n")  # pdb starts a line earlier from Python 3.13 on
        screen.until("(Pdb)", 2)
        screen.type("answer *= 2\n")
        screen.until("(Pdb)", 3)
        screen.type("p answer\n")
        screen.until("\n86\n(Pdb)")
        assert "] chatter" not in screen.text
        screen.type("continue\n")
        screen.finish(0)
    assert "] chatter" in screen.text
    assert "] answer 86" in screen.text


def test_ranks_at_breakpoints_take_turns_also_through_attach(local):
    local.write("job.py", "import os\nrank = os.environ['RANK']\nbreakpoint()\nprint('on')")
    with Terminal(local, "attach", local.detach("--per-rank", "job.py")) as screen:
        for turn in (1, 2):
            screen.until("is at a breakpoint", turn)
            screen.type("p 'I am ' + rank\nc\n")
        screen.finish(0)
    assert {"'I am 0'", "'I am 1'"} <= {row.removeprefix("(Pdb) ") for row in screen.rows}


@pytest.mark.slow
def test_a_step_that_waits_for_another_rank_gives_it_the_terminal(local):
    local.write(
        "job.py",
        """
        import glob, os, time
        def barrier():
            open("at" + os.environ["RANK"], "w")
            while len(glob.glob("at?")) < 2:
                time.sleep(0.02)
        def main():
            breakpoint()
            barrier()
            print("through")
        main()
        """,
    )
    with Terminal(local, "run", *local.hosts, "--per-rank", "job.py") as screen:
        screen.until("(Pdb)")
        screen.type("until 9\n")
        screen.until("is at a breakpoint", 2)
        screen.type("c\nc\n")
        screen.finish(0)
    assert screen.text.count("] through") == 2


def test_a_breakpoint_with_no_input_quits_as_it_would_locally(local):
    job = local.run("--per-rank", local.write("job.py", "breakpoint()\npass"), status=1)
    assert "BdbQuit" in job.stderr


def test_a_prompt_without_a_newline_shows_and_is_answered(local):
    local.write(
        "job.py", "import os\nif os.environ['RANK'] == '1': print('hello', input('name? '))"
    )
    with Terminal(local, "run", *local.hosts, "--stdin", "1", "--per-rank", "job.py") as screen:
        screen.until(":1] name?")
        screen.type("Kim\n")
        screen.finish(0)
    assert [row.partition("] ")[2] for row in screen.rows if ":1]" in row] == [
        "name? Kim",
        "hello Kim",
    ]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    "words",
    [
        ["--local", "1", "--nproc-per-node", "2", "job.py"],
        ["--local", "2", "--per-rank", "job.py"],
        ["--local", "2", "-c", "RANK=$node_rank python job.py"],
    ],
)
def test_input_reaches_one_rank_whole_and_the_others_get_none(local, words):
    local.write(
        "job.py",
        """
        import hashlib, os, sys
        print(os.environ["RANK"], hashlib.md5(sys.stdin.buffer.read()).hexdigest())
        """,
    )
    data = os.urandom(1 << 20)
    (local.folder / "input").write_bytes(data)
    with (local.folder / "input").open("rb") as stdin:
        job = local.call("run", "--stdin", "1", *words, stdin=stdin)
    digests = [hashlib.md5(content).hexdigest() for content in (b"", data)]
    assert sorted(job.lines) == [f"0 {digests[0]}", f"1 {digests[1]}"]
