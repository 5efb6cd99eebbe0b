"""The declarations of `exec`, `push` and `pull`. Their work is in modules that load slowly."""

from __future__ import annotations

from typing import Annotated

import typer

from sshlaunch.cli.commands.jobs import JobName
from sshlaunch.cli.options import ending_at_command, with_options
from sshlaunch.spec.options.table import EXEC_OPTIONS, PULL_OPTIONS, PUSH_OPTIONS

EXEC_SETTINGS = ending_at_command(EXEC_OPTIONS)


@with_options(*EXEC_OPTIONS)
def execute(options: dict[str, object]) -> None:
    """Run a command once on each host, without taking GPUs."""
    from sshlaunch.cli.commands import execute

    execute.execute(options)


@with_options(*PUSH_OPTIONS)
def push(
    options: dict[str, object],
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="SOURCE... DEST",
            help="If DEST ends in /, it is a folder, which is made if it is missing.",
        ),
    ],
) -> None:
    """Copy files and folders to each host."""
    from sshlaunch.cli.commands import copying

    copying.push(options, paths)


@with_options(*PULL_OPTIONS)
def pull(
    options: dict[str, object],
    job: JobName,
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Copy only these, from the job's folder."),
    ] = None,
) -> None:
    """Copy the files that a job made to this machine."""
    from sshlaunch.cli.commands import copying

    copying.pull(options, job, paths or [])
