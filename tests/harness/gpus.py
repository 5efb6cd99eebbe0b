import json
import re

from tests.harness.nvidia import Gpus

SHOW = 'echo "$(hostname) $nproc_per_node ${CUDA_VISIBLE_DEVICES-unset}"'
HOLD = f"{SHOW}; echo holding; exec sleep 600"


def equip(lab, *counts, **options):
    """Give node1, node2, ... that many simulated GPUs."""
    names = lab.cluster.names
    return [Gpus(lab.cluster.bin(names[i]), count, **options) for i, count in enumerate(counts)]


def run(lab, hosts, *words, status=0, **options):
    return lab.call("run", "-w", hosts, *words, status=status, **options)


def hold(lab, hosts, *words, nodes=1, command=HOLD, **options):
    """A job that runs until it is stopped."""
    return lab.start("run", "-w", hosts, *words, "-c", command, **options).until("holding", nodes)


def job_id(running):
    return re.search(r"job (\w+): \d+ rank", running.stderr)[1]


def shown(running):
    """From SHOW: {host: "ranks devices"}."""
    return dict(line.split(" ", 1) for line in running.lines if line.startswith("node"))


def census(lab, hosts):
    return json.loads(lab.call("gpus", "-w", hosts, "--json").stdout)
