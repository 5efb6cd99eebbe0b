"""Lets a fork take another process's place, with its descriptors, variables, limits and signals.

A job's Python does this on a node, and the typed `sshlaunch run` does it on the launcher.
"""

from __future__ import annotations

import fcntl
import io
import os
import resource
import select
import signal
import socket
import sys

from ..files.proc import stat_of
from ..wire import local
from ..wire.errors import Refused
from ..wire.local import BlockingLink
from ..wire.warm import ForkEnded, GoAhead, Replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, NoReturn, Sequence

    from ..wire.link import Done, Reply

    Kill = Callable[[int, int], None]

LIMITS = range(16)
STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
NOT_PASSED_ON = {signal.SIGCHLD, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE}
PATIENCE = 10.0  # how long another process of ours may be silent, unless it is seen to be stopped


def surroundings(pid: int | str) -> list[str]:
    """Return the properties that a fork cannot change, and so must already share with `pid`."""
    with open(f"/proc/{pid}/status", "rb") as file:
        names = (b"Uid", b"Gid", b"Groups", b"TracerPid", b"NoNewPrivs", b"Seccomp")
        lines = [line.decode() for line in file if line.partition(b":")[0] in names]
    links = ("root", "ns/mnt", "ns/net", "ns/pid", "ns/ipc", "ns/uts")
    return [*lines, *(os.readlink(f"/proc/{pid}/{name}") for name in links)]


def be_replaced(link: BlockingLink, facts: dict[str, Any], extra: Sequence[int] = ()) -> NoReturn:
    """Have a fork take this process's place. If this raises, the fork has run nothing."""
    fds = [fd for fd in map(int, os.listdir("/proc/self/fd")) if _is_inherited(fd)]
    streams: Any = sys.stdin, sys.stdout, sys.stderr
    if len(fds) + len(extra) >= local.MOST_DESCRIPTORS or None in streams:
        raise Refused("it has too many open files, or lacks a standard stream")
    umask = os.umask(0)
    os.umask(umask)
    description = {
        **facts,
        "pid": os.getpid(),
        "fds": fds,
        "env": [(key + b"=" + value).decode("latin-1") for key, value in os.environb.items()],
        "umask": umask,
        "limits": [resource.getrlimit(limit) for limit in LIMITS],
        "cpus": list(os.sched_getaffinity(0)),
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "ignored": [number for number in CATCHABLE if signal.getsignal(number) == signal.SIG_IGN],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "streams": [(one.encoding, one.errors, one.line_buffering) for one in streams],
    }

    def refuse(_: ForkEnded, reply: Reply[Done]) -> None:
        link.fail_calls(Refused("its fork has failed"))

    link.dispatcher.add(ForkEnded.served_by(refuse))
    folder = os.open(".", os.O_PATH)
    try:
        ready = link.call(Replace(process=description, fds=[folder, *fds, *extra]))
    finally:
        os.close(folder)
    _stand_in_for(link, ready["pid"])


