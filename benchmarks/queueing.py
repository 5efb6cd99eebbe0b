"""The queue with 1,000 jobs in it, on two hosts with one simulated GPU each."""

import random
from statistics import median

from benchmarks.footprint import megabytes
from benchmarks.timing import compare, time_once, verdict
from tests.harness.cluster import Cluster
from tests.harness.cluster.processes import wait_until
from tests.harness.nvidia import Gpus

JOBS = 1000
SUBMIT = "sshlaunch submit -q -H hostfile --nnodes 1 --gpu 1"
SWEEP = f"--sweep n=$(seq -s, {JOBS})"
# Each host's file gets the times at which its jobs begin and end.
STAMPED = "'date +%s.%N >> $(hostname).times; sleep 1; date +%s.%N >> $(hostname).times # {n}'"


def queue(rounds: int) -> None:
    """submit one job and a sweep of 1,000 while all GPUs are busy, and then free the GPUs"""
    with Cluster(2) as cluster:
        gpus = [Gpus(cluster.bin(name), 1) for name in cluster.names]
        for one in gpus:
            one.occupy(0)
        _time_submits(cluster, rounds)

        _submit(cluster, f"{SWEEP} -c {STAMPED}", JOBS)
        (daemon,) = cluster.pids_named("head", "sshlaunch-queue")
        links = cluster.run("head", ["ss", "-Htn", "state", "established"], check=True).stdout
        verdict("connections for each host", links.count("\n") / len(cluster.names), 1)
        for one in gpus:
            one.vacate(0)
        files = [cluster.shared / f"{name}.times" for name in cluster.names]

        def stamps() -> list[list[float]]:
            return [list(map(float, one.read_text().split())) for one in files if one.exists()]

        wait_until(lambda: sum(map(len, stamps())) > 16 * rounds, "the jobs", timeout=600)
        gaps = [b - a for one in stamps() for a, b in zip(one[1::2], one[2::2], strict=False)]
        print(f"  a GPU was idle for {median(gaps):.2f} s at the median, in {len(gaps)} handovers")
        verdict("seconds from one job to the next, at most", max(gaps), 2)
        verdict("daemon's peak MB", megabytes(daemon, "status", "VmHWM"), 150)


def _time_submits(cluster: Cluster, rounds: int) -> None:
    """Each begins with no jobs and no daemon."""
    kinds = {1: "true", JOBS: f"{SWEEP} true {{n}}"}
    times: dict[int, list[float]] = {number: [] for number in kinds}
    for _ in range(rounds):
        for number in random.sample(list(kinds), len(kinds)):
            times[number].append(_submit(cluster, kinds[number], number))
            cluster.run("head", ["sshlaunch", "stop", "--all"], check=True)
            wait_until(lambda: not cluster.pids_named("head", "sshlaunch-queue"), "the daemon")
            cluster.run("head", ["sshlaunch", "rm", "--older-than", "0"], check=True)
    for number, took in times.items():
        print(f"  {number:5} queued in {median(took):.2f} s ({min(took):.2f} to {max(took):.2f})")
    compare("sweep to one job", times[JOBS], times[1], 10)


def _submit(cluster: Cluster, words: str, jobs: int) -> float:
    return time_once(cluster, f"{SUBMIT} {words} 2>/dev/null", lambda ids: ids.count("\n") == jobs)
