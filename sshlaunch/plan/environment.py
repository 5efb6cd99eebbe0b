"""The variables that we set for a node's processes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from sshlaunch.plan.build import Member, input_node, is_python, wiring_of
from sshlaunch.plan.model import PIPES, VISIBLE, NodePlan, Plan
from sshlaunch.plan.network import interface_variables
from sshlaunch.spec.model import JobSpec

# Left over in a node's own environment, these would mislead the job or the hook.
STALE = ("RANK", "LOCAL_RANK", "NNODES", "NPROC_PER_NODE", "RDZV_ID", "_SSHLAUNCH_OWNER")


class NodeVariables(NamedTuple):
    defaults: dict[str, str]  # the user's and the node's own values win over these
    env: dict[str, str]
    unset: list[str]
    by_rank: dict[int, dict[str, str]]  # with --per-rank, one entry per process
    container: Sequence[str] = ()  # the command that starts the container in which they apply


def variables_for(spec: JobSpec, plan: Plan, node: NodePlan, member: Member) -> NodeVariables:
    # These come late: only the survey has shown that the node's scripts mention them.
    defaults = {name: spec.environment.forwarded[name] for name in member.facts.mentioned}
    defaults["PYTHONUNBUFFERED"] = "1"
    if spec.hang_timeout and leaves_recorder_off(member.facts.torch_version):
        defaults["TORCH_NCCL_TRACE_BUFFER_SIZE"] = "2000"
    env = {
        "SSHLAUNCH_JOB_ID": plan.job_id,
        "SSHLAUNCH_NODES": ",".join(one.address for one in plan.nodes),
        "SSHLAUNCH_NODE_ADDR": node.address,
        "SSHLAUNCH_RESTART_COUNT": str(plan.attempt),
        # The hook adds these to torchrun's own counts.
        "_SSHLAUNCH_RESTARTS": f"{plan.attempt} {spec.max_restarts}",
        **({"_SSHLAUNCH_LOOPBACK": "1"} if spec.local else {}),
        **interface_variables(member.facts, node.interface),
        **member.share.env,
    }
    # Under MPS the daemon chooses the GPUs, and most containers cannot see any other GPUs.
    is_confined = PIPES in env or (member.facts.container and member.facts.container["numbers"])
    if VISIBLE in env and not is_confined:
        env["_SSHLAUNCH_GPUS"] = env[VISIBLE]
    by_rank = {}
    wiring = wiring_of(plan, node)
    if node.nproc > 1 and (plan.per_rank or is_python(spec.command)):
        defaults["OMP_NUM_THREADS"] = "1"  # torchrun would set this too, but with a long warning
    if plan.per_rank:
        defaults["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"
        for local in range(node.nproc):
            own = member.share.rank_env[local] if member.share.rank_env else {}
            by_rank[node.first_rank + local] = {**_as_torchrun(spec, plan, node, local), **own}
    elif is_python(spec.command):
        env.update(wiring)
        if input_node(spec, plan) == node.rank:
            env["_SSHLAUNCH_STDIN"] = str(spec.stdin)
    else:
        # Without this, LLaMA-Factory skips torchrun on a node that has one GPU or none.
        defaults["FORCE_TORCHRUN"] = "1"
        env["_SSHLAUNCH_WIRING"] = " ".join(wiring.values())
        for name, value in wiring.items():
            env.update({name: value, name.upper(): value, f"PET_{name.upper()}": value})
    asked_for = {*spec.environment.explicit, *member.host.env}
    unset = [name for name in STALE if name not in env and name not in asked_for]
    container = member.facts.container["command"] if member.facts.container else ()
    return NodeVariables(defaults, env, [*unset, *member.share.unset], by_rank, container)


def leaves_recorder_off(torch_version: str | None) -> bool:
    """True also for an unknown version. Later ones warn that the variable is deprecated."""
    return [int(number) for number in re.findall(r"\d+", torch_version or "")[:3]] <= [2, 9, 0]


def _as_torchrun(spec: JobSpec, plan: Plan, node: NodePlan, local: int) -> dict[str, str]:
    values = {
        "RANK": node.first_rank + local,
        "LOCAL_RANK": local,
        "SSHLAUNCH_LOCAL_RANK": local,
        "WORLD_SIZE": plan.world_size,
        "LOCAL_WORLD_SIZE": node.nproc,
        "GROUP_RANK": node.rank,
        "GROUP_WORLD_SIZE": len(plan.nodes),
        "ROLE_NAME": "default",
        "ROLE_RANK": node.first_rank + local,
        "ROLE_WORLD_SIZE": plan.world_size,
        "MASTER_ADDR": plan.master_addr,
        "MASTER_PORT": plan.master_port,
        "TORCHELASTIC_RUN_ID": plan.job_id,
        "TORCHELASTIC_RESTART_COUNT": plan.attempt,
        "TORCHELASTIC_MAX_RESTARTS": spec.max_restarts,
    }
    return {name: str(value) for name, value in values.items()}
