"""The help of `exec`, `push` and `pull`."""

from __future__ import annotations

from typing import Annotated

import typer

from sshlaunch.cli.options import with_options
from sshlaunch.spec.options.table import EXEC_OPTIONS, PULL_OPTIONS, PUSH_OPTIONS


@with_options(*EXEC_OPTIONS)
def execute(options: dict[str, object]) -> None:
    """Run a command once on each host, without taking GPUs."""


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


@with_options(*PULL_OPTIONS)
def pull(
    options: dict[str, object],
    job: Annotated[str, typer.Argument(metavar="JOB...", help="Jobs, sweeps, or patterns.")],
    paths: Annotated[
        list[str] | None,
        typer.Argument(metavar="PATH", help="Copy only these, from the job's folder."),
    ] = None,
) -> None:
    """Copy the files that jobs made to this machine. Of several jobs, each gets a folder."""
