"""Finds the hosts that the job does not run on, but that have outputs for it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AsyncExitStack

from sshlaunch.coordinator.prepare.exchange import Party
from sshlaunch.coordinator.prepare.folder import FolderSearch, left_behind, look_request
from sshlaunch.hosts.node import Context, Node, try_on_all
from sshlaunch.hosts.pool import Pool
from sshlaunch.hosts.session import HostSession
from sshlaunch.plan.ranks import host_of_login
from sshlaunch.spec.checks import enforce
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.folder import FolderState


async def find_givers(
    context: Context,
    search: FolderSearch,
    pool: Pool,
    chosen: Sequence[tuple[Node, str]],
    sessions: AsyncExitStack,
) -> list[Party]:
    """`chosen` has the job's nodes with their workdirs.

    A host of the last start that has written since then must answer, or our copies would be stale.
    """
    spec, answers = context.spec, search.answers()
    states = [(state, workdir) for node, workdir in chosen if (state := answers.get(node.listed))]
    orders = [state["order"] for state in answers.values() if state and state["order"]]
    if not orders:
        return []
    order = max(orders, key=lambda one: (one["time"], len(one["writers"])))
    inside = os.path.relpath(states[0][1], states[0][0]["path"]) if states and search.name else "."
    found = {node.host.login for node, _ in chosen}
    found.update(login for state, _ in states for login in state["sharers"])
    givers: list[Party] = []

    def add(party: HostSession | Node, state: FolderState | None) -> None:
        found.update([party.host.login, *(state["sharers"] if state else ())])
        if state and state["is_there"] and state["has_outputs"] is not False:
            link = party.agent if isinstance(party, Node) else party.link
            givers.append(Party(link, party.host, os.path.join(state["path"], inside), True))

    for node in pool.connected:
        state, login = answers.get(node.listed), node.host.login
        was_there = {login, *(state["sharers"] if state else ())} & set(order["logins"])
        if node.listed in answers and was_there and login not in found:
            add(node, state)
    writers = {order["logins"][rank] for rank in order["writers"]}
    listed = {host.login: host for host in spec.hosts}
    wanted = [] if search.may_leave else order["logins"] if spec.in_job else writers
    hosts = [listed.get(login) or host_of_login(login) for login in wanted if login not in found]
    others = [HostSession.of(spec, context.dialer, host) for host in hosts]
    for session in others:
        sessions.push_async_callback(session.leave)
    looks = await try_on_all(
        others, lambda one: one.call(look_request(spec, one.host, search.name))
    )
    for session, look in zip(others, looks, strict=True):
        if not isinstance(look, LaunchError):
            add(session, search.state_in(look["folders"]))
        elif session.host.login in writers:
            text = f"{session.name} has outputs that this job's nodes lack, and: {look.message}"
            enforce([left_behind(spec, text)], spec.allow)
    return givers
