"""Keeps a node's parents, and finds the right one for each stand-in."""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress

from ...files import proc
from ...wire import local
from ...wire.errors import Refused
from ...wire.link import Busy
from ...wire.local import BlockingLink
from ...wire.warm import (
    FindParent,
    FoundParent,
    Import,
    ImportAhead,
    Imported,
    MakeFork,
    ParentFacts,
)
from .. import forking
from .fitness import Basis
from .variables import for_parent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

    from ...wire.link import Done, Reply

MOST_PARENTS = 2  # a second parent is kept only if a single job needs both
IMPORT_SECONDS = 300.0
RECHECK_SECONDS = 2.0  # the ranks of a torchrun need not look at every file again
COMMAND = "import sshlaunch_hook.warm.node.fork as fork; fork.run()"
BEAT_SECONDS = 0.2


class Parent:
    def __init__(self, folder: str, request: dict[str, Any], reason: str | None) -> None:
        self.python: str = request["python"]
        self.preload: list[str] = request["preload"]
        self.basis: Basis | None = None  # None until the imports are done
        self.jobs = {request["job"]: reason}  # the jobs that used it, and why each ran cold
        self.checked = ("", 0.0)  # for which job its files were last checked, and when
        self._request = request
        self._began = time.time_ns()
        self._imported: list[Imported | Exception] = []
        ours, theirs = socket.socketpair()
        self._link = BlockingLink(ours)
        env = for_parent(request["env"])
        path = f"{folder}:{env.get('PYTHONPATH', '')}".rstrip(":")
        env.update(PYTHONPATH=path, _SSHLAUNCH_PARENT="1")
        os.sched_setaffinity(0, request["cpus"])  # affects only this thread
        most = resource.getrlimit(resource.RLIMIT_STACK)[1]
        resource.setrlimit(resource.RLIMIT_STACK, (request["stack"], most))
        stdout, stderr = (tempfile.TemporaryFile(dir=folder) for _ in range(2))  # noqa: SIM115
        with theirs, stdout, stderr:
            self._process = subprocess.Popen(
                [self.python, *request["options"], "-c", COMMAND, "sshlaunch-warm"],
                stdin=theirs.fileno(),
                stdout=stdout,
                stderr=stderr,
                env=env,
                cwd=request["folder"],
                start_new_session=True,
            )
        self.pid = self._process.pid
        self._link.ask(Import(first=request["first"], preload=self.preload), self._imported.append)

    def is_working(self) -> bool:
        if self.basis and self.basis.unfit:
            return True  # it has exited, but its answer is still valid
        return self._process.poll() is None and not local.is_stopped(self.pid)

    def wait(self, beat: Callable[[], object]) -> Basis:
        """Wait for the imports. Raises OSError if the parent will never be ready."""
        while self.basis is None:
            if select.select([self._link.socket], [], [], BEAT_SECONDS)[0]:
                self._link.serve_one()
                (report,) = self._imported
                assert not isinstance(report, Exception)
                self.basis = Basis(self._request, report, self._began)
                if self.basis.unfit:
                    self.end()
            elif not self.is_working() or time.time_ns() - self._began > IMPORT_SECONDS * 1e9:
                raise TimeoutError
            beat()
        return self.basis

    def serve(self, connection: socket.socket, request: dict[str, Any]) -> None:
        job, late = request["job"], list(request["late"])
        self._link.send(MakeFork(agent_socket=job, late=late, fds=[connection.fileno()]))

    def end(self) -> None:
        """Kill the parent. Its forks have sessions of their own, and keep running."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            self._process.wait()

    def memory(self) -> int:
        """Return the parent's PSS in bytes: a shared page counts only in proportion."""
        return proc.read_sizes(f"/proc/{self.pid}/smaps_rollup").get("Pss", 0)


