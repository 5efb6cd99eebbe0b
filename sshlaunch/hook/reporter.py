"""Tells the agent how this process ends, and answers its questions from a thread.

faulthandler's dump of all threads can crash a busy rank, so stacks come from
`sys._current_frames()`. Only when that thread cannot get the GIL does the agent send SIGURG, on
which faulthandler dumps the one thread that took the signal.
"""

from __future__ import annotations

import _thread
import atexit
import faulthandler
import os
import signal
import sys

from .agentsocket import AgentSocket, Descriptor
from .process import claimed_by_ancestor, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any, Callable

MAX_TRACEBACK = 16000
MAX_FRAMES = 200

orders: dict[str, Callable[[], object]] = {}  # what else the agent may ask of this process
rank: int | None = None
_agent: AgentSocket | None = None
_dump_file: Descriptor | None = None
_main_thread = _thread.get_ident()
_watching = False
_reported: BaseException | None = None


def connect(own_rank: int | None) -> None:
    global _agent, rank
    rank = own_rank
    shared = [] if rank is None else os.environ.get("_SSHLAUNCH_PIPES", "").split(",")
    # On a pipe that ranks share, one's text lands between another's text and its newline.
    inodes = {fd: str(os.fstat(fd).st_ino) for fd in (1, 2) if os.path.exists(fd)}
    streams = {fd: shared.index(inode) + 1 for fd, inode in inodes.items() if inode in shared}
    agent = AgentSocket()
    pipes = {stream: os.pipe() for stream in set(streams.values())}
    greeting = {"role": "hook", "pid": os.getpid(), "rank": rank, "streams": list(pipes)}
    agent.send(greeting, fds=[read_end for read_end, _ in pipes.values()])
    for fd, stream in streams.items():
        os.dup2(pipes[stream][1], fd)
    for fd in (end for pipe in pipes.values() for end in pipe):
        os.close(fd)
    if rank is not None and os.environ.get("_SSHLAUNCH_STDIN", str(rank)) != str(rank):
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    _agent = agent
    quietly(_start_dumps)
    # The thread inherits this mask, so signals still interrupt the job's own threads.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        _thread.start_new_thread(quietly, (_serve, agent))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _watch_for_the_end()


def tell(op: str, **facts: Any) -> None:
    # A rank's own children, such as an inference server, have nothing to say about the job.
    if _agent is None and not claimed_by_ancestor():
        connect(None)
    if _agent:
        _agent.send({"op": op, **facts})


def _start_dumps() -> None:
    global _dump_file
    path = os.path.join(os.environ["_SSHLAUNCH_SCRATCH"], f"stack.{os.getpid()}")
    _dump_file = Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    faulthandler.register(signal.SIGURG, _dump_file.number, all_threads=False)


def _stop_dumps() -> None:
    """faulthandler writes to a bare number, so it must not be left with one that nobody checks."""
    global _dump_file
    file, _dump_file = _dump_file, None
    if file:
        if not callable(signal.getsignal(signal.SIGURG)):  # or the job's handler would be removed
            faulthandler.unregister(signal.SIGURG)
        file.close()


def _watch_for_the_end() -> None:
    global _watching
    if _watching:
        return
    _watching = True
    previous = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        quietly(report, error)
        previous(kind, error, trace)

    sys.excepthook = excepthook
    atexit.register(quietly, _exiting)
    os.register_at_fork(after_in_child=lambda: quietly(_forget_parent))


def _forget_parent() -> None:
    """A forked DataLoader worker is not the rank."""
    global _agent, _main_thread
    agent, _agent, _main_thread = _agent, None, _thread.get_ident()
    if agent:
        agent.descriptor.close()
    _stop_dumps()


def report(error: BaseException | None) -> None:
    global _reported
    if _agent and error is not None and error is not _reported:
        _reported = error
        tell("error", **_describe(error))


def _exiting() -> None:
    if _agent:
        report(getattr(sys, "last_value", None))  # the job may have its own excepthook
        tell("exiting")


def _describe(error: BaseException) -> dict[str, Any]:
    import traceback

    text = "".join(traceback.format_exception(type(error), error, error.__traceback__))
    described: dict[str, Any] = {
        "type": type(error).__name__,
        "message": str(error)[:2000],
        "traceback": text[-MAX_TRACEBACK:],
    }
    if isinstance(error, SystemExit):
        described["code"] = error.code if isinstance(error.code, int) else int(bool(error.code))
    return described


def _exception_in_flight() -> dict[str, Any] | None:
    error = getattr(sys, "last_value", None)
    if error is None and hasattr(sys, "_current_exceptions"):  # Python 3.10
        error = sys._current_exceptions().get(_main_thread)
        if isinstance(error, tuple):  # before Python 3.12
            error = error[1]
    return {**_describe(error), "in_flight": True} if error is not None else None


def _main_stack() -> list[tuple[str, int, str]]:
    """Outermost first."""
    frame: FrameType | None = sys._current_frames().get(_main_thread)
    frames: list[tuple[str, int, str]] = []
    while frame is not None and len(frames) < MAX_FRAMES:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1]


def _serve(agent: AgentSocket) -> None:
    try:
        while True:
            request, _ = agent.receive()
            if _dump_file and not _dump_file.is_ours():
                _stop_dumps()
            quietly(_answer, agent, request)
    except EOFError:
        # The agent is gone, perhaps with its guardian, and a job must not outlive them.
        os.killpg(0, signal.SIGKILL)
    finally:
        _stop_dumps()


def _answer(agent: AgentSocket, request: dict[str, Any]) -> None:
    if request["op"] == "stack":
        agent.send({"op": "answer", "id": request["id"], "frames": _main_stack()})
    elif request["op"] == "exception":
        found = {"error": _exception_in_flight(), "frames": _main_stack()}
        agent.send({"op": "answer", "id": request["id"], **found})
    else:
        orders[request["op"]]()
