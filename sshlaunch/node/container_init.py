"""The container's first process. It does in the container what the agent would do on the node."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING, Any, Callable, Mapping, NoReturn

from ..wire import Refusal
from . import processes, programs, spawn
from .container import link
from .prepare.survey import Workplace

if TYPE_CHECKING:
    from ..wire import messages


class Init:
    def __init__(self, news: socket.socket) -> None:
        self._news = news
        self._place = Workplace()
        self._image_env = dict(self._place.env)
        self._has_started = False

    def serve(self, calls: socket.socket) -> NoReturn:
        handlers: dict[str, Callable[[Any, list[int]], Mapping[str, Any]]] = {
            "greet": self._greet,
            "settle": self._settle,
            "identify": self._identify,
            "list_gpus": self._list_gpus,
            "inspect": self._inspect,
            "which": self._which,
            "spawn": self._spawn,
        }
        while True:
            request, fds = link.receive(calls)
            try:
                reply = handlers[request["op"]](request, fds)
            except Refusal as refusal:
                reply = {"error": refusal.message, "hint": refusal.hint, "about": refusal.about}
            except OSError as error:
                reply = {"error": str(error), "errno": error.errno, "hint": None}
            for fd in fds:
                os.close(fd)
            link.send(calls, reply)

    def _greet(self, request: dict[str, Any], fds: list[int]) -> dict[str, Any]:
        """Take on the user's environment, umask and limits, and return our namespaces."""
        env = {**self._image_env, **request["env"]}
        if not env.get("LD_PRELOAD"):
            env.pop("LD_PRELOAD", None)
        self._place = Workplace(env=env)
        self._image_env = env
        os.environ["HOME"] = env["HOME"]
        os.umask(request["umask"])
        spawn.raise_limits()
        return {kind: os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")}

    def _settle(self, request: dict[str, Any], fds: list[int]) -> dict[str, Any]:
        survey: messages.Survey = request["survey"]
        own = self._image_env.get("PYTHONPATH", "")
        if own and "PYTHONPATH" in survey["paths"]:  # keep the image's PYTHONPATH too
            survey["paths"]["PYTHONPATH"].append({"path": own, "needs": None, "inside": None})
        self._place.workdir = request["workdir"]
        facts = self._place.settle(survey)
        return {"facts": facts, "env": self._place.env, "workdir": self._place.workdir}

    def _identify(self, request: dict[str, Any], fds: list[int]) -> dict[str, Any]:
        """Return the inode of each of these paths that exists in the container."""
        return {
            "inodes": {one: os.stat(one).st_ino for one in request["paths"] if os.path.exists(one)}
        }

    def _list_gpus(self, request: dict[str, Any], fds: list[int]) -> dict[str, Any]:
        """Return each GPU's index by UUID, or None if nvidia-smi is missing or fails."""
        from .gpus.nvidia import read_gpus

        tool, gpus = programs.which("nvidia-smi", self._image_env, "/"), None
        with contextlib.suppress(Refusal):
            gpus = tool and {one["uuid"]: one["index"] for one in read_gpus(tool, self._image_env)}
        return {"gpus": gpus}

    def _inspect(self, request: messages.Inspect, fds: list[int]) -> messages.Inspection:
        from .prepare.inspection import inspect

        return inspect(request, self._place)

    def _which(self, request: dict[str, Any], fds: list[int]) -> dict[str, Any]:
        return {"path": programs.which(request["name"], self._place.env, self._place.workdir)}

    def _spawn(self, request: dict[str, Any], fds: list[int]) -> dict[str, Any]:
        if not self._has_started:
            self._has_started = True
            if self._place.shell:
                self._place.shell.limits.adopt()
            if request["cpus"] and sys.platform == "linux":
                os.sched_setaffinity(0, request["cpus"])
            signal.signal(signal.SIGCHLD, lambda *_: self._report_exits())
        stdio = fds[0], fds[1], fds[2]
        return {"pid": spawn.spawn(request["argv"], request["env"], stdio, self._place.workdir)}

    def _report_exits(self) -> None:
        for pid, code in processes.reap():
            self._news.sendall(link.NEWS.pack(pid, code))


def main(path: str) -> NoReturn:
    processes.become_subreaper(processes.INIT_NAME)
    calls, news = socket.socket(socket.AF_UNIX), socket.socket(socket.AF_UNIX)
    calls.connect(path)
    news.connect(path)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # as from `docker stop`
        signal.signal(number, lambda *_: news.sendall(link.NEWS.pack(link.TERMINATED, 0)))
    # The thread inherits this mask, so signals interrupt the main thread's waits.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=_end_with_agent, args=[news]).start()
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        Init(news).serve(calls)
    except ConnectionError:
        _leave(0)
    except BaseException:
        sys.excepthook(*sys.exc_info())
        _leave(1)


def _end_with_agent(news: socket.socket) -> None:
    """Exit when the agent is gone. This needs a thread: the main one may wait for --setup."""
    with contextlib.suppress(OSError):
        news.recv(1)
    _leave(0)


def _leave(status: int) -> NoReturn:
    for pause in processes.kill_descendants([]):
        time.sleep(pause)
    processes.reap()
    os._exit(status)
