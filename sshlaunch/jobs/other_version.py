"""Stops a job that another version of sshlaunch runs, without any request to its processes."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable

from sshlaunch.diagnose.model import Outcome
from sshlaunch.diagnose.verdict import stopped_by_user
from sshlaunch.hosts.node import host_of, on_all
from sshlaunch.hosts.session import sessions_to
from sshlaunch.jobs.stored import StoredJob
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import OtherVersion
from sshlaunch.wire.host import Terminate

RECORD_SECONDS = 10.0  # how long we wait for a coordinator to collect the end of the job


async def stop_by_signal(
    job: StoredJob, code: int, coordinator: int, collect: Callable[[], Awaitable[Outcome]]
) -> Outcome:
    """`coordinator` is the pid of the job's coordinator, or 0 if it has none on this machine."""
    manifest = (await job.load()).manifest
    spec, plan = job.read_spec(manifest), manifest.plan
    # The job's own daemon would take the signals for a fault. Any other coordinator is the queue
    # or a program of the user, and has more to do than this job.
    if coordinator and spec.detach and not spec.queued:
        with contextlib.suppress(ProcessLookupError):
            os.kill(coordinator, signal.SIGKILL)
    hosts = [host_of(spec, node) for node in plan.nodes] if plan else spec.hosts
    async with sessions_to(spec, hosts) as sessions:
        await on_all(sessions, lambda session: session.call(Terminate(job=job.id, code=code)))
    verdict = stopped_by_user(code)
    await in_thread(lambda: job.record.note_verdict(verdict))
    deadline = time.monotonic() + RECORD_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        with contextlib.suppress(OtherVersion, asyncio.TimeoutError):  # an agent has yet to exit
            return await asyncio.wait_for(collect(), left)
        await asyncio.sleep(0.2)
    return verdict
