"""Reads the project's defaults, for the commands that take a job file."""

from __future__ import annotations

from collections.abc import Mapping

from sshlaunch.notice import Notice
from sshlaunch.output.terminal import Outlet
from sshlaunch.spec.options.projectfile import Unasked, with_project_file


def with_defaults(options: Mapping[str, object]) -> dict[str, object]:
    options = with_project_file(options)
    if isinstance(options.get("job"), Unasked):  # also with --quiet, since it may be a stranger's
        Outlet(2).tell(Notice("info", f"reading {options['job']}"))
    return options
