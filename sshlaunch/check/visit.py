"""Collects all facts about one node. Where `run` would fail, this drops a setting and goes on."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Sequence
from dataclasses import replace

from sshlaunch.check.findings.model import Clock, Details, Seen
from sshlaunch.coordinator.prepare.reserve import look
from sshlaunch.coordinator.prepare.survey import survey, survey_request
from sshlaunch.hosts.node import Node
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.units import format_duration
from sshlaunch.wire.errors import LaunchError, Refused
from sshlaunch.wire.prepare import CodeRequest, Inspect, ReadClock

CLOCK_READINGS = 3


async def visit(
    spec: JobSpec,
    node: Node,
    seen: Seen,
    copy: str | LaunchError | None,
    links: Sequence[str],
    code: CodeRequest | None,
    limit: float,
) -> None:
    """`copy` is the folder that --sync has filled on the node, or the error from --sync."""
    if isinstance(copy, Refused):
        seen.errors["folder"], copy = copy, None
        node.host = replace(node.host, workdir="~")
    try:
        if isinstance(copy, LaunchError):
            raise copy
        await _unless_late(_ask(spec, node, seen, copy, links, code), node, limit)
    except asyncio.TimeoutError:
        setting_up = node.host.setup and seen.facts is None
        suspect = "--setup waits for something" if setting_up else "a file system or the GPU hangs"
        seen.errors["setup" if setting_up else "login"] = Refused(
            f"logged in, but got no answer within {format_duration(limit)}",
            f"see whether {suspect} there, or raise --timeout",
        )
    except LaunchError as error:
        is_of_image = spec.image and isinstance(error, Refused) and seen.facts is None
        seen.errors["image" if is_of_image else "login"] = error


async def _unless_late(asking: Awaitable[None], node: Node, limit: float) -> None:
    """Wait with a time limit. An image pull may take any time, so the limit starts after it."""
    task, deadline = asyncio.ensure_future(asking), time.monotonic() + limit
    try:
        while not task.done() and time.monotonic() < deadline:
            await asyncio.wait([task], timeout=min(1.0, limit / 2))
            if node.status.get("pulling") is not None and node.reachable:
                deadline = time.monotonic() + limit
        if not task.done():
            raise asyncio.TimeoutError
        task.result()
    finally:
        task.cancel()


async def _ask(
    spec: JobSpec,
    node: Node,
    seen: Seen,
    copy: str | None,
    links: Sequence[str],
    code: CodeRequest | None,
) -> None:
    while seen.facts is None:
        try:
            request = survey_request(spec, node.host, copy, links=links, code=code)
            request.counts_devices = spec.gpu == "auto" and "GPUs" not in seen.errors
            seen.facts = await survey(spec, node, request)
        except Refused as error:
            topic, simpler = _do_without(spec, node, error)
            seen.errors.setdefault(topic, error)
            spec, code = simpler, None
    answer = await node.agent.call(Inspect(python=seen.facts.python))
    seen.details = Details.from_json(answer)
    readings = [await _read_clock(node) for _ in range(CLOCK_READINGS)]
    seen.clock = min(readings, key=lambda clock: clock.doubt)
    try:
        seen.details = replace(seen.details, gpus=(await look(node.agent)).gpus)
    except Refused as error:
        if spec.gpu != "none":
            seen.errors["GPUs"] = error


def _do_without(spec: JobSpec, node: Node, error: Refused) -> tuple[str, JobSpec]:
    """Drop the setting that the survey's refusal names, and return the row that it belongs in."""
    host, about = node.host, error.about
    if host.setup and about == "setup":
        node.host = replace(host, setup=None)
        return "setup", spec
    if about in ("missing folder", "closed folder") and host.workdir != "/":
        node.host = replace(host, workdir="/" if host.workdir == "~" else "~")
        return "folder", spec
    if about == "devices":
        return "GPUs", spec
    if about == "python" and host.python:
        node.host = replace(host, python=None)
        return "python", spec
    if spec.master_addr and about == "master_addr":
        return "address", replace(spec, master_addr=None)
    if host.addr and about == "addr":
        node.host = replace(host, addr=None)
        return "address", spec
    raise error


async def _read_clock(node: Node) -> Clock:
    before = time.time()
    theirs = (await node.agent.call(ReadClock()))["time"]
    after = time.time()
    return Clock(theirs - (before + after) / 2, (after - before) / 2)
