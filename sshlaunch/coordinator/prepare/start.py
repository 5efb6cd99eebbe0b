"""Tells every node to start."""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Iterable, Sequence

from sshlaunch.coordinator.prepare.steps import Prepared
from sshlaunch.hosts.node import Node, on_all
from sshlaunch.plan.build import input_node, is_python
from sshlaunch.plan.environment import NodeVariables, variables_for
from sshlaunch.plan.manifest import Manifest
from sshlaunch.plan.model import Facts, Plan
from sshlaunch.plan.network import peers_to_try
from sshlaunch.spec.codec import spec_from_json, spec_to_json
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.units import parse_size
from sshlaunch.ssh.caller import caller
from sshlaunch.wire.errors import InputError
from sshlaunch.wire.folder import Order, Run
from sshlaunch.wire.frames import NO_RANK
from sshlaunch.wire.job import OpenHub, PeerLink, Start, Warm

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
        "ends_with_master": spec.end_with_master,
    }
    (opened,) = await on_all(nodes[:1], lambda node: node.agent.call(OpenHub(link=link)))
    prepared.link = {**link, "port": opened["port"]}


def start(
    spec: JobSpec, prepared: Prepared, manifest: Manifest, listed: list[int], nodes: Sequence[Node]
) -> None:
    """Tell the nodes to start. This never awaits, so nothing can happen between two orders."""
    plan, link = prepared.plan, prepared.link
    packed, reader = manifest.pack().hex(), input_node(spec, plan)
    restart_data = _pack_restart_data(spec, listed) if spec.detach and spec.max_restarts else None
    for node in nodes:
        planned, member = plan.nodes[node.rank], prepared.members[node.rank]
        variables = variables_for(spec, plan, planned, member)
        variables.env["SSHLAUNCH_JOB_SECRET"] = prepared.secret
        order = order_to_run(spec, node.rank, planned.argv, variables, reader == node.rank)
        order.attempt, order.nnodes, order.manifest = plan.attempt, len(plan.nodes), packed
        order.per_rank, order.ends_with_master = plan.per_rank, spec.end_with_master
        order.torchrun = is_python(spec.command) and not plan.per_rank
        order.hook, order.warm = spec.hook, _warm(spec, node.warm_server, member.facts)
        order.timeout, order.hang_timeout = manifest.time_left(), spec.hang_timeout
        order.run = _run_on(node, prepared, manifest)
        has_spares = plan.attempt < spec.max_restarts and bool(plan.history.folders)
        may_hold = order.run["order"] is not None and (spec.sync or len(spec.hosts) > 1)
        order.watches_writes = has_spares or may_hold
        order.detached, order.restart_data = spec.detach, restart_data
        order.link = {**link, "node": node.rank} if link else None
        order.neighbours = [
            (rank, plan.nodes[rank].address, prepared.members[rank].facts.probe_port)
            for rank in peers_to_try(node.rank, len(plan.nodes), every_pair=False)
            if plan.nodes[rank].address != planned.address
        ]
        node.order(order)


def order_of(manifest: Manifest, plan: Plan, writers: Iterable[int] = ()) -> Order | None:
    """Return the ranks of this attempt, unless they must not affect later launches."""
    if plan.history.order_time is None:
        return None
    return {
        "time": [plan.history.order_time, plan.attempt],
        "series": manifest.series,
        "logins": [Host(node.host, node.user, node.port).login for node in plan.nodes],
        "writers": sorted({*plan.history.writers, *writers}),
        "has_outputs": plan.history.has_outputs,
    }


def _run_on(node: Node, prepared: Prepared, manifest: Manifest) -> Run:
    folders = prepared.folders or [0]
    return {
        "job": manifest.id,
        "name": manifest.name or manifest.id,
        "series": manifest.series,
        "is_synced": prepared.plan.history.job_folder is not None,
        "order": order_of(manifest, prepared.plan),
        "sharers": [
            one.host.login for one in prepared.nodes if folders[one.rank] == folders[node.rank]
        ],
    }


def order_to_run(
    spec: JobSpec, node: int, argv: list[str], variables: NodeVariables, has_input: bool
) -> Start:
    """Return the order to run a command on one node. `exec` sends it as it is."""
    return Start(
        node=node,
        argv=argv,
        defaults=variables.defaults,
        env=variables.env,
        unset=variables.unset,
        processes=[
            {"rank": rank, "env": env, "stdin": has_input and rank in (NO_RANK, spec.stdin)}
            for rank, env in (variables.by_rank or {NO_RANK: {}}).items()
        ],
        allow=list(spec.allow),
        has_unsent_input=spec.has_unsent_input,
        grace=spec.grace,
        timeout=spec.timeout,
        spool_cap=spool_limit(),
    )


def _warm(spec: JobSpec, warm_server: str | None, facts: Facts) -> Warm | None:
    if spec.image:
        return None
    python = facts.python if facts.has_torch else None
    return (
        {"warm_server": warm_server, "preload": list(spec.preload), "python": python}
        if warm_server
        else None
    )


def _pack_restart_data(spec: JobSpec, listed: list[int]) -> str:
    """Pack what a new coordinator needs to restart the job. Agents keep it only in memory."""
    restart_data = {**spec_to_json(spec, values=True), "listed": listed}
    return zlib.compress(json.dumps(restart_data).encode()).hex()


def unpack_restart_data(packed: str) -> tuple[JobSpec, list[int]]:
    """Return the spec, and each node's index in its host list."""
    restart_data = json.loads(zlib.decompress(bytes.fromhex(packed)))
    return spec_from_json(restart_data), restart_data["listed"]
