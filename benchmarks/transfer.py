"""push and pull, beside rsync over ssh to the same hosts at once."""

import os
import random
import shutil
import sys
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.footprint import megabytes
from benchmarks.speed import KEEP_OPEN
from benchmarks.timing import compare, compare_to_fastest, show, time_once, verdict
from tests.harness.cluster import Cluster

LARGE = 2_000_000_000
SMALL_FILES, SMALL_BYTES = 20_000, 4096
MEMORY_LIMIT = 150
HERE, THERE = "/var/tmp/here", "/var/tmp/there"  # private to each host, and on disk
JOB = f"sshlaunch run -q -H hostfile --name job --workdir {THERE} true"
# On a CPU with AES instructions, this cipher is faster than OpenSSH's default.
TUNED_SSH = f"ssh -c aes128-gcm@openssh.com {KEEP_OPEN}"


def write_large(path: Path, size: int) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    block = os.urandom(10_000_000)
    with path.open("wb") as file:
        for _ in range(size // len(block)):
            file.write(block)


def write_small(folder: Path, number: int) -> None:
    for index in range(number):
        path = folder / f"{index // 200}/{index}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(SMALL_BYTES))


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def require(free_bytes: int) -> None:
    if not shutil.which("rsync"):
        sys.exit("these benchmarks need: apt-get install rsync")
    if shutil.disk_usage("/var/tmp").free < free_bytes:
        sys.exit(f"this benchmark needs {free_bytes / 1e9:.0f} GB in /var/tmp")


def _rsyncs(paths: str, before: str = "") -> dict[str, str]:
    """Return the commands that run rsync for both nodes at once. `$n` in `paths` is the node."""
    return {
        name: f"{before}for n in node1 node2; do rsync -a -e '{ssh}' {paths} & done; wait"
        for name, ssh in (("rsync", "ssh"), ("rsync, tuned", TUNED_SSH))
    }


def _race(
    cluster: Cluster, scripts: dict[str, str], copies: list[Path], size: int, rounds: int
) -> None:
    """Each round starts with no copy, and with nothing left to be written to the disk."""
    times: dict[str, list[float]] = {name: [] for name in scripts}
    for _ in range(rounds):
        for name in random.sample(list(scripts), len(scripts)):
            os.sync()
            times[name].append(time_once(cluster, scripts[name], lambda output: True))
            for copy in copies:
                assert size_of(copy) == size, f"{name} left {size_of(copy)} bytes, not {size}"
                shutil.rmtree(copy)
    show(times)
    ours, *peers = times
    compare("ratio to rsync", times[ours], times["rsync"], 1.25)
    compare_to_fastest(ours, times, peers)


def _both_ways(fill: Callable[[Path, int], None], amount: int, rounds: int) -> None:
    """The whole amount goes to each of 2 nodes. Then each sends back its half."""
    require(4 * LARGE)
    with Cluster(2) as cluster:
        here = cluster.path("head", HERE)
        theres = [cluster.path(name, THERE) for name in cluster.names]
        fill(here, amount)
        scripts = {
            "sshlaunch push": f"sshlaunch push -q -H hostfile {HERE}/. {THERE}/",
            **_rsyncs(f"{HERE}/ $n:{THERE}/"),
        }
        _race(cluster, scripts, theres, size_of(here), rounds)
        shutil.rmtree(here)
        for name, there in zip(cluster.names, theres, strict=True):
            fill(there / name, amount // 2)
        cluster.run("head", JOB.split(), check=True)
        scripts = {
            "sshlaunch pull": f"sshlaunch pull -q job . --to {HERE}",
            **_rsyncs(f"$n:{THERE}/ {HERE}/", before=f"mkdir {HERE}; "),
        }
        _race(cluster, scripts, [here], sum(map(size_of, theres)), rounds)


def copy_large(rounds: int) -> None:
    """a file of 2 GB to each of 2 nodes, then 1 GB back from each"""
    _both_ways(lambda folder, size: write_large(folder / "large", size), LARGE, rounds)


def copy_small(rounds: int) -> None:
    """20,000 files of 4 KiB to each of 2 nodes, then 10,000 back from each"""
    _both_ways(write_small, SMALL_FILES, rounds)


def peaks(cluster: Cluster, words: list[str]) -> tuple[float, float]:
    """The most MB that the launcher, and any process on a node, have held.

    This does not use `ru_maxrss`, which a child inherits from the benchmark's own process.
    """
    copy, launcher, node = cluster.popen("head", ["sshlaunch", *words]), 0.0, 0.0
    while copy.poll() is None:
        on_nodes = [one.pid for name in cluster.names for one in cluster.processes(name)]
        launcher, node = max(launcher, _peak(copy.pid)), max([node, *map(_peak, on_nodes)])
        time.sleep(0.2)
    assert copy.returncode == 0, f"{words} failed"
    return launcher, node


def _peak(pid: int) -> float:
    try:
        return megabytes(pid, "status", "VmHWM")
    except (OSError, TypeError):  # it has just ended
        return 0.0


def copy_memory(rounds: int) -> None:
    """the peak memory of one file of 2 GB, and of 20 GB, to one node and back"""
    require(22 * LARGE)
    for size in (LARGE, 10 * LARGE):
        with Cluster(1) as cluster:
            write_large(cluster.path("head", HERE) / "large", size)
            most = {"push": peaks(cluster, f"push -q -w node1 {HERE}/large {THERE}/".split())}
            shutil.rmtree(cluster.path("head", HERE))
            cluster.run("head", JOB.split(), check=True)
            most["pull"] = peaks(cluster, f"pull -q job large --to {HERE}".split())
            assert size_of(cluster.path("head", HERE)) == size
        for way, (launcher, node) in most.items():
            verdict(f"{way} of {size / 1e9:.0f} GB, launcher's MB", launcher, MEMORY_LIMIT)
            verdict(f"{way} of {size / 1e9:.0f} GB, node's MB", node, MEMORY_LIMIT)
