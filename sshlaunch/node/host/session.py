"""The process that sshd started. It finds or starts the job's agent, and hands it the link.

The agent then reads and writes the SSH channel's own descriptors, so no byte is relayed. This
process stays alive only because sshd would close the channel without it. A first launch, a
reconnect and a takeover all start here.
"""

from __future__ import annotations

import os
import socket
import sys
import time
import zlib

from ...files import disk
from ...wire import VERSION, Refusal, frames
from .. import paths
from ..channel import DESCRIPTOR
from ..marks import update_marks
from ..paths import JobFolder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire import messages
    from ...wire.transfer import Transfer

MENDING_SECONDS = 3.0  # a live agent repairs its folder once a second
SOCKET_PATIENCE = 15.0  # a guardian may take this long to clean up


def main(hook_files: dict[str, str]) -> None:
    try:
        # This stdin never reads ahead, so any request that follows is left for the agent.
        size, _ = frames.HEADER.unpack(sys.stdin.buffer.read(frames.HEADER.size))
        request: messages.Opening | Transfer
        request = frames.decode(sys.stdin.buffer.read(size))
        if request["op"] == "list":
            _answer({"op": "hello", "version": VERSION, "jobs": _list_jobs()})
        elif request["op"] == "transfer":
            from .copying import Server

            Server().run()
        elif request["op"] == "hold":
            from ...warm.node.session import hold

            hold(request, hook_files, _answer)
        else:
            _join(JobFolder(request["folder"]), request, hook_files)
    except Refusal as refusal:
        _answer(
            {
                "op": "hello",
                "version": VERSION,
                "error": refusal.message,
                "hint": refusal.hint,
                "temporary": refusal.temporary,
            }
        )
    except OSError as error:
        # Another coordinator may be letting the agent go, and removing its folder, just now.
        is_leaving = isinstance(error, (ConnectionError, FileNotFoundError))
        text = f"the agent cannot start: {error}"
        _answer({"op": "hello", "version": VERSION, "error": text, "temporary": is_leaving})
    finally:
        os._exit(0)  # any other status would have the shell try the next Python


def _answer(report: messages.Report) -> None:
    with open(1, "wb", closefd=False) as link:
        link.write(frames.encode(report))


def _list_jobs() -> list[messages.Listing]:
    deadline = time.monotonic() + MENDING_SECONDS
    for name in paths.live_folders():
        while not _has_manifest(JobFolder(name)) and time.monotonic() < deadline:
            time.sleep(0.05)
    return list(filter(None, (folder.listing() for folder in paths.job_folders())))


def _has_manifest(folder: JobFolder) -> bool:
    try:
        with open(folder.manifest, "rb") as file:
            return bool(zlib.decompress(file.read())) and os.path.exists(folder.status)
    except (OSError, zlib.error):
        return False


def _join(folder: JobFolder, request: messages.Join, hook_files: dict[str, str]) -> None:
    fresh = request["op"] == "create"
    if fresh:
        paths.remove_expired()
        folder.create()
    connection = _connect(folder, fresh, request, hook_files)
    # This process updates the marks, as the agent may be gone or come from the first release.
    _answer({"op": "marks", "marks": update_marks(folder.job, request["marks"])})
    if connection is None:
        _answer({"op": "hello", "version": VERSION, "gone": True})
        return
    link = DESCRIPTOR.pack(0) + DESCRIPTOR.pack(1)
    greeting = frames.encode({**request, "role": "link"})
    connection.sendmsg([greeting], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, link)])
    if connection.recv(1):  # the agent is exiting; keep the link open until its guardian exits too
        try:
            os.wait()
        except ChildProcessError:
            return


def _connect(
    folder: JobFolder, fresh: bool, request: messages.Join, hook_files: dict[str, str]
) -> socket.socket | None:
    deadline = time.monotonic() + SOCKET_PATIENCE
    while time.monotonic() < deadline:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(folder.socket) == 0:
            return connection
        connection.close()
        try:
            is_alive = not fresh and folder.name in paths.live_folders()
            lock = None if is_alive else folder.try_lock()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if lock is None:
            time.sleep(0.05)  # an agent is starting or repairing, or its guardian is cleaning up
            folder.locate()
        elif fresh or folder.read_status():
            from ..agent.guardian import start_agent

            start_agent(folder, lock, request, hook_files)
            fresh = False
        else:
            disk.remove_tree(folder.path)
            return None
    hint = "on that node, send SIGTERM to the job's sshlaunch-agent process to stop the job"
    raise Refusal(f"the job's agent does not answer at {folder.socket}", hint, temporary=True)
