"""A plan in words."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from itertools import groupby

from sshlaunch.notice import Notice, count
from sshlaunch.plan.build import starts_ranks, wiring_of
from sshlaunch.plan.environment import NodeVariables
from sshlaunch.plan.model import NodePlan, Plan
from sshlaunch.spec.ranges import fold_names, fold_numbers

UNFOLDED_NODES = 8
FOLDED_ROWS = 12


def overview(plan: Plan) -> list[Notice]:
    size = f"{count(plan.world_size, 'rank')} on {count(len(plan.nodes), 'node')}"
    if not starts_ranks(plan):
        slots, nodes = count(plan.world_size, "rank slot"), count(len(plan.nodes), "node")
        size = f"{slots} on {nodes}, where the command runs once per node"
    master = f"master {plan.master_addr} port {plan.master_port}"
    table = rank_table(plan, "ranks" if starts_ranks(plan) else "slots")
    return [
        Notice("info", f"job {plan.job_id}: {size}, {master}"),
        Notice("verbose", f"nodes:\n{table}"),
    ]


def rank_table(plan: Plan, counted: str = "ranks") -> str:
    """Make one row per node. In a large job, consecutive nodes that are alike share a row."""
    runs = [[node] for node in plan.nodes]
    if len(runs) > UNFOLDED_NODES:
        alike = groupby(plan.nodes[1:], lambda node: (node.nproc, node.interface, node.gpus))
        runs = [runs[0], *(list(run) for _, run in alike)]
    rows = [["node", "host", "address", "interface", counted, "GPUs"]]
    rows += [_row(run) for run in runs[:FOLDED_ROWS]]
    if not any(node.gpus for node in plan.nodes):
        rows = [row[:-1] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    if runs[FOLDED_ROWS:]:
        lines.append(f"  and {count(sum(map(len, runs[FOLDED_ROWS:])), 'more node')}")
    return "\n".join(lines)


def log_header(plan: Plan, node: NodePlan) -> str:
    wiring = " ".join(f"{name}={value}" for name, value in wiring_of(plan, node).items())
    about = f"job {plan.job_id}, attempt {plan.attempt}, on {node.host} in {node.workdir}"
    return f"# {wiring}\n# {shlex.join(node.argv)}\n# {about}\n"


def dry_run(plan: Plan, variables: Sequence[NodeVariables], *, synced: bool) -> str:
    """What --dry-run prints. It makes no copy, so the folder of a `synced` job is not known."""
    lines = []
    for node, ours in zip(plan.nodes, variables, strict=True):
        lines.append(f"# node {node.rank}: {node.host}")
        if ours.container:
            lines += [shlex.join(ours.container), "# and then, in that container:"]
        lines.append(
            "# in the copy that --sync makes" if synced else f"cd {shlex.quote(node.workdir)}"
        )
        lines.append(f"export {_assignments(ours.env)}")
        for own in ours.by_rank.values() or [{}]:
            lines.append(f"{_assignments(own)} {shlex.join(node.argv)}".lstrip())
    return "\n".join(lines)


def _assignments(env: dict[str, str]) -> str:
    shown = (item for item in env.items() if not item[0].startswith("_"))
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in shown)


def _row(run: list[NodePlan]) -> list[str]:
    first = run[0]
    return [
        fold_numbers(node.rank for node in run),
        _short(sorted(node.host for node in run)),
        _short([node.address for node in sorted(run, key=lambda node: node.host)]),
        first.interface,
        str(first.nproc) if len(run) == 1 else f"{first.nproc} each",
        first.gpus,
    ]


def _short(names: list[str]) -> str:
    folded = fold_names(names)
    return folded if len(folded) <= 24 or len(names) == 1 else f"{names[0]},..."
