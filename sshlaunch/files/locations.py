"""The folders of ours on a node. The launcher has the same private folder."""

from __future__ import annotations

import os
import stat

from ..wire.errors import Refused

BASES = ("/var/tmp", "/tmp")  # for the private folder, which `node.paths` divides
_DATA = "~/.local/share/sshlaunch"
JOB_FOLDERS = f"{_DATA}/sync"  # unless --sync-root names another place
ROOTS = f"{_DATA}/roots"  # a link to each such place
ORDERS = f"{_DATA}/orders"  # the ranks of the last start in each folder that is no job folder
LEDGERS = f"{_DATA}/shared"  # what has been exchanged in folders that are no job folders
STAND_INS = f"{_DATA}/folders"  # launch folders that could not be made at their own paths
HOMES = f"{_DATA}/homes"  # the homes that containers see
LEASES = "/var/tmp/sshlaunch-gpus"  # shared by all users


def private_root() -> str:
    """Return this user's folder on this machine, created if needed and checked to be private."""
    problems = []
    for base in BASES:
        path = f"{base}/sshlaunch-{os.getuid()}"
        try:
            if not os.path.lexists(path):
                os.makedirs(path, 0o700, exist_ok=True)
            info = os.lstat(path)
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
            continue
        if stat.S_ISDIR(info.st_mode) and info.st_uid == os.getuid() and not info.st_mode & 0o077:
            return path
        problems.append(f"{path} is not a private folder of this user")
    raise Refused("; ".join(problems), "remove that folder, or make room for it")
