"""Lets a fork take another process's place, with its descriptors, variables, limits and signals.

A job's Python does this on a node, and the typed `sshlaunch run` does it on the launcher. Every
import in this file slows both down at every launch.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _socket
import fcntl
import io
import marshal
import os
import resource
import select
import sys

from ..files.proc import is_stopped, stat_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, NoReturn, Sequence

    Kill = Callable[[int, int], None]

MOST_DESCRIPTORS = 250  # the kernel passes at most 253 in one message
LIMITS = range(16)
STOPS = {_signal.SIGTSTP, _signal.SIGTTIN, _signal.SIGTTOU}
CATCHABLE = _signal.valid_signals() - {_signal.SIGKILL, _signal.SIGSTOP}
NOT_PASSED_ON = {_signal.SIGCHLD, _signal.SIGSEGV, _signal.SIGBUS, _signal.SIGILL, _signal.SIGFPE}
# How long another process of ours may take to answer. A stopped process gets only FIRST_WAIT.
FIRST_WAIT, PATIENCE = 0.5, 10.0


def send(connection: _socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    data = marshal.dumps(message, 2)  # type: ignore[arg-type]  # every Python reads version 2
    numbers = b"".join(fd.to_bytes(4, sys.byteorder) for fd in fds)
    rights = [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, numbers)] if fds else []
    connection.sendmsg([len(data).to_bytes(4, "big")], rights, _socket.MSG_NOSIGNAL)
    connection.sendall(data, _socket.MSG_NOSIGNAL)


def receive(connection: _socket.socket) -> tuple[Any, list[int]]:
    """Return a message and its descriptors. Raises OSError once the other side has gone."""
    room = _socket.CMSG_SPACE(4 * (MOST_DESCRIPTORS + 3))
    header, rights, _, _ = connection.recvmsg(4, room, _socket.MSG_CMSG_CLOEXEC)
    size, data = int.from_bytes(header, "big"), b""
    while len(data) < size and (piece := connection.recv(size - len(data))):
        data += piece
    if not data or len(data) < size:
        raise ConnectionResetError("the other side has gone")
    return marshal.loads(data), [fd for *_, raw in rights for fd in memoryview(raw).cast("i")]


def connect(path: str) -> _socket.socket:
    connection = _socket.socket(_socket.AF_UNIX)
    try:
        connection.settimeout(PATIENCE)
        connection.connect(path)
        peer_of(connection)
    except OSError:
        connection.close()
        raise
    return connection


def peer_of(connection: _socket.socket) -> int:
    """Return the process at the other end, which must be this user's."""
    peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    pid, uid, _ = memoryview(peer).cast("I")
    if uid != os.getuid():
        raise PermissionError("the other side is another user's")
    return pid


def wait_for_answer(connection: _socket.socket, pid: int) -> None:
    """Raises TimeoutError if the process that should answer is frozen."""
    readable = select.poll()
    readable.register(connection, select.POLLIN)
    for _ in range(int(PATIENCE / FIRST_WAIT)):
        if readable.poll(FIRST_WAIT * 1000):
            return
        if is_stopped(pid):
            break
    raise TimeoutError("it does not answer")


def surroundings(pid: int | str) -> list[object]:
    """Return the properties that a fork cannot change, and so must already share with `pid`."""
    with open(f"/proc/{pid}/status", "rb") as file:
        names = (b"Uid", b"Gid", b"Groups", b"TracerPid", b"NoNewPrivs", b"Seccomp")
        lines = [line for line in file if line.partition(b":")[0] in names]
    links = ("root", "ns/mnt", "ns/net", "ns/pid", "ns/ipc", "ns/uts")
    return [*lines, *(os.readlink(f"/proc/{pid}/{name}") for name in links)]


def ask_for_fork(
    connection: _socket.socket, server: int, facts: dict[str, Any], extra: Sequence[int] = ()
) -> dict[str, Any]:
    """Describe this process. The answer has the `pid` of a fork that is ready, or is `refused`."""
    fds = [fd for fd in map(int, os.listdir("/proc/self/fd")) if _is_inherited(fd)]
    streams: Any = sys.stdin, sys.stdout, sys.stderr
    if len(fds) > MOST_DESCRIPTORS or None in streams:
        return {"refused": "it has too many open files, or lacks a standard stream"}
    umask = os.umask(0)
    os.umask(umask)
    description = {
        **facts,
        "pid": os.getpid(),
        "fds": fds,
        "env": dict(os.environb),
        "umask": umask,
        "limits": [resource.getrlimit(limit) for limit in LIMITS],
        "cpus": list(os.sched_getaffinity(0)),
        "nice": os.getpriority(os.PRIO_PROCESS, 0),
        "ignored": [number for number in CATCHABLE if _signal.getsignal(number) == _signal.SIG_IGN],
        "blocked": list(_signal.pthread_sigmask(_signal.SIG_BLOCK, [])),
        "streams": [(one.encoding, one.errors, one.line_buffering) for one in streams],
    }
    folder = os.open(".", os.O_PATH)
    try:
        send(connection, description, [folder, *fds, *extra])
    finally:
        os.close(folder)
    wait_for_answer(connection, server)
    answer: dict[str, Any] = receive(connection)[0]
    return answer if "pid" in answer else {"refused": answer.get("refused", "its fork has failed")}


