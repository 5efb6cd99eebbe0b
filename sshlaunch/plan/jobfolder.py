"""Which job folder a launch gets. These rules do no I/O.

a plain launch                    the project's folder
the same, while a job has that    a new one if it has no outputs yet, or else none
`submit`, a sweep, --fresh        a new one
`rerun`, --in                     that job's, when the jobs before this one have left it
"""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from sshlaunch.notice import some_of
from sshlaunch.spec.checks import Objection, how_to_allow
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.wire.errors import FolderBusy, Refused
from sshlaunch.wire.folder import FolderState, Hold

# What this machine's records say of a job. It is unsure of one that has no coordinator here.
Standing = Literal["ended", "going", "unsure", "unknown"]
Views = Mapping[str, Sequence[FolderState]]  # by host


class Asker(NamedTuple):
    """The job that wants a folder."""

    job: str
    queued_at: float | None = None  # holds that came later do not bind it
    queue: str = ""  # this machine's
    standing: Callable[[str], Standing] = lambda job: "unknown"

    def is_void(self, hold: Hold) -> bool:
        """A queue ends its own holds, but may have been unable to reach the host."""
        over = ("ended", "unknown") if hold["queue"] == self.queue else ("ended",)
        return all(self.standing(job) in over for job in hold["jobs"])

    def comes_before(self, hold: Hold) -> bool:
        is_later = self.queued_at is not None and hold["time"] > self.queued_at
        return is_later or self.job in (*hold["jobs"], hold["continues"])


class Choice(NamedTuple):
    name: str
    kind: Literal["project", "own", "trial"]
    later_holds: Sequence[str] = ()
    void_holds: Sequence[str] = ()
    remark: str | None = None


def project_name(folder: str) -> str:
    plain = re.sub(r"[^\w.-]", "_", os.path.basename(folder), flags=re.ASCII)[:40]
    return f"{plain}-{zlib.crc32(os.fsencode(folder)):08x}"


def wanted_name(spec: JobSpec, job: str) -> str | None:
    """Return the job folder that the job gets if nothing is in its way, or None if it has none."""
    if spec.continues:
        return spec.continues.folder
    if not spec.sync:
        return None
    project = project_name(spec.origin.folder)
    return project if wants_project_folder(spec) else f"{project}-{job}"


def trial_folder(spec: JobSpec, job: str) -> Choice:
    return Choice(f"{project_name(spec.origin.folder)}-{job}", "trial")


def wants_project_folder(spec: JobSpec) -> bool:
    return spec.sync and not (spec.continues or spec.queued or spec.fresh)


def choose_folder(spec: JobSpec, asker: Asker, views: Views) -> Choice:
    """For a job that brings code. Raise FolderBusy if it cannot have its folder now."""
    name, is_plain = wanted_name(spec, asker.job), wants_project_folder(spec)
    assert name
    everything = [state for states in views.values() for state in states]
    if is_plain and everything:
        name = max(everything, key=_preference)["name"]
    states = {host: one for host in views for one in views[host] if one["name"] == name}
    holds = {hold["id"]: hold for state in states.values() for hold in state["holds"]}
    void = [key for key, hold in holds.items() if asker.is_void(hold)]
    later = [key for key, hold in holds.items() if asker.comes_before(hold)]
    binding = [hold for key, hold in holds.items() if key not in (*void, *later)]
    foreign = [hold for hold in binding if hold["queue"] != asker.queue]
    if "queued-job" in spec.allow:
        void += [hold["id"] for hold in foreign]
        binding, foreign = [hold for hold in binding if hold not in foreign], []
    users = {**_users(states, asker), **{hold["id"]: hold["name"] for hold in binding}}
    if not users:
        _refuse_other_root(spec, states)
        return Choice(name, "project" if is_plain else "own", later, void)
    names = list(dict.fromkeys(users.values()))
    who = f"job {some_of(names)}" if names != [""] else "another job"
    if is_plain and not any(map(_has_outputs, states.values())):
        remark = f"{who} has the project's folder, so this job gets a new one"
        return Choice(f"{project_name(spec.origin.folder)}-{asker.job}", "own", remark=remark)
    job = next(filter(None, names), "JOB")
    ways = [f"end it with `sshlaunch stop {job}`"]
    ways += ["start with no outputs with --fresh"] * (not spec.in_job)
    ways += [f"run beside it, with the code that is there, with --in {job}"]
    ways += [how_to_allow("queued-job")] * bool(foreign)
    what = "the project's folder with its outputs" if is_plain else f"the folder {name}"
    raise FolderBusy(
        f"{who} has not ended, and has {what}, on {fold_names(states)}",
        f"{', '.join(ways[:-1])}, or {ways[-1]}",
    )


def overwritten(spec: JobSpec, states: Sequence[FolderState]) -> list[Objection]:
    """Object if a job of another series has replaced what the job is to continue from."""
    lost = {name: job for state in states for name, job in state["overwritten"].items()}
    if not (lost and spec.continues):
        return []
    job = next(iter(lost.values()))
    text = (
        f"job {job} has run in the folder of job {spec.continues.job} since, and has replaced or"
        f" removed {some_of(sorted(lost))}"
    )
    fix = f"name job {job}" + ", start with no outputs with --fresh" * (not spec.in_job)
    return [Objection("overwritten", text, fix)]


def _preference(state: FolderState) -> tuple[bool, bool, int]:
    """Of an earlier version's numbered copies, the last used with outputs is the project's."""
    return state["is_project"], bool(state["used"] and state["has_outputs"]), state["used"]


def _has_outputs(state: FolderState) -> bool:
    return bool(state["has_outputs"] or (state["order"] and state["order"]["writers"]))


def _users(states: Mapping[str, FolderState], asker: Asker) -> dict[str, str]:
    """Return the jobs that have started there and have not ended. One may have no name yet."""
    users: dict[str, str] = {}
    for state in states.values():
        standings = {job: asker.standing(job) for job in state["latest"] if job != asker.job}
        is_locked = state["is_in_use"] and state["brought_by"] != asker.job
        # A node that has rebooted holds no lock for a job that is about to restart.
        going = ("going", "unsure", "unknown") if is_locked else ("going",)
        found = {job: state["latest"][job] for job in standings if standings[job] in going}
        users |= found or ({"": ""} if is_locked else {})
    return {job: name for job, name in users.items() if job or len(users) == 1}


def _refuse_other_root(spec: JobSpec, states: Mapping[str, FolderState]) -> None:
    if away := {host: one["path"] for host, one in states.items() if one["is_elsewhere"]}:
        path = next(iter(away.values()))
        raise Refused(
            f"the job's folder has outputs outside --sync-root, in {path} on {fold_names(away)}",
            "leave out --sync-root to go on there, start with no outputs with --fresh, or pull them"
            f" and then run `sshlaunch folders --remove {os.path.basename(path)}`",
        )
