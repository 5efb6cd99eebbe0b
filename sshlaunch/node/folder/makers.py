"""Which jobs have written each output of a job folder. These rules do no I/O.

The folder is listed before each job that enters it. What has changed since the last listing is the
work of the jobs that have run in between. That needs no clock, and no word from a job that crashed.
"""

from __future__ import annotations

from ...wire.link import TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Collection, Iterator, Mapping, Sequence

UNNOTED = ""  # stands for the jobs of a version that kept no history, and is their series too


class JobNote(TypedDict):
    name: str
    series: str
    brought_by: str  # the job that had brought the code with which this one started
    workdir: str


class Output(TypedDict):
    stamp: list[int] | None  # None if a job of another series has removed it
    makers: list[list[str]]  # for each change, the jobs that may have made it


class Foreign(TypedDict):
    """An output whose latest version is by a job of another series."""

    job: str  # that job's name
    was_ours: bool
    is_news: bool  # no job of our series has started since
    is_gone: bool


def after_changes(
    known: Mapping[str, Output],
    now: Mapping[str, list[int]],
    latest: list[str],
    jobs: Mapping[str, JobNote],
) -> dict[str, Output]:
    """Credit the differences between `known` and `now` to the `latest` jobs."""
    outputs: dict[str, Output] = {}
    running = {jobs[job]["series"] for job in latest}
    moved = {
        tuple(one["stamp"]): one["makers"]
        for name, one in known.items()
        if one["stamp"] and one["stamp"] != now.get(name)
    }
    for name in {**known, **now}:
        old = known.get(name, {"stamp": None, "makers": []})
        new = now.get(name)
        makers = [*old["makers"], *moved.get(tuple(new or ()), [])]
        if new == old["stamp"]:
            outputs[name] = old
        elif new or (latest and {jobs[job]["series"] for job in _all(makers)} - running):
            is_news = latest and makers[-1:] != [latest]
            outputs[name] = {"stamp": new, "makers": [*makers, latest] if is_news else makers}
    return outputs


def foreign(
    outputs: Mapping[str, Output], jobs: Mapping[str, JobNote], series: str
) -> dict[str, Foreign]:
    """`jobs` are in the order of their starts. What was there before the series is not foreign."""
    position = {job: number for number, job in enumerate(jobs)}
    ours = [job for job, note in jobs.items() if note["series"] == series]
    if series not in jobs and UNNOTED in jobs:
        ours.insert(0, UNNOTED)
    found: dict[str, Foreign] = {}
    for name, output in outputs.items() if ours else ():
        *earlier, last = output["makers"] or [[]]
        others = [job for job in last if job not in ours]
        was_ours = any(job in ours for job in _all(earlier))
        is_later = others == last and any(position[job] > position[ours[0]] for job in last)
        if others and (was_ours or is_later):
            found[name] = {
                "job": jobs[others[-1]]["name"],
                "was_ours": was_ours,
                "is_news": max(position[job] for job in last) >= position[ours[-1]],
                "is_gone": output["stamp"] is None,
            }
    return found


def made_by(
    outputs: Mapping[str, Output], named: Collection[str], removed: Collection[str]
) -> tuple[list[str], dict[str, str]]:
    """Split what the named jobs wrote: by `removed` jobs alone, or also by another job."""
    alone, shared = [], {}
    for name, output in outputs.items():
        makers = list(_all(output["makers"]))
        if output["stamp"] and any(job in named for job in makers):
            others = [job for job in makers if job not in removed]
            if others:
                shared[name] = others[-1]
            else:
                alone.append(name)
    return alone, shared


def _all(makers: Sequence[Sequence[str]]) -> Iterator[str]:
    return (job for jobs in makers for job in jobs)
