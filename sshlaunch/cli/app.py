"""The table of commands. Importing it loads neither asyncssh nor torch."""

from __future__ import annotations

from typing import Annotated, Any

import typer

from sshlaunch.cli import help, own_words
from sshlaunch.cli.commands import jobs, remote
from sshlaunch.cli.commands.check import check
from sshlaunch.cli.commands.folders import folders
from sshlaunch.cli.commands.fsdp_plan import fsdp_plan
from sshlaunch.cli.commands.gpus import gpus
from sshlaunch.cli.commands.hosts import hosts
from sshlaunch.cli.commands.top import top
from sshlaunch.cli.commands.warm import warm
from sshlaunch.cli.options import RUN_OPTIONS, with_options
from sshlaunch.cli.runwords import HelpWanted
from sshlaunch.spec.options.table import SUBMIT_OPTIONS

app = typer.Typer(
    name="sshlaunch",
    cls=help.Group,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,  # its tracebacks would show the values of variables
    context_settings={"help_option_names": ["-h", "--help"]},
)


class OwnWords(help.Command):
    """A command that reads its words itself. Its declaration is only for help and completion."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:
            return super().parse_args(ctx, args)
        try:
            ctx.obj = own_words.read(str(self.name), args)
        except HelpWanted:
            return super().parse_args(ctx, ["--help"])
        return []

    def invoke(self, ctx: Any) -> None:
        own_words.carry_out(str(self.name), *ctx.obj)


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


@app.command(cls=OwnWords)
@with_options(*RUN_OPTIONS)
def run(options: dict[str, object]) -> None:
    """Run a job on the hosts, and show its output.

    A Python script runs under torchrun on every node. Any other command runs once on each node.
    Put the options before the command: all words after it go to your job.
    """


@app.command(cls=OwnWords)
@with_options(*SUBMIT_OPTIONS)
def submit(options: dict[str, object]) -> None:
    """Queue a job or a sweep, and print the ids.

    Each job starts when its GPUs are free, as long as this machine is up.
    """


app.command("exec", cls=OwnWords)(remote.execute)
app.command(cls=OwnWords)(remote.push)
app.command(cls=OwnWords)(remote.pull)
app.command(cls=OwnWords)(jobs.rerun)
app.command("status", cls=help.Command)(jobs.ps)
for _command in (
    *(jobs.ps, jobs.logs, jobs.attach, jobs.stacks, jobs.wait, jobs.stop, jobs.rm),
    *(check, hosts, gpus, folders, top, warm, fsdp_plan),
):
    app.command(cls=help.Command)(_command)
