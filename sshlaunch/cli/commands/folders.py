"""`sshlaunch folders`: what our job folders take of the hosts' disks."""

from __future__ import annotations

import json
import re
import time
from typing import TYPE_CHECKING, Annotated

import typer

from sshlaunch.cli.options import with_options
from sshlaunch.spec.options.table import FOLDERS_OPTIONS

if TYPE_CHECKING:
    from sshlaunch.remote.folders import Folder

MOST_JOBS_SHOWN = 3


@with_options(*FOLDERS_OPTIONS)
def folders(
    options: dict[str, object],
    remove: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Remove this idle folder, with all its outputs."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the job folders and built environments on the hosts, with their sizes and jobs."""
    import asyncio

    from sshlaunch.cli.render.tables import print_table
    from sshlaunch.hosts.node import combine
    from sshlaunch.notice import Notice
    from sshlaunch.output.terminal import Outlet
    from sshlaunch.remote.folders import list_folders, remove_folders
    from sshlaunch.spec.build import build_hosts, build_viewer_spec

    build_hosts(options)  # check the hosts first: these errors do not mention a command
    spec = build_viewer_spec(options)
    if remove:
        notices, failures = asyncio.run(remove_folders(spec, remove))
    else:
        found, failures = asyncio.run(list_folders(spec))
        notices = [] if found or failures else [Notice("info", "the hosts have no job folders")]
        if as_json:
            print(json.dumps(list(map(_as_json, found)), indent=2))
        elif found:
            print_table(list(map(_as_row, found)), wrapped=["JOBS"])
    for notice in notices:
        Outlet(2).tell(notice)
    if failures:
        raise combine(failures, "cannot see the folders of every host" if failures[1:] else "")
    raise typer.Exit(int(any(notice.level == "error" for notice in notices)))


def _as_json(folder: Folder) -> dict[str, object]:
    is_environment = re.fullmatch(r"env-[0-9a-f]{16}", folder.name)
    return {
        "name": folder.name,
        "kind": "environment" if is_environment else "job" if folder.name else "code",
        "hosts": list(folder.paths),
        "paths": sorted({path for paths in folder.paths.values() for path in paths}),
        "size_bytes": folder.bytes,
        "jobs": [{"id": job, "name": name} for job, name in folder.jobs.items()],
        "last_used": folder.used,
        "in_use": folder.is_in_use,
    }


def _as_row(folder: Folder) -> dict[str, str]:
    from sshlaunch.spec.ranges import fold_names
    from sshlaunch.spec.units import format_size

    names = list(dict.fromkeys(reversed(folder.jobs.values())))
    more = f" and {len(names) - MOST_JOBS_SHOWN} more" if names[MOST_JOBS_SHOWN:] else ""
    used = time.strftime("%Y-%m-%d %H:%M", time.localtime(folder.used))
    return {
        "NAME": folder.name or "(the code of ended jobs)",
        "HOSTS": fold_names(folder.paths),
        "SIZE": format_size(folder.bytes),
        "LAST USED": "in use" if folder.is_in_use else used,
        "JOBS": ", ".join(names[:MOST_JOBS_SHOWN]) + more,
    }
