"""One coordinator that is connected to the agent, and the requests that it can make."""

from __future__ import annotations

import time

from ...wire import frames
from ...wire.errors import Refused, Unreachable
from ...wire.job import (
    AddToFunction,
    Conclude,
    Drained,
    FindFiles,
    HoldOutput,
    Input,
    NoteWriters,
    OpenHub,
    ReadResult,
    ReadStacks,
    Release,
    Start,
    StatusChanged,
    Steer,
    StopJob,
)
from ...wire.link import Dispatcher
from ...wire.session import Bye, Join, Mark, Ping
from ..job import function
from .lifetime import BROKE_BEFORE_START

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from ...wire.channel import Channel
    from ...wire.job import Stacks, Steering
    from ...wire.link import Done, Reply, Request, Route
    from ...wire.session import Clock, Joined
    from ...wire.status import Epoch, Phase
    from ..loop import Loop
    from .attempt import Attempt
    from .preparation import Preparation


class Client:
    """It steers the job if its epoch is the newest that this node has seen."""

    def __init__(
        self,
        loop: Loop,
        channel: Channel,
        attempt: Attempt,
        preparation: Preparation,
        on_join: Callable[[Client], object],
    ) -> None:
        self.channel = channel
        self.epoch: Epoch | None = None
        self._loop = loop
        self._attempt = attempt
        self._status = attempt.status
        self._on_join = on_join
        self._offset: int | None = None  # None while there is no output to send
        self._is_held = False  # the coordinator wants no output for now
        channel.more = self._output
        before_start = (
            AddToFunction.served_by(loop.threaded(lambda it: function.add(attempt.folder, it))),
            OpenHub.answered_by(attempt.open_hub),
            Start.heard_by(self._start),
        )
        after_end = (
            ReadResult.answered_by(lambda it: function.read_result(attempt.folder, it)),
            Conclude.heard_by(attempt.conclude),
            Release.heard_by(self._release),
        )
        channel.dispatcher = Dispatcher(
            Join.served_by(self._join),
            Ping.answered_by(self._ping),
            Mark.heard_by(lambda request: attempt.add_marks(request.marks)),
            Bye.heard_by(self._bye),
            HoldOutput.heard_by(self._hold_output),
            NoteWriters.heard_by(lambda request: attempt.note_writers(request.writers)),
            Steer.answered_by(self._steer),
            StopJob.heard_by(self._stop),
            ReadStacks.served_by(self._read_stacks),
            FindFiles.served_by(loop.threaded(attempt.find_files)),
            Input.served_by(self._input),
            *self._only_while("preparing", *before_start, *preparation.routes()),
            *self._only_while("finished", *after_end),
            gpus=lambda: self._only_while("preparing", *preparation.gpu_routes()),
            copy=lambda: self._only_while("preparing", *preparation.copying().routes()),
            share=lambda: self._only_while("preparing", *preparation.share_routes()),
            folder=lambda: self._only_while("preparing", *preparation.folder_routes()),
            forward=self._forward_routes,
        )

    @property
    def steers(self) -> bool:
        return self.epoch == self._status["epoch"]

    def _only_while(self, phase: Phase, *routes: Route) -> list[Route]:
        def guard(route: Route) -> Route:
            def handler(request: Request[Any], reply: Reply[Any]) -> None:
                if self._status["phase"] != phase:
                    raise self._out_of_turn(request.op(), phase)
                route[1](request, reply)

            return route[0], handler

        return [guard(route) for route in routes]

    def _out_of_turn(self, op: str, phase: Phase) -> Exception:
        stop = self._status["stop"]
        why = stop and stop.get("detail")
        if stop and stop["reason"] == "lost" and phase == "preparing":
            return Unreachable(f"lost before the start: {why}", temporary=True)
        text = f"its agent is {self._status['phase']}, and cannot take the request {op!r}"
        return Refused(f"{text}: {why}" if why else text, temporary=True)

    def _forward_routes(self) -> list[Route]:
        from . import tunnels

        return tunnels.routes(self._loop, self.channel)

    def _output(self) -> bytes:
        if self._offset is None or self._is_held:
            return b""
        self._offset, block = self._attempt.work.spool.read(self._offset)
        if block or self._status["phase"] != "finished":
            return block
        self._offset = None
        return frames.encode(Drained(status=self._attempt.report()).message())

    def _join(self, request: Join, reply: Reply[Joined]) -> None:
        self.epoch = request.epoch
        self._attempt.see_epoch(self.epoch)
        self._on_join(self)
        if not request.creates and self.steers and self._status["phase"] == "preparing":
            self._attempt.lose(BROKE_BEFORE_START)
        self.channel.send(StatusChanged(status=self._attempt.report()))
        reply({"is_gone": False})
        self._offset = request.offset
        self.channel.flush()

    def _ping(self, request: Ping) -> Clock:
        if self.steers and not self._status.get("detached"):
            self._attempt.work.spool.discard_before(request.collected)
        return {"time": time.monotonic()}

    def _hold_output(self, request: HoldOutput) -> None:
        self._is_held = request.held
        self.channel.flush()

    def _start(self, request: Start) -> None:
        self._attempt.start(request, self.epoch or [])

    def _steer(self, request: Steer) -> Steering:
        self.epoch = [int(request.epoch[0]), str(request.epoch[1])]
        self._attempt.see_epoch(self.epoch)
        if self._status["phase"] == "preparing" and self.steers:
            self._attempt.lose("its launcher went away just before the start")
        return {"restart_data": self._attempt.restart_data}

    def _stop(self, request: StopJob) -> None:
        reason = request.cause["reason"]
        is_by_user = reason == "user" and request.cause["code"]
        if not (is_by_user or reason in ("peer", "wiring", "done")):
            raise Refused(f"a coordinator cannot stop a job for the reason {reason!r}")
        if request.cancel:
            self._status["cancelled"] = True
            self._attempt.on_change()
        if request.cancel or self.steers or reason == "done":
            self._attempt.work.stop(request.cause, request.hurry)

    def _read_stacks(self, _: ReadStacks, reply: Reply[Stacks]) -> None:
        ranks = self._attempt.work.ranks
        self._loop.drive(ranks.collect_stacks(lambda found: reply({"stacks": found})))

    def _input(self, request: Input, reply: Reply[Done]) -> None:
        self._attempt.work.console.write(request, lambda: reply({}))

    def _release(self, request: Release) -> None:
        if self.steers or not self._attempt.has_steering_client():
            is_detached = bool(self._status.get("detached"))
            # A replaced node of a detached job keeps its output, so that the next coordinator can
            # see why the node failed.
            is_last = request.is_last or (request.is_replaced and not is_detached)
            self._attempt.upkeep.release(is_detached, is_last)

    def _bye(self, request: Bye) -> None:
        is_settled = self._status.get("started") or self._status["phase"] == "finished"
        if is_settled or not self.steers:
            self._loop.post(self.channel.close)  # after the status that a verdict has changed
        else:
            detail = "the launcher cancelled the launch"
            self._attempt.work.stop({"reason": "lost", "detail": detail}, hurry=True)
            self._loop.later(0.005, lambda: self._bye(request))
