"""The commands whose words `runwords` reads, and typer does not. typer only shows their help.

They start work on the hosts, and loading typer would take longer than logging in to a node.
"""

from __future__ import annotations

from typing import Any

from sshlaunch.cli.runwords import read_mixed_words, read_run_words
from sshlaunch.spec.options import table

TABLES = {
    "run": table.RUN_OPTIONS,
    "submit": table.SUBMIT_OPTIONS,
    "rerun": table.RERUN_OPTIONS,
    "exec": table.EXEC_OPTIONS,
    "push": table.PUSH_OPTIONS,
    "pull": table.PULL_OPTIONS,
}


def read(name: str, words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the options, and the jobs or paths. Raises HelpWanted for --help."""
    if name == "rerun":
        end = words.index("--") if "--" in words else len(words)
        options, jobs = read_mixed_words(words[:end], TABLES[name])
        return {**options, "command": words[end + 1 :]}, jobs
    if name in ("push", "pull"):
        return read_mixed_words(words, TABLES[name])
    return read_run_words(words, TABLES[name]), []


def carry_out(name: str, options: dict[str, Any], others: list[str]) -> None:
    if name in ("rerun", "pull"):
        _dispatch(name, options, others)
        return
    from sshlaunch.cli.commands.defaults import with_defaults

    with with_defaults(options) as given:
        _dispatch(name, given, others)


def _dispatch(name: str, options: dict[str, Any], others: list[str]) -> None:
    if name == "run":
        from sshlaunch.cli.commands.run import run_job

        run_job(options)
    elif name == "submit":
        from sshlaunch.cli.commands.submit import submit

        submit(options)
    elif name == "rerun":
        from sshlaunch.cli.commands.rerun import rerun

        rerun(others, options)
    elif name == "exec":
        from sshlaunch.cli.commands.execute import execute

        execute(options)
    else:
        from sshlaunch.cli.commands import copying

        (copying.push if name == "push" else copying.pull)(options, others)
