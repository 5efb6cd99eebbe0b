"""Keeps a sweep without --sync to one version of its code: the one that its first job found."""

from __future__ import annotations

import contextlib
import os
import re
import threading
from typing import Any

from sshlaunch.files.disk import read_json, write_json
from sshlaunch.files.project import CONFIG_ENDINGS
from sshlaunch.notice import some_of
from sshlaunch.paths import queue_path
from sshlaunch.plan.differences import Surveyed
from sshlaunch.plan.folders import has_job_folder
from sshlaunch.spec.model import JobSpec
from sshlaunch.wire.errors import CHANGED, DiskFull, Refused

_OUTPUT = re.compile(r"(?i)(?:--|\s)[\w.-]*(?:out|result|save|dump|metric)[\w-]*[ =](\S+)")
_CODE_ENDINGS = (".py", ".sh", ".bash", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".so")
_turn = threading.Lock()  # the jobs of a sweep start in one process


def has_one_version(spec: JobSpec) -> bool:
    is_sweep = bool(spec.queued and spec.queued.values)
    return is_sweep and not (spec.sync or spec.dry_run or "other-code" in spec.allow)


def allow_any_version(spec: JobSpec) -> None:
    write_json(_path(spec), "any")


def require_same_version(spec: JobSpec, nodes: Surveyed, *, is_first: bool) -> None:
    """A config counts for each host by itself. One that appears there later may be an output."""
    words = " ".join(spec.command.argv)
    outputs = {os.path.normpath(one) for one in _OUTPUT.findall(words)}
    with _turn:
        known: Any = {}
        with contextlib.suppress(OSError, ValueError):
            known = read_json(_path(spec))
        if known == "any":
            return
        version = dict(known)
        for host, facts in nodes:
            changed, is_new_host = [], f"{host.login} " not in version
            version[f"{host.login} "] = 0
            for name, checksum in facts.checksums.items():
                is_command = os.path.basename(name) == os.path.basename(spec.command.argv[0])
                is_code = is_command or name.endswith(_CODE_ENDINGS)
                key = name if is_code else f"{host.login} {name}"
                is_config = is_new_host and name.endswith(CONFIG_ENDINGS) and name not in outputs
                if checksum is not None and (is_code or is_config):
                    version.setdefault(key, checksum)
                changed += [name] * (checksum not in (None, version.get(key, checksum)))
            if changed:
                text = f"{some_of(changed)} on {host.host} is not what the sweep began with"
                raise Refused(text, _way_on(spec, is_first), about=CHANGED)
        try:
            if version != known:
                write_json(_path(spec), version)
        except OSError as error:
            text = f"cannot write {_path(spec)}: {error.strerror}"
            raise DiskFull(text, about="records") from None


def _way_on(spec: JobSpec, is_first: bool) -> str:
    assert spec.queued
    jobs = f"{'' if is_first else '--failed '}{spec.queued.group or spec.queued.batch}"
    way = f"go on with what is there: `sshlaunch rerun {jobs} --allow other-code`"
    return f"undo that change, or {way}" if is_first else way


def _path(spec: JobSpec) -> str:
    """With --in and a sweep, each job folder has code of its own."""
    assert spec.queued
    sweep = None if has_job_folder(spec) else spec.queued.group
    return queue_path(spec.queued.machine, "versions", sweep or spec.queued.batch)
