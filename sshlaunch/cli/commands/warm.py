"""`sshlaunch warm`: list, or end, all that --warm keeps."""

from __future__ import annotations

import json
import sys
from typing import Annotated, Any

import typer

from sshlaunch.cli.render.tables import print_table
from sshlaunch.wire.warm import Kept


def warm(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    stop: Annotated[
        bool, typer.Option("--stop", help="End them all. Running jobs continue.")
    ] = False,
) -> None:
    """List or end the connections and processes that --warm keeps."""
    if stop:
        _stop()
    kept = (None if stop else _list()) or {"daemon": None, "hosts": []}
    if as_json:
        print(json.dumps(kept, indent=2))
    elif kept["daemon"]:
        print_table(_rows(kept))
    elif not stop:
        _say("info", "nothing is warm")


def _list() -> Kept | None:
    from sshlaunch.warm.client.daemon_link import list_kept

    return list_kept() if sys.platform == "linux" else None


def _stop() -> None:
    from sshlaunch.notice import count
    from sshlaunch.spec.ranges import fold_names
    from sshlaunch.warm.client.daemon_link import retire

    reply = retire() if sys.platform == "linux" else None
    if reply is None:
        return
    if silent := [host for host, has_answered in reply["hosts"].items() if not has_answered]:
        text = (
            f"{fold_names(silent)}: no answer; its warm processes end by themselves within a minute"
        )
        _say("warning", text)
    if reply["jobs"]:
        _say("info", f"the connections of {count(reply['jobs'], 'running job')} stay open for now")


def _say(level: Any, text: str) -> None:
    from sshlaunch.notice import Notice
    from sshlaunch.output.terminal import Outlet

    Outlet(2).tell(Notice(level, text))


def _rows(kept: Kept) -> list[dict[str, str]]:
    from sshlaunch.spec.units import format_duration, format_size

    def row(host: str, what: str, memory: int, until: str = "", python: str = "") -> dict[str, str]:
        size = format_size(memory) if memory else ""
        return {"HOST": host, "KEEPS": what, "MEMORY": size, "ENDS IN": until, "PYTHON": python}

    rows = [row("(here)", "the connections", (kept["daemon"] or {})["memory"])]
    for host in sorted(kept["hosts"], key=lambda host: host["host"]):
        left = host["expires_in"]
        until = "in use" if left is None else format_duration(round(left))
        if not host["processes"]:
            what = "a connection" if host["is_reachable"] else "(no answer)"
            rows.append(row(host["host"], what, 0, until))
        for one in host["processes"]:
            what = ", ".join(["torch", *one["preload"]]) + ("" if one["is_ready"] else " (loading)")
            rows.append(row(host["host"], what, one["memory"], until, one["python"]))
    return rows
