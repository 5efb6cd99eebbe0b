"""Starts the agent as the child of a guardian process.

Both are subreapers: if either dies, the other cleans up the job. A parent-death signal is not
enough, because it does not reach grandchildren. If both die, the next agent finds the job's
processes by a variable.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import time

from ...files import disk
from ...wire import frames
from .. import processes
from ..paths import AttemptFolder
from .agent import Agent
from .upkeep import listen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ...wire.local import Listener
    from ...wire.status import Survivor


def start_agent(
    folder: AttemptFolder,
    lock: int,
    orphan_timeout: float,
    hook_files: dict[str, str],
    is_launch: bool,
) -> None:
    """Start the agent in the background. Its socket accepts connections when this returns.

    Only a launch gets a guardian. A later agent just serves what an earlier one has stored.
    """
    listener = listen(folder)
    log = os.open(folder.log, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    if os.fork() == 0:
        try:
            _leave_session(log)
            lifeline = None
            if is_launch:
                lifeline = _fork_under_guardian(folder, lock, listener)
            else:
                _clean_up_after_both(folder)
            processes.become_subreaper(processes.AGENT_NAME)
            Agent(folder, lock, listener, orphan_timeout, hook_files).run(lifeline)
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)
    listener.socket.close()
    os.close(log)
    os.close(lock)


def _leave_session(log: int) -> None:
    os.setsid()
    os.chdir("/")
    nothing = os.open(os.devnull, os.O_RDWR)
    for source, target in ((nothing, 0), (nothing, 1), (log, 2)):
        os.dup2(source, target)
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)


def _fork_under_guardian(folder: AttemptFolder, lock: int, listener: Listener) -> socket.socket:
    """Return only in the agent, with a socket that closes if the guardian dies."""
    processes.become_subreaper(processes.GUARDIAN_NAME)
    lifeline, held = socket.socketpair()
    agent = os.fork()
    if agent == 0:
        held.close()
        return lifeline
    listener.socket.close()
    lifeline.close()
    signal.signal(signal.SIGTERM, lambda *_: processes.send(agent, signal.SIGTERM))
    if os.waitpid(agent, 0)[1] != 0:
        _clean_up_after_agent(folder)
        _tell_peers(held, lock)
    os._exit(0)


def _clean_up_after_both(folder: AttemptFolder) -> None:
    """End a job that has outlived its agent and its guardian, as after `pkill -9 sshlaunch`."""
    status = folder.read_status()
    if status and status["phase"] != "finished":
        processes.claim_strays(folder.socket)
        if processes.descendants():
            _clean_up_after_agent(folder)


def _clean_up_after_agent(folder: AttemptFolder) -> None:
    survivors: list[Survivor] = []
    processes.claim_strays(folder.socket)  # warm forks and containers are not our descendants
    if os.path.exists(folder.container):
        from ..container.removal import remove_after_agent

        remove_after_agent(folder.container)
    for pause in processes.kill_descendants(survivors):
        time.sleep(pause)
        processes.reap()
    status = folder.read_status()
    if status is None:
        disk.remove_tree(folder.path)
    elif status["phase"] != "finished":
        crash = (
            os.pread(2, 2000, max(0, os.fstat(2).st_size - 2000)).decode(errors="replace").strip()
        )
        detail = f"its agent crashed:\n{crash}" if crash else "its agent was killed"
        stop = status["stop"] or {"reason": "lost", "detail": detail}
        folder.write_status({**status, "phase": "finished", "stop": stop, "survivors": survivors})


def _tell_peers(lifeline: socket.socket, lock: int) -> None:
    """Tell the other nodes to stop, because a detached job may have no coordinator to do that."""
    settings = frames.Decoder().feed(lifeline.recv(4096))
    if settings and os.fork() == 0:  # fork, because a keeper waits for the guardian to exit
        from ..job.peers import spread_stop

        os.close(lock)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        spread_stop(frames.decode(settings[0][1]))
