"""The table of commands. Importing it loads neither asyncssh nor torch."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Annotated

import typer
from typer.models import CommandInfo

from sshlaunch.cli import help
from sshlaunch.cli.commands import jobs, remote
from sshlaunch.cli.commands.check import check
from sshlaunch.cli.commands.fsdp_plan import fsdp_plan
from sshlaunch.cli.commands.gpus import gpus
from sshlaunch.cli.commands.hosts import hosts
from sshlaunch.cli.commands.top import top
from sshlaunch.cli.commands.warm import warm
from sshlaunch.cli.options import RUN_OPTIONS, RUN_SETTINGS, ending_at_command, with_options
from sshlaunch.spec.options.table import SUBMIT_OPTIONS

app = typer.Typer(
    name="sshlaunch",
    cls=help.Group,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # its tracebacks would show the values of variables
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"sshlaunch {version('sshlaunch')}")
        raise typer.Exit


@app.callback()
def _top(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Run multi-node PyTorch training on machines that have only sshd."""


@app.command(**RUN_SETTINGS)
@with_options(*RUN_OPTIONS)
def run(options: dict[str, object]) -> None:
    """Run a job on the hosts, and show its output.

    A Python script runs under torchrun on every node. Any other command runs once on each node.
    Put the options before the command: all words after it go to your job.
    """
    from sshlaunch.cli.commands.run import run_job

    run_job(options)


@app.command(**ending_at_command(SUBMIT_OPTIONS))
@with_options(*SUBMIT_OPTIONS)
def submit(options: dict[str, object]) -> None:
    """Queue a job or a sweep, and print the ids.

    Each job starts when its GPUs are free, as long as this machine is up.
    """
    from sshlaunch.cli.commands.submit import submit

    submit(options)


app.command("exec", **remote.EXEC_SETTINGS)(remote.execute)
app.command("status", cls=help.Command)(jobs.ps)
for _command in (
    *(jobs.ps, jobs.logs, jobs.attach, jobs.stacks, jobs.wait, jobs.stop, jobs.rerun, jobs.rm),
    *(remote.push, remote.pull, check, hosts, gpus, top, warm, fsdp_plan),
):
    app.command(cls=help.Command)(_command)


@functools.cache
def parser_for(name: str) -> Callable[..., object]:
    """Build only the named command, if there is one: building them all would slow each launch."""
    only = copy.copy(app)
    named = [one for one in app.registered_commands if name == _name_of(one)]
    only.registered_commands = named or app.registered_commands
    return typer.main.get_command(only)


def _name_of(command: CommandInfo) -> str:
    return command.name or typer.main.get_command_name(getattr(command.callback, "__name__", ""))
