"""Serves the requests about job folders. Those that need no job are answered here."""

from __future__ import annotations

import contextlib
import os
import re
import time
from itertools import starmap

from ...files.digests import hash_in
from ...files.tree import is_log
from ...wire.errors import Refused
from ...wire.folder import (
    ENVIRONMENT,
    BuildEnvironment,
    BuildFacts,
    CommitCode,
    LeaveFolder,
    ListFolders,
    LookAtFolder,
    LookAtPlatform,
    PrepareBuild,
    ReadCode,
    RemoveFolder,
    SetHold,
    TakeFolder,
)
from . import makers
from .environments import Environments, look_at_platform
from .history import History
from .ledger import Ledger, ledger_path
from .makers import UNNOTED
from .orders import OrderFile
from .place import OWN, JobFolder, all_roots, folder_around, make_root, names_in, root_for
from .record import CodeRecord
from .store import Store
from .update import remove_files
from .use import FolderUse, find

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.folder import FolderState, Looked, Removed, StoredCode, Usage, Usages
    from ...wire.link import Done, Route
    from ..loop import Loop

MOST_NAMED = 100
LOOKS = 10


def routes(loop: Loop, use: FolderUse) -> list[Route]:
    return [
        LookAtFolder.served_by(loop.threaded(look)),
        TakeFolder.served_by(loop.threaded(use.take)),
        CommitCode.served_by(loop.threaded(use.commit)),
        LeaveFolder.heard_by(lambda _: use.release()),
        ReadCode.served_by(loop.threaded(read_code)),
        SetHold.served_by(loop.threaded(set_hold)),
        ListFolders.served_by(loop.threaded(list_folders)),
        RemoveFolder.served_by(loop.threaded(remove)),
        LookAtPlatform.served_by(loop.threaded(look_at_platform)),
        PrepareBuild.served_by(loop.threaded(_prepare_build)),
        BuildEnvironment.served_by(loop.threaded(_build)),
    ]


def _prepare_build(request: PrepareBuild) -> BuildFacts:
    from .building import prepare

    return prepare(request)


def _build(request: BuildEnvironment) -> Done:
    from .building import build

    return build(request)


def look(request: LookAtFolder) -> Looked:
    names = [request.name]
    if request.is_project:  # a version before format 2 gave a project NAME-2, NAME-3, and so on
        numbered = re.compile(re.escape(request.name) + "-[1-9][0-9]{0,6}")
        names += filter(numbered.fullmatch, names_in(root_for(None)))
    folders = (find(name, request.root) for name in names)
    return {"folders": [_state(folder, request) for folder in folders if folder.is_known()]}


def _state(folder: JobFolder, request: LookAtFolder) -> FolderState:
    with folder.turn():
        record = CodeRecord(folder)
        history = History(record)
        has_outputs, ledger = (
            record.has_outputs(),
            Ledger(ledger_path(folder.path, folder), folder.path),
        )
        foreign = history.foreign(request.series) if request.series else {}
        overwritten = [
            (name, one["job"])
            for name, one in sorted(foreign.items())
            if one["was_ours"] and one["is_news"] and not is_log(name)
        ]
        return {
            **OrderFile(folder.file(".order")).state(folder.path),
            "name": folder.name,
            "has_outputs": has_outputs,
            "has_only_copies": has_outputs
            and not any(starmap(ledger.is_by_a_job, record.outputs(with_environments=False))),
            "is_project": record.kind == "project",
            "is_elsewhere": bool(request.root) and folder.root != root_for(request.root),
            "used": record.last_used(),
            "is_in_use": folder.is_locked(".use"),
            "brought_by": record.brought_by,
            "latest": {job: history.jobs[job]["name"] for job in history.latest if job != UNNOTED},
            "holds": history.waiting(),
            "overwritten": dict(overwritten[:MOST_NAMED]),
        }


def read_code(request: ReadCode) -> StoredCode:
    folder = folder_around(request.workdir)
    if folder is None:
        raise Refused(f"{request.workdir} is no longer in a job folder")
    record, store = CodeRecord(folder), Store(folder.root)
    files = (one for name, one in record.code["files"].items() if name not in record.code["links"])
    return {
        "name": folder.name,
        "kind": record.kind or "own",
        "inside": folder.inside(request.workdir),
        "code": record.code,
        "sizes": {one: os.path.getsize(f"{store.path}/{one}") for one in map(hash_in, files)},
        "store": store.path,
    }


def set_hold(request: SetHold) -> Done:
    folder, hold = find(request.name, request.root), request.hold
    if hold["jobs"]:
        make_root(folder.root)
    if hold["jobs"] or folder.is_known():
        with folder.turn():
            history = History(CodeRecord(folder))
            history.holds[hold["id"]] = hold
            history.drop_holds(())
            history.save()
    return {}


