"""The tree of processes below this one. Nothing is ever matched by name across the machine.

With --warm, a Python process of the job is only a stand-in, and a fork outside the tree does its
work. The tree shows the fork in the stand-in's place, with the stand-in's pid, because the parent
knows only that pid. While the job has a container, the tree is the one below the container's init.
"""

from __future__ import annotations

import ctypes
import os
import signal
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ..wire.status import Survivor

PR_SET_NAME, PR_SET_CHILD_SUBREAPER = 15, 36
PF_FORKNOEXEC = 0x40
GUARDIAN_NAME, AGENT_NAME = "sshlaunch-guard", "sshlaunch-agent"
KEEPER_NAME = "sshlaunch-keep"  # looks after what must outlive one job, and exits by itself
MONITOR_PREFIX = "slwatch-"  # the parent of a fork has this name, and then the stand-in's pid
INIT_NAME = "sshlaunch-init"  # a container's first process. Its last argument is the agent's pid
KILL_PATIENCE = 5.0
SHELLS = frozenset({"sh", "bash", "dash", "ash", "zsh", "ksh", "csh", "tcsh", "fish"})
TORCHRUNS = frozenset({"torchrun", "torch.distributed.run", "torch.distributed.launch"})
LAUNCHERS = frozenset({"accelerate.commands.launch", "deepspeed", "llamafactory-cli", "swift"})


class Process:
    def __init__(
        self, pid: int, parent: int, name: str, state: str, threads: int, began: str = ""
    ) -> None:
        self.pid = self.real_pid = pid
        self.identity = pid, began  # a pid alone may be used again
        self.parent = parent
        self.name = name
        self.state = state
        self.alive = state != "Z" or threads > 1  # a main thread may exit before the others

    def is_shell(self) -> bool:
        return self._program() in SHELLS

    def is_torchrun(self) -> bool:
        return self._command()[0] in TORCHRUNS

    def is_launcher(self) -> bool:
        """Return whether this is torchrun, or a program that does the same work."""
        command = self._command()
        return command[0] in TORCHRUNS | LAUNCHERS or command == ["accelerate", "launch"]

    def is_python(self) -> bool:
        return self._program().startswith("python")

    def is_subshell(self) -> bool:
        """Return whether the process is a copy of its parent, and has started no program."""
        flags = self._read("stat").rpartition(b")")[2].split()[6:7]
        return bool(flags and int(flags[0]) & PF_FORKNOEXEC)

    def is_stray(self) -> bool:
        """Return whether it is the job's, although it is no longer below this process."""
        if self.variable("_SSHLAUNCH_PARENT") is None:
            return self.variable("_SSHLAUNCH_SOCKET") in _job_sockets
        session = self._read("stat").rpartition(b")")[2].split()[3:4]
        is_in_forks = any([b"%d" % fork.pid] == session for _, fork in _forks.values())
        return is_in_forks and self.is_subshell()

    def uses_torch(self) -> bool:
        return b"/libtorch_python." in self._read("maps")

    def catches(self, number: int) -> bool:
        """Return whether the process has a handler for this signal. Without /proc, assume so."""
        mask = self._read("status").partition(b"SigCgt:")[2].split()[:1]
        return not mask or bool(int(mask[0], 16) >> (number - 1) & 1)

    def effort(self) -> tuple[float, int]:
        """Return the CPU seconds that the process has used, and the bytes that it has written."""
        ticks = sum(map(int, self._read("stat").rpartition(b")")[2].split()[11:13]))
        written = self._read("io").partition(b"wchar:")[2].split()[:1] or [b"0"]
        return ticks / os.sysconf("SC_CLK_TCK"), int(written[0])

    def title(self) -> str:
        """Return the program's and the script's name only: other arguments may be secrets."""
        scripts = [word for word in self.words()[1:4] if word.endswith((".py", ".sh"))]
        name = os.path.basename(self.words()[0]) if scripts else self.name
        name = "torchrun" if self.is_torchrun() else name
        return " ".join([name, *map(os.path.basename, scripts[:1])])

    def words(self) -> list[str]:
        return os.fsdecode(self._read("cmdline")).split("\0")

    def variable(self, name: str) -> str | None:
        """Return the value that the environment variable had when the process started."""
        _, found, rest = (b"\0" + self._read("environ")).partition(f"\0{name}=".encode())
        return os.fsdecode(rest.partition(b"\0")[0]) if found else None

    def _command(self) -> list[str]:
        """The script or module that a Python runs, and its first argument."""
        words = self.words()[1:] if self.is_python() else []
        while words and words[0].startswith("-"):
            words = words[2:] if words[0] in ("-W", "-X") else words[1:]
        return [os.path.basename(words[0]), *words[1:2]] if words else [""]

    def _program(self) -> str:
        """Return the executable's name. The process name may be the name of a script instead."""
        try:
            return os.path.basename(os.readlink(f"/proc/{self.real_pid}/exe"))
        except OSError:
            return self.name

    def _read(self, name: str) -> bytes:
        # A fork still shows the command line and the variables of the warm process.
        pid = self.pid if name in ("cmdline", "environ") else self.real_pid
        try:
            with open(f"/proc/{pid}/{name}", "rb") as file:
                return file.read()
        except OSError:
            return b""

    def pipe(self, fd: int) -> int | None:
        """Return the inode of the process's descriptor `fd`, if that is a pipe."""
        try:
            target = os.readlink(f"/proc/{self.real_pid}/fd/{fd}")
        except OSError:
            return None
        return int(target[6:-1]) if target.startswith("pipe:[") else None


