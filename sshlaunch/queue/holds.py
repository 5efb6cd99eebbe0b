"""A queued job that continues another: which hosts it needs, and its hold on their job folder."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sshlaunch.coordinator.prepare.folder import (
    is_shared,
    known_orders,
    look_request,
    refuse_absent,
)
from sshlaunch.files.disk import read_json, write_json
from sshlaunch.hosts.node import try_on_all
from sshlaunch.hosts.session import HostSession, sessions_to
from sshlaunch.jobs.pending import Queue
from sshlaunch.paths import queue_name, queue_path
from sshlaunch.plan import jobfolder
from sshlaunch.plan.ranks import host_of_login, keep_ranks
from sshlaunch.spec.checks import enforce
from sshlaunch.spec.codec import spec_from_json, spec_to_json
from sshlaunch.spec.model import Continued, Host, JobSpec
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import LaunchError
from sshlaunch.wire.folder import FolderState, Hold, SetHold


async def find_outputs(spec: JobSpec, earlier: Sequence[Continued]) -> list[Continued]:
    """Ask where these jobs' outputs are. Refuse the job if its hosts leave some out."""
    hosts = _with_earlier_hosts(spec, earlier)

    async def look(session: HostSession) -> list[FolderState | None]:
        await session.connect()
        states = []
        for one in earlier:
            own = replace(spec, continues=one)
            request = look_request(own, session.host, one.folder, seeks_outputs=True)
            states.append(next(iter((await session.link.call(request))["folders"]), None))
        return states

    async with sessions_to(spec, hosts) as sessions:
        looks = enumerate(await try_on_all(sessions, look))
        seen = {index: states for index, states in looks if not isinstance(states, LaunchError)}
        plain = {i: one[0]["path"] for i, one in seen.items() if one[0] and not one[0]["name"]}
        links = {index: (sessions[index].link, path) for index, path in plain.items()}
        if len(hosts) > 1 and await is_shared(links, spec.origin.folder):
            return [replace(one, writers=(), hosts=()) for one in earlier]
    return [
        _settle(replace(spec, continues=one), hosts, {i: seen[i][number] for i in seen})
        for number, one in enumerate(earlier)
    ]


def _settle(
    spec: JobSpec, hosts: Sequence[Host], answers: Mapping[int, FolderState | None]
) -> Continued:
    earlier, wanted = spec.continues, spec.nnodes or len(spec.hosts)
    assert earlier
    enforce(jobfolder.overwritten(spec, list(filter(None, answers.values()))), spec.allow)
    # A job that still runs may yet write there.
    answers = {
        index: {**one, "has_outputs": True} if one and one["is_in_use"] else one
        for index, one in answers.items()
    }
    logins = [host.login for host in hosts]
    everywhere = keep_ranks(logins, answers, known_orders(spec, answers.values()), wanted)
    if everywhere.order is None:
        return earlier
    order = everywhere.order["logins"][:wanted]
    keepers = everywhere.shared or {logins[index] for index in everywhere.held}
    writers = [
        rank
        for rank, login in enumerate(order)
        if login in keepers or (everywhere.hosts and everywhere.hosts[rank] in everywhere.held)
    ]
    listed = {index: one for index, one in answers.items() if index < len(spec.hosts)}
    found = {**everywhere.order, "writers": writers}
    ranks = keep_ranks(logins[: len(spec.hosts)], listed, [found], wanted)  # type: ignore[list-item]
    refuse_absent(spec, ranks._replace(emptied=everywhere.emptied))
    only = [
        index for index in listed if ranks.shared and ranks.admits(logins[index], listed[index])
    ]
    only = only or (list(ranks.held) if len(ranks.held) == wanted else [])
    if "left-outputs" in spec.allow:
        only = []
    return replace(
        earlier,
        logins=tuple(order),
        writers=tuple(writers),
        hosts=tuple(logins[index] for index in only),
    )


async def hold_folders(
    spec: JobSpec, jobs: Mapping[str, Continued], names: Mapping[str, str]
) -> None:
    """Keep other code out of the jobs' folders, until they have started there."""
    assert spec.queued
    batch, holds = spec.queued.batch, dict[str, Hold]()
    path = queue_path(spec.queued.machine, "holds", batch)
    for job, earlier in jobs.items():
        if earlier.folder:
            hold: Hold = {
                "id": batch,
                "jobs": [],
                "name": names[job],
                "continues": earlier.job,
                "queue": queue_name(),
                "time": spec.queued.time,
            }
            holds.setdefault(earlier.folder, hold)["jobs"].append(job)
    if holds:
        note = {"spec": spec_to_json(spec, values=False), "holds": holds}
        with contextlib.suppress(OSError):  # this machine's next launch there ends the holds too
            await in_thread(lambda: write_json(path, note))
        await _set_holds(spec, holds)


async def release_folders(queue: Queue, batch: str) -> None:
    """End the holds of a `submit` whose jobs have all ended."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        note = await in_thread(lambda: read_json(f"{queue.path('holds')}/{batch}"))
        ended = {name: {**hold, "jobs": []} for name, hold in note["holds"].items()}
        await _set_holds(spec_from_json(note["spec"]), ended, may_prompt=False)  # type: ignore[arg-type]
    await in_thread(lambda: queue.remove("holds", batch))


async def _set_holds(spec: JobSpec, holds: Mapping[str, Hold], *, may_prompt: bool = True) -> None:
    """A host that is down gets no hold. Nobody else can take its folder while it is down."""

    async def set_on(session: HostSession) -> None:
        root = session.host.sync_root or spec.sync_root
        for name, hold in holds.items():
            await session.call(SetHold(name=name, root=root, hold=hold))

    async with sessions_to(spec, spec.hosts) as sessions:
        if not may_prompt:
            sessions[0].dialer.stop_prompting()
        await try_on_all(sessions, set_on)


def _with_earlier_hosts(spec: JobSpec, earlier: Sequence[Continued]) -> list[Host]:
    listed = {host.login for host in spec.hosts}
    others = dict.fromkeys(login for one in earlier for login in one.logins if login not in listed)
    return [*spec.hosts, *map(host_of_login, others)]
