"""The agent: serves any number of coordinators, and supervises the job when there is none."""

from __future__ import annotations

import signal
import socket
import time

from ...files import disk
from ...wire.channel import Channel, LocalChannel
from ...wire.errors import LaunchError
from ...wire.hook import OpenDebugger, Register, TooLate
from ...wire.job import StatusChanged
from ...wire.link import Dispatcher
from ...wire.session import Adopt, MarksChanged
from .. import spawn, workdir
from ..loop import Loop
from .attempt import Attempt
from .client import Client
from .lifetime import Sight, is_needed, is_steered, reason_to_stop
from .preparation import Preparation

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

    from ...wire.host import Summarise, Summary
    from ...wire.link import Done, Reply, Request, Route
    from ...wire.local import Listener
    from ..paths import AttemptFolder

TICK_SECONDS = 1.0


class Agent:
    def __init__(
        self,
        folder: AttemptFolder,
        lock: int,
        listener: Listener,
        orphan_timeout: float,
        hook_files: dict[str, str],
    ) -> None:
        self._loop = Loop()
        self._attempt = attempt = Attempt(self._loop, folder, lock, listener, hook_files)
        self._work, self._status = attempt.work, attempt.work.status
        self._preparation = Preparation(self._loop, attempt)
        self._orphan_timeout = orphan_timeout
        self._clients: list[Client] = []
        self._last_steered = time.monotonic()
        self._is_publishing = False
        attempt.on_change = self._publish_soon
        attempt.on_marks = lambda marks: self._broadcast(MarksChanged(marks=marks))
        attempt.has_steering_client = lambda: any(client.steers for client in self._clients)
        attempt.upkeep.on_connection = self._accept
        attempt.work.spool.on_append = self._pump

    def run(self, lifeline: socket.socket | None) -> None:
        """`lifeline` leads to the guardian, if there is one."""
        attempt = self._attempt
        spawn.raise_limits()
        if lifeline:
            attempt.watch_guardian(lifeline)
        self._loop.on_signal(signal.SIGTERM, lambda: self._work.stop(attempt.cause_of_sigterm()))
        self._loop.later(TICK_SECONDS, lambda: self._loop.drive(self._tick()))
        self._loop.run()
        attempt.upkeep.close()
        workdir.remove_if_empty()
        if attempt.workspace.use:
            attempt.workspace.use.close()
        disk.remove_tree(attempt.folder.function if attempt.has_record else attempt.folder.path)

    def _accept(self, connection: socket.socket) -> None:
        """Serve a process of this machine: a session, or the hook in one of the job's."""
        channel = LocalChannel(self._loop, connection)
        channel.dispatcher = Dispatcher(
            Adopt.served_by(lambda request, reply: self._adopt(channel, request, reply)),
            Register.heard_by(lambda request: self._work.ranks.add(channel, request)),
            OpenDebugger.heard_by(lambda it: self._work.console.add_debugger(channel, it.rank)),
            TooLate.heard_by(self._stop_as_too_late),
            host=self._host_routes,
        )

    def _host_routes(self) -> list[Route]:
        from ...wire.host import Summarise

        return [Summarise.answered_by(self._summarise)]

    def _summarise(self, _: Summarise) -> Summary:
        line, silence = self._work.capture.latest()
        return {"paces": self._work.ranks.progress.paces(), "line": line, "silence": silence}

    def _stop_as_too_late(self, request: TooLate) -> None:
        detail = f"the job {request.what}, but --warm had already made that import"
        hint = "launch it without --warm. If a setting is the same on all ranks, -x keeps it warm"
        self._work.stop({"reason": "too_late", "detail": detail, "hint": hint})

    def _adopt(self, session: LocalChannel, request: Adopt, reply: Reply[Done]) -> None:
        disk.enlarge_pipe(request.fds[1])
        channel = Channel(self._loop, *request.fds)
        client = Client(self._loop, channel, self._attempt, self._preparation, self._welcome)

        def closed() -> None:
            if client.steers:
                self._last_steered = time.monotonic()
            self._clients.remove(client)
            self._review()
            if self._loop.running:
                session.close()
            else:
                reply({})

        self._clients.append(client)
        channel.on_close = closed
        session.on_close = channel.close
        channel.feed(request.data)

    def _welcome(self, client: Client) -> None:
        for other in list(self._clients):
            if client.epoch and other.epoch == client.epoch and other is not client:
                # The coordinator has dropped this link, but sshd may not know.
                other.channel.close()

    def _pump(self) -> None:
        for client in list(self._clients):
            client.channel.flush()

    def _broadcast(self, report: Request[Any]) -> None:
        for client in list(self._clients):
            client.channel.send(report)

    def _publish_soon(self) -> None:
        if not self._is_publishing:
            self._is_publishing = True
            self._loop.post(self._publish)

    def _publish(self) -> None:
        """Send the whole status each time, so that a reconnect has nothing to replay."""
        self._is_publishing = False
        self._broadcast(StatusChanged(status=self._attempt.store_status()))
        if self._attempt.peers:
            self._attempt.peers.announce(self._status)
        self._review()

    def _tick(self) -> Iterator[float]:
        while True:
            self._work.ranks.oom.sample()
            yield from self._attempt.upkeep.restore()
            for task in (*self._work.on_tick, self._attempt.notice_marks):
                _try(task)
            self._review()
            yield TICK_SECONDS

    def _review(self) -> None:
        """Stop a job that nobody steers, and exit when nobody needs us."""
        attempt, now = self._attempt, time.monotonic()
        sight = Sight(
            self._orphan_timeout,
            silences=[now - client.channel.heard for client in self._clients],
            steering=[now - client.channel.heard for client in self._clients if client.steers],
            unsteered=now - self._last_steered,
        )
        if is_steered(sight) != attempt.is_steered:  # watchers need to know if a restart may come
            attempt.is_steered = is_steered(sight)
            _try(attempt.notice_marks)
            self._broadcast(StatusChanged(status=attempt.report()))
        if self._status["phase"] != "finished":
            if cause := reason_to_stop(self._status, sight):
                self._work.stop(cause)
            return
        is_busy = self._is_publishing or (attempt.peers and not attempt.peers.settled())
        if not (is_busy or is_needed(self._status, sight, attempt.outlasts_agent, attempt.is_safe)):
            self._loop.stop()


def _try(task: Callable[[], object]) -> None:
    try:
        task()
    except (OSError, LaunchError):
        return  # the next tick tries again
