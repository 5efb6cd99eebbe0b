"""`exec --in JOB` starts no job, but must not find stale copies of that job's outputs either."""

from __future__ import annotations

from dataclasses import replace

from sshlaunch.coordinator.prepare.exchange import Party, exchange_all
from sshlaunch.hosts.node import on_all
from sshlaunch.hosts.session import HostSession, sessions_to
from sshlaunch.jobs.placed import find_placed
from sshlaunch.notice import Say
from sshlaunch.spec.model import JobSpec


async def exchange_in_job(spec: JobSpec, say: Say) -> None:
    """The job's other hosts only give their outputs."""
    placed = replace(find_placed(spec.in_job or ""), ssh=spec.ssh)
    ours = {host.login for host in spec.hosts}
    hosts = sorted(placed.hosts, key=lambda host: host.login not in ours)
    if len(hosts) < 2 or not (placed.continues and placed.continues.hosts):
        return
    async with sessions_to(placed, hosts) as sessions:
        await on_all(sessions, HostSession.connect)
        parties = [
            Party(one.link, one.host, one.host.workdir or "", one.host.login not in ours)
            for one in sessions
        ]
        await exchange_all(placed, placed.in_job or "", parties, say, is_beside=True)
