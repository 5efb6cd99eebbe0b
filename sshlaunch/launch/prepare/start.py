"""Tells every node to start."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Sequence

from sshlaunch.errors import InputError
from sshlaunch.hosts.node import Node, on_all
from sshlaunch.launch.prepare.steps import Prepared
from sshlaunch.plan.build import input_node, is_python
from sshlaunch.plan.environment import variables_for
from sshlaunch.plan.manifest import Manifest
from sshlaunch.plan.model import Facts
from sshlaunch.plan.network import peers_to_try
from sshlaunch.spec.codec import spec_from_json, spec_to_json
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.units import parse_size
from sshlaunch.ssh.caller import caller
from sshlaunch.wire.frames import NO_RANK
from sshlaunch.wire.messages import PeerLink, Process, Warm

LEAST_SPOOL = 1 << 20


def spool_limit() -> int | None:
    text = caller().env.get("SSHLAUNCH_SPOOL_LIMIT")
    try:
        return max(LEAST_SPOOL, parse_size(text)) if text else None
    except InputError as error:
        raise InputError(f"SSHLAUNCH_SPOOL_LIMIT: {error.message}", error.hint) from None


async def open_hub(spec: JobSpec, prepared: Prepared) -> None:
    """Let the nodes find each other, if the job is detached or has --hang-timeout."""
    nodes = prepared.nodes
    if not (spec.detach or spec.hang_timeout) or len(nodes) == 1:
        return
    link: PeerLink = {
        "address": prepared.plan.nodes[0].address,
        "port": 0,
        "secret": os.urandom(32).hex(),
        "node": 0,
        "nnodes": len(nodes),
        "timeout": spec.orphan_timeout,
    }
    (opened,) = await on_all(
        nodes[:1], lambda node: node.agent.call({"op": "open_hub", "link": link})
    )
    prepared.link = {**link, "port": opened["port"]}


def start(
    spec: JobSpec, prepared: Prepared, manifest: Manifest, listed: list[int], nodes: Sequence[Node]
) -> None:
    """Tell the nodes to start. This never awaits, so nothing can happen between two orders."""
    plan, link = prepared.plan, prepared.link
    handover = _pack_handover(spec, listed) if spec.detach and spec.max_restarts else ""
    packed, reader = manifest.pack(), input_node(spec, plan)
    for node in nodes:
        planned, member = plan.nodes[node.rank], prepared.members[node.rank]
        variables = variables_for(spec, plan, planned, member)
        processes: list[Process] = [
            {
                "rank": rank,
                "env": env,
                "stdin": reader == node.rank and rank in (NO_RANK, spec.stdin),
            }
            for rank, env in (variables.by_rank or {NO_RANK: {}}).items()
        ]
        neighbours = [
            (rank, plan.nodes[rank].address, prepared.members[rank].facts.probe_port)
            for rank in peers_to_try(node.rank, len(plan.nodes), every_pair=False)
            if plan.nodes[rank].address != planned.address
        ]
        node.order(
            {
                "op": "start",
                "attempt": plan.attempt,
                "node": node.rank,
                "argv": planned.argv,
                "defaults": variables.defaults,
                "env": variables.env,
                "unset": variables.unset,
                "processes": processes,
                "per_rank": plan.per_rank,
                "torchrun": is_python(spec.command) and not plan.per_rank,
                "hook": spec.hook,
                "allow": list(spec.allow),
                "has_unsent_input": spec.has_unsent_input,
                "warm": _warm(spec, node.holder, member.facts),
                "grace": spec.grace,
                "timeout": manifest.time_left(),
                "hang_timeout": spec.hang_timeout,
                "has_spares": plan.attempt < spec.max_restarts and bool(plan.history.folders),
                "detached": spec.detach,
                "spool_cap": spool_limit(),
                "link": {**link, "node": node.rank} if link else None,
                "neighbours": neighbours,
                "handover": handover,
                "data": packed,
            }
        )


def _warm(spec: JobSpec, holder: str | None, facts: Facts) -> Warm | None:
    if spec.image:
        return None
    python = facts.python if facts.has_torch else None
    return {"holder": holder, "preload": list(spec.preload), "python": python} if holder else None


def _pack_handover(spec: JobSpec, listed: list[int]) -> str:
    """Pack what a new coordinator needs to restart the job. Agents keep it only in memory."""
    handover = {**spec_to_json(spec, values=True), "listed": listed}
    return zlib.compress(json.dumps(handover).encode()).hex()


def unpack_handover(packed: bytes) -> tuple[JobSpec, list[int]]:
    """Return the spec, and each node's index in its host list.

    The first release sent no indexes, and sorted the host list by rank.
    """
    handover = json.loads(zlib.decompress(packed))
    return spec_from_json(handover), handover.get("listed", list(range(len(handover["hosts"]))))
