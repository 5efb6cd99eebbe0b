"""Tells the agent how this process ends, and answers its questions from a thread.

faulthandler's dump of all threads can crash a busy rank, so stacks come from
`sys._current_frames()`. Only when that thread cannot get the GIL does the agent send SIGURG, on
which faulthandler dumps the one thread that took the signal.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import _warnings
import atexit
import faulthandler
import os
import re
import sys

from ..wire.hook import (
    EndThread,
    Exiting,
    Fork,
    Interrupt,
    Interrupted,
    Note,
    OtherGpus,
    Raised,
    ReadStack,
    Register,
    Whereabouts,
)
from ..wire.link import Dispatcher
from . import errors, threads
from .agentsocket import AgentSocket, Descriptor
from .process import claimed_by_ancestor, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any, Callable, Mapping

    from ..wire.link import Done, Request
    from ..wire.status import Program

MAX_FRAMES = 200
RETRIED = "_SSHLAUNCH_RETRIED"  # torchrun's hook sets this for its workers
# The first match is reported. The earlier libraries often import the later ones.
LIBRARIES = ("lightning", "pytorch_lightning", "transformers.trainer", "accelerate", "deepspeed")

orders = Dispatcher()  # for the agent's requests
rank: int | None = None
meter: Callable[[AgentSocket], object] | None = None  # runs until the agent sends a request
early_notes: list[str] = []  # those of a warm process, for its forks to send
is_fork = False  # whether this process is a fork of a warm process
_agent: AgentSocket | None = None
_dump_file: Descriptor | None = None
_main_thread = _thread.get_ident()
_watching = False
_reported: BaseException | None = None


def connect(own_rank: int | None, fork: Fork | None = None, loads_for: int = 0) -> None:
    """A DataLoader's worker gives the pid of the process that it `loads_for`."""
    global _agent, rank, is_fork
    rank, is_fork = own_rank, fork is not None
    shared = [] if rank is None else os.environ.get("_SSHLAUNCH_PIPES", "").split(",")
    # Give the rank its own pipes. On a shared pipe, the lines of different ranks get mixed.
    inodes = {fd: str(os.fstat(fd).st_ino) for fd in (1, 2) if os.path.exists(fd)}
    streams = {fd: shared.index(inode) + 1 for fd, inode in inodes.items() if inode in shared}
    agent = AgentSocket()
    pipes = {stream: os.pipe() for stream in set(streams.values())}
    agent.dispatcher = orders
    agent.send(
        Register(
            pid=os.getpid(),
            rank=rank,
            streams=list(pipes),
            fds=[read_end for read_end, _ in pipes.values()],
            fork=fork,
            loads_for=loads_for,
        )
    )
    for fd, stream in streams.items():
        os.dup2(pipes[stream][1], fd)
    for fd in (end for pipe in pipes.values() for end in pipe):
        os.close(fd)
    if rank is not None and os.environ.get("_SSHLAUNCH_STDIN", str(rank)) != str(rank):
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
    _agent = agent
    quietly(_start_dumps)
    threads.start(_serve, agent)
    _watch_for_the_end()
    mention_gpus()


def tell(report: Request[Done]) -> None:
    # A rank's own children, such as an inference server, do not report to the agent.
    if _agent is None and not claimed_by_ancestor():
        connect(None)
    if _agent:
        _agent.send(report)


def note(text: str) -> None:
    if "_SSHLAUNCH_PARENT" in os.environ:
        early_notes.append(text)
    else:
        tell(Note(text=text))


def about_program() -> Program:
    library = next((name for name in LIBRARIES if name in sys.modules), "")
    module = getattr(sys.modules["__main__"], "__spec__", None)
    program = f"-m {module.name}" if module else sys.argv[0] * sys.argv[0].endswith(".py")
    return {"program": program, "library": library}


