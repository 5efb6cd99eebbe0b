"""The declarations of the job commands. Their work is in modules that load slowly."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from sshlaunch.cli.options import HOST_OPTIONS, SSH_OPTIONS, with_options
from sshlaunch.spec.options.table import FORWARD, RERUN_OPTIONS


def _complete(incomplete: str) -> list[str]:
    from sshlaunch.jobs.catalogue import Catalogue

    jobs = Catalogue.of_this_machine().jobs.values()
    words = {word for job in jobs for word in (job.manifest.name, job.manifest.id) if word}
    return sorted(word for word in words if word.startswith(incomplete))


def _job(help: str) -> Any:
    return typer.Argument(metavar="JOB", help=help, autocompletion=_complete, show_default=False)


JobOrLatest = Annotated[str | None, _job("An id, a prefix of one, or a name. Default: the latest.")]
Jobs = Annotated[list[str] | None, _job("Jobs, sweeps, or patterns over names such as 'lr*'.")]
AllJobs = Annotated[bool, typer.Option("--all", "-a", help="All your running and queued jobs.")]
Timestamps = Annotated[bool, typer.Option("--timestamps", help="Show the time of each line.")]
on_any_machine = with_options(*HOST_OPTIONS, *SSH_OPTIONS)


@on_any_machine
def ps(
    options: dict[str, object],
    jobs: Jobs = None,
    everything: Annotated[
        bool, typer.Option("--all", "-a", help="Include jobs that have ended.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List your running and queued jobs (also called status).

    With -H or -w, it also asks those hosts for jobs that you launched from other machines.
    """
    from sshlaunch.cli.commands.listing import list_jobs

    list_jobs(options, jobs or [], everything, as_json)


@on_any_machine
def logs(
    options: dict[str, object],
    jobs: Jobs = None,
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")
    ] = False,
    node: Annotated[
        str | None, typer.Option(metavar="RANK|HOST", help="Print only this node.")
    ] = None,
    tail: Annotated[
        int | None,
        typer.Option("--tail", "-n", min=0, metavar="N", help="Print only the last N lines."),
    ] = None,
    timestamps: Timestamps = False,
) -> None:
    """Print the output of running or ended jobs. With no JOB, it takes the latest."""
    from sshlaunch.cli.commands import jobviews

    jobviews.act_on_each(
        options,
        jobs or [],
        lambda it, name: jobviews.logs(it, name, follow, node, tail, timestamps),
        follow,
    )


@with_options(*HOST_OPTIONS, *SSH_OPTIONS, FORWARD)
def attach(
    options: dict[str, object], job: JobOrLatest = None, timestamps: Timestamps = False
) -> None:
    """Watch a job, as run would show it. Ctrl-C leaves it running."""
    from sshlaunch.cli.commands import jobviews
    from sshlaunch.spec.given import Given
    from sshlaunch.spec.values import forwarded_ports

    ports = forwarded_ports(Given(options.pop("forward", []), "--forward"))
    jobviews.act(options, job, lambda it: jobviews.attach(it, timestamps, ports))


@on_any_machine
def wait(options: dict[str, object], jobs: Jobs = None, everything: AllJobs = False) -> None:
    """Wait for jobs to end.

    It exits with the status of the first listed job that did not succeed, or with 0.
    """
    from sshlaunch.cli.commands import endings

    endings.carry_out(endings.wait(options, jobs or [], everything))


@on_any_machine
def stop(options: dict[str, object], jobs: Jobs = None, everything: AllJobs = False) -> None:
    """Stop jobs, or take them out of the queue. It returns when all processes are gone."""
    from sshlaunch.cli.commands import endings

    endings.carry_out(endings.stop(options, jobs or [], everything))


@with_options(*RERUN_OPTIONS)
def rerun(options: dict[str, object], jobs: Jobs = None) -> None:
    """Submit jobs again, to go on where their outputs are.

    Options that you give replace the job's own. Words after -- are added to its command.
    """


@on_any_machine
def rm(
    options: dict[str, object],
    jobs: Jobs = None,
    older_than: Annotated[
        str | None,
        typer.Option(
            metavar="TIME", help="Forget all jobs that ended at least this long ago, such as 30d."
        ),
    ] = None,
    outputs: Annotated[
        bool, typer.Option("--outputs", help="Also remove what they alone made in job folders.")
    ] = False,
) -> None:
    """Forget jobs that have ended, here and on the nodes."""
    from sshlaunch.cli.commands import endings

    endings.carry_out(endings.remove(options, jobs or [], older_than, outputs))


@on_any_machine
def stacks(options: dict[str, object], job: JobOrLatest = None) -> None:
    """Show where each rank is in its Python code."""
    from sshlaunch.cli.commands import jobviews

    jobviews.act(options, job, jobviews.stacks)
