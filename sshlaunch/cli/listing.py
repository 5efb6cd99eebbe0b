"""`sshlaunch ps`."""

from __future__ import annotations

import asyncio
import json
import shlex
import time
from collections.abc import Mapping

from sshlaunch.cli.tables import print_table
from sshlaunch.errors import LaunchError
from sshlaunch.jobs.catalogue import read_catalogue
from sshlaunch.jobs.record import Stored
from sshlaunch.notice import Notice
from sshlaunch.output.terminal import Outlet
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_duration


def list_jobs(options: Mapping[str, object], everything: bool, as_json: bool) -> None:
    jobs = [job for job in asyncio.run(_gather(options)) if everything or not job.outcome]
    if as_json:
        print(json.dumps([_describe(job) for job in jobs], indent=2))
    elif jobs:
        print_table([_cells(job) for job in jobs], clipped={"COMMAND", "HOSTS"})
    else:
        Outlet(2).tell(
            Notice("info", "no jobs" if everything else "no jobs are running; try --all")
        )


async def _gather(options: Mapping[str, object]) -> list[Stored]:
    catalogue = await read_catalogue(options)
    warnings = [Notice("warning", text) for text in catalogue.warnings()]

    async def refresh(job_id: str) -> None:
        handle = catalogue.handle(job_id)
        try:
            catalogue.jobs[job_id] = await handle.describe()
        except LaunchError as error:
            warnings.append(Notice("warning", f"job {job_id}: {error.message}"))
        warnings.extend(handle.warnings)

    await asyncio.gather(
        *(refresh(one) for one in catalogue.recorded if not catalogue.jobs[one].outcome)
    )
    for warning in dict.fromkeys(warnings):
        Outlet(2).tell(warning)
    return sorted(catalogue.jobs.values(), key=lambda job: job.manifest.created)


def _command(job: Stored) -> list[str]:
    command = job.manifest.spec["command"]
    return [*{"module": ["-m"], "text": ["-c"]}.get(command["kind"], []), *command["argv"]]


def _describe(job: Stored) -> dict[str, object]:
    manifest, plan = job.manifest, job.manifest.plan
    return {
        "id": manifest.id,
        "name": manifest.name,
        "state": job.state,
        "exit_code": job.outcome.exit_code if job.outcome else None,
        "detached": manifest.spec["detach"],
        "hosts": [node.host for node in plan.nodes] if plan else [],
        "restarts": plan.attempt if plan else 0,
        "started": manifest.started,
        "ended": job.ended,
        "command": _command(job),
    }


def _cells(job: Stored) -> dict[str, str]:
    manifest, plan = job.manifest, job.manifest.plan
    end = job.ended if job.outcome else time.time()
    return {
        "ID": manifest.id,
        "NAME": manifest.name or "",
        "STATE": job.state,
        "EXIT": str(job.outcome.exit_code) if job.outcome else "",
        "TIME": format_duration(round(end - manifest.started)) if end and manifest.started else "",
        "HOSTS": fold_names(sorted(node.host for node in plan.nodes)) if plan else "",
        "COMMAND": " ".join(shlex.join(_command(job)).split()),
    }