def mention_gpus() -> None:
    given, visible = os.environ.get("_SSHLAUNCH_GPUS"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if given and visible != given and (visible is not None or "torch" in sys.modules):
        tell(OtherGpus(given=given, visible=visible))


def will_be_retried(env: Mapping[str, str] = os.environ) -> bool:
    """Whether the user has asked torchrun itself to start a failed worker again."""
    return bool(env.get(RETRIED))


def _start_dumps() -> None:
    global _dump_file
    path = os.path.join(os.environ["_SSHLAUNCH_SCRATCH"], f"stack.{os.getpid()}")
    _dump_file = Descriptor(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    faulthandler.register(_signal.SIGURG, _dump_file.number, all_threads=False)


def _stop_dumps() -> None:
    """Stop faulthandler, which would write to its descriptor even after the job has reused it."""
    global _dump_file
    file, _dump_file = _dump_file, None
    if file:
        if not callable(_signal.getsignal(_signal.SIGURG)):  # keep the job's own handler
            faulthandler.unregister(_signal.SIGURG)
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
        if getattr(sys, "last_value", None) is error:  # otherwise the job is only logging
            quietly(lambda: report(error, ends_job=not will_be_retried()))
        previous(kind, error, trace)

    sys.excepthook = excepthook
    atexit.register(quietly, _exiting)
    os.register_at_fork(after_in_child=lambda: quietly(_forget_parent))
    if sys.version_info >= (3, 12):
        os.register_at_fork(before=lambda: quietly(_excuse_our_thread))


def _excuse_our_thread() -> None:
    """Hide Python's warning about fork with threads, if our thread is the only extra one."""
    filters: Any = getattr(sys.modules.get("warnings", _warnings), "filters")  # noqa: B009
    text = re.compile(r"This process \(pid=\d+\) is multi-threaded")
    excuse = ("ignore", text, DeprecationWarning, None, 0)
    if excuse in filters:
        filters.remove(excuse)
    if _agent and len(os.listdir("/proc/self/task")) == 2:
        filters.insert(0, excuse)


def _forget_parent() -> None:
    """Drop the parent's state after a fork, because a DataLoader worker is not the rank."""
    global _agent, _main_thread, meter
    meter = None
    threads.forget()
    agent, _agent, _main_thread = _agent, None, _thread.get_ident()
    if agent:
        agent.descriptor.close()
    _stop_dumps()


def report(error: BaseException | None, ends_job: bool = False) -> None:
    global _reported
    if _agent and error is not None and error is not _reported:
        _reported = error
        tell(Raised(error={**errors.describe(error), "ends_job": ends_job}))


def _exiting() -> None:
    if _agent:
        report(getattr(sys, "last_value", None))  # the job may have its own excepthook
        threads.must_end = True
        tell(Exiting())  # the agent's answer wakes our thread
        threads.wait()


def _main_stack() -> list[tuple[str, int, str]]:
    """Return the main thread's frames, outermost first."""
    frame: FrameType | None = sys._current_frames().get(_main_thread)
    frames: list[tuple[str, int, str]] = []
    while frame is not None and len(frames) < MAX_FRAMES:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames[::-1][2 * is_fork :]  # a fork starts with two frames of ours


def _serve(agent: AgentSocket) -> None:
    is_wanted = [True]
    orders.add(
        ReadStack.answered_by(_read_stack),
        Interrupt.heard_by(lambda request: threads.start(_interrupt, request.must_send)),
        EndThread.heard_by(lambda _: is_wanted.clear()),
    )
    try:
        while is_wanted:
            if meter and not agent.has_unread:
                quietly(meter, agent)
            agent.serve_one()
    except EOFError:
        # The agent is gone, perhaps with its guardian, and a job must not outlive them.
        os.killpg(0, _signal.SIGKILL)
    finally:
        _stop_dumps()


def _read_stack(request: ReadStack) -> Whereabouts:
    if _dump_file and not _dump_file.is_ours():
        _stop_dumps()
    found: Whereabouts = {"frames": _main_stack()}
    if request.purpose == "ending" and (error := errors.in_flight(_main_thread)):
        found["error"] = {**errors.describe(error), "in_flight": True}
        if function_runner := sys.modules.get("sshlaunch_rank"):
            quietly(function_runner.store_error, error)
    if request.purpose != "stack":
        quietly(_look_for_waits, found, request.purpose == "ending")
    return found


def _look_for_waits(found: Any, is_ending: bool) -> None:
    if "torch" in sys.modules:
        from .collectives import describe_wait

        found.update(describe_wait(found["frames"], is_ending))


def _interrupt(must_send: bool) -> None:
    from .interrupt import deliver

    if deliver(_main_thread, must_send):
        tell(Interrupted())
