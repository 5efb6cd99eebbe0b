"""The requests that come before the start. Each calls `reply` once, now or later."""

from __future__ import annotations

import time

from .. import processes
from ..job.work import Work
from ..loop import Loop
from ..paths import JobFolder
from ..prepare.probes import Prober
from ..prepare.survey import Workplace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

    from ...wire import healing, messages, queue
    from ...wire.messages import Reply
    from ..gpus.reservation import Resources
    from ..sync import Copy

SURVEY_PATIENCE = 2.0


class Preparation:
    def __init__(self, loop: Loop, work: Work, folder: JobFolder) -> None:
        self.place = Workplace(folder)
        work.belong_to(self.place)
        self._loop = loop
        self._work = work
        self._folder = folder
        self._prober = Prober(loop)
        self._resources: Resources | None = None
        self._copy: Copy | None = None
        work.on_start.append(lambda: self._prober.close(is_master=work.spool.node == 0))
        work.on_start.append(self._pass_on_limits)
        self._is_surveying = False
        work.on_finish += [self._end_survey, self._end_use_of_copy]

    def requests(self) -> dict[str, Callable[[Any, Reply[Any]], object]]:
        in_thread = self._loop.in_thread
        return {
            "list_copies": lambda request, reply: in_thread(
                lambda: self._list_copies(request), reply
            ),
            "leave_copy": self._leave_copy,
            "offer_files": lambda request, reply: in_thread(
                lambda: self._sync().offer(request), reply
            ),
            "put_files": lambda request, reply: in_thread(lambda: self._sync().put(request), reply),
            "commit_files": lambda request, reply: in_thread(
                lambda: self._sync().commit(request), reply
            ),
            "list_sent": self._give_code,
            "read_sent": self._give_code,
            "overview": self._overview,
            "survey": self._survey,
            "enter_container": lambda request, reply: in_thread(
                lambda: self.place.enter_container(request), reply
            ),
            "inspect": self._inspect,
            "read_clock": self._read_clock,
            "look": lambda request, reply: self._gpus().look(request, reply),
            "hold_places": lambda request, reply: self._gpus().hold_places(request, reply),
            "await_change": lambda request, reply: self._gpus().await_change(request, reply),
            "check_health": lambda request, reply: self._gpus().check_health(request, reply),
            "take": lambda request, reply: self._gpus().take(request, reply),
            "give_back": lambda request, reply: self._gpus().give_back(reply),
            "settle": lambda request, reply: self._gpus().settle(request, reply),
            "hold_port": self._hold_port,
            "forget": self._forget,
            "probe": self._prober.probe,
        }

    def _pass_on_limits(self) -> None:
        if self.place.shell:
            # Apply the limits now. The loop undoes them after the job's processes have started.
            self._loop.post(self.place.shell.limits.adopt())

    def _sync(self) -> Copy:
        from ..sync import Copy

        if self._copy is None:
            self._copy = Copy()
            self._work.on_start.append(self._copy.note_start)
            self._work.on_finish.append(self._copy.release)
        return self._copy

    def _list_copies(self, request: messages.ListCopies) -> messages.Copies:
        from ..sync import list_copies

        return list_copies(request)

    def _give_code(self, request: Any, reply: Reply[Any]) -> None:
        from ..host import sent

        read = sent.list_sent if request["op"] == "list_sent" else sent.read_sent
        self._loop.in_thread(lambda: read(request), reply)

    def _overview(self, request: healing.ReadOverview, reply: Reply[healing.NodeOverview]) -> None:
        from ..host.overview import read_overview

        self._loop.in_thread(lambda: read_overview(self.place), reply)

    def _leave_copy(self, request: messages.LeaveCopy, reply: Reply[messages.Done]) -> None:
        self._sync().release()
        reply({})

    def _end_use_of_copy(self) -> None:
        status, copy = self._work.status, self.place.copy
        if copy is None:
            return
        if status["stop"] and status["stop"]["reason"] in ("failure", "peer"):
            from ..prepare.ignored import last_words

            status["ignored"] = self.place.find_ignored(last_words(self._work.snapshot()))
        self._loop.drive(copy.hold_until_verdict(status))

    def _gpus(self) -> Resources:
        from ..gpus.reservation import Resources

        if self._resources is None:
            self._resources = Resources(self._loop, self._work, self.place, self._folder)
        return self._resources

    def _survey(self, request: messages.Survey, reply: Reply[messages.SurveyFacts]) -> None:
        port, nonce = self._prober.listen(request["loopback_only"])
        held = self._prober.hold_master_port(None) if request["holds_port"] else None

        def done(outcome: messages.SurveyFacts | Exception) -> None:
            self._is_surveying = False
            reply(outcome)

        self._is_surveying = True
        self._loop.in_thread(lambda: self.place.survey(request, port, nonce, held), done)

    def _end_survey(self) -> Iterator[float]:
        """Keep killing during a survey: its thread may start the setup just after a stop."""
        deadline = time.monotonic() + SURVEY_PATIENCE
        while self._is_surveying and time.monotonic() < deadline:
            yield 0.02
            yield from processes.kill_descendants([])

    def _inspect(self, request: messages.Inspect, reply: Reply[messages.Inspection]) -> None:
        from ..prepare.inspection import inspect

        self._loop.in_thread(lambda: inspect(request, self.place), reply)

    def _read_clock(self, request: messages.ReadClock, reply: Reply[messages.Clock]) -> None:
        reply({"time": time.time()})

    def _hold_port(self, request: messages.HoldPort, reply: Reply[messages.Port]) -> None:
        reply({"port": self._prober.hold_master_port(request["port"])})

    def _forget(self, request: queue.Forget, reply: Reply[queue.Forgotten]) -> None:
        from ..host.forget import forget

        self._loop.in_thread(lambda: forget(request), reply)
