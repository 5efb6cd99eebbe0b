"""--deps with real torch, from an index on the launcher that the nodes can reach."""

import random
import sys

from benchmarks.timing import compare, race, show, time_once
from tests.harness.cluster import Cluster
from tests.harness.index import Index

PYTHON = f"{sys.base_prefix}/bin/python3"  # Debian's own has no venv module
PROGRAM = "python -c 'import numpy; print(\"ran\")'"


def deps(rounds: int) -> None:
    """torch and numpy on 4 nodes: a first launch beside exec with pip, and a later one"""
    with Cluster(4, visible=[sys.base_prefix]) as cluster:
        index = Index(cluster)
        index.add_torch()
        cluster.path("head", "/tmp/proj").mkdir()
        cluster.path("head", "/tmp/proj/requirements.txt").write_text("torch\nnumpy\n")
        start = f"cd /tmp/proj; export SSHLAUNCH_HOSTFILE={cluster.hostfile}; "
        ours = (
            f"UV_DEFAULT_INDEX={index.url} sshlaunch run --sync --deps requirements.txt {PROGRAM}"
        )
        install = f"--isolated install -q -i {index.url} --trusted-host {cluster.address('head')}"
        venv = (
            f"{PYTHON} -m venv ~/env && ~/env/bin/python -m pip {install} torch numpy && echo ran"
        )
        firsts = {"--deps": ours, "exec with pip": f"sshlaunch exec -c '{venv}'"}
        leftovers = {"--deps": "~/.local ~/.cache/uv", "exec with pip": "~/env ~/.cache/pip"}

        def has_run(output: str) -> bool:
            return output.count("] ran") == 4

        took: dict[str, list[float]] = {name: [] for name in firsts}
        for _ in range(rounds):
            for name in random.sample(list(firsts), 2):
                for host in ("head", *cluster.names):
                    cluster.run(host, ["bash", "-c", f"rm -rf {leftovers[name]}; sync"], check=True)
                took[name].append(time_once(cluster, start + firsts[name], has_run))
        show(took)
        compare("first launch to exec with pip", took["--deps"], took["exec with pip"], 0.4)
        named = f"sshlaunch run --sync --python '~/env/bin/python' {PROGRAM}"
        later = {"--deps, later": start + ours, "--python": start + named}
        took = race(cluster, later, has_run, 8 * rounds)
    compare("a later launch to one with --python", took["--deps, later"], took["--python"], 1.1)
