"""The table rows about the all-reduce. The ranks only report, and this module judges."""

from __future__ import annotations

from typing import Any, NamedTuple

from sshlaunch.check.findings.model import Cell, Cluster, Problem, Seen, Topic, warning
from sshlaunch.check.findings.nccl import read_carrier
from sshlaunch.check.findings.wiring import has_rdma
from sshlaunch.notice import count
from sshlaunch.spec.units import format_duration

# The stages in order. Each has the text for a timeout in that stage, and a fix.
STAGES = {
    "starting": (
        "torchrun had started no rank",
        "time `python -c 'import torch'` there; if it is only slow, raise --timeout",
    ),
    "importing": (
        "a rank was still loading torch or CUDA",
        "time `python -c 'import torch'` and nvidia-smi there, or raise --timeout",
    ),
    "joining": (
        "the ranks were still joining the process group",
        "name the right network with --network, and open the firewall between the nodes",
    ),
    "reducing": (
        "the ranks had met, but the all-reduce hung",
        "compare the MTU along the path; with NCCL, try -x NCCL_IB_DISABLE=1, then"
        " -x NCCL_P2P_DISABLE=1, to learn which path hangs",
    ),
    "done": ("a rank had its result, but did not exit", "look at dmesg and nvidia-smi there"),
}


class Measurement(NamedTuple):
    backend: str
    size: int  # bytes
    bandwidth: float | None  # bytes a second; a single rank has none


def measure(cluster: Cluster) -> Measurement | None:
    """Return None unless every planned rank got the right sum, in a world of the planned size."""
    parts = [node for node in cluster.nodes if node.part]
    trial, world = cluster.trial, cluster.trial.world_size
    if not parts or trial.failure or trial.timed_out or any(_wrong(n, world) for n in parts):
        return None
    words = [word for node in parts for word in _words(node)]
    seconds = max(word["seconds"] for word in words)
    # Bus bandwidth, as in nccl-tests: what each link carries, whatever the number of ranks.
    carried = words[0]["bytes"] * 2 * (world - 1) / world
    return Measurement(
        words[0]["backend"], words[0]["bytes"], carried / seconds if carried else None
    )


def _words(node: Seen) -> list[dict[str, Any]]:
    return [node.part.words.get(rank, {}) for rank in node.part.ranks] if node.part else []


def _stage(node: Seen) -> int:
    return min(list(STAGES).index(word.get("stage", "starting")) for word in _words(node))


def _wrong(node: Seen, world: int) -> Problem | None:
    expected = world * (world + 1) // 2
    for word in _words(node):
        if word.get("stage") != "done":
            fix = "see whether --python or --setup leads to a wrapper that drops output"
            return Problem("error", "a rank ended without a result", fix)
        if word["world"] != world:
            text = f"its ranks were in a world of {word['world']}, not of {world}"
            return Problem("error", text, "see whether something there sets WORLD_SIZE or PET_*")
        if word["sums"] != [expected, expected]:
            got = next(one for one in word["sums"] if one != expected)
            fix = "data is being corrupted: have the GPUs, memory and network tested"
            return Problem("error", f"the all-reduce gave {got}, not {expected}", fix)
    return None


def _all_reduce(node: Seen, cluster: Cluster) -> Cell | None:
    trial = cluster.trial
    if trial.skipped:
        return Cell(f"not run: {trial.skipped}")
    if node.part and trial.timed_out:
        # Nodes that reached a later stage were only waiting for the others.
        if _stage(node) > min(_stage(one) for one in cluster.nodes if one.part):
            return Cell("waited for other nodes")
        text, fix = list(STAGES.values())[_stage(node)]
        problem = Problem("error", f"after {format_duration(trial.timed_out)}, {text}", fix)
        return Cell("hung", [problem])
    if trial.failure and (node.part or not trial.world_size):
        fix = "fix the cause above, or leave that host out with -e"
        return Cell("failed", [Problem.of(trial.failure, fix, of_all=True)])
    if not node.part:
        return Cell("left out")
    if wrong := _wrong(node, trial.world_size):
        return Cell("wrong", [wrong])
    measured = measure(cluster)
    if measured is None:
        return Cell("right here")
    text = f"right sum over {count(trial.world_size, 'rank')}, {measured.backend}"
    return Cell(f"{text}, {measured.bandwidth * 8e-9:,.2f} Gb/s" if measured.bandwidth else text)


def _carrier(node: Seen, cluster: Cluster) -> Cell | None:
    if not node.part or not any(word.get("backend") == "nccl" for word in _words(node)):
        return None
    if sum(one.part is not None for one in cluster.nodes) == 1:
        return Cell("not needed on one node")
    carrier = read_carrier(node.part.nccl_lines)
    if carrier is None:
        return Cell("NCCL did not say")
    if carrier.kind == "rdma":
        return Cell(f"RDMA ({carrier.name}), {'with' if carrier.gpu_direct else 'no'} GPUDirect")
    if carrier.kind == "other":
        return Cell(f"the plugin {carrier.name}")
    if not has_rdma(node):
        return Cell("sockets")
    text = "NCCL used sockets although an RDMA port is active"
    fix = "install libibverbs and its providers; look at NCCL_IB_DISABLE, NCCL_IB_HCA and NCCL_NET"
    return Cell("sockets", warning(text, fix))


ALL_REDUCE = Topic("all-reduce", _all_reduce)
CARRIER = Topic("NCCL network", _carrier)
