"""The container's first process. It does in the container what the agent would do on the node."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import socket
import sys
import threading
import time
from typing import NoReturn

from ..wire import local
from ..wire.container import (
    FindInodes,
    Found,
    GpuIndexes,
    Greet,
    Inodes,
    ListGpus,
    Namespaces,
    Reaped,
    Spawn,
    Spawned,
    Surveyed,
    SurveyInside,
    Terminated,
    Which,
)
from ..wire.errors import Refused
from ..wire.local import BlockingLink
from ..wire.prepare import Inspect, Inspection, Survey
from . import processes, programs, spawn
from .prepare.survey import Workspace


class Init:
    def __init__(self, news: BlockingLink) -> None:
        self._news = news
        self._workspace = Workspace()
        self._image_env = dict(self._workspace.env)
        self._has_started = False

    def serve(self, calls: BlockingLink) -> NoReturn:
        calls.dispatcher.add(
            Greet.answered_by(self._greet),
            SurveyInside.answered_by(self._survey),
            FindInodes.answered_by(_find_inodes),
            ListGpus.answered_by(self._list_gpus),
            Inspect.answered_by(self._inspect),
            Which.answered_by(self._which),
            Spawn.answered_by(self._spawn),
        )
        while True:
            calls.serve_one()

    def _greet(self, request: Greet) -> Namespaces:
        """Take on the user's environment, umask and limits, and return our namespaces."""
        env = {**self._image_env, **request.env}
        if not env.get("LD_PRELOAD"):
            env.pop("LD_PRELOAD", None)
        self._workspace = Workspace(env=env)
        self._image_env = env
        os.environ["HOME"] = env["HOME"]
        os.umask(request.umask)
        spawn.raise_limits()
        namespaces = {kind: os.readlink(f"/proc/self/ns/{kind}") for kind in ("pid", "net")}
        return {"namespaces": namespaces}

    def _survey(self, request: SurveyInside) -> Surveyed:
        survey = Survey(**request.survey)
        own = self._image_env.get("PYTHONPATH", "")
        if own and "PYTHONPATH" in survey.paths:  # keep the image's PYTHONPATH too
            survey.paths["PYTHONPATH"].append({"path": own, "needs": None, "inside": None})
        self._workspace.workdir = request.workdir
        facts = self._workspace.settle(survey)
        return {"facts": facts, "env": self._workspace.env, "workdir": self._workspace.workdir}

    def _list_gpus(self, _: ListGpus) -> GpuIndexes:
        from .gpus.nvidia import read_gpus

        tool, gpus = programs.which("nvidia-smi", self._image_env, "/"), None
        with contextlib.suppress(Refused):
            if tool:
                gpus = {one["uuid"]: one["index"] for one in read_gpus(tool, self._image_env)}
        return {"gpus": gpus}

    def _inspect(self, request: Inspect) -> Inspection:
        from .prepare.inspection import inspect

        return inspect(request, self._workspace)

    def _which(self, request: Which) -> Found:
        return {"path": programs.which(request.name, self._workspace.env, self._workspace.workdir)}

    def _spawn(self, request: Spawn) -> Spawned:
        if not self._has_started:
            self._has_started = True
            if self._workspace.shell:
                self._workspace.shell.limits.adopt()
            if request.cpus and sys.platform == "linux":
                os.sched_setaffinity(0, request.cpus)
            signal.signal(signal.SIGCHLD, lambda *_: self._report_exits())
        stdin, stdout, stderr = request.fds
        try:
            stdio, workdir = (stdin, stdout, stderr), self._workspace.workdir
            return {"pid": spawn.spawn(request.argv, request.env, stdio, workdir), "errno": 0}
        except OSError as error:
            return {"pid": 0, "errno": error.errno or errno.EIO}
        finally:
            for fd in request.fds:
                os.close(fd)

    def _report_exits(self) -> None:
        for pid, code in processes.reap():
            self._news.send(Reaped(pid=pid, code=code))


def _find_inodes(request: FindInodes) -> Inodes:
    return {"inodes": {one: os.stat(one).st_ino for one in request.paths if os.path.exists(one)}}


def main(path: str) -> NoReturn:
    processes.become_subreaper(processes.INIT_NAME)
    calls, news = BlockingLink(local.connect(path)), BlockingLink(local.connect(path))
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # as from `docker stop`
        signal.signal(number, lambda *_: news.send(Terminated()))
    # The thread inherits this mask, so signals interrupt the main thread's waits.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    threading.Thread(target=_end_with_agent, args=[news.socket]).start()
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
