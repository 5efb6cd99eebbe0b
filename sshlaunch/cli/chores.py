"""The declarations of `exec`, `push` and `pull`. Their work is dearer to import."""

from __future__ import annotations

from sshlaunch.cli.options import ending_at_command, with_options
from sshlaunch.spec.options import EXEC_OPTIONS

EXEC_SETTINGS = ending_at_command(EXEC_OPTIONS)


@with_options(*EXEC_OPTIONS)
def execute(options: dict[str, object]) -> None:
    """Run a command once on each host: no ranks, no GPUs, no record."""
    from sshlaunch.cli import execute

    execute.execute(options)
