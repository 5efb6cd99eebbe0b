"""A job's share of this node's GPUs, CPUs and memory, from its lease to its release."""

from __future__ import annotations

import contextlib
import os
import sys
import time

from ...wire.errors import Refused
from ...wire.gpus import (
    CheckHealth,
    GiveBack,
    Health,
    KeeperWarned,
    LeaseRecord,
    Measured,
    Place,
    Settle,
    Settled,
    Take,
    Taken,
)
from ...wire.job import is_final
from .. import processes
from ..marks import update_marks
from .keeper import Keeper, Keeping
from .leases import Lease
from .memory import MemoryWatch
from .strays import object_to_strays
from .watch import GpuWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

    from ...wire.link import Reply, Route
    from ...wire.status import Objection
    from ..job.work import Work
    from ..loop import Loop
    from ..paths import AttemptFolder
    from ..prepare.survey import Workspace
    from .dcgm import Engine


class Reservation:
    def __init__(self, loop: Loop, work: Work, workspace: Workspace, folder: AttemptFolder) -> None:
        self._loop = loop
        self._work = work
        self._workspace = workspace
        self._folder = folder
        self._lease = Lease()
        self._record: LeaseRecord | None = None
        self._may_restart = False
        self._watch = GpuWatch(loop, workspace)
        self._places = self._watch.places
        self._keepers: list[Keeper] = []
        self._settings_seen: set[str | None] = set()
        work.on_finish.append(self._finish)
        work.ranks.on_gpus = self._stop_on_busy_gpus

    def routes(self) -> list[Route]:
        return [
            *self._watch.routes(),
            CheckHealth.served_by(self.check_health),
            Take.served_by(self.take),
            GiveBack.heard_by(lambda _: self._lease.release()),
            Settle.served_by(self.settle),
        ]

    def check_health(self, request: CheckHealth, reply: Reply[Health]) -> None:
        engine = self._engine(request.dcgm)

        def check(keeping: Keeping) -> None:
            keeping.answer({"verdicts": engine.check_health(request.gpus)})

        self._keep(check, [], reply)

    def take(self, request: Take, reply: Reply[Taken]) -> None:
        lease = Lease()

        def taken(outcome: Taken | Exception) -> None:
            self._lease, self._record = lease, request.lease
            if self._work.status["phase"] != "preparing":
                lease.release()
            reply(outcome)

        def take() -> Taken:
            return {"taken": lease.take(request.lease, request.seen)}

        self._loop.in_thread(take, taken)

    def _stop_on_busy_gpus(self, given: str, visible: str | None) -> None:
        def find() -> Objection | None:
            tool, env = self._workspace.find_tool("nvidia-smi") or "", self._workspace.env
            return object_to_strays(tool, env, self._folder.job, self._watch.gpus, (given, visible))

        if visible not in self._settings_seen and self._work.applies("busy-gpu"):
            self._settings_seen.add(visible)
            self._work.stop_on(find)

    def settle(self, request: Settle, reply: Reply[Settled]) -> None:
        """A dry run has leased nothing, so it only checks that the programs exist."""
        engine = self._engine(request.dcgm) if request.dcgm else None
        daemons, pipes = [], []
        if request.daemons:
            from . import mps

            tool = self._find(mps.PROGRAM, "install NVIDIA's compute utilities, or drop mps=")
            daemons = [mps.Daemon(tool, self._workspace.env, *one) for one in request.daemons]
            pipes = [mps.pipe_folder(name) for name, _ in request.daemons]
        if not request.has_lease:
            reply({"pipes": pipes})
            return
        self._lease.settle()
        self._places.release()
        self._may_restart = request.may_restart
        self._work.on_tick.append(self._lease.restore)
        self._work.on_start.append(lambda: self._set_limits(request))

        def keep(keeping: Keeping) -> None:
            with contextlib.ExitStack() as undo:
                if daemons:
                    undo.callback(mps.leave_all, daemons)
                    keeping.afterwards = lambda: mps.outlast(daemons)
                for daemon in daemons:
                    daemon.join()
                if engine:
                    from .dcgm import measure_job

                    measure_job(engine, request.gpus, keeping, answer={"pipes": pipes})
                else:
                    keeping.answer({"pipes": pipes})
                    keeping.job_ends_within(None)

        self._keep(keep, self._lease.descriptors, reply)

    def _set_limits(self, request: Settle) -> None:
        if request.cpus and sys.platform == "linux":
            try:
                os.sched_setaffinity(0, request.cpus)  # the job inherits it
            except OSError as error:
                self._work.warn(f"cannot pin the job to its CPUs: {error.strerror}")
        if request.memory:
            MemoryWatch(self._loop, self._work, request.memory, request.allowance).sample()

    def _keep(self, task: Callable[[Keeping], object], held: list[int], reply: Reply[Any]) -> None:
        processes.reap()  # reap earlier keepers, because a long wait creates many
        self._keepers = [keeper for keeper in self._keepers if not keeper.ended]
        self._keepers.append(Keeper(self._loop, task, held, reply))
        self._keepers[-1].channel.dispatcher.add(
            Measured.heard_by(self._note_usage),
            KeeperWarned.heard_by(lambda request: self._work.warn(request.text)),
        )

    def _note_usage(self, request: Measured) -> None:
        if self._work.status.get("started"):
            self._work.status["gpu_usage"] = request.usage

    def _finish(self) -> Iterator[float]:
        self._watch.is_closed = True
        for keeper in self._keepers:
            yield from keeper.dismiss()
        self._places.release()
        if self._record and self._may_restart and self._work.status.get("started"):
            yield from self._await_free_memory(self._record)
            self._loop.drive(self._keep_place({**self._record, "count": 1}))
        self._lease.release()

    def _await_free_memory(self, record: LeaseRecord) -> Iterator[float]:
        stop, tool = self._work.status["stop"], self._workspace.find_tool("nvidia-smi")
        shared = [
            g for g in self._watch.gpus if g["uuid"] in record["gpus"] and not record["exclusive"]
        ]
        if tool and shared and stop and stop["reason"] not in ("user", "timeout", "orphaned"):
            from .drain import await_free_memory

            yield from await_free_memory(self._loop, self._work, tool, self._workspace.env, shared)

    def _keep_place(self, place: Place) -> Iterator[float]:
        """Hold a place in the queue, so that later jobs do not take the GPUs before a restart."""
        status, touched = self._work.status, float("-inf")
        with contextlib.suppress(OSError, Refused):
            while not (is_final(status.get("result")) or status.get("cancelled")):
                if time.monotonic() - touched > 1:
                    latest = update_marks(self._folder.job, {}).get("latest", self._folder.name)
                    if latest.split(".")[1] != self._folder.name.split(".")[1]:
                        break
                    self._places.hold("", [place])
                    touched = time.monotonic()
                yield 0.05
        self._places.release()

    def _engine(self, address: str) -> Engine:
        from .dcgm import Engine

        tool = self._find("dcgmi", "install DCGM there, or drop --dcgm")
        return Engine(tool, self._workspace.env, address, self._folder.name.replace(".", "-"))

    def _find(self, program: str, hint: str) -> str:
        path = self._workspace.find_tool(program)
        if path is None:
            raise Refused(f"{program} is not on its PATH", hint)
        return path