class WarmServer:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._parents: list[Parent] = []
        self._turn = threading.Lock()
        self._is_closed = False
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{folder}/socket")
        self._listener.listen(1024)

    def fileno(self) -> int:
        return self._listener.fileno()

    def accept(self) -> None:
        threading.Thread(target=self._answer, args=self._listener.accept()[:1], daemon=True).start()

    def describe(self) -> list[ParentFacts]:
        return [
            {
                "pid": parent.pid,
                "python": parent.python,
                "preload": parent.preload,
                "is_ready": parent.basis is not None,
                "memory": parent.memory(),
            }
            for parent in self._parents
            if parent.is_working() and not (parent.basis and parent.basis.unfit)
        ]

    def close(self) -> None:
        self._is_closed = True
        parents, self._parents = self._parents, []
        for parent in parents:
            parent.end()

    def _answer(self, connection: socket.socket) -> None:
        with BlockingLink(connection, forking.PATIENCE) as link, suppress(OSError):
            link.dispatcher.add(
                FindParent.served_by(lambda request, reply: self._serve(link, request, reply)),
                ImportAhead.served_by(lambda request, reply: self._prepare(link, request, reply)),
            )
            link.serve_one()

    def _serve(self, link: BlockingLink, request: FindParent, reply: Reply[FoundParent]) -> None:
        def beat() -> None:
            with suppress(OSError):  # the imports are worth finishing for the next launch
                link.send(Busy())

        needs = _with_process(request.needs, link)
        with self._our_turn(beat):
            found = self._find(needs, beat)
            refusal = found if isinstance(found, str) else found.wait(beat).unfit
            if refusal or isinstance(found, str):
                raise Refused(refusal or "")
            reply({"parent": found.pid, "reason": found.jobs[needs["job"]]})
            found.serve(link.socket, needs)

    def _prepare(self, link: BlockingLink, request: ImportAhead, reply: Reply[Done]) -> None:
        needs = _with_process(request.needs, link)
        reply({})
        if not self._parents:
            with self._our_turn(bool), suppress(OSError):
                self._parents = self._parents or [Parent(self._folder, needs, None)]
                self._parents[0].wait(bool)

    @contextmanager
    def _our_turn(self, beat: Callable[[], object]) -> Iterator[None]:
        while not self._turn.acquire(timeout=BEAT_SECONDS):
            beat()
        try:
            yield
        finally:
            if self._is_closed:  # closed while we were serving
                self.close()
            self._turn.release()

    def _find(self, request: dict[str, Any], beat: Callable[[], object]) -> Parent | str:
        """A parent that suits the request, or the reason why there is none."""
        job, reason = request["job"], None
        for parent in list(self._parents):
            difference = self._try(parent, request, beat)
            if difference is None:
                parent.jobs = {job: parent.jobs.get(job)}
                return parent
            reason = difference if reason is None or job not in parent.jobs else reason
        others = [parent for parent in self._parents if job not in parent.jobs]
        for parent in others:
            self._drop(parent)
        if self._is_closed:
            return "the warm processes have been ended"
        if len(self._parents) >= MOST_PARENTS:
            return f"its processes differ too much: {reason}"
        is_news = others or not self._parents
        parent = Parent(self._folder, request, reason if is_news else None)
        self._parents.append(parent)
        return self._try(parent, request, beat) or parent

    def _try(
        self, parent: Parent, request: dict[str, Any], beat: Callable[[], object]
    ) -> str | None:
        try:
            if not parent.is_working():
                raise TimeoutError
            basis = parent.wait(beat)
        except OSError:
            self._drop(parent)
            return "the warm process has ended, or does not answer"
        job, when = parent.checked
        is_fresh = job == request["job"] and time.monotonic() - when < RECHECK_SECONDS
        difference = basis.difference(request, not (is_fresh and "LOCAL_RANK" in request["env"]))
        if difference is None and not is_fresh:
            parent.checked = request["job"], time.monotonic()
        return difference

    def _drop(self, parent: Parent) -> None:
        self._parents = [other for other in self._parents if other is not parent]
        parent.end()


def _with_process(needs: dict[str, Any], link: BlockingLink) -> dict[str, Any]:
    """Add what we can see of the process that asks. Refuse one that no fork could replace."""
    pid = local.peer_of(link.socket)
    if _isolation(pid) != _isolation("self"):
        raise Refused(
            "it has other groups, namespaces or cgroups than the warm process, or is traced"
        )
    job, stack = needs["env"].get("_SSHLAUNCH_SOCKET"), resource.prlimit(pid, resource.RLIMIT_STACK)
    return {**needs, "job": job, "cpus": os.sched_getaffinity(pid), "stack": stack[0]}


def _isolation(pid: int | str) -> list[object]:
    facts: list[object] = [*forking.surroundings(pid)]
    with suppress(FileNotFoundError), open(f"/proc/{pid}/cgroup") as cgroups:
        facts.append(cgroups.read())
    with suppress(FileNotFoundError), open(f"/proc/{pid}/numa_maps", "rb", buffering=0) as pages:
        facts.append(pages.read(64).split()[1])  # the policy that numactl sets
    return facts
