"""Fetches from the nodes the output of a detached job that the journal had no room for."""

from __future__ import annotations

import asyncio

from sshlaunch.coordinator.agents.discovery import discover
from sshlaunch.coordinator.agents.node import Context, combine, host_of, nodes_of, on_all
from sshlaunch.errors import Unreachable
from sshlaunch.jobs.writer import RecordWriter
from sshlaunch.output.entries import gap
from sshlaunch.plan.model import Plan
from sshlaunch.spec.model import JobSpec
from sshlaunch.tasks import in_thread
from sshlaunch.transport.base import Dialer


async def backfill(spec: JobSpec, dialer: Dialer, writer: RecordWriter) -> None:
    """Attempt by attempt, for as long as there is room. Raises LaunchError if a node fails us."""
    latest = writer.manifest.plan
    if latest is None or not await in_thread(writer.record.has_room):
        return
    earlier = []
    if latest.attempt:
        hosts = [host_of(spec, node) for node in latest.nodes]
        found = await discover(dialer, hosts, spec.origin.pythons, spec.ssh.connect_timeout)
        if found.failures:
            raise combine(found.failures)
        plans = found.jobs[latest.job_id].plans if latest.job_id in found.jobs else {}
        earlier = [plans[attempt] for attempt in sorted(plans) if attempt < latest.attempt]
    context = Context(spec, dialer, lambda entry: writer.emit(entry, is_live=False))
    writer.on_backlog.append(context.hold_output)
    try:
        for plan in (*earlier, latest):
            if not await _fetch(context, writer, plan, is_latest=plan is latest):
                return
        await writer.resume()
    finally:
        writer.on_backlog.remove(context.hold_output)


async def _fetch(context: Context, writer: RecordWriter, plan: Plan, is_latest: bool) -> bool:
    """True if the attempt is over, and the journal has all that the nodes had of it."""
    offsets = await writer.kept(plan)
    if offsets is None:
        return True
    nodes = nodes_of(context, plan, offsets)
    try:
        await on_all(nodes, lambda node: node.connect("attach", {}))
        while True:
            reports = [node.report() for node in nodes]
            if await writer.kept(plan) != [report.collected for report in reports]:
                return False  # the disk is full again
            if all(report.drained or report.gone for report in reports):
                break
            if not all(report.reachable or report.drained or report.gone for report in reports):
                raise Unreachable("the connection closed")
            is_running = any(report.status.get("phase") == "running" for report in reports)
            if is_latest and is_running and await writer.resume():
                return False
            await asyncio.sleep(0.05)
        outcome = writer.stored.outcome
        for node, start, end in zip(nodes, offsets, writer.collected(plan), strict=True):
            result = node.status.get("result") or (outcome.to_json() if outcome else None)
            if node.gone and (end > start or outcome):  # after the end we cannot know how much
                entry = gap(node.rank, "the node no longer has what the launcher could not store")
                entry["span"] = plan.attempt, start, max(end, start + 1)
                context.emit(entry)
            elif result and not node.gone:
                node.order({"op": "release", "result": result, "everyone": False})
        return True
    finally:
        await asyncio.gather(*(node.leave() for node in nodes))