def list_folders(request: ListFolders) -> Usages:
    usages = []
    for root in all_roots(request.root):
        for folder in (JobFolder(f"{root}/{name}") for name in names_in(root)):
            with contextlib.suppress(FileNotFoundError):
                history = History(CodeRecord(folder))
                usage = _usage(folder.name, folder.path, root)
                with contextlib.suppress(OSError):
                    usage["used"] = max(usage["used"], os.stat(folder.file(".order")).st_mtime)
                gone = {UNNOTED, *history.removed}
                usage["jobs"] = {k: one["name"] for k, one in history.jobs.items() if k not in gone}
                usage["is_in_use"], usage["holds"] = _is_in_use(folder), history.waiting()
                usages.append(usage)
        environments = Environments(root)
        for name in environments.names():
            with contextlib.suppress(FileNotFoundError):
                usage = _usage(name, f"{environments.path}/{name}", environments.path)
                usages.append({**usage, "is_in_use": environments.is_in_use(name)})
        Store(root).tidy()
        with contextlib.suppress(FileNotFoundError):
            if os.listdir(Store(root).path):
                usages.append(_usage("", Store(root).path, root))
    return {"folders": usages}


def _is_in_use(folder: JobFolder) -> bool:
    """Look again, since a host that shares the home may have had the turn for the same look."""
    for _ in range(LOOKS):
        if not folder.is_busy():
            return False
        time.sleep(0.005)
    return True


def _usage(name: str, path: str, root: str) -> Usage:
    top = os.lstat(path)
    blocks, used = {top.st_ino: top.st_blocks}, top.st_mtime
    for folder, folders, files in os.walk(path):
        for one in (*folders, *files):
            with contextlib.suppress(OSError):
                info = os.lstat(f"{folder}/{one}")
                blocks[info.st_ino], used = info.st_blocks, max(used, info.st_mtime)
    return {
        "name": name,
        "root": root,
        "path": path,
        "bytes": 512 * sum(blocks.values()),
        "used": used,
        "jobs": {},
        "is_in_use": False,
        "holds": [],
    }


def remove(request: RemoveFolder) -> Removed:
    """Several hosts that share a home may all get here."""
    above, name = os.path.split(request.path)
    for environments in map(Environments, all_roots(None) if name.startswith(ENVIRONMENT) else ()):
        if above == environments.path:
            return _kept(None if environments.remove(name) else "a job is using it")
    folder = folder_around(request.path)
    if folder is None and os.path.isdir(f"{os.path.dirname(request.path)}/{OWN}"):
        folder = JobFolder(request.path)  # it has lost its record
    if folder is None:
        return _kept("it is not a job folder" if os.path.lexists(request.path) else None)
    try:
        with folder.turn():
            record = CodeRecord(folder)
            history = History(record)
            if holds := history.waiting(but=request.void_holds):
                why = f"the queued job {holds[0]['name']} will use it"
                return {"kept": why, "may_pass": True, "holds": holds}
            if folder.is_open():
                return _kept("a job or a command is using it", may_pass=True)
            kept = None
            if request.jobs is None:
                folder.remove()
            elif folder.is_known():
                kept = _remove_outputs(
                    record, history, request.jobs, request.is_shared_with_unnoted
                )
    except OSError as error:
        return _kept(f"{error.filename}: {error.strerror}", may_pass=True)
    Store(folder.root).tidy()
    return _kept(kept)


def _kept(why: str | None, *, may_pass: bool = False) -> Removed:
    return {"kept": why, "may_pass": may_pass, "holds": []}


def _remove_outputs(
    record: CodeRecord, history: History, jobs: list[str], is_shared_with_unnoted: bool
) -> str | None:
    """Remove what these jobs alone have made, and the folder after its last job."""
    named = {job if job in history.jobs else UNNOTED for job in jobs}
    removed = {*history.removed, *named} - ({UNNOTED} if is_shared_with_unnoted else set())
    if removed >= history.jobs.keys():
        record.folder.remove()
        return None
    alone, shared = makers.made_by(history.outputs(), named, removed)
    remove_files(record, alone, history.workdirs())
    history.removed = sorted(removed)
    history.settle(is_in_use=True, forgets=alone)
    for name, job in sorted(shared.items()):
        other = "an earlier job" if job == UNNOTED else f"job {job}"
        more = f" and {len(shared) - 1} more" * (len(shared) > 1)
        return f"{other} has written {name}{more} too"
    return None
