"""`sshlaunch top`: the hosts' GPUs, your jobs and the queue, live."""

from __future__ import annotations

from typing import Annotated

import typer

from sshlaunch.cli.options import HOST_OPTIONS, SSH_OPTIONS, with_options


@with_options(*HOST_OPTIONS, *SSH_OPTIONS)
def top(
    options: dict[str, object],
    as_json: Annotated[bool, typer.Option("--json", help="Print one snapshot as JSON.")] = False,
) -> None:
    """Watch GPUs, your jobs and the queue. With no hosts, those of your jobs."""
    from sshlaunch.cli.commands.toploop import run_top

    run_top(options, as_json)
