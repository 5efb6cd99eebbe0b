"""The process that has imported torch. It never leaves `sitecustomize`; its forks do."""

from __future__ import annotations

import atexit
import ctypes
import gc
import os
import signal
import socket
import sys

from ...files import proc
from ...wire import local
from ...wire.local import BlockingLink
from ...wire.warm import Import, MakeFork
from .. import forking
from . import fork, waits  # noqa: F401 - torchrun and the ranks will need `waits`
from .imports import Imports, Unfit

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

NAME, MONITOR_PREFIX = "sshlaunch-warm", "slwatch-"
PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER, MADV_POPULATE_WRITE, MADV_COLLAPSE = 1, 36, 23, 25

_libc = ctypes.CDLL(None)


def serve() -> None:
    """Returns only in a fork."""
    warm_server = BlockingLink(socket.socket(fileno=os.dup(0)))
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    try:
        proc.name_process(NAME)
        imports = _import(warm_server)
        gc.freeze()  # otherwise each fork's garbage collector would copy every page
        heaps = _find_heaps()
        _advise(heaps, MADV_COLLAPSE)  # with huge pages, a fork copies fewer page tables
        # Python's shutdown writes to nearly every page. It is quicker to copy them all at once.
        atexit.register(_advise, heaps, MADV_POPULATE_WRITE)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        while True:
            order, _ = warm_server.expect(MakeFork)
            (fd,) = order.fds
            fork.find_read(imports, order.late)  # here, so that later forks know the answer
            if os.fork() == 0:
                break
            os.close(fd)
        warm_server.socket.close()
        connection = socket.socket(fileno=fd)
        connection.settimeout(None)
        _become_monitor(connection, order.agent_socket)
    except BaseException:
        os._exit(1)
    fork.become_program(connection, imports)


def _import(warm_server: BlockingLink) -> Imports:
    order, reply = warm_server.expect(Import)
    sys.path[:0] = order.first
    imports = Imports()
    report: dict[str, Any] = {"path": list(sys.path), "unfit": None}
    try:
        imports.load(order.preload)
    except (Unfit, Exception) as error:
        report["unfit"] = str(error) if type(error) is Unfit else f"the imports failed: {error!r}"
    compile("pass", "", "exec")  # the first compile builds the AST types
    os.chdir("/")
    # A package without a file has only a folder, which changes with each __pycache__.
    files = {file for file in imports.files if file[:1] == "/" and not os.path.isdir(file)}
    files = {file for file in files if imports.made.isdisjoint([file, os.path.dirname(file)])}
    report.update(has_failed=imports.has_failed, sought=list(imports.sought), files=list(files))
    reply(report)
    if report["unfit"]:
        os._exit(0)
    return imports


def _find_heaps() -> list[tuple[int, int]]:
    """Return the start and the size of each large mapping that is mostly in use."""
    heaps = []
    with open("/proc/self/smaps", "rb") as file:
        for words in map(bytes.split, file):
            if not words[0].endswith(b":"):
                start, end = (int(address, 16) for address in words[0].split(b"-"))
            elif words[0] == b"Anonymous:" and int(words[1]) << 10 > 0.8 * (end - start) > 1 << 19:
                heaps.append((start, end - start))
    return heaps


def _advise(heaps: list[tuple[int, int]], advice: int) -> None:
    """This changes only the speed, and an old kernel ignores it."""
    for start, size in heaps:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), advice)


def _become_monitor(connection: socket.socket, agent_socket: str) -> None:
    """Become the fork's monitor. The agent is not its ancestor, so we adopt and kill orphans."""
    lifeline = local.connect(agent_socket).detach()
    # Through this name, `sshlaunch gpus` finds the job of a process, also for other users.
    proc.name_process(f"{MONITOR_PREFIX}{local.peer_of(connection)}")
    _libc.prctl(PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    forking.fork_under_monitor(connection, lifeline)
    _libc.prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
