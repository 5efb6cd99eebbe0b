"""Launches with --warm, against the peers, and what a warm node costs while it waits."""

import json
import sys
import time

from benchmarks.footprint import IDLE_SECONDS, cpu_seconds, megabytes
from benchmarks.peers import VENV
from benchmarks.speed import CLOSE_RACE, MPIRUN, TUNED_MPIRUN, names_all, tuned_pdsh
from benchmarks.timing import compare, compare_to_fastest, race, show, verdict
from tests.harness.cluster import Cluster
from tests.harness.cluster.processes import wait_until

# The optimizer comes before the process group, because what it imports would keep an existing group
# alive. gloo's threads would then still run as Python exits, which sometimes aborts the process.
ONE_STEP = """
import os, torch, torch.distributed as dist

if "OMPI_COMM_WORLD_RANK" in os.environ:
    os.environ.update(RANK=os.environ["OMPI_COMM_WORLD_RANK"], WORLD_SIZE="2")
layer = torch.nn.Linear(8, 8)
optimizer = torch.optim.AdamW(layer.parameters())
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(layer)
model(torch.ones(4, 8)).sum().backward()
optimizer.step()
print("stepped")
del model
dist.destroy_process_group()
"""
PYTHON = VENV / "bin/python"  # every contender's workers run in the same Python
COLD = f"sshlaunch run -H hostfile --python {PYTHON}"
WARM = f"{COLD} --warm"
# One program calls both, as a notebook would. The first call of each is not counted.
CALLER = """
import json, random, sys, time, sshlaunch, torchrunx

def step():
    import torch, torch.distributed as dist
    layer = torch.nn.Linear(8, 8)
    optimizer = torch.optim.AdamW(layer.parameters())
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.nn.parallel.DistributedDataParallel(layer)(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    return layer.weight.detach()

def with_torchrunx():
    variables = {"GLOO_SOCKET_IFNAME": "eth0"}
    launcher = torchrunx.Launcher(["node1", "node2"], 1, backend="gloo", extra_env_vars=variables)
    results = launcher.run(step)
    return [results.rank(0), results.rank(1)]

callers = {
    "warm call": lambda: sshlaunch.call(step, hostfile="hostfile", warm=True),
    "cold call": lambda: sshlaunch.call(step, hostfile="hostfile"),
    "torchrunx": with_torchrunx,
}
times = {name: [] for name in callers}
for _ in range(1 + int(sys.argv[1])):
    for name in random.sample(list(callers), len(callers)):
        began = time.perf_counter()
        first, second = callers[name]()
        times[name].append(time.perf_counter() - began)
        assert first.equal(second)
print(json.dumps({name: took[1:] for name, took in times.items()}))
"""
PDSH = "pdsh -R ssh -w node1,node2 hostname"


def has_stepped(output: str) -> bool:
    return output.count("stepped") == 2 and "runs cold" not in output


def with_scripts() -> Cluster:
    cluster = Cluster(2, visible=[sys.base_prefix])
    (cluster.shared / "step.py").write_text(ONE_STEP)
    (cluster.shared / "job.sh").write_text("torchrun step.py\n")
    return cluster


def warm_up(cluster: Cluster) -> None:
    cluster.run("head", [*WARM.split(), "step.py"], check=True)


def relaunch(rounds: int) -> None:
    """2 nodes, one step of DistributedDataParallel and AdamW"""
    wiring = "-x GLOO_SOCKET_IFNAME=eth0 -x MASTER_ADDR=10.77.0.11 -x MASTER_PORT=29500"
    scripts = {
        "mpirun": f"{MPIRUN} --bind-to none {wiring} {PYTHON} step.py",
        "mpirun, ControlMaster": f"{TUNED_MPIRUN} --bind-to none {wiring} {PYTHON} step.py",
        "warm": f"{WARM} step.py",
        "warm, job.sh": f"{WARM} job.sh",
        "warm, --per-rank": f"{WARM} --per-rank step.py",
    }
    with with_scripts() as cluster:
        took = race(cluster, scripts, has_stepped, 4 * rounds)
    compare("warm to mpirun", took["warm"], took["mpirun"], 0.15)
    compare("job.sh to mpirun", took["warm, job.sh"], took["mpirun"], 0.15)
    compare_to_fastest("warm", took, ["mpirun", "mpirun, ControlMaster"])


def call(rounds: int) -> None:
    """a function that makes that step, called again on 2 nodes"""
    with with_scripts() as cluster:
        (cluster.shared / "caller.py").write_text(CALLER)
        done = cluster.run("head", [PYTHON, "caller.py", str(2 * rounds)], timeout=1800, check=True)
    took = json.loads(done.stdout.splitlines()[-1])
    show(took)
    compare("warm to torchrunx", took["warm call"], took["torchrunx"], 0.1)
    compare("cold to torchrunx", took["cold call"], took["torchrunx"])


def first_launch(rounds: int) -> None:
    """the same script, with nothing warm yet"""
    scripts = {"cold": f"{COLD} step.py", "first warm": f"{WARM} step.py; sshlaunch warm --stop"}
    with with_scripts() as cluster:
        took = race(cluster, scripts, has_stepped, rounds)
    compare("first warm, and its --stop, to cold", took["first warm"], took["cold"], 1)


def warm_start(rounds: int) -> None:
    """hostname on 2 warm nodes"""
    scripts = {"warm": f"{WARM} hostname", "pdsh": PDSH, **tuned_pdsh(PDSH)}
    with with_scripts() as cluster:
        warm_up(cluster)
        took = race(cluster, scripts, names_all(cluster), CLOSE_RACE * rounds)
    compare("warm to pdsh", took["warm"], took["pdsh"], 0.6)
    compare_to_fastest("warm", took, took.keys() - {"warm"})


def warm_idle(rounds: int) -> None:
    """an idle warm node: all its processes, with the kept connection's sshd"""
    with with_scripts() as cluster:
        warm_up(cluster)
        wait_until(lambda: not cluster.pids_named("node1", "sshlaunch-guard"), "the job's end")
        pids = [process.pid for process in cluster.processes("node1")]
        before = cpu_seconds(pids)
        time.sleep(IDLE_SECONDS)
        verdict("% of a core", (cpu_seconds(pids) - before) / IDLE_SECONDS * 100, 0.1)
        verdict("MB (RSS)", sum(megabytes(pid, "status", "VmRSS") for pid in pids), 400)
