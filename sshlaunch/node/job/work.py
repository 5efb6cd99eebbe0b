"""The job on this node, from its start until nothing of it is left."""

from __future__ import annotations

import errno
import os
import signal
import time

from ...wire.frames import NO_RANK, STDERR, STDOUT
from ...wire.job import Process, Start, Warm
from .. import processes, spawn
from ..loop import Loop
from ..paths import AttemptFolder, new_status
from ..prepare.probes import try_neighbours
from . import shells
from .capture import Capture
from .console import Console
from .oom import OomWatch
from .ranks import Ranks
from .spool import Spool
from .stopping import Stopper
from .unhooked import UnhookedScan

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ...wire.status import Objection, Status, Stop
    from ..container.container import Container
    from ..prepare.survey import Workspace
    from .leftovers import Leftovers

RECENT_SECONDS = 3.0  # an older exception is not why the command has failed
EXIT_CODE_SECONDS = 1.0  # time for a container's init to send the last exit codes


class Work:
    """Its phase goes from preparing through running and stopping to finished."""

    def __init__(self, loop: Loop, folder: AttemptFolder, changed: Callable[[], object]) -> None:
        self.status = folder.read_status() or new_status()
        self.spool = Spool(folder.spool, self.warn)
        self.capture = Capture(loop, self.spool)
        self.console = Console(loop, self.capture)
        self.ranks = Ranks(loop, self.capture, folder.scratch, changed, self._fail)
        self.ranks.note = self.note
        self.unhooked: UnhookedScan | None = None  # unless the job runs without the hook
        self.on_tick: list[Callable[[], object]] = [self.ranks.world.look_for_latecomers]
        self.on_start: list[Callable[[], object]] = []
        # Called when all of the job has ended. A slow callback returns a generator of pauses.
        self.on_finish: list[Callable[[], Iterator[float] | None]] = []
        self._loop = loop
        self._folder = folder
        self._changed = changed
        self._grace = 0.0
        self._searches = 0
        self._roots: dict[int, int] = {}  # pid -> rank
        self._neighbours: list[tuple[int, str, int]] = []
        self._stopper: Stopper | None = None
        self._workspace: Workspace | None = None
        self._allowed: list[str] = []
        self._has_unsent_input = False
        self._leftovers: Leftovers | None = None  # once the command has succeeded
        self._ends_with_master = False
        self._is_last = False  # no other node's command can still need our leftover processes
        if self.status["phase"] in ("running", "stopping"):
            stop = self.status["stop"] or {"reason": "lost", "detail": "it was restarted"}
            self.status.update({"phase": "finished", "stop": stop})

    def snapshot(self) -> Status:
        if self.status["phase"] != "finished":
            self.status["ranks"] = list(self.ranks.records.values())
            self.status["world"] = self.ranks.world.snapshot()
            self.status["beats"] = self.ranks.progress.beats
        self.status["end"] = max(self.status.get("end", 0), self.spool.end)
        return self.status

    def warn(self, text: str) -> None:
        if text not in self.status["warnings"]:
            self.status["warnings"].append(text)
            self._changed()

    def note(self, text: str) -> None:
        """Say something that is no fault of the job."""
        if text not in self.status.setdefault("notes", []):
            self.status["notes"].append(text)
            self._changed()

    def applies(self, check: str) -> bool:
        return check not in self._allowed

    def object(self, check: str, text: str, fix: str) -> None:
        """Fail the job at its end, unless it has --allow for this check."""
        if self.applies(check):
            self.status.setdefault("objections", []).append((check, text, fix))
            self._changed()

    def _set_lingering(self, is_lingering: bool) -> None:
        if self.status.get("is_lingering", False) != is_lingering:
            self.status["is_lingering"] = is_lingering
            if is_lingering:
                self.status.setdefault("ended", time.monotonic())
            self._changed()

    def belong_to(self, workspace: Workspace) -> None:
        """Report the progress of the workspace's image pull, and remove its container later."""

        def show(text: str | None) -> None:
            if self.status.get("pulling") != text:
                self.status["pulling"] = text
                self._changed()

        self._workspace = workspace
        workspace.on_pull = lambda text: self._loop.post(lambda: show(text))

    def stop_on(self, find: Callable[[], Objection | None]) -> None:
        """Run `find` in a thread, and stop the job if it objects. The last status waits for it."""

        def found(objection: Objection | Exception | None) -> None:
            self._searches -= 1
            if isinstance(objection, tuple):
                self.object(*objection)
                self.stop({"reason": "objection"})

        self._searches += 1
        self._loop.in_thread(find, found)

    def start(self, order: Start, workspace: Workspace, hook_files: dict[str, str]) -> None:
        self._grace, self._neighbours = order.grace, list(order.neighbours)
        self._allowed, self._has_unsent_input = order.allow, order.has_unsent_input
        self._is_last = order.nnodes == 1
        self._ends_with_master = order.ends_with_master and order.node > 0
        self.spool.attempt, self.spool.node = order.attempt, order.node
        self.spool.cap = order.spool_cap or self.spool.cap
        self.capture.label_by_rank = order.per_rank
        self.status["phase"] = "running"
        self._folder.write_status(self.snapshot())
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        container = workspace.container
        own_env, workdir = (container or workspace).env, (container or workspace).workdir
        env = {**order.defaults, **own_env, **order.env}
        env["_SSHLAUNCH_SOCKET"] = self._folder.socket  # this marks the job's processes
        if container:
            self.ranks.oom = OomWatch(container.pid)
            container.watch(self._loop, lambda *exit: self._note_exits([exit]), self._lose)
            if self.applies("unsaved-files"):
                container.watch_files()
        if os.path.isdir(self._folder.function):
            env["_SSHLAUNCH_FUNCTION"] = self._folder.function
        for name in order.unset:
            env.pop(name, None)
        if order.hook:
            try:
                spawn.install_hook(self._folder, hook_files, env)
                if order.warm:
                    self._use_warm_server(order.warm, env, workdir)
                if not order.torchrun:
                    shells.keep_hook(self._folder, order.argv, workdir, env, container)
                self.unhooked = UnhookedScan(self.ranks, env, self.warn)
                self._loop.drive(self.unhooked.scan())
            except OSError as error:
                self.warn(f"runs without the hook, which cannot be written: {error.strerror}")
        if order.torchrun and not self._folder.missing():  # not on a full disk
            env.setdefault("PET_LOG_DIR", self._folder.scratch)  # or a log folder stays in /tmp
        for prepare in self.on_start:
            prepare()
        for process in order.processes:
            self._start_process(order.argv, {**env, **process["env"]}, process, workdir)
        if order.timeout is not None:
            self._loop.later(order.timeout, lambda: self.stop({"reason": "timeout"}))
        self._loop.post(self._reap)
        self._changed()

    def stop(self, cause: Stop, hurry: bool = False) -> None:
        if cause["reason"] == "done":
            self._is_last = True
            if self._ends_with_master and self._stopper is None and "ended" not in self.status:
                self._wind_up(cause)
            elif self._leftovers:
                self._leftovers.is_last = True
        elif self._stopper is None and self.status["phase"] != "finished":
            self.status["stop"] = cause
            self._wind_up(cause)
        if hurry and self._stopper:
            self._stopper.hurry()

    def _use_warm_server(self, warm: Warm, env: dict[str, str], workdir: str) -> None:
        from .warm import import_ahead, point_to_server

        point_to_server(self._folder, warm)
        self.on_finish.append(
            lambda: None if processes.has_forks() else import_ahead(warm, env, workdir)
        )

    def _start_process(
        self, argv: list[str], env: dict[str, str], process: Process, workdir: str
    ) -> None:
        rank = process["rank"]
        mode = os.O_WRONLY if self._has_unsent_input else os.O_RDONLY  # so that a read fails
        stdin = self.console.open_stdin() if process["stdin"] else os.open(os.devnull, mode)
        (out, stdout), (err, stderr) = os.pipe(), os.pipe()
        self.capture.add(out, rank, STDOUT)
        self.capture.add(err, rank, STDERR)
        if rank == NO_RANK:
            # A rank that sees these shared pipes as its output switches to pipes of its own.
            env["_SSHLAUNCH_PIPES"] = f"{os.fstat(stdout).st_ino},{os.fstat(stderr).st_ino}"
        try:
            stdio, box = (stdin, stdout, stderr), self._container()
            pid = box.spawn(argv, env, stdio) if box else spawn.spawn(argv, env, stdio, workdir)
        except OSError as error:
            os.write(stderr, f"cannot start {argv[0]}: {error}\n".encode(errors="replace"))
            self.status["code"] = 127 if error.errno == errno.ENOENT else 126
        else:
            self._roots[pid] = rank
            if rank != NO_RANK:
                self.ranks.spawned(rank, pid)
        finally:
            for fd in (stdin, stdout, stderr):
                os.close(fd)

    def _container(self) -> Container | None:
        return self._workspace.container if self._workspace else None

    def _lose(self, detail: str) -> None:
        self.stop({"reason": "lost", "detail": detail})

    def _reap(self) -> None:
        self._note_exits(processes.reap())

    def _note_exits(self, exits: list[tuple[int, int]]) -> None:
        ended = [(self._roots.pop(pid), code) for pid, code in exits if pid in self._roots]
        for rank, code in ended:
            if self._stopper is None:
                self.status["code"] = self.status["code"] or code
            if rank != NO_RANK:
                self.ranks.ended(rank, code)
        for pid, code in exits:
            if self._leftovers and self._leftovers.counts(pid, code) and self._stopper is None:
                self.status["code"] = self.status["code"] or code
        if self.status["code"] or (self.ranks.torchrun_code and not self._roots):
            self._fail()
        elif not (self._roots or self._leftovers or self._stopper):
            self._loop.drive(self._wait_for_leftovers())

    def _wait_for_leftovers(self) -> Iterator[float]:
        if processes.descendants():
            from .leftovers import Leftovers

            left = Leftovers(self.ranks, self.applies("background"), self._set_lingering)
            self._leftovers, left.is_last = left, self._is_last
            yield from left.steps()
            if names := ", ".join(left.unfinished):
                text = f"ended {names}, which the command started in the background and left"
                self.object("background", text, "end the script with `wait`")
            yield EXIT_CODE_SECONDS / 10 if self._container() else 0
            self._reap()
        if self._stopper is None:
            self.status.setdefault("ended", time.monotonic())
            self._wind_up(None)

    def _fail(self) -> None:
        if self._stopper is None:
            self.status["code"] = self.status["code"] or self.ranks.torchrun_code
            error = self.ranks.error
            is_recent = error and time.monotonic() - error.get("at", 0) < RECENT_SECONDS
            if error and (self.ranks.torchrun_code or (is_recent and self.status["code"] == 1)):
                self.status["error"] = error
        self.stop({"reason": "failure", "at": time.monotonic()})

    def _wind_up(self, cause: Stop | None) -> None:
        if self._leftovers:
            self._leftovers.is_stopped = True
        if processes.has_forks() and cause:
            processes.claim_strays(self._folder.socket)
        self._stopper = Stopper(self.ranks, self._roots, cause)
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        if self.status["stop"]:
            self.status["phase"] = "stopping"
            self._changed()
        self._loop.drive(self._finish(self._stopper))

    def _finish(self, stopper: Stopper) -> Iterator[float]:
        # If the network failed, this shows which node is cut off. A rank's error does not: it
        # blames the peer that the rank was waiting for.
        reaches: list[tuple[int, bool]] = []
        stop = self.status["stop"]
        asked = self._neighbours if stop and stop["reason"] in ("failure", "peer", "lost") else []
        self._loop.drive(try_neighbours(asked, reaches))
        yield from stopper.steps(self._grace)
        yield 0  # let the loop read the last messages of the hooks
        self._reap()
        if container := self._container():
            patience = time.monotonic() + EXIT_CODE_SECONDS
            while self._roots and container.pid and time.monotonic() < patience:
                yield 0.01  # the container's init has yet to send the exit codes
            yield from container.remove(self.spool.node, self.warn, self.object)
        self.capture.drain()
        if self.status["stop"]:
            self.status["tail"] = self.capture.tail(NO_RANK)
            self.status["alarm"] = self.capture.alarm(NO_RANK)
            for rank, record in self.ranks.records.items():
                record.update({"tail": self.capture.tail(rank), "alarm": self.capture.alarm(rank)})
        else:
            self.status["leftovers"] = stopper.ended[:100]
            if self._has_unsent_input and self.capture.has_failed_read:
                text = "the job tried to read its stdin, which does not get your input"
                self.object("unsent-input", text, "send it to one node or rank with --stdin 0")
        for release in self.on_finish:
            yield from release() or ()
        while len(reaches) < len(asked) or self._searches:
            yield 0.01
        self.snapshot()
        self.status.update(
            {"phase": "finished", "survivors": stopper.survivors, "reaches": reaches}
        )
        self._changed()
