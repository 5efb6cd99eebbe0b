"""Reads the project's defaults, for the commands that take a job file."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sshlaunch.notice import Notice
from sshlaunch.output.terminal import Outlet
from sshlaunch.spec.options.projectfile import NAME, Unasked, with_project_file
from sshlaunch.wire.errors import InputError


@contextmanager
def with_defaults(options: Mapping[str, object]) -> Iterator[dict[str, object]]:
    """If the body finds no hosts or no command, its error says that there were no defaults."""
    options = with_project_file(options)
    if isinstance(options.get("job"), Unasked):  # also with --quiet, since it may be a stranger's
        Outlet(2).tell(Notice("info", f"reading {options['job']}"))
    try:
        yield options
    except InputError as error:
        if error.about == "missing option" and not os.path.isfile(NAME):
            error.hint = f"{error.hint}. This folder has no {NAME}"
        raise
