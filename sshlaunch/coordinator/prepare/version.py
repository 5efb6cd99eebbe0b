"""Keeps a sweep without --sync to one version of its code: the one that its first job found."""

from __future__ import annotations

import contextlib
import os
import threading

from sshlaunch.files.disk import read_json, write_json
from sshlaunch.files.project import CONFIG_ENDINGS
from sshlaunch.notice import some_of
from sshlaunch.paths import queue_path
from sshlaunch.plan.differences import Surveyed
from sshlaunch.spec.model import JobSpec, Queued
from sshlaunch.wire.errors import DiskFull, Refused

CHANGED = "code version"  # what the error is about
_CODE_ENDINGS = (".py", ".sh", ".bash", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".so")
_turn = threading.Lock()  # the jobs of a sweep start in one process


def has_one_version(spec: JobSpec) -> bool:
    is_sweep = bool(spec.queued and spec.queued.values)
    return is_sweep and not (spec.sync or spec.dry_run or "other-code" in spec.allow)


def allow_any_version(queued: Queued) -> None:
    write_json(_path(queued), "any")


def require_same_version(queued: Queued, command: str, nodes: Surveyed) -> None:
    """A config that appears after the first job may be an output, and so does not count."""
    with _turn:
        known = None
        with contextlib.suppress(OSError, ValueError):
            known = read_json(_path(queued))
        if known == "any":
            return
        endings = _CODE_ENDINGS if known is not None else (*_CODE_ENDINGS, *CONFIG_ENDINGS)
        version = dict(known or {})
        for host, facts in nodes:
            found = {name: one for name, one in facts.checksums.items() if one is not None}
            for name in found:
                if name.endswith(endings) or os.path.basename(name) == os.path.basename(command):
                    version.setdefault(name, found[name])
            if changed := [name for name in found if version.get(name, found[name]) != found[name]]:
                raise Refused(
                    f"{some_of(changed)} on {host.host} has changed since the sweep began",
                    "undo that change, or go on with what is there:"
                    f" `sshlaunch rerun {queued.group or queued.batch} --allow other-code`",
                    about=CHANGED,
                )
        try:
            if version != known:
                write_json(_path(queued), version)
        except OSError as error:
            raise DiskFull(
                f"cannot write {_path(queued)}: {error.strerror}", about="records"
            ) from None


def _path(queued: Queued) -> str:
    return queue_path(queued.machine, "versions", queued.batch)
