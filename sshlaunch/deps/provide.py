"""Makes sure that nodes have the job's environment. Most launches find it there."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from sshlaunch.deps.lock import with_lock
from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.session import HostSession, sessions_to
from sshlaunch.notice import Notice, Say
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.ssh.base import Dialer
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.folder import LookAtPlatform, Platform

QUIET_SECONDS = 3.0


async def provide(
    spec: JobSpec, dialer: Dialer, nodes: Sequence[tuple[Host, Connection]], say: Say
) -> tuple[JobSpec, Mapping[int, LaunchError]]:
    """Return the job with its exact versions, and the nodes that have failed, by position."""
    looks = await asyncio.gather(*(_look(spec, *node) for node in nodes))
    failures = {n: one for n, one in enumerate(looks) if isinstance(one, LaunchError)}
    platforms = {n: one for n, one in enumerate(looks) if not isinstance(one, LaunchError)}
    if platforms and not spec.deps_name:
        notice = Notice("info", "choosing the versions of the packages")
        news = asyncio.get_running_loop().call_later(QUIET_SECONDS, say, notice)
        try:
            spec = await with_lock(spec, list(platforms.values()))
        finally:
            news.cancel()
    lacking = [n for n, one in platforms.items() if spec.deps_name not in one["built"]]
    if lacking and not spec.dry_run:
        from sshlaunch.deps.build import Build

        errors = await Build(spec, dialer, say).run([(nodes[n][0], platforms[n]) for n in lacking])
        failures |= {n: error for n, error in zip(lacking, errors, strict=True) if error}
    return spec, failures


async def provide_on_hosts(spec: JobSpec, say: Say) -> JobSpec:
    """For work that is no job. A host that cannot be reached is left for that work to name."""
    from sshlaunch.hosts.node import combine

    async def connect(session: HostSession) -> HostSession | None:
        with contextlib.suppress(LaunchError):
            await session.connect()
            return session
        return None

    async with sessions_to(spec, spec.hosts) as sessions:
        up = list(filter(None, await asyncio.gather(*map(connect, sessions))))
        nodes = [(one.host, one.link) for one in up]
        spec, failures = await provide(spec, sessions[0].dialer, nodes, say)
    if failures:
        raise combine([(up[number].name, error) for number, error in failures.items()])
    return spec


async def _look(spec: JobSpec, host: Host, link: Connection) -> Platform | LaunchError:
    root, python = host.sync_root or spec.sync_root, host.python or spec.python
    try:
        return await link.call(LookAtPlatform(root=root, python=python))
    except LaunchError as error:
        return error
