"""Races against the peers."""

import sys
from statistics import median

from benchmarks.peers import VENV
from benchmarks.timing import compare, compare_to_fastest, race
from tests.harness.cluster import Cluster

MPIRUN = "mpirun --allow-run-as-root --hostfile hostfile --tag-output"
# The round that warms up opens the connections that ControlMaster keeps.
KEEP_OPEN = "-oControlMaster=auto -oControlPersist=1h -oControlPath=/tmp/master-%C"
TUNED_MPIRUN = f"{MPIRUN} --mca plm_rsh_args '{KEEP_OPEN}' --mca plm_rsh_no_tree_spawn 1"
LINE, LINES = "x" * 80, 500_000
PER_RANK = "sshlaunch --per-rank"
OPENSSH = "sshlaunch --transport openssh"
CLOSE_RACE = 8  # times the rounds, where a target is nearer than single rounds are to each other

ALL_REDUCE = """
import os, torch, torch.distributed as dist

def main():
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        os.environ.update(RANK=os.environ["OMPI_COMM_WORLD_RANK"], WORLD_SIZE="2")
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    return f"total {int(total)}"

if __name__ == "__main__":
    print(main())
    dist.destroy_process_group()
"""
TORCHRUNX = """
import torchrunx, all_reduce
launcher = torchrunx.Launcher(
    hostnames=["node1", "node2"],
    workers_per_host=1,
    backend="gloo",
    extra_env_vars={"GLOO_SOCKET_IFNAME": "eth0"},
)
print(launcher.run(all_reduce.main).rank(0))
"""


def fan_outs(nodes: int, command: str) -> dict[str, str]:
    hosts = f"-w 'node[1-{nodes}]' -f {nodes}"
    return {
        "sshlaunch": f"sshlaunch run -H hostfile {command}",
        OPENSSH: f"sshlaunch run -H hostfile --transport openssh {command}",
        "mpirun": f"{MPIRUN} {command}",
        "pdsh": f"pdsh -R ssh {hosts} {command}",
        "clush": f"clush {hosts} {command}",
    }


def tuned_pdsh(pdsh: str) -> dict[str, str]:
    options = {"curve25519": "-oKexAlgorithms=curve25519-sha256", "ControlMaster": KEEP_OPEN}
    return {
        f"pdsh, {name}": f"PDSH_SSH_ARGS_APPEND='{one}' {pdsh}" for name, one in options.items()
    }


def names_all(cluster: Cluster):
    return lambda output: all(f"{name}\n" in output for name in cluster.names)


def compare_transports(took: dict[str, list[float]]) -> None:
    for name in ("sshlaunch", OPENSSH):
        compare_to_fastest(name, took, took.keys() - {"sshlaunch", OPENSSH})


def start_64(rounds: int) -> None:
    """hostname on 64 nodes"""
    scripts = fan_outs(64, "hostname")
    scripts |= tuned_pdsh(scripts["pdsh"])
    with Cluster(64) as cluster:
        took = race(cluster, scripts, names_all(cluster), rounds)
    fastest = min((took[name] for name in ("pdsh", "clush")), key=median)
    compare("ratio to the faster of pdsh and clush", took["sshlaunch"], fastest, 0.75)
    compare("ratio to pdsh, curve25519", took["sshlaunch"], took["pdsh, curve25519"])
    compare("openssh to the faster of pdsh and clush", took[OPENSSH], fastest)
    compare_transports(took)


def start_2(rounds: int) -> None:
    """hostname on 2 nodes"""
    scripts = fan_outs(2, "hostname")
    scripts |= tuned_pdsh(scripts["pdsh"])
    with Cluster(2) as cluster:
        took = race(cluster, scripts, names_all(cluster), CLOSE_RACE * rounds)
    compare("ratio to mpirun", took["sshlaunch"], took["mpirun"], 1.5)
    compare("openssh to mpirun", took[OPENSSH], took["mpirun"])
    compare_transports(took)


def output(rounds: int) -> None:
    """4 nodes print 500,000 lines of 81 bytes each, prefixed, into a pipe"""
    scripts = fan_outs(4, "cat $PWD/lines")
    scripts["mpirun, ControlMaster"] = f"{TUNED_MPIRUN} cat $PWD/lines"
    scripts["ssh, no prefixes"] = "(for n in 1 2 3 4; do ssh node$n cat $PWD/lines & done; wait)"
    scripts = {name: f"{script} | wc -l" for name, script in scripts.items()}
    with Cluster(4) as cluster:
        (cluster.shared / "lines").write_text(f"{LINE}\n" * LINES)
        took = race(cluster, scripts, lambda output: output.startswith(f"{4 * LINES}\n"), rounds)
    compare("ratio to mpirun", took["sshlaunch"], took["mpirun"], 0.9)
    compare("ratio to pdsh", took["sshlaunch"], took["pdsh"])
    compare("openssh to mpirun", took[OPENSSH], took["mpirun"])
    del took["ssh, no prefixes"]
    compare_transports(took)


def all_reduce(rounds: int) -> None:
    """2 nodes, one all-reduce"""
    # Every contender's workers run in the same Python.
    python, gloo = VENV / "bin/python", "GLOO_SOCKET_IFNAME=eth0"
    ours = f"sshlaunch run -H hostfile --python {python}"
    master = "--master_addr 10.77.0.11 --master_port 29500"
    by_hand = f"cd $PWD; {gloo} {VENV}/bin/torchrun --nnodes 2 --node_rank %n {master}"
    wiring = f"-x {gloo} -x MASTER_ADDR=10.77.0.11 -x MASTER_PORT=29500"
    as_mpi_job = f"--bind-to none {wiring} {python} all_reduce.py"
    close = {
        "sshlaunch": f"{ours} all_reduce.py",
        "pdsh + torchrun": f'pdsh -R ssh -w node1,node2 "{by_hand} all_reduce.py"',
        PER_RANK: f"{ours} --per-rank all_reduce.py",
        "mpirun": f"{MPIRUN} {as_mpi_job}",
        "mpirun, ControlMaster": f"{TUNED_MPIRUN} {as_mpi_job}",
    }
    distant = {
        "sshlaunch": close["sshlaunch"],
        PER_RANK: close[PER_RANK],
        "DeepSpeed": f"{VENV}/bin/deepspeed --hostfile hostfile {master} all_reduce.py",
        "torchrunx": f"{python} with_torchrunx.py",
    }
    with Cluster(2, visible=[sys.base_prefix]) as cluster:
        (cluster.shared / "all_reduce.py").write_text(ALL_REDUCE)
        (cluster.shared / "with_torchrunx.py").write_text(TORCHRUNX)
        (cluster.shared / ".deepspeed_env").write_text(f"{gloo}\n")
        took = race(cluster, close, lambda output: "total 2" in output, CLOSE_RACE * rounds)
        compare("ratio to torchrun by hand", took["sshlaunch"], took["pdsh + torchrun"], 1.1)
        compare("--per-rank to mpirun", took[PER_RANK], took["mpirun"], 1.05)
        for name in ("sshlaunch", PER_RANK):
            compare_to_fastest(name, took, took.keys() - {"sshlaunch", PER_RANK})
        took = race(cluster, distant, lambda output: "total 2" in output, rounds)
        compare("ratio to DeepSpeed", took["sshlaunch"], took["DeepSpeed"])
        compare("--per-rank to DeepSpeed", took[PER_RANK], took["DeepSpeed"], 0.5)
