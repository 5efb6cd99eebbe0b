"""Notices input that the job does not get. Nothing is read: it may be for a `while read` loop."""

from __future__ import annotations

import os
import re
import select
import stat
from dataclasses import replace

from sshlaunch.spec.checks import Objection, enforce
from sshlaunch.spec.model import JobSpec
from sshlaunch.wire.errors import InputError

# Commands that do nothing but read their input: `bash -s`, `python -`, `cat > file`. Most of them
# would take a failed read for the end, and succeed.
_READER = re.compile(
    r"(\S*/)?((ba|da|z|k)?sh( -\w+)*( -\w*s\w*( .*)?)?|python[\d.]*( -[^\WVh]+)*( -( .*)?)?"
    r"|cat( *>.*)?|tee( .*)?)"
)


def note_unsent_input(spec: JobSpec) -> JobSpec:
    """If we were given input and the job is not, make its reads fail, as nohup does."""
    if spec.stdin is not None or "unsent-input" in spec.allow:
        return spec
    has_input = _has_input()
    command = " ".join(spec.command.argv)
    if (has_input or os.isatty(0)) and _READER.fullmatch(command) and "<" not in command:
        text = "the command reads its stdin, which does not get your input"
        fix = "send it to one node or rank with --stdin 0, name a script to run it on every node"
        enforce([Objection("unsent-input", text, fix)], (), InputError)
    return replace(spec, has_unsent_input=has_input)


def _has_input() -> bool:
    """A pipe counts until it has ended, since its writer may be slow."""
    info = os.fstat(0)
    if stat.S_ISREG(info.st_mode):
        return os.lseek(0, 0, os.SEEK_CUR) < info.st_size
    poll = select.poll()
    poll.register(0, select.POLLIN)
    is_pipe = stat.S_ISFIFO(info.st_mode) or stat.S_ISSOCK(info.st_mode)
    return is_pipe and poll.poll(0) != [(0, select.POLLHUP)]
