"""GPUs, CPUs and memory on this node. The coordinator decides; each request is one step.

look       what there is, and who is on it
health     DCGM's verdict on some GPUs
take       lease a share, unless another job was quicker
give_back  because another node could not take its share
settle     every node has its share: start MPS and DCGM, and set the limits
"""

from __future__ import annotations

import contextlib
import os
import sys

from ...protocol import Refusal
from .. import processes
from . import view
from .keeper import Duty, Keeper
from .leases import Lease
from .memory import MemoryWatch
from .strays import describe_strays

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

    from ...protocol import messages
    from ...protocol.messages import Reply
    from ..folders import JobFolder
    from ..loop import Loop
    from ..survey import Workplace
    from ..work import Work
    from .dcgm import Engine


class Resources:
    def __init__(self, loop: Loop, work: Work, place: Workplace, folder: JobFolder) -> None:
        self._loop = loop
        self._work = work
        self._place = place
        self._folder = folder
        self._lease = Lease()
        self._keepers: list[Keeper] = []
        self._settings_seen: set[str | None] = set()
        work.on_finish.append(self._finish)
        work.ranks.on_gpus = self._warn_of_strays

    def look(self, request: messages.Look, reply: Reply[messages.Resources]) -> None:
        def look() -> messages.Resources:
            tool = self._place.find_tool("nvidia-smi") if request["gpus"] else None
            return view.look(tool, self._place.env, request["cpus"], request["memory"])

        self._loop.in_thread(look, reply)

    def check_health(self, request: messages.CheckHealth, reply: Reply[messages.Health]) -> None:
        engine = self._engine(request["dcgm"])

        def check(duty: Duty) -> None:
            duty.send(answer={"verdicts": engine.check_health(request["gpus"])})

        self._keep(check, [], reply)

    def take(self, request: messages.Take, reply: Reply[messages.Taken]) -> None:
        lease = Lease()

        def taken(outcome: messages.Taken | Exception) -> None:
            self._lease = lease
            if self._work.status["phase"] != "preparing":
                lease.release()
            reply(outcome)

        def take() -> messages.Taken:
            return {"taken": lease.take(request["lease"], request["seen"])}

        self._loop.in_thread(take, taken)

    def _warn_of_strays(self, given: str, visible: str | None) -> None:
        def describe() -> str | None:
            tool = self._place.find_tool("nvidia-smi") or ""
            return describe_strays(tool, self._place.env, given, visible)

        if visible not in self._settings_seen:
            self._settings_seen.add(visible)
            self._work.warn_later(describe)

    def give_back(self, reply: Reply[messages.Done]) -> None:
        self._lease.release()
        reply({})

    def settle(self, request: messages.Settle, reply: Reply[messages.Settled]) -> None:
        """A dry run has taken nothing, and only checks that the programs are there."""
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
        processes.reap()  # earlier keepers, of which a long wait makes many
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
        self._lease.release()

    def _engine(self, address: str) -> Engine:
        from .dcgm import Engine

        tool = self._find("dcgmi", "install DCGM there, or drop --dcgm")
        return Engine(tool, self._place.env, address, self._folder.name.replace(".", "-"))

    def _find(self, program: str, hint: str) -> str:
        path = self._place.find_tool(program)
        if path is None:
            raise Refusal(f"{program} is not on its PATH", hint)
        return path
