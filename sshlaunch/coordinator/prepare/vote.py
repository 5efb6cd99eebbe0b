"""Makes sure that no other coordinator restarts the job on the nodes that we are to leave out.

On a split network, two coordinators may each take the other's nodes for lost. So every listed host
is asked, and agrees only if we keep a node of each restart to which it has agreed before. Any two
majorities have a host in common, so two restarts have a node in common, which admits only one.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Sequence

from sshlaunch.hosts.node import Context
from sshlaunch.hosts.session import HostSession
from sshlaunch.plan.model import Plan
from sshlaunch.spec.ranges import fold_names
from sshlaunch.wire.errors import LaunchError, Refused
from sshlaunch.wire.host import Vote


def is_majority(agreed: Collection[str], voters: Sequence[str]) -> bool:
    """Half of the voters are enough if they have the first."""
    return 2 * len(agreed) + (voters[0] in agreed) > len(voters)


async def require_majority(
    context: Context, earlier: Plan, listed: Sequence[int], leaving: Collection[int]
) -> None:
    """`listed` has each node's index in the host list, and `leaving` the ranks to replace."""
    hosts = context.spec.hosts
    gone = {hosts[one.old].login for one in earlier.history.replaced}
    spares_first = sorted(range(len(hosts)), key=lambda index: index in listed)
    voters = {hosts[n].login: hosts[n] for n in spares_first if hosts[n].login not in gone}
    staying = [index for rank, index in enumerate(listed) if rank not in leaving]
    request = Vote(job=earlier.job_id, attempt=earlier.attempt + 1, staying=staying)
    agreed: set[str] = set()
    refused: list[str] = []

    async def ask(session: HostSession) -> None:
        try:
            if (await session.call(request))["agrees"]:
                agreed.add(session.host.login)
            else:
                refused.append(session.name)
        except LaunchError:
            return

    sessions = [HostSession.of(context.spec, context.dialer, host) for host in voters.values()]
    tasks = [asyncio.create_task(ask(session)) for session in sessions]
    try:
        for answer in asyncio.as_completed(tasks):
            await answer
            if is_majority(agreed, list(voters)):
                return
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await asyncio.gather(*(session.leave() for session in sessions))
    if refused:
        raise Refused(f"another coordinator restarts the job, as {fold_names(refused)} can tell")
    raise Refused(
        f"no spare steps in while only {len(agreed)} of the job's {len(voters)} hosts answer, since"
        " another coordinator may reach the others"
    )
