"""Finds this user's jobs by asking the nodes."""

from __future__ import annotations

import asyncio
import time
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from sshlaunch.hosts.dialers import plain_dialer
from sshlaunch.hosts.node import host_of
from sshlaunch.hosts.session import HostSession
from sshlaunch.plan.manifest import Manifest, NewerFormat
from sshlaunch.plan.model import Plan
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.ssh.base import Dialer
from sshlaunch.wire.errors import LaunchError, Unreachable
from sshlaunch.wire.host import Listing, ListJobs
from sshlaunch.wire.status import Status

HURRIED_SECONDS = 1.1


@dataclass
class FoundJob:
    """The latest attempt of a job, with its nodes named as they were reached."""

    manifest: Manifest
    statuses: dict[int, Status] = field(default_factory=dict)  # by node rank
    live: bool = False
    plans: dict[int, Plan] = field(default_factory=dict)  # the plan of every attempt


@dataclass
class Discovery:
    jobs: dict[str, FoundJob] = field(default_factory=dict)
    failures: list[tuple[str, LaunchError]] = field(default_factory=list)
    damaged: list[tuple[str, str]] = field(default_factory=list)


async def discover(
    dialer: Dialer,
    hosts: Sequence[Host],
    pythons: Sequence[str],
    patience: float,
    *,
    hurry: bool = False,
) -> Discovery:
    """With `hurry`, the others get only a little more time once a host has answered."""
    found, began = Discovery(), time.monotonic()
    deadline: float | None = None

    async def ask(host: Host) -> None:
        nonlocal deadline
        session = HostSession(dialer, host, [host.python or "", *pythons], patience)
        try:
            for entry in (await session.call(ListJobs()))["jobs"]:
                note_listing(found, host, entry)
            if hurry and not dialer.has_asked_for_secret():
                deadline = began + max(HURRIED_SECONDS, 1.5 * (time.monotonic() - began))
        except LaunchError as error:
            found.failures.append((host.host, error))
        finally:
            session.close()

    tasks = {asyncio.create_task(ask(host)): host for host in hosts}
    unanswered = set(tasks)
    try:
        while unanswered and (deadline is None or time.monotonic() < deadline):
            done, unanswered = await asyncio.wait(unanswered, timeout=0.05)
            for task in done:
                task.result()
    finally:
        for task in unanswered:
            task.cancel()
        await asyncio.gather(*unanswered, return_exceptions=True)
    late = Unreachable("no answer yet; to wait for it, give --connect-timeout")
    found.failures += [(host.host, late) for task, host in tasks.items() if task in unanswered]
    return found


async def discover_job(spec: JobSpec, plan: Plan | None, only: Collection[str] = ()) -> Discovery:
    """Ask a job's own nodes, or `only` those named, with the job's own way to log in."""
    hosts = [host_of(spec, node) for node in plan.nodes] if plan else spec.hosts
    dialer = plain_dialer(spec)
    try:
        chosen = [host for host in hosts if not only or host.host in only]
        return await discover(dialer, chosen, spec.origin.pythons, spec.ssh.connect_timeout)
    finally:
        await dialer.close()


def note_listing(found: Discovery, host: Host, entry: Listing) -> None:
    try:
        manifest = Manifest.unpack(bytes.fromhex(entry["manifest"]))
    except NewerFormat as error:
        found.failures.append((host.host, error))
        return
    except (ValueError, KeyError, TypeError, zlib.error):
        found.damaged.append((host.host, f"{entry['path']} is damaged"))
        return
    known = found.jobs.get(manifest.id)
    if known is None or _attempt(known.manifest) < _attempt(manifest):
        known = found.jobs[manifest.id] = FoundJob(manifest, plans=known.plans if known else {})
    if manifest.plan:
        known.plans.setdefault(manifest.plan.attempt, manifest.plan)
    plan = known.manifest.plan
    for node in plan.nodes if plan else []:
        if plan and node.folder == entry["folder"]:
            # One machine may be several nodes. Then each node keeps the name it was launched with.
            if node.rank not in known.statuses or host.host == _planned_host(manifest, node.rank):
                plan.nodes[node.rank] = replace(
                    node, host=host.host, user=host.user, port=host.port
                )
            known.statuses[node.rank] = entry["status"] or {}
            known.live = known.live or entry["live"]


def _attempt(manifest: Manifest) -> int:
    return manifest.plan.attempt if manifest.plan else -1


def _planned_host(manifest: Manifest, rank: int) -> str | None:
    return manifest.plan.nodes[rank].host if manifest.plan else None
