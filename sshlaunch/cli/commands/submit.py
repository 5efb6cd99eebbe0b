"""`sshlaunch submit`."""

from __future__ import annotations

import asyncio
import shlex
from collections.abc import Awaitable, Mapping, Sequence
from typing import NoReturn, TypeVar

from sshlaunch.cli.render.screen import leave, teller, until_signal
from sshlaunch.cli.unsent_input import note_unsent_input
from sshlaunch.jobs import queue_link
from sshlaunch.jobs.record import new_job_id
from sshlaunch.jobs.submission import Part
from sshlaunch.notice import Notice, Say, count
from sshlaunch.output.terminal import Outlet, for_terminal
from sshlaunch.queue import intake

T = TypeVar("T")


def submit(options: Mapping[str, object]) -> NoReturn:
    first, *others = intake.parts_of(options)
    queue_jobs([first._replace(spec=note_unsent_input(first.spec)), *others])
    leave(0)


def queue_jobs(parts: Sequence[Part]) -> None:
    """Check the jobs, queue them, and print their ids."""
    spec = parts[0].spec
    say = teller(spec.quiet, spec.verbose or spec.dry_run)
    if spec.dry_run:
        _dry_run(_finish(intake.settle(parts)), say)
        return

    def warn(notice: Notice) -> None:
        if notice.level == "warning":
            say(notice)

    parts, notices = _finish(intake.submit(parts, warn))
    jobs, queued = [job for one in parts for job in one.jobs], parts[0].spec.queued
    batch = queued.group or queued.batch if queued else ""
    if not (spec.sync or spec.in_job):
        text = "the job runs the files as they are at its start, so later edits will be picked up"
        if batch not in jobs:
            text = "an edit after the first job has started holds the later ones"
        notices.append(Notice("info", f"{text}; --sync keeps the files as they are now"))
    for notice in notices:
        say(notice)
    if batch not in jobs:  # also with --quiet, since nothing else shows this id
        Outlet(2).tell(Notice("info", f"sweep {batch}: {count(len(jobs), 'job')}"))
    text = f"queued; see `sshlaunch ps`, or `sshlaunch wait {batch}`. Note that {queue_link.LIMIT}"
    say(Notice("info", text))
    print_ids(jobs)


def print_ids(jobs: Sequence[str]) -> None:
    Outlet(1).write(["".join(f"{job}\n" for job in jobs).encode()])


def _finish(work: Awaitable[T]) -> T:
    async def wait() -> T:
        return await work

    result = asyncio.run(until_signal(wait()))
    if isinstance(result, int):
        leave(128 + result)
    return result


def _dry_run(parts: Sequence[Part], say: Say) -> None:
    from sshlaunch.coordinator.prepare.steps import dry_run
    from sshlaunch.coordinator.prepare.waiting import Waiting
    from sshlaunch.queue.precheck import as_checked

    first, variants = intake.first_job(parts[0]), [one for part in parts for one in part.variants]
    lines = [asyncio.run(dry_run(as_checked(first), new_job_id(), say, Waiting("check")))]
    if variants[0].values:
        lines.append(f"That is the first of {count(len(variants), 'job')}:")
        lines += ["  " + shlex.join(map("=".join, one.values)) for one in variants]
    Outlet(1).write([for_terminal("\n".join(lines) + "\n")])
