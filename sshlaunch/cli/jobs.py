"""The declarations of the job commands. Their work is in `jobviews`, which is dearer to import."""

from __future__ import annotations

from typing import Annotated

import typer

from sshlaunch.cli.options import HOST_OPTIONS, SSH_OPTIONS, with_options
from sshlaunch.spec.options import FORWARD


def _complete(incomplete: str) -> list[str]:
    from sshlaunch.jobs.catalogue import Catalogue

    jobs = Catalogue.of_this_machine().jobs.values()
    words = {word for job in jobs for word in (job.manifest.name, job.manifest.id) if word}
    return sorted(word for word in words if word.startswith(incomplete))


JobName = Annotated[
    str, typer.Argument(help="An id, a unique prefix of one, or a name.", autocompletion=_complete)
]
Timestamps = Annotated[bool, typer.Option("--timestamps", help="Show the time of each line.")]
on_any_machine = with_options(*HOST_OPTIONS, *SSH_OPTIONS)


@on_any_machine
def ps(
    options: dict[str, object],
    everything: Annotated[bool, typer.Option("--all", "-a", help="Also jobs that ended.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List your jobs. With hosts, also those launched from other machines."""
    from sshlaunch.cli.listing import list_jobs

    list_jobs(options, everything, as_json)


@on_any_machine
def logs(
    options: dict[str, object],
    job: JobName,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until it ends.")] = False,
    node: Annotated[str | None, typer.Option(metavar="RANK|HOST", help="Only this node.")] = None,
    tail: Annotated[int | None, typer.Option(min=0, metavar="N", help="The last N lines.")] = None,
    timestamps: Timestamps = False,
) -> None:
    """Print a job's output, also after its end."""
    from sshlaunch.cli import jobviews

    jobviews.act(options, job, lambda it: jobviews.logs(it, follow, node, tail, timestamps))


@with_options(*HOST_OPTIONS, *SSH_OPTIONS, FORWARD)
def attach(options: dict[str, object], job: JobName, timestamps: Timestamps = False) -> None:
    """Watch a job as `run` would show it. Ctrl-C leaves it running."""
    from sshlaunch.cli import jobviews
    from sshlaunch.spec.given import Given
    from sshlaunch.spec.values import forwarded_ports

    ports = forwarded_ports(Given(options.pop("forward", []), "--forward"))
    jobviews.act(options, job, lambda it: jobviews.attach(it, timestamps, ports))


@on_any_machine
def wait(options: dict[str, object], job: JobName) -> None:
    """Wait for a job to end, and exit with its status."""
    from sshlaunch.cli import jobviews

    jobviews.act(options, job, jobviews.wait)


@on_any_machine
def stop(options: dict[str, object], job: JobName) -> None:
    """Stop a job, and return when nothing of it is left."""
    from sshlaunch.cli import jobviews

    jobviews.act(options, job, jobviews.stop)


@on_any_machine
def stacks(options: dict[str, object], job: JobName) -> None:
    """Print the Python stack of every rank, with equal ones grouped."""
    from sshlaunch.cli import jobviews

    jobviews.act(options, job, jobviews.stacks)
