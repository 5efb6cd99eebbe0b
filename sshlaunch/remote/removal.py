"""`rm`: forgets ended jobs, here and on their nodes."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

from sshlaunch.hosts.node import host_of
from sshlaunch.hosts.session import HostSession, sessions_to
from sshlaunch.jobs import pending
from sshlaunch.jobs.catalogue import Catalogue
from sshlaunch.jobs.placed import folder_name
from sshlaunch.jobs.record import Record
from sshlaunch.notice import Notice, count, first_lines, fold_by_text, some_of
from sshlaunch.plan.manifest import Manifest
from sshlaunch.remote.folders import void_holds
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import LaunchError, Unreachable
from sshlaunch.wire.folder import RemoveFolder
from sshlaunch.wire.host import Forget

NO_JOB_FOLDER = "it is not a job folder"


@dataclass
class _Visit:
    """What to remove through one login to a host."""

    spec: JobSpec
    host: Host
    jobs: set[str] = field(default_factory=set)
    folders: dict[str, RemoveFolder] = field(default_factory=dict)  # by name


class Removal:
    def __init__(self, catalogue: Catalogue, with_outputs: bool) -> None:
        self.notices: list[Notice] = []
        self.status = 0
        self._catalogue = catalogue
        self._with_outputs = with_outputs
        # The job whose --on-end we are. Its coordinator still waits for us.
        self._own = os.environ.get("SSHLAUNCH_JOB_ID") if "SSHLAUNCH_STATE" in os.environ else None
        self._doomed: dict[str, Manifest] = {}
        self._outputs: dict[tuple[str, str], str] = {}  # (host, folder) -> why the outputs stay

    async def remove(self, job_ids: Sequence[str], *, is_named: bool) -> None:
        """Remove these jobs. A job that must stay is an error only if the user named it."""
        objections = await in_thread(lambda: self._objections(job_ids))
        jobs = self._catalogue.jobs
        self._doomed = {job: jobs[job].manifest for job in job_ids if job in jobs}
        self._keep(objections, is_error=is_named)
        dialled = await asyncio.gather(*map(self._visit, self._plan_visits()))
        failures = [failure for failure in dialled if failure]
        for line in fold_by_text((host, error.message) for host, error in failures):
            hint = "a node removes a job's files by itself after 30 days"
            if self._with_outputs:
                hint = "the other hosts have removed their outputs. Try again: the jobs are kept"
            self.notices.append(Notice("warning", f"cannot clean up {line}", hint))
            self.status = Unreachable.exit_code
        damaged = [job for job in job_ids if job not in jobs and job not in objections]
        for job in (*self._doomed, *damaged):
            await in_thread(lambda: Record(job).remove(keeps_result=job == self._own))  # noqa: B023
        self._tell_of_outputs()
        self.notices.append(
            Notice("info", f"forgot {count(len(self._doomed) + len(damaged), 'job')}")
        )

    def _objections(self, job_ids: Sequence[str]) -> dict[str, str]:
        jobs, objections = self._catalogue.jobs, {}
        queued = (one.manifest.spec for one in jobs.values() if one.state == "queued")
        needed = {job for spec in queued for job in (*spec["after"], spec["in_job"])}
        unfinished = {job for queue in pending.queues() for job in queue.listed("on-end")}
        for job in job_ids:
            stored = jobs.get(job)
            if (Record(job).is_attended() and job != self._own) or (stored and not stored.outcome):
                objections[job] = "it has not ended; `sshlaunch stop` ends it"
            elif stored and needed & {job, stored.manifest.batch}:
                objections[job] = "a queued job names it in --after or --in"
            elif job in unfinished:
                objections[job] = "its --on-end has not run yet"
        return objections

    def _keep(self, reasons: dict[str, str], *, is_error: bool) -> None:
        for reason in dict.fromkeys(reasons.values()):
            jobs = some_of([job for job, why in reasons.items() if why == reason])
            self.notices.append(
                Notice("error" if is_error else "info", f"keeping {jobs}: {reason}")
            )
            self.status = self.status or int(is_error)
        for job in reasons:
            self._doomed.pop(job, None)

    def _plan_visits(self) -> list[_Visit]:
        staying = (
            one.manifest for job, one in self._catalogue.jobs.items() if job not in self._doomed
        )
        # Hosts may share a home, so a folder that another job has had on one host counts on all.
        used = {folder_name(one) for one in staying if one.plan} if self._with_outputs else set()
        visits: dict[object, _Visit] = {}
        for job, manifest in self._doomed.items():
            spec, name = self._catalogue.handle(job).read_spec(manifest), folder_name(manifest)
            for node in manifest.plan.nodes if manifest.plan else ():
                removes = self._with_outputs and name and node.workdir
                if node.workdir and not removes:
                    why = NO_JOB_FOLDER if self._with_outputs else ""
                    self._outputs[node.host, node.workdir] = why
                if removes or spec.detach or self._has_failed_to_leave(job):
                    key = (node.host, node.user, node.port, spec.local, spec.ssh)
                    visit = visits.setdefault(key, _Visit(spec, host_of(spec, node)))
                    visit.jobs.add(job)
                    if removes and name:
                        request = RemoveFolder(
                            path=node.workdir,
                            jobs=[],
                            is_shared_with_unnoted=name in used,
                            void_holds=[],
                        )
                        request = visit.folders.setdefault(name, request)
                        request.jobs = [*(request.jobs or ()), job]
        return list(visits.values())

    def _has_failed_to_leave(self, job: str) -> bool:
        """Whether a foreground job may have left files, because a node did not see it end."""
        outcome = self._catalogue.jobs[job].outcome
        return outcome is None or bool(outcome.unreached) or outcome.state == "lost"

    async def _visit(self, visit: _Visit) -> tuple[str, LaunchError] | None:
        name = visit.host.host
        try:
            async with sessions_to(visit.spec, [visit.host]) as (session,):
                answer = await session.call(Forget(jobs=list(visit.jobs)))
                for request in visit.folders.values():
                    await self._remove_outputs(session, request)
        except LaunchError as error:
            for job in visit.jobs if self._with_outputs else ():
                self._doomed.pop(job, None)
            return name, error
        why = f"it still runs on {name}; `sshlaunch stop` ends it"
        self._keep(dict.fromkeys(answer["running"], why), is_error=True)
        return None

    async def _remove_outputs(self, session: HostSession, request: RemoveFolder) -> None:
        answer = await session.link.call(request)
        if void := await in_thread(lambda: void_holds(answer["holds"])):
            request.void_holds = void
            answer = await session.link.call(request)
        if answer["kept"]:
            again = "; the job is kept, so that you can try again" * answer["may_pass"]
            self._outputs[session.name, request.path] = answer["kept"] + again
        for job in (request.jobs or ()) if answer["may_pass"] else ():
            self._doomed.pop(job, None)

    def _tell_of_outputs(self) -> None:
        texts = (
            (host, f"{folder} ({why})" if why else folder)
            for (host, folder), why in self._outputs.items()
        )
        lines = first_lines(fold_by_text(texts))
        if lines and self._with_outputs:
            hint = "`sshlaunch folders` lists job folders, and can remove a whole one"
            is_plain = set(self._outputs.values()) == {NO_JOB_FOLDER}
            text = "\n  ".join(["outputs remain in:", *lines])
            self.notices.append(Notice("error", text, "remove them by hand" if is_plain else hint))
            self.status = self.status or 1
        elif lines:
            self.notices.append(
                Notice("info", "\n  ".join(["outputs, if there are any, remain in:", *lines]))
            )
