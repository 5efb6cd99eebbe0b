"""`sshlaunch ps`, and the table that `wait` prints at the end of a sweep."""

from __future__ import annotations

import asyncio
import json
import re
import shlex
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from sshlaunch.cli.render.tables import print_table
from sshlaunch.jobs.catalogue import read_catalogue
from sshlaunch.jobs.record import Record, Stored
from sshlaunch.notice import Notice
from sshlaunch.output.tail import last_line
from sshlaunch.output.terminal import Outlet
from sshlaunch.spec.options.sweep import VARIABLE_START
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_duration
from sshlaunch.ssh.reasons import printable

LONGEST_LINE = 200
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_FLAGS = {"module": ["-m"], "text": ["-c"], "function": ["sshlaunch.call"]}


def list_jobs(
    options: Mapping[str, object], wanted: Sequence[str], everything: bool, as_json: bool
) -> None:
    """List jobs. Those in `wanted` get a row each, even if they have ended."""
    jobs = asyncio.run(gather_jobs(options, wanted, everything))
    batches: dict[str, list[Stored]] = {}
    for job in jobs:
        key = job.manifest.id if wanted or as_json else job.manifest.batch
        batches.setdefault(key, []).append(job)
    shown = [
        batch
        for batch in batches.values()
        if everything or wanted or not all(job.outcome for job in batch)
    ]
    if as_json:
        print(json.dumps([describe_job(job) for (job,) in shown], indent=2))
    elif shown:
        _print([_sweep_cells(batch) if batch[1:] else _cells(batch[0]) for batch in shown])
    else:
        Outlet(2).tell(
            Notice(
                "info",
                "no jobs"
                if everything
                else "no jobs are running; add --all to see those that have ended",
            )
        )


def print_sweep(jobs: Sequence[Stored]) -> None:
    Outlet(2).tell(Notice("info", f"sweep {jobs[0].manifest.batch}: {_count_states(jobs)}"))
    rows = []
    for job in jobs:
        cells, line = _cells(job), last_line(Record(job.manifest.id).journal)
        line = _COLOUR.sub("", line)[:LONGEST_LINE]
        name, reason = "" if cells["VALUES"] else cells["NAME"], cells.pop("REASON")
        rows.append({**cells, "NAME": name, "COMMAND": "", "LAST LINE": line, "REASON": reason})
    _print(rows)


async def gather_jobs(
    options: Mapping[str, object], wanted: Sequence[str] = (), with_earlier: bool = False
) -> list[Stored]:
    """Return the jobs, oldest first, with their current state and the reason why each waits."""
    catalogue = await read_catalogue(options, *wanted, hurry=True)
    chosen = set(catalogue.select(wanted, with_earlier=with_earlier) if wanted else catalogue.jobs)
    for warning in await catalogue.refresh(chosen):
        Outlet(2).tell(warning)
    return [catalogue.jobs[one] for one in catalogue.oldest_first() if one in chosen]


def describe_job(job: Stored) -> dict[str, object]:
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
        "reason": _reason(job),
        "sweep": manifest.sweep,
        "values": _values(job),
    }


def _command(job: Stored) -> list[str]:
    """Shell text is shown with its placeholders, and not with the variables that replace them."""
    command, queued = job.manifest.spec["command"], job.manifest.spec.get("queued")
    words = command["argv"]
    if queued and len(queued["command"]) == len(words):
        pairs = zip(queued["command"], words, strict=True)
        words = [typed if VARIABLE_START in word else word for typed, word in pairs]
    return [*_FLAGS.get(command["kind"], []), *words]


def _values(job: Stored) -> dict[str, str]:
    return dict(job.manifest.spec["queued"]["values"]) if job.manifest.sweep else {}


def _reason(job: Stored) -> str | None:
    if job.outcome is None:
        return job.reason
    is_bad = job.outcome.state != "succeeded" and job.outcome.report
    moved = job.manifest.spec.get("moved_after")
    return job.outcome.report[-1].text if is_bad else moved and f"it was moved after this: {moved}"


def _cells(job: Stored) -> dict[str, str]:
    manifest, plan = job.manifest, job.manifest.plan
    end = job.ended if job.outcome else time.time()
    is_plain_stop = (
        job.outcome and job.state != "succeeded" and job.outcome.report[-1].level == "info"
    )
    return {
        "ID": manifest.id,
        "NAME": manifest.name or "",
        "VALUES": shlex.join(map("=".join, _values(job).items())),
        "STATE": job.state,
        "EXIT": str(job.outcome.exit_code) if job.outcome else "",
        "TIME": format_duration(round(end - manifest.started)) if end and manifest.started else "",
        "HOSTS": fold_names(sorted(node.host for node in plan.nodes)) if plan else "",
        "COMMAND": shlex.join(_command(job)),
        "REASON": "" if is_plain_stop else _reason(job) or "",
    }


def _sweep_cells(jobs: list[Stored]) -> dict[str, str]:
    first = jobs[0].manifest
    queued, plans = first.spec["queued"], [job.manifest.plan for job in jobs]
    starts = [job.manifest.started for job in jobs if job.manifest.started]
    end = max((job.ended or 0.0) if job.outcome else time.time() for job in jobs)
    waits = [job.reason or "" for job in jobs if job.state == "queued"][:1]
    failures = (job for job in jobs if job.outcome and job.outcome.report[-1].level != "info")
    failure = [f"job {job.manifest.id}: {_reason(job)}" for job in failures][:1]
    return {
        "ID": first.batch,
        "NAME": queued["name"] or "",
        "VALUES": "",
        "STATE": _count_states(jobs),
        "EXIT": "",
        "TIME": format_duration(round(end - min(starts))) if starts and end else "",
        "HOSTS": fold_names(sorted({node.host for plan in plans if plan for node in plan.nodes})),
        "COMMAND": shlex.join([*_FLAGS.get(first.spec["command"]["kind"], []), *queued["command"]]),
        "REASON": "; ".join([*waits, *failure]),
    }


def _count_states(jobs: Sequence[Stored]) -> str:
    states = Counter(job.state for job in jobs)
    return ", ".join(f"{number:,} {state}" for state, number in states.items())


def _print(rows: list[dict[str, str]]) -> None:
    rows = [{name: printable(" ".join(cell.split())) for name, cell in row.items()} for row in rows]
    print_table(
        rows, {"COMMAND", "HOSTS"}, wrapped={"STATE", "VALUES", "LAST LINE"}, below="REASON"
    )
