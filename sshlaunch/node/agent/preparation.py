"""The requests that come before the start. What few launches need is loaded late."""

from __future__ import annotations

import time

from ...wire.prepare import (
    EnterContainer,
    HoldPort,
    Inspect,
    LookAtWorkdir,
    Probe,
    ReadClock,
    Survey,
)
from ...wire.session import Claim
from .. import processes, sharing
from ..folder.orders import look_at_workdir
from ..prepare.probes import Prober

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Iterator

    from ...wire.link import Reply, Route
    from ...wire.prepare import Inspection, SurveyFacts
    from ..copy.requests import Copying
    from ..loop import Loop
    from .attempt import Attempt

SURVEY_PATIENCE = 2.0


class Preparation:
    """Only the coordinator that has created the attempt finds it in this phase."""

    def __init__(self, loop: Loop, attempt: Attempt) -> None:
        self._loop = loop
        self._work, self._workspace, self._folder = attempt.work, attempt.workspace, attempt.folder
        self._prober = Prober(loop)
        self._is_surveying = False
        self._copying: Copying | None = None
        self._work.on_start += [sharing.remove_all, self._close_prober, self._pass_on_limits]
        self._work.on_finish += [sharing.remove_all, self._end_survey]

    def routes(self) -> list[Route]:
        threaded, prober = self._loop.threaded, self._prober
        return [
            LookAtWorkdir.served_by(threaded(look_at_workdir)),
            Survey.served_by(self._survey),
            EnterContainer.served_by(threaded(self._workspace.enter_container)),
            Inspect.served_by(threaded(self._inspect)),
            ReadClock.answered_by(lambda _: {"time": time.time()}),
            HoldPort.answered_by(lambda request: {"port": prober.hold_master_port(request.port)}),
            Probe.served_by(prober.probe),
            Claim.served_by(threaded(sharing.claim)),
        ]

    def gpu_routes(self) -> list[Route]:
        from ..gpus.reservation import Reservation

        return Reservation(self._loop, self._work, self._workspace, self._folder).routes()

    def copying(self) -> Copying:
        from ..copy.requests import Copying

        if self._copying is None:
            self._copying = Copying(self._loop)
            self._work.on_start.append(self._copying.close_relay)
            self._work.on_finish.append(self._copying.close_relay)
        return self._copying

    def share_routes(self) -> list[Route]:
        from ..copy.exchange import Exchange

        return Exchange(self.copying(), self._workspace).routes()

    def folder_routes(self) -> list[Route]:
        from ..folder import requests

        return requests.routes(self._loop, self._workspace.folder_use())

    def _survey(self, request: Survey, reply: Reply[SurveyFacts]) -> None:
        port, nonce = self._prober.listen(request.loopback_only)
        held = self._prober.hold_master_port(None) if request.holds_port else None

        def done(outcome: SurveyFacts | Exception) -> None:
            self._is_surveying = False
            reply(outcome)

        self._is_surveying = True
        self._loop.in_thread(lambda: self._workspace.survey(request, port, nonce, held), done)

    def _inspect(self, request: Inspect) -> Inspection:
        from ..prepare.inspection import inspect

        return inspect(request, self._workspace)

    def _close_prober(self) -> None:
        self._prober.close(is_master=self._work.spool.node == 0)

    def _pass_on_limits(self) -> None:
        if self._workspace.shell:
            # Apply the limits now. The loop undoes them after the job's processes have started.
            self._loop.post(self._workspace.shell.limits.adopt())

    def _end_survey(self) -> Iterator[float]:
        """Keep killing during a survey: its thread may start the setup just after a stop."""
        deadline = time.monotonic() + SURVEY_PATIENCE
        while self._is_surveying and time.monotonic() < deadline:
            yield 0.02
            yield from processes.kill_descendants([])
