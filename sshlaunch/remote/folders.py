"""`folders`: the job folders on the hosts, as the hosts themselves know them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from sshlaunch.hosts.node import try_on_all
from sshlaunch.hosts.session import HostSession, sessions_to
from sshlaunch.hosts.sharing import SharingTest
from sshlaunch.jobs.record import standing
from sshlaunch.notice import Notice, fold_by_text, some_of
from sshlaunch.paths import queue_name
from sshlaunch.plan.jobfolder import Asker
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_size
from sshlaunch.wire.errors import InputError, LaunchError
from sshlaunch.wire.folder import Hold, ListFolders, RemoveFolder, Usage

Failures = list[tuple[str, LaunchError]]


@dataclass
class Folder:
    """One name on all hosts. The store of code has none."""

    name: str
    paths: dict[str, list[str]] = field(default_factory=dict)  # by host
    bytes: int = 0  # a disk that several hosts share counts once
    used: float = 0.0
    jobs: dict[str, str] = field(default_factory=dict)  # id -> name
    is_in_use: bool = False


def void_holds(holds: Sequence[Hold]) -> list[str]:
    asker = Asker("", queue=queue_name(), standing=standing)
    return [hold["id"] for hold in holds if asker.is_void(hold)]


async def list_folders(spec: JobSpec) -> tuple[list[Folder], Failures]:
    """Return the folders, the most recently used first."""
    async with sessions_to(spec, spec.hosts) as sessions:
        folders, _, failures = await _survey(spec, sessions)
    return sorted(folders.values(), key=lambda one: (not one.name, -one.used)), failures


async def remove_folders(spec: JobSpec, names: Sequence[str]) -> tuple[list[Notice], Failures]:
    """Remove these folders with their outputs. One that is in use anywhere stays everywhere."""
    async with sessions_to(spec, spec.hosts) as sessions:
        folders, usages, failures = await _survey(spec, sessions)
        if (unknown := [one for one in names if not one or one not in folders]) and not failures:
            raise InputError(
                f"no host has a job folder {some_of(unknown)}", "`sshlaunch folders` lists them"
            )
        busy = [name for name in names if name in folders and folders[name].is_in_use]
        idle = [name for name in names if name and name in folders and name not in busy]
        kept: list[tuple[str, str]] = []

        async def remove(session: HostSession) -> None:
            for usage in (one for one in usages[session] if one["name"] in idle):
                request = RemoveFolder(
                    path=usage["path"],
                    jobs=None,
                    is_shared_with_unnoted=False,
                    void_holds=void_holds(usage["holds"]),
                )
                if why := (await session.link.call(request))["kept"]:
                    kept.append((session.name, f"keeping {usage['path']}: {why}"))

        results = zip(usages, await try_on_all(usages, remove), strict=True)
        failures += [(session.name, error) for session, error in results if error]
    hint = "`sshlaunch stop` ends its job"
    notices = [Notice("error", f"keeping {name}: it is in use", hint) for name in busy]
    notices += [Notice("error", line) for line in fold_by_text(kept)]
    for one in (folders[name] for name in idle if not (kept or failures)):
        text = f"removed {one.name} ({format_size(one.bytes)}) from {fold_names(one.paths)}"
        notices.append(Notice("info", text))
    return notices, failures


async def _survey(
    spec: JobSpec, sessions: Sequence[HostSession]
) -> tuple[dict[str, Folder], dict[HostSession, list[Usage]], Failures]:
    test, folders = SharingTest(), dict[str, Folder]()

    async def ask(session: HostSession) -> tuple[list[Usage], set[str]]:
        """Return the host's folders, and the roots that it is the first to have."""
        request = ListFolders(root=session.host.sync_root or spec.sync_root)
        found, number = (await session.call(request))["folders"], sessions.index(session)
        roots = {one["root"] for one in found}
        claims = {root: await test.claim(session.link, root, number) for root in roots}
        return found, {root for root in roots if claims[root] == number}

    usages, failures = {}, []
    for session, answer in zip(sessions, await try_on_all(sessions, ask), strict=True):
        if isinstance(answer, LaunchError):
            failures.append((session.name, answer))
            continue
        usages[session], own_roots = answer
        for usage in usages[session]:
            one = folders.setdefault(usage["name"], Folder(usage["name"]))
            one.paths.setdefault(session.name, []).append(os.path.normpath(usage["path"]))
            one.bytes += usage["bytes"] if usage["root"] in own_roots else 0
            one.used, one.jobs = max(one.used, usage["used"]), {**one.jobs, **usage["jobs"]}
            is_held = len(void_holds(usage["holds"])) < len(usage["holds"])
            is_going = any(standing(job) == "going" for job in usage["jobs"])
            one.is_in_use |= usage["is_in_use"] or is_held or is_going
    return folders, usages, failures
