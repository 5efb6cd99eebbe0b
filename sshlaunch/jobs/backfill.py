"""Fetches from the nodes what a detached job's journal lacks.

The journal may lack output that did not fit on the disk, and attempts that ran while this machine
was not connected.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Iterator
from dataclasses import replace

from sshlaunch.hosts.discovery import discover
from sshlaunch.hosts.node import Context, Node, combine, host_of, nodes_of, on_all
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.output.entries import gap
from sshlaunch.plan.model import Plan
from sshlaunch.spec.model import JobSpec
from sshlaunch.ssh.base import Dialer
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import LaunchError, Unreachable
from sshlaunch.wire.job import Conclude, Release


async def backfill(spec: JobSpec, dialer: Dialer, writer: RecordWriter) -> None:
    """Fetch attempt by attempt while the disk has room. Raises LaunchError if a node fails."""
    latest = writer.manifest.plan
    if latest is None or not await in_thread(writer.record.has_room):
        return
    plans, failures = await _earlier_plans(spec, dialer, latest)
    if failures:
        raise combine(failures)
    with _context_for(spec, dialer, writer) as context:
        for plan in (*plans.values(), latest):
            if not await _fetch(context, writer, plan, latest):
                return
        await writer.resume()


async def _fetch(context: Context, writer: RecordWriter, plan: Plan, latest: Plan) -> bool:
    """True if the attempt is over, and the journal has all that the nodes had of it."""
    offsets = await writer.kept(plan)
    if offsets is None:
        return True
    nodes = nodes_of(context, plan, offsets)

    async def attach(node: Node) -> None:
        try:
            await node.connect("attach", {})
        except LaunchError as error:
            if node.host == host_of(context.spec, latest.nodes[node.rank]):
                raise
            node.gone, node.problem = True, error  # a spare has its place, and it may stay down

    try:
        await on_all(nodes, attach)
        while True:
            reports = [node.report() for node in nodes]
            if await writer.kept(plan) != [report.collected for report in reports]:
                return False  # the disk is full again
            if all(report.drained or report.gone for report in reports):
                break
            if not all(report.reachable or report.drained or report.gone for report in reports):
                raise Unreachable("the connection closed")
            is_running = any(report.status.get("phase") == "running" for report in reports)
            if plan is latest and is_running and await writer.resume():
                return False
            await asyncio.sleep(0.05)
        outcome, is_whole = writer.stored.outcome, await writer.has_whole(plan)
        for node, start, end in zip(nodes, offsets, writer.collected(plan), strict=True):
            result = node.status.get("result") or (outcome.to_json() if outcome else None)
            # After the job's end, the size is unknown.
            if node.gone and not is_whole and (end > start or outcome):
                lost = "the node no longer has what the launcher could not store"
                entry = gap(node.rank, node.problem.message if node.problem else lost)
                entry["span"] = plan.attempt, start, max(end, start + 1)
                context.emit(entry)
            elif result and not node.gone:
                node.order(Conclude(result=result, everyone=False))
                node.order(Release(is_last=result["state"] != "restarting"))
        return True
    finally:
        await asyncio.gather(*(node.leave() for node in nodes))


async def fetch_missed(spec: JobSpec, dialer: Dialer, writer: RecordWriter, missed: range) -> None:
    """Fetch the missed attempts. Live output waits for this, so any failure only leaves a gap."""
    latest = writer.manifest.plan
    assert latest is not None
    try:
        plans, unreached = await _earlier_plans(spec, dialer, latest)
        failures = dict(unreached)
        with _context_for(spec, dialer, writer) as context:
            for attempt in missed:
                if plan := plans.get(attempt):
                    context.emit(writer.attempt_entry(plan))
                    nodes = nodes_of(context, plan, [0] * len(plan.nodes))
                    await asyncio.gather(*(_drain(context, node, failures) for node in nodes))
                else:
                    context.emit(gap(None, f"no node that answers has attempt {attempt}"))
    finally:
        writer.end_missed()


@contextlib.contextmanager
def _context_for(spec: JobSpec, dialer: Dialer, writer: RecordWriter) -> Iterator[Context]:
    context = Context(spec, dialer, lambda entry: writer.emit(entry, is_live=False))
    writer.on_backlog.append(context.hold_output)
    try:
        yield context
    finally:
        writer.on_backlog.remove(context.hold_output)


async def _earlier_plans(
    spec: JobSpec, dialer: Dialer, latest: Plan
) -> tuple[dict[int, Plan], list[tuple[str, LaunchError]]]:
    """Return the plans that the nodes have, in the order of attempts, and the hosts that failed."""
    if not latest.attempt:
        return {}, []
    hosts = [host_of(spec, node) for node in latest.nodes]
    found = await discover(dialer, hosts, spec.origin.pythons, spec.ssh.connect_timeout)
    plans = found.jobs[latest.job_id].plans if latest.job_id in found.jobs else {}
    earlier = sorted(attempt for attempt in plans if attempt < latest.attempt)
    return {attempt: _as_reached(plans[attempt], latest) for attempt in earlier}, found.failures


def _as_reached(plan: Plan, latest: Plan) -> Plan:
    """This machine may know the hosts by other names than the launcher did."""
    nodes = [
        replace(node, host=now.host, user=now.user, port=now.port)
        for node, now in zip(plan.nodes, latest.nodes_in(plan.attempt), strict=True)
    ]
    return replace(plan, nodes=nodes)


async def _drain(context: Context, node: Node, failures: dict[str, LaunchError]) -> None:
    """Fetch all output of a node. Skip a host that is already in `failures`."""
    try:
        if node.name in failures:
            raise failures[node.name]
        await node.connect("attach", {})
        while node.reachable and not node.drained:
            await asyncio.sleep(0.02)
        if node.gone:
            context.emit(gap(node.rank, "the node no longer has this attempt"))
        elif not node.drained:
            raise Unreachable("the connection closed")
    except LaunchError as error:
        failures[node.name] = error
        context.emit(gap(node.rank, error.message))
    finally:
        await node.leave()
