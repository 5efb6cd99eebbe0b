"""The node's side of `rm`: removes what ended jobs have left here.

A job's marks stay until they expire, so that a coordinator that wakes up later cannot restart it.
"""

from __future__ import annotations

import fcntl
import os
import shutil

from ...files import disk
from ...files.copies import copy_around, lock, own_file
from .. import paths

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire import queue


def forget(request: queue.Forget) -> queue.Forgotten:
    wanted = set(request["jobs"])
    theirs = [folder for folder in paths.job_folders() if folder.job in wanted]
    running = {folder.job for folder in theirs if _is_running(folder)}
    for folder in theirs:
        if folder.job not in running:
            disk.remove_tree(folder.path)
    reasons = {path: _remove_copy(path) for path in request["copies"]}
    return {"running": sorted(running), "kept": {path: why for path, why in reasons.items() if why}}


def _is_running(folder: paths.JobFolder) -> bool:
    status = folder.read_status()
    return bool(status and status["phase"] != "finished" and folder.is_served())


def _remove_copy(path: str) -> str | None:
    """Return why the copy stays, or None. Several hosts that share a home may all get here."""
    copy = copy_around(path)
    if copy is None:
        return "it is not a synced copy" if os.path.lexists(path) else None
    use = lock(copy, ".use", fcntl.LOCK_EX | fcntl.LOCK_NB)
    if use is None:
        return "another job is using it"
    try:
        if os.path.lexists(copy):
            shutil.rmtree(copy)
        for suffix in (".json", ".pushed"):
            disk.remove_tree(own_file(copy, suffix))
    except OSError as error:
        return f"{error.filename}: {error.strerror}"
    finally:
        os.close(use)
    return None
