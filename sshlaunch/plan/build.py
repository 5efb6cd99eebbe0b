"""Assigns ranks, and expands the command for each node."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from sshlaunch.plan.launchers import refuse_deepspeed
from sshlaunch.plan.model import Facts, NodePlan, Plan, Share
from sshlaunch.plan.network import Route
from sshlaunch.spec.model import Command, Host, JobSpec
from sshlaunch.wire.errors import Refused

# A rank of `sshlaunch.call` runs this. The archive has `function/rank.py` as sshlaunch_rank.
_RUN_FUNCTION = (
    "import os, sys; sys.path.insert(0, os.environ['_SSHLAUNCH_FUNCTION'] + '/function.zip');"
    " __import__('sshlaunch_rank').main(sys.path[0])"
)


class Member(NamedTuple):
    """A node that the job will run on."""

    host: Host
    folder: str
    facts: Facts
    share: Share


class Placement(NamedTuple):
    """Where a restart runs, in rank order. The spec stays as it was launched."""

    hosts: list[Host]
    workdirs: list[str | None]  # None for a spare, which finds its own workdir


def is_python(command: Command) -> bool:
    return command.kind in ("script", "module", "function")


def build_plan(
    spec: JobSpec, job_id: str, attempt: int, members: Sequence[Member], route: Route, port: int
) -> Plan:
    refuse_deepspeed(spec.command, len(members), members[0].share.gpus)
    own_gpus = any(member.share.rank_env for member in members)
    # Node 0's torchrun would wait for the others before it ends.
    per_rank = spec.per_rank or (is_python(spec.command) and (own_gpus or spec.end_with_master))
    plan = Plan(job_id, attempt, route.master_addr, port, per_rank, nodes=[])
    first_rank = 0
    for rank, (host, folder, facts, share) in enumerate(members):
        wiring = _wiring(plan, len(members), rank, share.nproc)
        plan.nodes.append(
            NodePlan(
                rank=rank,
                host=host.host,
                user=host.user,
                port=host.port,
                folder=folder,
                address=route.interfaces[rank].address,
                interface=route.interfaces[rank].name,
                nproc=share.nproc,
                first_rank=first_rank,
                gpus=share.gpus,
                workdir=facts.workdir,
                argv=_expand(spec.command, facts, None if plan.per_rank else wiring),
            )
        )
        first_rank += share.nproc
    if spec.stdin is not None:
        targets = plan.world_size if plan.per_rank or is_python(spec.command) else len(members)
        if spec.stdin >= targets:
            raise Refused(
                f"--stdin {spec.stdin}: the job has no such rank", f"use 0 to {targets - 1}"
            )
    return plan


def wiring_of(plan: Plan, node: NodePlan) -> dict[str, str]:
    """Return nproc_per_node, nnodes, node_rank, master_addr and master_port for a node."""
    return _wiring(plan, len(plan.nodes), node.rank, node.nproc)


def starts_ranks(plan: Plan) -> bool:
    """Whether we start the ranks. If not, the command runs once per node and starts them itself."""
    first = plan.nodes[0]
    torchrun = ["-m", "torch.distributed.run", *_as_flags(wiring_of(plan, first))]
    return plan.per_rank or first.argv[1 : len(torchrun) + 1] == torchrun


def input_node(spec: JobSpec, plan: Plan) -> int | None:
    """Return the node that gets the input. For a once-per-node command, --stdin is a node rank."""
    if spec.stdin is None or not (plan.per_rank or is_python(spec.command)):
        return spec.stdin
    return max(node.rank for node in plan.nodes if node.first_rank <= spec.stdin)


def place_again(spec: JobSpec, listed: Sequence[int], plan: Plan) -> Placement:
    """The same ranks on the same hosts. `listed` has each node's index in the host list."""
    hosts = [
        replace(
            spec.hosts[index],
            host=node.host,
            user=node.user,
            port=node.port,
            slots=node.nproc,
            slots_from_repeats=False,
        )
        for index, node in zip(listed, plan.nodes, strict=True)
    ]
    return Placement(hosts, [node.workdir for node in plan.nodes])


def plan_before_start(spec: JobSpec, job_id: str) -> Plan:
    """Return a dummy plan for a job with no attempt yet, so that it can be stopped on all hosts."""
    nodes = [
        NodePlan(
            rank, one.host, one.user, one.port, f"{job_id}.-1.none", "", "", 1, rank, "", "", []
        )
        for rank, one in enumerate(spec.hosts)
    ]
    return Plan(job_id, -1, "", 0, False, nodes)


def _wiring(plan: Plan, nnodes: int, rank: int, nproc: int) -> dict[str, str]:
    return {
        "nproc_per_node": str(nproc),
        "nnodes": str(nnodes),
        "node_rank": str(rank),
        "master_addr": plan.master_addr,
        "master_port": str(plan.master_port),
    }


def _as_flags(wiring: dict[str, str]) -> list[str]:
    return [word for name, value in wiring.items() for word in (f"--{name}", value)]


def _expand(command: Command, facts: Facts, torchrun_wiring: dict[str, str] | None) -> list[str]:
    first, *arguments = command.argv
    if command.kind == "program":
        return [*facts.launcher, *arguments]
    if command.kind == "bash":
        return [*facts.launcher, first, *arguments]
    if command.kind == "text":
        return [*facts.launcher, "-c", first, "sshlaunch", *arguments]
    python = facts.python or "python3"
    module = ["-m"] if command.kind == "module" else []
    if command.kind == "function":
        first, arguments = "-c", [_RUN_FUNCTION]
    direct = [python, "-u", *command.python_flags, *module, first, *arguments]
    if torchrun_wiring is None:
        return direct
    flags = _as_flags(torchrun_wiring)
    # torchrun has no place for Python's flags, and swallows a `--` right after the script.
    if command.python_flags or arguments[:1] == ["--"] or command.kind == "function":
        flags, words = [*flags, "--no_python"], direct
    else:
        flags, words = [*flags, *module], [first, *arguments]
    # torchrun also expands `$` in the arguments.
    escaped = [words[0], *(word.replace("$", "$$") for word in words[1:])]
    return [python, "-m", "torch.distributed.run", *flags, "--", *escaped]