_forks: dict[int, tuple[Process, Process]] = {}  # a stand-in's pid -> (stand-in, fork)
_monitors: list[Process] = []
_job_sockets: list[str] = []  # a process with one of these in _SSHLAUNCH_SOCKET is ours
_spared: set[str] = set()
_top: Process | None = None


def look_below(pid: int | None) -> None:
    """Make `pid` the root of the tree from now on. None makes this process the root again."""
    global _top
    _top = look_up(pid) if pid else None


def spare(names: tuple[str, ...]) -> None:
    """Leave our direct children with these names out of the tree."""
    _spared.update(names)


def add_fork(fork: int, stand_in: int, monitor: int) -> None:
    _monitors[:] = [one for one in (*_monitors, look_up(monitor)) if one and _is_there(one)]
    first, second = look_up(stand_in), look_up(fork)
    if first and second:
        _forks[stand_in] = first, second


def claim_strays(job_socket: str) -> None:
    """From now on, include the orphans of a killed monitor or agent."""
    _job_sockets.append(job_socket)


def has_forks() -> bool:
    return bool(_forks)


def known_pid(pid: int) -> int:
    """The pid by which the tree knows this process."""
    forks = (known for known, (_, fork) in _forks.items() if fork.pid == pid and _is_there(fork))
    return next(forks, pid)


def real_pid(pid: int) -> int:
    return _forks[pid][1].pid if pid in _forks and all(map(_is_there, _forks[pid])) else pid


def _is_there(process: Process) -> bool:
    now = look_up(process.pid)
    return now is not None and now.identity == process.identity


def _graft(listed: list[Process]) -> list[Process]:
    """Put each fork in its stand-in's place, and make the monitors' other children our own."""
    found = {process.identity: process for process in listed}
    monitors = [found.pop(one.identity) for one in _monitors if one.identity in found]
    parents = {monitor.pid: os.getpid() for monitor in monitors}
    for stand_in, fork in list(_forks.values()):
        if fork.identity in found:
            process = found[fork.identity]
            process.parent = os.getpid()
            if stand_in.identity in found and process.alive:
                process.pid, process.parent = stand_in.pid, found.pop(stand_in.identity).parent
                parents[fork.pid] = stand_in.pid
    for process in found.values():
        process.parent = parents.get(process.parent, process.parent)
    return list(found.values())