def stand_in_for(connection: _socket.socket, pid: int) -> NoReturn:
    """Let the fork go ahead, pass signals on to it, and end as it does."""

    def pass_on(number: int, _: object) -> None:
        if os.path.exists(f"/proc/{pid}"):
            _killer_for(os.getpid())(pid, _signal.SIGSTOP if number in STOPS else number)
        if number in STOPS:  # stop with the same signal, so that the shell reports it
            _signal.signal(number, _signal.SIG_DFL)
            os.kill(os.getpid(), number)
            _signal.signal(number, pass_on)
            _killer_for(os.getpid())(pid, _signal.SIGCONT)

    for number in CATCHABLE - NOT_PASSED_ON:
        _signal.signal(number, pass_on)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    try:
        connection.settimeout(None)
        send(connection, "go")
        # Close our copies, so that a pipe ends when the fork closes it.
        os.closerange(0, connection.fileno())
        for fd in map(int, os.listdir("/proc/self/fd")):
            if _is_inherited(fd):
                os.close(fd)
        status = receive(connection)[0]["status"]
    except OSError:  # the monitor was killed, and the fork with it
        status = _signal.SIGKILL
    if os.WIFSIGNALED(status):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if os.WTERMSIG(status) in CATCHABLE:
            _signal.signal(os.WTERMSIG(status), _signal.SIG_DFL)
        os.kill(os.getpid(), os.WTERMSIG(status))
    os._exit(os.WEXITSTATUS(status))


def fork_under_monitor(connection: _socket.socket, lifeline: int | None = None) -> None:
    """Fork, and return only in the fork. This process stays as the fork's monitor.

    If the stand-in ends, the monitor kills the fork. With a `lifeline`, the monitor also waits for
    orphans, and kills them all when the lifeline closes.
    """
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    os.setsid()
    kill = _killer_for(peer_of(connection))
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
    connection: _socket.socket, prepare: Callable[[dict[str, Any]], str | None]
) -> dict[str, Any]:
    """In a fork, become the process that asked for it, and return its description.

    `prepare` runs last, and may return a reason to refuse. None of the program has run by then, so
    the stand-in can still run it.
    """
    try:
        description, fds = receive(connection)
        lowest = max(description["fds"]) + 1
        moved = [_move(fd, lowest) for fd in (connection.detach(), *fds)]
        connection = _socket.socket(fileno=moved.pop(0))
        try:
            _adopt(description, moved)
            refusal = prepare(description)
        except (OSError, ValueError) as error:
            refusal = f"a fork cannot have the same limits and open files ({error})"
        send(connection, {"refused": refusal} if refusal else {"pid": os.getpid()})
        if not refusal and receive(connection)[0] == "go":
            connection.close()
            return description  # type: ignore[no-any-return]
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
    os.environb.update(description["env"])
    os.umask(description["umask"])
    for limit, values in zip(LIMITS, description["limits"]):
        resource.setrlimit(limit, values)
    os.sched_setaffinity(0, description["cpus"])
    os.setpriority(os.PRIO_PROCESS, 0, description["nice"])
    for number in description["ignored"]:
        _signal.signal(number, _signal.SIG_IGN)
    _signal.pthread_sigmask(_signal.SIG_SETMASK, description["blocked"])
    streams: Any = sys.__stdin__, sys.__stdout__, sys.__stderr__
    for fd, (encoding, errors, by_line) in enumerate(description["streams"]):
        # Reinitialise the streams in place: `logging` handlers refer to them, and they still cache
        # facts about their old files.
        text, raw = streams[fd], io.FileIO(fd, "wb" if fd else "rb", closefd=False)
        raw.name = text.name
        is_raw = isinstance(text.buffer, io.FileIO)
        binary = raw if is_raw else type(text.buffer)(raw)
        text.__init__(binary, encoding, errors, "\n", by_line, text.write_through)


def _monitor(
    fork: int | None, kill: Kill, connection: _socket.socket, lifeline: int | None
) -> None:
    woken, wake = os.pipe2(os.O_NONBLOCK)
    _signal.set_wakeup_fd(wake)
    _signal.signal(_signal.SIGCHLD, lambda *_: None)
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
                send(connection, {"status": status})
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
                (kill if os.getpgid(fork) == fork else os.kill)(fork, _signal.SIGKILL)


def _kill_children() -> None:
    """Kill our children. We then adopt their children, and the next call kills those."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            if int(stat_of(name)[4]) == os.getpid():
                os.kill(int(name), _signal.SIGKILL)
        except (OSError, IndexError):
            continue
