"""Finds or starts a job's agent, and hands it the link: for a launch, a reconnect or a takeover.

The agent then reads and writes the SSH channel's own descriptors, so no byte is relayed. The
session stays alive only because sshd would close the channel without it.
"""

from __future__ import annotations

import os
import time

from ...files import disk
from ...wire import local
from ...wire.errors import Refused
from ...wire.session import Adopt, MarksChanged
from .. import paths
from ..marks import update_marks
from ..paths import AttemptFolder

TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket

    from ...wire.link import Link
    from ...wire.session import Join, Joined

SOCKET_PATIENCE = 15.0  # a guardian may take this long to clean up


def join(link: Link, request: Join, hook_files: dict[str, str]) -> Joined:
    """Return only if the node has no such attempt."""
    folder = AttemptFolder(request.folder)
    try:
        if request.creates:
            paths.remove_expired()
            folder.create()
        connection = _connect(folder, request, hook_files)
        link.send(MarksChanged(marks=update_marks(folder.job, {})))
    except OSError as error:
        # Another coordinator may be letting the agent go, and removing its folder, just now.
        is_leaving = isinstance(error, (ConnectionError, FileNotFoundError))
        raise Refused(f"the agent cannot start: {error}", temporary=is_leaving) from None
    if connection is None:
        return {"is_gone": True}
    try:
        local.BlockingLink(connection).call(Adopt(fds=[0, 1], data=link.take_unread()))
        os.wait()  # the agent is exiting; keep the link open until its guardian has exited too
    finally:
        os._exit(0)


def _connect(
    folder: AttemptFolder, request: Join, hook_files: dict[str, str]
) -> socket.socket | None:
    deadline, is_new = time.monotonic() + SOCKET_PATIENCE, request.creates
    while time.monotonic() < deadline:
        try:
            return local.connect(folder.socket)
        except OSError:
            pass
        try:
            is_alive = not is_new and folder.name in paths.live_folders()
            lock = None if is_alive else folder.try_lock()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if lock is None:
            time.sleep(0.05)  # an agent is starting or repairing, or its guardian is cleaning up
            folder.locate()
        elif is_new or folder.read_status():
            from ..agent.guardian import start_agent

            start_agent(folder, lock, request.orphan_timeout, hook_files, is_launch=is_new)
            is_new = False
        else:
            disk.remove_tree(folder.path)
            return None
    hint = "on that node, send SIGTERM to the job's sshlaunch-agent process to stop the job"
    raise Refused(f"the job's agent does not answer at {folder.socket}", hint, temporary=True)