def agents_of(logs: list[str]) -> list[int]:
    """Return the agents whose stderr is one of these files."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            log = os.readlink(f"/proc/{pid}/fd/2")
        except OSError:
            continue
        process = look_up(pid) if log in map(os.path.realpath, logs) else None
        found += [pid] if process and process.name == AGENT_NAME else []
    return found


def become_subreaper(name: str) -> None:
    """Have orphaned descendants come to us rather than to init. macOS cannot."""
    if sys.platform != "linux":
        return
    prctl = ctypes.CDLL(None).prctl
    if prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0) != 0:
        raise OSError("cannot become a subreaper")
    prctl(PR_SET_NAME, name.encode(), 0, 0, 0)


def ticks_since_boot() -> float:
    """Return the time in the form in which a process's identity has its start."""
    clock = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
    return time.clock_gettime(clock) * os.sysconf("SC_CLK_TCK")


def look_up(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            head, _, tail = file.read(4096).decode(errors="replace").rpartition(")")
        fields, name = tail.split(), head.partition("(")[2]
        return Process(pid, int(fields[1]), name, fields[0], int(fields[17]), fields[19])
    except (OSError, IndexError):
        return None


def _all_processes() -> list[Process]:
    if sys.platform == "linux":
        found = (look_up(int(name)) for name in os.listdir("/proc") if name.isdigit())
        return _graft([process for process in found if process])
    import subprocess

    with subprocess.Popen(["ps", "-axo", "pid=,ppid=,stat=,ucomm="], stdout=subprocess.PIPE) as ps:
        rows = [line.split(None, 3) for line in ps.communicate()[0].decode().splitlines()]
    listed = [Process(int(row[0]), int(row[1]), row[3].strip(), row[2][0], 1) for row in rows]
    return [process for process in listed if process.pid != ps.pid]


def descendants() -> dict[int, Process]:
    """Return the live descendants, parents first, without keepers and their descendants."""
    children: dict[int, list[Process]] = {}
    for process in _all_processes():
        if process.name != KEEPER_NAME:
            children.setdefault(process.parent, []).append(process)
    top = _top
    found = children.pop(top.pid if top and _is_there(top) else os.getpid(), [])
    found = [one for one in found if one.parent != os.getpid() or one.name not in _spared]
    for process in found:
        found += children.pop(process.pid, [])
    if _job_sockets:
        others = (one for group in children.values() for one in group if one.alive)
        found += [one for one in others if one.is_stray()]
    return {process.pid: process for process in found if process.alive}


def ancestors(tree: dict[int, Process], *pids: int) -> set[int]:
    """Return the ancestors of all these processes, within the tree."""
    found = set()
    for pid in pids:
        while (pid := tree[pid].parent) in tree:
            found.add(pid)
    return found


def has_open(pid: int, name: str) -> bool:
    """Return whether the process has a file of this name open. Without /proc, assume so."""
    pid = real_pid(pid)
    try:
        links = [f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd")]
        return any(os.path.basename(os.path.realpath(link)) == name for link in links)
    except OSError:
        return sys.platform != "linux"


def send(pid: int, number: int) -> None:
    try:
        os.kill(real_pid(pid), number)
    except (ProcessLookupError, PermissionError):
        return  # a process that we may not signal is reported later as a survivor


def reap() -> list[tuple[int, int]]:
    """Reap the children that have ended. Return each pid and its exit code or negated signal."""
    ended: list[tuple[int, int]] = []
    while True:
        try:
            pid, status = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            return ended
        if pid == 0:
            return ended
        ended.append((pid, -os.WTERMSIG(status) if os.WIFSIGNALED(status) else status >> 8))


def kill_descendants(survivors: list[Survivor]) -> Iterator[float]:
    """Kill all descendants, yielding pauses. Add the processes that do not die to `survivors`."""
    deadline = time.monotonic() + KILL_PATIENCE
    left = descendants()
    while left and time.monotonic() < deadline:
        for pid in left:
            send(pid, signal.SIGKILL)
        yield 0.02
        left = descendants()
    survivors += [{"pid": p.pid, "name": p.name, "state": p.state} for p in left.values()]
