"""Stops a job that another version of sshlaunch runs, with no word to any of its processes."""

from __future__ import annotations

import asyncio
import time

from sshlaunch.diagnose.model import Outcome
from sshlaunch.diagnose.verdict import stopped_by_user
from sshlaunch.hosts.node import host_of, on_all
from sshlaunch.hosts.session import sessions_to
from sshlaunch.jobs.stored import StoredJob
from sshlaunch.tasks import in_thread
from sshlaunch.wire.host import Terminate

RECORD_SECONDS = 10.0  # how long its own coordinator gets to notice the end, and to store it


async def stop_by_signal(job: StoredJob, code: int) -> Outcome:
    manifest = (await job.load()).manifest
    spec, plan = job.read_spec(manifest), manifest.plan
    hosts = [host_of(spec, node) for node in plan.nodes] if plan else spec.hosts
    async with sessions_to(spec, hosts) as sessions:
        await on_all(sessions, lambda session: session.call(Terminate(job=job.id, code=code)))
    verdict = stopped_by_user(code)
    await in_thread(lambda: job.record.note_verdict(verdict))
    deadline = time.monotonic() + RECORD_SECONDS
    while await in_thread(job.record.is_attended) and time.monotonic() < deadline:
        await asyncio.sleep(0.05)
    return (await job.load()).outcome or verdict
