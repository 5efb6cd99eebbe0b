"""Jobs whose Pythons are forks. The steps of a test share one warm process."""

import os
import signal

import pytest

from tests.e2e.warm.programs import compare, pick
from tests.harness.cluster.processes import wait_until
from tests.harness.warm import HEAD, launch, parents

TWO = ("--nproc-per-node", "2")
STAY = """
import signal, subprocess
subprocess.run(["setsid", "-f", "sleep", "600"])
if os.fork() == 0:  # it has the variables of the warm process, and not those of the job
    time.sleep(600)
signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("saved")))
print("ready", os.getpid(), parent)
time.sleep(600)
"""


@pytest.mark.slow
def test_a_few_programs_both_ways(local):
    assert "cold" not in compare(local, pick("identity", "exit")).stderr


def test_the_features_of_run(local):
    for step in (draws_anew, runs_edited_code, names_the_culprit, stops_in_good_order):
        step(local)
    for victim in ("sshlaunch-agent", "slwatch-"):
        leaves_nothing_if_killed(local, victim)
    (parent,) = parents(local)
    with (
        open(f"/proc/{parent['pid']}/maps") as maps,
        open(f"/proc/{parent['pid']}/mem", "rb") as mem,
    ):
        for line in (line for line in maps if " rw-p 00000000 00:00 0" in line):
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            assert b"s3cret" not in os.pread(mem.fileno(), end - start, start)
    goes_on_without_its_parent(local)


def draws_anew(local):
    text = """
import multiprocessing, random, numpy.random, sympy
print(torch.rand(1).item(), numpy.random.rand(), random.random(), sympy.core.random.random())
print(multiprocessing.current_process().authkey.hex())
"""
    script = local.write("draw.py", HEAD + text)
    runs = [launch(local, *TWO, "-x", "TOKEN=s3cret", script).finish(0) for _ in range(2)]
    assert ["cold" in run.stderr for run in runs] == [False, False]
    words = " ".join(line for run in runs for line in run.lines).split()
    assert (words.count("warm"), len(set(words))) == (4, 1 + 4 * 5)


def runs_edited_code(local):
    local.write("job.sh", "torchrun edited.py")
    local.write("edited.py", HEAD + "import mine; print(mine.word, os.environ.get('TOKEN'))")
    for word in ("old", "newer"):
        local.write("mine.py", f"word = {word!r}")
        assert launch(local, *TWO, "job.sh").finish(0).lines.count(f"{word} None") == 2


def names_the_culprit(local):
    text = """
import torch.distributed as dist
dist.init_process_group("gloo")
assert dist.get_rank() == 0 or os.environ["SSHLAUNCH_RESTART_COUNT"] == "9", "bad batch"
dist.barrier()
"""
    failed = launch(local, *TWO, local.write("fail.py", HEAD + text)).finish(1)
    assert failed.lines == ["warm"] * 2
    assert "rank 1 on local0" in failed.stderr.rpartition("error: ")[2]


def stops_in_good_order(local):
    job = launch(local, *TWO, "--name", "stay", local.write("stay.py", HEAD + STAY))
    job.until("ready", 2)
    assert "stay.py" in local.call("stacks", "stay").stdout
    assert job.send(signal.SIGTERM).finish(143).lines.count("saved") == 2
    assert local.leftovers() == []


def leaves_nothing_if_killed(local, victim):
    job = launch(local, *TWO, "stay.py").until("ready", 2)
    pid = int(job.lines[-1].split()[-1])
    while not (fields := read(pid, "stat").split())[1].startswith(f"({victim}"):
        stand_in = fields[1].partition("(slwatch-")[2][:-1]  # a monitor's name has that pid
        pid = int(stand_in or fields[3])
    os.kill(pid, signal.SIGKILL)
    job.finish(255 if victim == "sshlaunch-agent" else 137)
    local.until_nothing_left()


def goes_on_without_its_parent(local):
    job = launch(local, *TWO, "stay.py").until("ready", 2)
    (parent,) = parents(local)
    local.call("warm", "--stop")
    wait_until(lambda: not os.path.exists(f"/proc/{parent['pid']}"), "the parent to end")
    assert job.send(signal.SIGINT).finish(130).lines.count("saved") == 2
    assert local.leftovers() == []


def read(pid, name):
    with open(f"/proc/{pid}/{name}") as file:
        return file.read()
