"""What sshlaunch itself costs: with many nodes, with much output, and at rest."""

import contextlib
import random
import re
import signal
import subprocess
import time
from pathlib import Path
from statistics import median

from benchmarks.speed import LINE, LINES, names_all
from benchmarks.timing import compare, race, verdict
from tests.harness.cluster import Cluster
from tests.harness.cluster.processes import wait_until

RUN = ["sshlaunch", "run", "-q", "-H", "hostfile"]
READER_BYTES_PER_SECOND = 50e6
IDLE_SECONDS = 30
# Two processes, with and without the hook, take turns on one core, so that noise hits both alike.
SMALL_STEPS = """
import os, sys, time, torch, torch.distributed as dist
torch.set_num_threads(1)
os.sched_setaffinity(0, {0})
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Linear(16, 16)
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-6), torch.ones(4, 16)
for _ in sys.stdin:
    began = time.perf_counter()
    for _ in range(50):
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()
    print((time.perf_counter() - began) / 50, flush=True)
"""


def megabytes(pid: int, file: str, field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/{file}").read_text())[1]) / 1024


def cpu_seconds(pids: list[int]) -> float:
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


@contextlib.contextmanager
def running(cluster: Cluster, text: str):
    """A job that stays after `text`, so that its peaks can be read."""
    job = cluster.popen("head", [*RUN, "-c", f"{text}; sleep 3600"], stdout=subprocess.PIPE)
    try:
        yield job
    finally:
        job.send_signal(signal.SIGTERM)
        job.communicate()


def scale(rounds: int) -> None:
    """hostname on 20 and on 200 nodes, with at most 1,024 open files"""
    per_node = {}
    for nodes in (20, 200):
        with Cluster(nodes) as cluster:
            name, script = f"{nodes} nodes", f"ulimit -Sn 1024; {' '.join(RUN)} hostname"
            per_node[nodes] = (
                median(race(cluster, {name: script}, names_all(cluster), rounds)[name]) / nodes
            )
            with running(cluster, "hostname") as job:
                for _ in range(nodes):
                    job.stdout.readline()
                peak = megabytes(job.pid, "status", "VmHWM")
    verdict("time per node, 200 to 20", per_node[200] / per_node[20], 1.3)
    verdict("coordinator's peak MB at 200", peak, 200)


def backlog(rounds: int) -> None:
    """once and ten times the output of 4 nodes, into a reader of 50 MB/s"""
    peaks = {}
    for times in (1, 10):
        with Cluster(4) as cluster:
            (cluster.shared / "lines").write_text(f"{LINE}\n" * LINES)
            with running(cluster, f"cat {' '.join(['lines'] * times)}") as job:
                lines = 0
                while lines < 4 * LINES * times:
                    block = job.stdout.read1(1 << 20)
                    assert block, "the job ended early"
                    lines += block.count(b"\n")
                    time.sleep(len(block) / READER_BYTES_PER_SECOND)
                (agent,) = cluster.pids_named("node1", "sshlaunch-agent")
                peaks[times] = [megabytes(pid, "status", "VmHWM") for pid in (job.pid, agent)]
        print(
            f"  {times:2} x: coordinator {peaks[times][0]:.0f} MB, agent {peaks[times][1]:.0f} MB"
        )
    verdict("growth of the coordinator", peaks[10][0] / peaks[1][0], 1.2)
    verdict("growth of the agent", peaks[10][1] / peaks[1][1], 1.2)


def idle(rounds: int) -> None:
    """an idle job: agent, guardian and session process together"""
    with Cluster(2) as cluster, running(cluster, "true"):
        wait_until(lambda: cluster.pids_named("node1", "sleep"), "the job")
        pids = cluster.pids_named("node1", "sshlaunch-agent", "sshlaunch-guard", "python3")
        before = cpu_seconds(pids)
        time.sleep(IDLE_SECONDS)
        verdict("% of a core", (cpu_seconds(pids) - before) / IDLE_SECONDS * 100, 0.2)
        verdict("MB (PSS)", sum(megabytes(pid, "smaps_rollup", "Pss") for pid in pids), 30)


def tail(rounds: int) -> None:
    """logs --tail 1000 of ten million lines, and of two thousand"""
    with Cluster(2) as cluster:
        scripts = {}
        for name, lines in (("long", 5_000_000), ("short", 1000)):
            job = ["--name", name, "--only", "9", "seq", "-f", f"%.0f {LINE}", str(lines)]
            cluster.run("head", [*RUN, *job], check=True, timeout=900)
            scripts[name] = f"sshlaunch logs --tail 1000 {name}"
        times = race(cluster, scripts, lambda output: output.count("\n") == 1000, 4 * rounds)
    compare("long to short", times["long"], times["short"], 2)


def hook(rounds: int) -> None:
    """a training step of one small layer, with the hook and with --no-hook"""
    times: dict[bool, list[float]] = {True: [], False: []}
    with Cluster(1) as cluster:
        (cluster.shared / "steps.py").write_text(SMALL_STEPS)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        for _ in range(
            4 * rounds
        ):  # each process has a layout in memory, and so a speed, of its own
            words = ["--per-rank", "--stdin", "0", "steps.py"]
            jobs = {
                has_hook: cluster.popen(
                    "head", [*RUN, *["--no-hook"] * (not has_hook), *words], **pipes
                )
                for has_hook in times
            }
            turns: dict[bool, list[float]] = {True: [], False: []}
            for _ in range(100):
                for has_hook in random.sample(list(jobs), 2):
                    jobs[has_hook].stdin.write(b"\n")
                    turns[has_hook].append(float(jobs[has_hook].stdout.readline().split()[-1]))
            for has_hook, job in jobs.items():
                job.communicate()
                times[has_hook].append(median(turns[has_hook]))
    print(f"  a step takes {median(times[False]) * 1e6:.0f} microseconds without the hook")
    compare("with to without", times[True], times[False], 1.01)
