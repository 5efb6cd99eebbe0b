"""Files from node to node: one upload for all nodes, and the exchange of outputs before a start."""

import os
import random
import shutil
import sys
from pathlib import Path

from benchmarks.timing import compare, race, show, time_once, verdict
from benchmarks.transfer import (
    HERE,
    LARGE,
    MEMORY_LIMIT,
    THERE,
    TUNED_SSH,
    peaks,
    require,
    size_of,
    write_large,
    write_small,
)
from benchmarks.warm import ONE_STEP, WARM, has_stepped
from tests.harness.cluster import Cluster

UPLOAD = 500_000_000
SHARE = f"run -q -H hostfile --rank-order hostfile --workdir /var/tmp --share {THERE} true"


def _race(
    cluster: Cluster, scripts: dict[str, tuple[str, list[Path]]], size: int, rounds: int
) -> dict[str, list[float]]:
    """Each script comes with the copies that it makes. No node remembers an earlier round."""
    times: dict[str, list[float]] = {name: [] for name in scripts}
    for _ in range(rounds):
        for name in random.sample(list(scripts), len(scripts)):
            script, copies = scripts[name]
            os.sync()
            times[name].append(time_once(cluster, script, lambda output: True))
            for copy in copies:
                assert size_of(copy) == size, f"{name} left {size_of(copy)} bytes, not {size}"
                shutil.rmtree(copy)
            for node in cluster.names:
                shutil.rmtree(cluster.path(node, ".local/share/sshlaunch"), ignore_errors=True)
    show(times)
    return times


def upload_once(rounds: int) -> None:
    """push of 500 MB to 8 nodes, with the launcher's uplink held to 200 Mbit/s"""
    require(10 * UPLOAD)
    with Cluster(8) as cluster:
        write_large(cluster.path("head", HERE) / "large", UPLOAD)
        cluster.limit_rate("head", "200mbit")
        copies = [cluster.path(name, THERE) for name in cluster.names]
        rsync = f"rsync -a -e '{TUNED_SSH}' {HERE}/ $n:{THERE}/"
        scripts = {
            "8 nodes": (f"sshlaunch push -q -H hostfile {HERE}/. {THERE}/", copies),
            "1 node": (f"sshlaunch push -q -w node1 {HERE}/. {THERE}/", copies[:1]),
            "rsync, tuned": (f"for n in node{{1..8}}; do {rsync} & done; wait", copies),
        }
        times = _race(cluster, scripts, UPLOAD, rounds)
    compare("8 nodes to 1", times["8 nodes"], times["1 node"], 1.3)
    compare("8 nodes to tuned rsync", times["8 nodes"], times["rsync, tuned"], 0.2)


def exchange(rounds: int) -> None:
    """a whole launch that brings 2 GB of outputs from one node to another"""
    require(3 * LARGE)
    with Cluster(2) as cluster:
        write_large(cluster.path("node1", THERE) / "large", LARGE)
        copies = [cluster.path("node2", THERE)]
        rsync = f"rsync -a -e '{TUNED_SSH}' node1:{THERE}/ {THERE}/"
        scripts = {
            "sshlaunch": (f"sshlaunch {SHARE}", copies),
            "rsync, tuned": (f'{TUNED_SSH} node2 "{rsync}"', copies),
        }
        times = _race(cluster, scripts, LARGE, rounds)
    compare("ratio to tuned rsync", times["sshlaunch"], times["rsync, tuned"], 1.25)


def exchange_memory(rounds: int) -> None:
    """the peak memory of that launch, with 2 GB and with 20 GB"""
    require(22 * LARGE)
    for size in (LARGE, 10 * LARGE):
        with Cluster(2) as cluster:
            write_large(cluster.path("node1", THERE) / "large", size)
            launcher, node = peaks(cluster, SHARE.split())
            assert size_of(cluster.path("node2", THERE)) == size
        verdict(f"{size / 1e9:.0f} GB, launcher's MB", launcher, MEMORY_LIMIT)
        verdict(f"{size / 1e9:.0f} GB, a node's MB", node, MEMORY_LIMIT)


def many_outputs(rounds: int) -> None:
    """a warm relaunch with --sync on 2 nodes, with 1,000 unchanged outputs and with none"""
    with Cluster(2, visible=[sys.base_prefix]) as cluster:
        scripts = {}
        for name in ("many", "none"):
            cluster.path("head", f"/tmp/{name}").mkdir()
            cluster.path("head", f"/tmp/{name}/step.py").write_text(ONE_STEP)
            launch = WARM.replace("hostfile", str(cluster.hostfile))
            scripts[name] = f"cd /tmp/{name}; {launch} --sync step.py"
        time_once(cluster, scripts["many"], has_stepped)
        (folder,) = cluster.path("node1", ".local/share/sshlaunch/sync").glob("many-*")
        write_small(folder / "out", 1000)
        took = race(cluster, scripts, has_stepped, 4 * rounds)
    compare("1,000 outputs to none", took["many"], took["none"], 1.15)
