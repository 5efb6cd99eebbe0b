"""Whether the nodes' workers are in one job of the planned size.

Ranks that train apart also exit 0, so this rests on what torchrun was told and on the process
group that each rank asked for. A job that uses neither gives no evidence, and gets no warning.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from sshlaunch.diagnose.model import NodeState
from sshlaunch.notice import Notice, count, fold_by_text
from sshlaunch.plan.model import Plan
from sshlaunch.plan.network import is_loopback

HINT = (
    "give torchrun --nnodes $nnodes --node_rank $node_rank --nproc_per_node $nproc_per_node"
    " --master_addr $master_addr --master_port $master_port, or none of them; in Python, let"
    " init_process_group read RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
)


def check_world(plan: Plan, nodes: Sequence[NodeState]) -> Notice | None:
    node_ranks = Counter(_node_rank(node) for node in nodes)
    ranks = Counter(rank for node in nodes for rank in _claimed_ranks(node))
    first = _endpoint(nodes[0])
    findings = []
    for node in nodes:
        problems = [*_torchrun_problems(plan, node, node_ranks), *_rank_problems(plan, node, ranks)]
        own = _endpoint(node)
        if first and own and first.rpartition(":")[2] != own.rpartition(":")[2]:
            problems.append(f"torchrun looks for the master at {own}, and node 0's at {first}")
        if problems:
            findings.append((node.plan.host, problems[0]))
    if not findings:
        return None
    planned = f"{count(plan.world_size, 'rank')} on {count(len(plan.nodes), 'node')}"
    lines = [f"the workers are not in one world of {planned}", *fold_by_text(findings)]
    return Notice("warning", "\n  ".join(lines), HINT)


def _endpoint(node: NodeState) -> str:
    torchrun = node.status.get("torchrun")
    return torchrun["endpoint"] if torchrun else ""


def _node_rank(node: NodeState) -> int | None:
    torchrun = node.status.get("torchrun")
    return torchrun["node_rank"] if torchrun and torchrun["backend"] == "static" else None


def _claimed_ranks(node: NodeState) -> set[int]:
    groups = (one.get("world") or one.get("joining") for one in node.status.get("ranks", []))
    return {group["rank"] for group in groups if group}


def _is_misdirected(plan: Plan, node: NodeState, endpoint: str) -> bool:
    """Loopback is wrong on all but the master's machine."""
    host = endpoint.rpartition("//")[2].rsplit(":", 1)[0].strip("[]")
    return is_loopback(host) and node.plan.address != plan.nodes[0].address


def _torchrun_problems(plan: Plan, node: NodeState, taken: Counter[int | None]) -> Iterator[str]:
    torchrun = node.status.get("torchrun")
    if not torchrun:
        return
    fewest, most = torchrun["nnodes"]
    if len(plan.nodes) > 1 and torchrun["endpoint"] == "localhost:0":
        yield "torchrun runs with --standalone"
    if not fewest <= len(plan.nodes) <= most:
        yield f"torchrun runs with --nnodes {most}"
    if _node_rank(node) is not None and taken[_node_rank(node)] > 1:
        yield f"torchrun runs with --node_rank {_node_rank(node)}"
    if _is_misdirected(plan, node, torchrun["endpoint"]):
        yield f"torchrun looks for the master at {torchrun['endpoint']}"
    if torchrun["nproc"] != node.plan.nproc:
        yield f"torchrun starts {count(torchrun['nproc'], 'rank')} instead of {node.plan.nproc}"


def _rank_problems(plan: Plan, node: NodeState, taken: Counter[int]) -> Iterator[str]:
    for record in node.status.get("ranks", []):
        group = record.get("world") or record.get("joining")
        if not group:
            continue
        if group["size"] != plan.world_size:
            yield f"a worker is in a world of {count(group['size'], 'rank')}"
        if taken[group["rank"]] > 1:
            yield f"a worker says that it is rank {group['rank']}"
        if _is_misdirected(plan, node, group.get("url", "")):
            yield f"a worker looks for the master at {group['url']}"
