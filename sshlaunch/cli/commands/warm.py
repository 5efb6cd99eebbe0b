"""`sshlaunch warm`: list, or end, all that --warm keeps."""

from __future__ import annotations

import json
import sys
from typing import Annotated, Any

import typer

from sshlaunch.cli.render.tables import print_table

EXIT_SECONDS = 5.0


def warm(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    stop: Annotated[
        bool, typer.Option("--stop", help="End them all. Running jobs continue.")
    ] = False,
) -> None:
    """List or end the connections and processes that --warm keeps."""
    if stop:
        _stop()
    kept = (None if stop else _ask("list")) or {"daemon": None, "hosts": []}
    if as_json:
        print(json.dumps(kept, indent=2))
    elif kept["daemon"]:
        print_table(_rows(kept))
    elif not stop:
        _say("info", "nothing is warm")


def _ask(op: str) -> dict[str, Any] | None:
    from sshlaunch.warm.client.daemon_link import ask_daemon

    answer = ask_daemon({"op": op}) if sys.platform == "linux" else None
    if answer is None:
        return None
    connection, reply = answer
    with connection:
        if op == "stop" and not reply["jobs"]:
            _wait_for_exit(connection)
    return reply


def _wait_for_exit(connection: Any) -> None:
    import contextlib
    import time

    from sshlaunch.files.proc import stat_of
    from sshlaunch.warm.forking import peer_of

    deadline = time.monotonic() + EXIT_SECONDS
    with contextlib.suppress(OSError):
        while stat_of(peer_of(connection))[3] != "Z" and time.monotonic() < deadline:
            time.sleep(0.01)


def _stop() -> None:
    from sshlaunch.notice import count
    from sshlaunch.spec.ranges import fold_names

    reply = _ask("stop") or {"hosts": {}, "jobs": 0}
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


def _rows(kept: dict[str, Any]) -> list[dict[str, str]]:
    from sshlaunch.spec.units import format_duration, format_size

    def row(host: str, what: str, memory: int, until: str = "", python: str = "") -> dict[str, str]:
        size = format_size(memory) if memory else ""
        return {"HOST": host, "KEEPS": what, "MEMORY": size, "ENDS IN": until, "PYTHON": python}

    rows = [row("(here)", "the connections", kept["daemon"]["memory"])]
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
