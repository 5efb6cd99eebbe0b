"""`sshlaunch check`: why would a job hang or fail here?"""

from __future__ import annotations

import json
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

from sshlaunch.cli.options import CHECK_OPTIONS, with_options
from sshlaunch.cli.render.tables import plain_console
from sshlaunch.spec.options.table import Option

if TYPE_CHECKING:
    from rich.console import Console
    from rich.padding import Padding
    from rich.text import Text

    from sshlaunch.check.findings.report import Report

_TIMEOUT = Option(
    "timeout", ("--timeout",), "value", "TIME", "How long each test may take. Default: 2m."
)
_MARKS = {"ok": " ", "differs": "*", "warning": "!", "error": "x"}
_STYLES = {"ok": "", "differs": "cyan", "warning": "yellow", "error": "red"}
_WIDEST_HOSTS = 24


@with_options(*CHECK_OPTIONS, _TIMEOUT)
def check(
    options: dict[str, object],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Test the hosts, and say what would go wrong and how to fix it."""
    import asyncio

    from sshlaunch.check.examination import examine
    from sshlaunch.check.findings.report import build_report
    from sshlaunch.cli.commands.defaults import with_defaults
    from sshlaunch.cli.render.screen import leave, teller, until_signal
    from sshlaunch.spec.build import build_spec

    # Any node has sh, so the survey reports a missing Python or torch instead of refusing.
    with with_defaults(options) as given:
        spec = build_spec({"command": ["/bin/sh"], **given}, table=(*CHECK_OPTIONS, _TIMEOUT))
    say = teller(quiet=False)
    if spec.deps:
        from sshlaunch.cli.commands.execute import with_environment

        spec = with_environment(spec, say)
    seen = asyncio.run(until_signal(examine(spec, say)))
    if isinstance(seen, int):
        leave(128 + seen)
    report = build_report(seen)
    if as_json:
        print(json.dumps(report.to_json(), indent=2))
    else:
        print_report(report)
    leave(report.exit_code)


def print_report(report: Report) -> None:
    with plain_console() as console:
        _print_table(console, report)
        _print_findings(console, report)


def _print_table(console: Console, report: Report) -> None:
    from rich.table import Table

    from sshlaunch.spec.ranges import fold_names

    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("CHECK", no_wrap=True)
    table.add_column("", no_wrap=True)
    widest = _WIDEST_HOSTS if console.is_terminal else None
    table.add_column("HOSTS", overflow="fold", max_width=widest)
    table.add_column(" FOUND", overflow="fold")
    previous = None
    lines_of = Counter(line.topic for line in report.lines)
    listed = Counter(line.topic for line in report.lines for _ in line.cells)
    for line in report.lines:
        style, hosts = _STYLES[line.status], fold_names(line.cells)
        everyone = lines_of[line.topic] > 1 and listed[line.topic] == len(report.cluster.nodes)
        if widest and len(hosts) > widest and line.status == "ok" and everyone:
            hosts = f"{len(line.cells)} hosts, all but:"
        table.add_row(
            _plain(line.topic if line.topic != previous else ""),
            _plain(_MARKS[line.status], style),
            _plain(hosts, style),
            _indented(_plain(line.text, style)),
        )
        previous = line.topic
    console.print(table)
    marked = [one for one in _MARKS if one != "ok" and any(one == x.status for x in report.lines)]
    if marked:
        legend = ", ".join(f"{_MARKS[one]} = {one}" for one in marked)
        console.print(_plain(f"({legend})", "dim"))


def _indented(text: Text) -> Padding:
    from rich.padding import Padding

    return Padding(text, (0, 0, 0, 1), expand=False)


def _print_findings(console: Console, report: Report) -> None:
    from rich.table import Table

    from sshlaunch.notice import count
    from sshlaunch.spec.ranges import fold_names

    for _, hosts, problem in report.findings:
        text = problem.text if problem.of_all else f"{fold_names(hosts)}: {problem.text}"
        grid = Table.grid(padding=(0, 1, 0, 0))
        grid.add_column(no_wrap=True)
        grid.add_column(overflow="fold")
        grid.add_row(_plain(f"{problem.level}:", _STYLES[problem.level]), _plain(text))
        grid.add_row(_plain("hint:", "cyan"), _plain(problem.fix))
        console.print()
        console.print(grid)
    levels = [finding.problem.level for finding in report.findings]
    tally = [count(levels.count(one), one) for one in ("error", "warning") if one in levels]
    verdict = "a job would fail" if report.exit_code else "a job would run"
    console.print()
    console.print(_plain(f"{verdict}: {', '.join(tally) or 'no problem found'}", "bold"))


def _plain(text: str, style: str = "") -> Text:
    """Make text from a node safe to print: no markup, and no terminal control characters."""
    from rich.text import Text

    return Text("".join(c if c.isprintable() or c == "\n" else "?" for c in text), style)
