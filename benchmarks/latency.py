"""A cold launch from far away, as from a laptop. The nodes are still close to each other."""

import subprocess
import sys
from pathlib import Path

from benchmarks.speed import OPENSSH, compare_transports, fan_outs, tuned_pdsh
from benchmarks.timing import compare, race
from tests.harness.cluster import Cluster

ROUND_TRIP, FIRST_PORT = 0.2, 2201


def move_head_away(cluster: Cluster, round_trip: float) -> None:
    """The head then reaches sshd through a delaying relay, since not every kernel has netem."""
    relay = [sys.executable, Path(__file__).with_name("delay.py"), str(round_trip), str(FIRST_PORT)]
    started = cluster.popen("head", [*relay, *cluster.names], stdout=subprocess.PIPE)
    assert started.stdout.readline() == b"ready\n"
    cluster.path("head", ".ssh/config").write_text(
        "".join(
            f"Host {name}\nHostName 127.0.0.1\nPort {port}\nHostKeyAlias {name}\n"
            for port, name in enumerate(cluster.names, FIRST_PORT)
        )
    )


def far_away(rounds: int) -> None:
    """hostname on 2 nodes, over round trips of 200 ms"""
    scripts = {name: fan_outs(2, "hostname")[name] for name in ("sshlaunch", OPENSSH, "pdsh")}
    scripts |= {**tuned_pdsh(scripts["pdsh"]), "one plain ssh": "ssh node1 hostname"}
    with Cluster(2) as cluster:
        move_head_away(cluster, ROUND_TRIP)
        took = race(cluster, scripts, lambda output: "node1\n" in output, rounds)
    compare("ratio to one plain ssh", took["sshlaunch"], took["one plain ssh"], 1.6)
    compare("openssh to one plain ssh", took[OPENSSH], took["one plain ssh"])
    compare_transports(took)