def _stand_in_for(link: BlockingLink, pid: int) -> NoReturn:
    """Let the fork go ahead, pass signals on to it, and end as it does."""

    def pass_on(number: int, _: object) -> None:
        if os.path.exists(f"/proc/{pid}"):
            _killer_for(os.getpid())(pid, signal.SIGSTOP if number in STOPS else number)
        if number in STOPS:  # stop with the same signal, so that the shell reports it
            signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
            signal.signal(number, pass_on)
            _killer_for(os.getpid())(pid, signal.SIGCONT)

    for number in CATCHABLE - NOT_PASSED_ON:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    try:
        link.patience = None
        link.send(GoAhead())
        # Close our copies, so that a pipe ends when the fork closes it.
        os.closerange(0, link.socket.fileno())
        for fd in map(int, os.listdir("/proc/self/fd")):
            if _is_inherited(fd):
                os.close(fd)
        status = link.expect(ForkEnded)[0].status
    except OSError:  # the monitor was killed, and the fork with it
        status = signal.SIGKILL
    if os.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.WTERMSIG(status) in CATCHABLE:
            signal.signal(os.WTERMSIG(status), signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def fork_under_monitor(connection: socket.socket, lifeline: int | None = None) -> None:
    """Fork, and return only in the fork. This process stays as the fork's monitor.

    If the stand-in ends, the monitor kills the fork. With a `lifeline`, the monitor also waits for
    orphans, and kills them all when the lifeline closes.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    kill = _killer_for(local.peer_of(connection))
    fork = os.fork()
    if fork == 0:
        os.setsid()
        if lifeline is not None:
            os.close(lifeline)
        return
    try:
        _monitor(fork, kill, connection, lifeline)
    finally:
        os._exit(0)


def take_over(
    connection: socket.socket, prepare: Callable[[dict[str, Any]], str | None]
) -> dict[str, Any]:
    """In a fork, become the process that asked for it, and return its description.

    `prepare` runs last, and may return a reason to refuse. None of the program has run by then, so
    the stand-in can still run it.
    """
    try:
        link = BlockingLink(connection)
        request, reply = link.expect(Replace)
        description = request.process
        lowest = max(description["fds"]) + 1
        moved = [_move(fd, lowest) for fd in (connection.detach(), *request.fds)]
        link.socket = socket.socket(fileno=moved.pop(0))
        try:
            _adopt(description, moved)
            refusal = prepare(description)
        except (OSError, ValueError) as error:
            refusal = f"a fork cannot have the same limits and open files ({error})"
        reply(Refused(refusal) if refusal else {"pid": os.getpid()})
        if not refusal:
            with link:
                link.expect(GoAhead)
            return description
    except OSError:
        pass  # the stand-in has given up on us
    os._exit(1)


def _killer_for(stand_in: int) -> Kill:
    """If the stand-in leads a process group, as under torchrun, signal the fork's whole group."""
    return os.killpg if os.getpgid(stand_in) == stand_in else os.kill


def _is_inherited(fd: int) -> bool:
    try:
        return os.get_inheritable(fd)
    except OSError:
        return False


def _move(fd: int, lowest: int) -> int:
    moved = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
    os.close(fd)
    return moved


def _adopt(description: dict[str, Any], fds: list[int]) -> None:
    folder, *fds = fds
    os.fchdir(folder)
    os.close(folder)
    for number, fd in zip(description["fds"], fds):
        if number > 2 and os.path.lexists(f"/proc/self/fd/{number}"):
            raise OSError(f"descriptor {number} is in use")
        os.dup2(fd, number)
        os.close(fd)
    description["extra"] = fds[len(description["fds"]) :]
    os.environb.clear()
    for variable in description["env"]:
        key, _, value = variable.encode("latin-1").partition(b"=")
        os.environb[key] = value
    os.umask(description["umask"])
    for limit, values in zip(LIMITS, description["limits"]):
        resource.setrlimit(limit, values)
    os.sched_setaffinity(0, description["cpus"])
    os.setpriority(os.PRIO_PROCESS, 0, description["nice"])
    for number in description["ignored"]:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, description["blocked"])
    streams: Any = sys.__stdin__, sys.__stdout__, sys.__stderr__
    for fd, (encoding, errors, by_line) in enumerate(description["streams"]):
        # Reinitialise the streams in place: `logging` handlers refer to them, and they still cache
        # facts about their old files.
        text, raw = streams[fd], io.FileIO(fd, "wb" if fd else "rb", closefd=False)
        raw.name = text.name
        is_raw = isinstance(text.buffer, io.FileIO)
        binary = raw if is_raw else type(text.buffer)(raw)
        text.__init__(binary, encoding, errors, "\n", by_line, text.write_through)


def _monitor(fork: int | None, kill: Kill, connection: socket.socket, lifeline: int | None) -> None:
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    watched = select.poll()
    watched.register(woken, select.POLLIN)
    for fd in (connection.fileno(), lifeline):
        if fd is not None:
            watched.register(fd, 0)  # report only a hang-up
    is_abandoned = False
    while fork or lifeline is not None:
        pid, status = os.waitpid(-1, os.WNOHANG)  # raises once no child is left
        if pid == fork:
            fork = None
            try:  # noqa: SIM105
                BlockingLink(connection).send(ForkEnded(status=status))
            except OSError:
                pass
        if pid:
            continue
        if is_abandoned:
            _kill_children()
        for fd, _ in watched.poll(100 if is_abandoned else None):
            if fd == woken:
                os.read(woken, 4096)
                continue
            watched.unregister(fd)
            is_abandoned = is_abandoned or fd == lifeline
            if fork:
                (kill if os.getpgid(fork) == fork else os.kill)(fork, signal.SIGKILL)


def _kill_children() -> None:
    """Kill our children. We then adopt their children, and the next call kills those."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            if int(stat_of(name)[4]) == os.getpid():
                os.kill(int(name), signal.SIGKILL)
        except (OSError, IndexError):
            continue
