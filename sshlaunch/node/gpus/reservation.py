"""GPUs, CPUs and memory on this node. The coordinator decides; each request is one step.

look          report the resources, who uses them, and who waits for them
hold_places   hold places in the queue
await_change  wait until a lease or a place has changed
check_health  get DCGM's verdict on some GPUs
take          lease a share, unless another job was quicker
give_back     release the share, because another node could not take its own
settle        every node has its share: start MPS and DCGM, and set the limits
"""

from __future__ import annotations

import contextlib
import os
import sys
import time

from ...wire import Refusal
from ...wire.rules import is_final
from .. import processes
from ..marks import update_marks
from . import leases, view
from .keeper import Duty, Keeper
from .leases import Lease
from .memory import MemoryWatch
from .places import Places
from .strays import object_to_strays

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

    from ...wire import messages, queue
    from ...wire.messages import Reply
    from ...wire.status import Objection
    from ..job.work import Work
    from ..loop import Loop
    from ..paths import JobFolder
    from ..prepare.survey import Workplace
    from .dcgm import Engine


class Resources:
    def __init__(self, loop: Loop, work: Work, place: Workplace, folder: JobFolder) -> None:
        self._loop = loop
        self._work = work
        self._place = place
        self._folder = folder
        self._lease = Lease()
        self._record: queue.LeaseRecord | None = None
        self._may_restart = False
        self._gpus: list[dict[str, Any]] = []  # the GPUs as the last `look` found them
        self._places = Places()
        self._keepers: list[Keeper] = []
        self._settings_seen: set[str | None] = set()
        work.on_finish.append(self._finish)
        work.ranks.on_gpus = self._stop_on_busy_gpus

    def look(self, request: messages.Look, reply: Reply[queue.Resources]) -> None:
        def look() -> queue.Resources:
            tool = self._place.find_tool("nvidia-smi") if request["gpus"] else None
            seen = view.look(tool, self._place.env, request["cpus"], request["memory"])
            self._gpus = seen["gpus"]
            return seen

        self._loop.in_thread(look, reply)

    def hold_places(self, request: queue.HoldPlaces, reply: Reply[messages.Done]) -> None:
        def hold() -> messages.Done:
            self._places.hold(request["owner"], request["places"])
            return {}

        def held(outcome: messages.Done | Exception) -> None:
            if self._work.status["phase"] != "preparing":
                self._places.release()
            reply(outcome)

        self._loop.in_thread(hold, held)

    def await_change(self, request: queue.AwaitChange, reply: Reply[messages.Done]) -> None:
        def watch() -> Iterator[float]:
            deadline = time.monotonic() + request["timeout"]
            while leases.stamp() == request["stamp"] and time.monotonic() < deadline:
                yield 0.05
            reply({})

        self._loop.drive(watch())

    def check_health(self, request: messages.CheckHealth, reply: Reply[messages.Health]) -> None:
        engine = self._engine(request["dcgm"])

        def check(duty: Duty) -> None:
            duty.send(answer={"verdicts": engine.check_health(request["gpus"])})

        self._keep(check, [], reply)

    def take(self, request: queue.Take, reply: Reply[messages.Taken]) -> None:
        lease = Lease()

        def taken(outcome: messages.Taken | Exception) -> None:
            self._lease, self._record = lease, request["lease"]
            if self._work.status["phase"] != "preparing":
                lease.release()
            reply(outcome)

        def take() -> messages.Taken:
            return {"taken": lease.take(request["lease"], request["seen"])}

        self._loop.in_thread(take, taken)

    def _stop_on_busy_gpus(self, given: str, visible: str | None) -> None:
        def find() -> Objection | None:
            tool, env = self._place.find_tool("nvidia-smi") or "", self._place.env
            return object_to_strays(tool, env, self._folder.job, self._gpus, (given, visible))

        if visible not in self._settings_seen and self._work.applies("busy-gpu"):
            self._settings_seen.add(visible)
            self._work.stop_on(find)

    def give_back(self, reply: Reply[messages.Done]) -> None:
        self._lease.release()
        reply({})

    def settle(self, request: queue.Settle, reply: Reply[messages.Settled]) -> None:
        """A dry run has leased nothing, so it only checks that the programs exist."""
        engine = self._engine(request["dcgm"]) if request["dcgm"] else None
        daemons, pipes = [], []
        if request["daemons"]:
            from . import mps

            tool = self._find(mps.PROGRAM, "install NVIDIA's compute utilities, or drop mps=")
            daemons = [mps.Daemon(tool, self._place.env, *one) for one in request["daemons"]]
            pipes = [mps.pipe_folder(name) for name, _ in request["daemons"]]
        if request["dry_run"]:
            reply({"pipes": pipes})
            return
        self._lease.settle()
        self._places.release()
        self._may_restart = request["may_restart"]
        self._work.on_tick.append(self._lease.restore)
        self._work.on_start.append(lambda: self._set_limits(request))

        def mind(duty: Duty) -> None:
            with contextlib.ExitStack() as undo:
                if daemons:
                    undo.callback(mps.leave_all, daemons)
                    duty.afterwards = lambda: mps.outlast(daemons)
                for daemon in daemons:
                    daemon.join()
                if engine:
                    from .dcgm import measure_job

                    measure_job(engine, request["gpus"], duty, answer={"pipes": pipes})
                else:
                    duty.send(answer={"pipes": pipes})
                    duty.job_ends_within(None)

        self._keep(mind, self._lease.descriptors, reply)

    def _set_limits(self, request: messages.Settle) -> None:
        if request["cpus"] and sys.platform == "linux":
            try:
                os.sched_setaffinity(0, request["cpus"])  # the job inherits it
            except OSError as error:
                self._work.warn(f"cannot pin the job to its CPUs: {error.strerror}")
        if request["memory"]:
            MemoryWatch(self._loop, self._work, request["memory"], request["allowance"]).sample()

    def _keep(self, task: Callable[[Duty], object], held: list[int], reply: Reply[Any]) -> None:
        processes.reap()  # reap earlier keepers, because a long wait creates many
        self._keepers = [keeper for keeper in self._keepers if not keeper.ended]
        self._keepers.append(Keeper(self._loop, task, held, reply, self._hear))

    def _hear(self, message: dict[str, Any]) -> None:
        if "usage" in message and self._work.status.get("started"):
            self._work.status["gpu_usage"] = message["usage"]
        elif "error" in message:
            self._work.warn(message["error"])

    def _finish(self) -> Iterator[float]:
        for keeper in self._keepers:
            yield from keeper.dismiss()
        self._places.release()
        if self._record and self._may_restart and self._work.status.get("started"):
            yield from self._await_free_memory(self._record)
            self._loop.drive(self._keep_place({**self._record, "count": 1}))
        self._lease.release()

    def _await_free_memory(self, record: queue.LeaseRecord) -> Iterator[float]:
        stop, tool = self._work.status["stop"], self._place.find_tool("nvidia-smi")
        shared = [g for g in self._gpus if g["uuid"] in record["gpus"] and not record["exclusive"]]
        if tool and shared and stop and stop["reason"] not in ("user", "timeout", "orphaned"):
            from .drain import await_free_memory

            yield from await_free_memory(self._loop, self._work, tool, self._place.env, shared)

    def _keep_place(self, place: queue.Place) -> Iterator[float]:
        """Hold a place in the queue, so that later jobs do not take the GPUs before a restart."""
        status, touched = self._work.status, float("-inf")
        with contextlib.suppress(OSError, Refusal):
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
        return Engine(tool, self._place.env, address, self._folder.name.replace(".", "-"))

    def _find(self, program: str, hint: str) -> str:
        path = self._place.find_tool(program)
        if path is None:
            raise Refusal(f"{program} is not on its PATH", hint)
        return path
