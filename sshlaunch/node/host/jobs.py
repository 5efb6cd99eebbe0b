"""The requests about this user's jobs on this host: list them, end one, or remove their files."""

from __future__ import annotations

import os
import signal
import time
import zlib

from ...files import disk
from ...wire.host import (
    Forget,
    Forgotten,
    Listings,
    ListJobs,
    NodeOverview,
    ReadOverview,
    Terminate,
    Vote,
    Voted,
)
from .. import paths, processes
from ..marks import JobMarks, update_marks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.link import Done, Route
    from ..loop import Loop

MENDING_SECONDS = 3.0  # a live agent repairs its folder once a second


def routes(loop: Loop) -> list[Route]:
    return [
        ListJobs.served_by(loop.threaded(_list_jobs)),
        ReadOverview.served_by(loop.threaded(_read_overview)),
        Terminate.served_by(loop.threaded(_terminate)),
        Forget.served_by(loop.threaded(_forget)),
        Vote.served_by(loop.threaded(_vote)),
    ]


def _list_jobs(_: ListJobs) -> Listings:
    deadline = time.monotonic() + MENDING_SECONDS
    for name in paths.live_folders():
        while not _has_manifest(paths.AttemptFolder(name)) and time.monotonic() < deadline:
            time.sleep(0.05)
    return {"jobs": list(filter(None, (folder.listing() for folder in paths.attempt_folders())))}


def _has_manifest(folder: paths.AttemptFolder) -> bool:
    try:
        with open(folder.manifest, "rb") as file:
            return bool(zlib.decompress(file.read())) and os.path.exists(folder.status)
    except (OSError, zlib.error):
        return False


def _read_overview(_: ReadOverview) -> NodeOverview:
    from .overview import read_overview

    return read_overview()


def _terminate(request: Terminate) -> Done:
    """This relies only on what every version shares: the marks, the status file, and SIGTERM."""
    update_marks(request.job, {"stopped": request.code})
    running = [
        one for one in paths.attempt_folders() if one.job == request.job and _is_running(one)
    ]
    for pid in processes.agents_of([folder.log for folder in running]):
        processes.send(pid, signal.SIGTERM)
    while any(map(_is_running, running)):
        time.sleep(0.05)
    return {}


def _forget(request: Forget) -> Forgotten:
    """A job's marks stay until they expire, so that a coordinator that wakes cannot restart it."""
    wanted = set(request.jobs)
    theirs = [folder for folder in paths.attempt_folders() if folder.job in wanted]
    running = {folder.job for folder in theirs if _is_running(folder)}
    for folder in theirs:
        if folder.job not in running:
            disk.remove_tree(folder.path)
    return {"running": sorted(running)}


def _vote(request: Vote) -> Voted:
    with JobMarks(request.job) as marks:
        return {"agrees": marks.vote(request.attempt, request.staying)}


def _is_running(folder: paths.AttemptFolder) -> bool:
    status = folder.read_status()
    return bool(status and status["phase"] != "finished" and folder.is_served())
