"""The agent: serves any number of coordinators, and supervises the job when there is none."""

from __future__ import annotations

import signal
import socket
import time

from ...files import disk
from ...files.disk import enlarge_pipe
from ...wire import VERSION, Refusal, frames
from ...wire.rules import is_final, objection_to_start
from .. import spawn, workdir
from ..channel import Channel, LocalChannel
from ..job.work import Work
from ..loop import Loop
from ..marks import JobMarks, update_marks
from ..paths import JobFolder
from .preparation import Preparation
from .upkeep import Upkeep

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator, Mapping

    from ...wire import messages
    from ...wire.hook import Greeting
    from ...wire.messages import Done, Reply
    from ...wire.status import Marks, Phase, Status
    from ..job.peers import Peers
    from .tunnels import Tunnels

CLOSED_LINK_SECONDS = 10.0
STEERING_SECONDS = 20.0
TICK_SECONDS = 1.0


class Client:
    """A connected coordinator. It steers the job if its epoch is the newest that this node saw."""

    def __init__(self, channel: Channel, greeting: messages.Join) -> None:
        self.channel = channel
        self.epoch = greeting["epoch"]
        self.offset: int | None = greeting["offset"]  # None after all output has been sent
        self.held = False  # the coordinator wants no output for now
        self.heard = time.monotonic()

    def send(self, report: messages.Report) -> None:
        self.channel.send(report)


class Agent:
    def __init__(
        self,
        folder: JobFolder,
        lock: int,
        listener: socket.socket,
        lifeline: socket.socket,
        request: messages.Join,
        hook_files: dict[str, str],
    ) -> None:
        self.loop = Loop()
        self.folder = folder
        self.work = Work(self.loop, folder, self._changed)
        self.status = self.work.status
        self._upkeep = Upkeep(self.loop, folder, self.work.spool, lock, listener)
        self._preparation = Preparation(self.loop, self.work, folder)
        self._lifeline = lifeline
        self._hook_files = hook_files
        self._orphan_timeout = request["orphan_timeout"]
        self._clients: list[Client] = []
        self._peers: Peers | None = None
        self._tunnels: Tunnels | None = None
        self._is_chore = False  # a command of `exec`, which leaves no record
        self._marks: Marks = {}
        self._handover = b""
        self._last_steered = time.monotonic()
        self._is_steered = False
        self._publishing = False
        # Each request's handler, and the only phase in which it makes sense.
        self._requests: dict[str, tuple[Callable[[Client, Any, Any], object], Phase | None]] = {
            "open_hub": (self._open_hub, "preparing"),
            "start": (self._start, "preparing"),
            "ping": (self._ping, None),
            "hold_output": (self._hold_output, None),
            "steer": (self._steer, None),
            "mark": (self._mark, None),
            "stop": (self._stop, None),
            "stacks": (self._stacks, None),
            "input": (self._input, None),
            "forward": (self._forward, None),
            "conclude": (self._conclude, "finished"),
            "release": (self._conclude, "finished"),
            "bye": (self._bye, None),
        }
        for op, handler in self._preparation.requests().items():
            self._requests[op] = (_for_any_client(handler), "preparing")

    def run(self) -> None:
        spawn.raise_limits()
        self.work.spool.on_append = self._pump
        self._upkeep.on_connection = self._accept
        self.loop.on_readable(self._lifeline.fileno(), self._guardian_died)
        self.loop.on_signal(signal.SIGTERM, lambda: self._lose("its agent got SIGTERM"))
        self.loop.later(TICK_SECONDS, lambda: self.loop.drive(self._tick()))
        self.loop.run()
        self._upkeep.close()
        workdir.remove_if_empty()
        if self._is_chore or not self.status.get("started"):
            disk.remove_tree(self.folder.path)

    def _accept(self, connection: socket.socket) -> None:
        channel = LocalChannel(self.loop, connection)
        channel.on_message = lambda greeting: self._greet(channel, greeting)

    def _greet(self, channel: LocalChannel, greeting: Greeting) -> None:
        if greeting["role"] == "hook":
            self.work.ranks.add(channel, greeting)
        elif greeting["role"] == "debugger":
            self.work.console.add_debugger(channel, greeting["rank"])
        elif greeting["role"] == "too_late":
            detail = f"the job {greeting['what']}, but --warm had already made that import"
            hint = (
                "launch it without --warm. If a setting is the same on all ranks, -x keeps it warm"
            )
            self.work.stop({"reason": "too_late", "detail": detail, "hint": hint})
            channel.close()
        elif greeting["role"] == "glance":
            line, silence = self.work.capture.latest()
            paces = self.work.ranks.progress.paces()
            channel.send({"op": "glance", "paces": paces, "line": line, "silence": silence})
        else:
            self._add_client(channel, greeting)

    def _add_client(self, session: LocalChannel, greeting: messages.Join) -> None:
        enlarge_pipe(session.descriptors[1])
        channel = Channel(self.loop, *session.descriptors)
        client = Client(channel, greeting)
        self._clients.append(client)

        def closed() -> None:
            if self._steers(client):
                self._last_steered = time.monotonic()
            self._clients.remove(client)
            self._review()
            if self.loop.running:
                session.close()
            else:
                session.send({"op": "exiting"})

        channel.on_message = lambda request: self._serve(client, request)
        channel.on_close = closed
        session.on_close = channel.close
        self._claim(client)
        for other in list(self._clients):
            if client.epoch and other.epoch == client.epoch and other is not client:
                # The coordinator has dropped this link, but sshd may not know.
                other.channel.close()
        is_reconnect = greeting["op"] == "attach" and self._steers(client)
        if is_reconnect and self.status["phase"] == "preparing":
            self._lose("its link broke just before the start")
        can = list(self._requests)
        client.send({"op": "hello", "version": VERSION, "can": can, "status": self._report()})
        channel.more = lambda: self._output_for(client)
        channel.flush()

    def _claim(self, client: Client) -> None:
        if client.epoch and client.epoch > self.status["epoch"]:
            self.status["epoch"] = client.epoch
            self._changed()
        self._is_steered = self._is_steered or self._steers(client)

    def _steers(self, client: Client) -> bool:
        return client.epoch == self.status["epoch"]

    def _output_for(self, client: Client) -> bytes:
        if client.offset is None or client.held:
            return b""
        client.offset, block = self.work.spool.read(client.offset)
        if block or self.status["phase"] != "finished":
            return block
        client.offset = None
        drained: messages.StatusReport = {"op": "drained", "status": self._report()}
        return frames.encode(drained)

    def _pump(self) -> None:
        for client in list(self._clients):
            client.channel.flush()

    def _report(self) -> Status:
        return {**self.work.snapshot(), "now": time.monotonic(), "steered": self._is_steered}

    def _broadcast(self, report: messages.Report) -> None:
        for client in list(self._clients):
            client.send(report)

    def _changed(self) -> None:
        if not self._publishing:
            self._publishing = True
            self.loop.post(self._publish)

    def _publish(self) -> None:
        """Send the whole status each time, so that a reconnect has nothing to replay."""
        self._publishing = False
        report = self._report()
        if self.status.get("started"):
            self.folder.write_status(self.status)
        self._broadcast({"op": "status", "status": report})
        if self._peers:
            self._peers.announce(self.status)
        self._review()

    def _tick(self) -> Iterator[float]:
        while True:
            self.work.ranks.oom.sample()
            yield from self._upkeep.restore()
            for chore in (*self.work.on_tick, self._notice_marks):
                _try(chore)
            self._review()
            yield TICK_SECONDS

    def _notice_marks(self) -> None:
        """Read the marks again. Between attempts, other agents of the job may add marks too."""
        if self.status["phase"] in ("preparing", "finished"):
            marks = update_marks(self.folder.job, {})
            if marks != self._marks:
                self._marks = marks
                self._broadcast({"op": "marks", "marks": marks})
            if "stopped" in marks:  # give back the GPUs, even if the coordinator is frozen
                self.work.stop({"reason": "user", "code": marks["stopped"]}, hurry=True)

    def _review(self) -> None:
        """Stop a job that nobody steers, and exit when nobody needs us."""
        now, phase = time.monotonic(), self.status["phase"]
        heard = [client.heard for client in self._clients if self._steers(client)]
        is_steered = any(now - when < STEERING_SECONDS for when in heard)
        if is_steered != self._is_steered:  # watchers need to know if anybody will restart the job
            self._is_steered = is_steered
            _try(self._notice_marks)
            self._broadcast({"op": "status", "status": self._report()})
        if phase == "finished":
            self.loop.running = self.loop.running and self._is_needed(now)
        elif self.status.get("detached"):
            return
        elif phase == "preparing":
            if not heard or now - max(heard) > self._orphan_timeout:
                self._lose("its link broke just before the start")
        elif heard and now - max(heard) > self._orphan_timeout:
            self.work.stop({"reason": "orphaned", "detail": "the launcher fell silent"})
        elif not heard and now - self._last_steered > CLOSED_LINK_SECONDS:
            detail = f"the link to the launcher closed, and stayed so for {CLOSED_LINK_SECONDS:g}s"
            self.work.stop({"reason": "orphaned", "detail": detail})

    def _is_needed(self, now: float) -> bool:
        if self._publishing or (self._peers and not self._peers.settled()):
            return True
        if any(now - client.heard < self._orphan_timeout for client in self._clients):
            return True
        if self._is_chore:  # its result is not stored, so give a closed link time to come back
            return not self._upkeep.released and now - self._last_steered < CLOSED_LINK_SECONDS
        awaited = self.status.get("detached") or now - self._last_steered < self._orphan_timeout
        return bool(awaited and self.status.get("started") and not self._upkeep.is_stored())

    def _guardian_died(self) -> None:
        self.loop.on_readable(self._lifeline.fileno(), None)
        self._lose("its agent's guardian was killed")

    def _lose(self, detail: str) -> None:
        self.work.stop({"reason": "lost", "detail": detail})

    def _serve(self, client: Client, request: Mapping[str, Any]) -> None:
        """Handle a request. If anything is wrong, the sender gets an error and the job goes on."""
        client.heard = time.monotonic()

        def reply(outcome: Mapping[str, Any] | Exception) -> None:
            if "id" in request or isinstance(outcome, Exception):
                fields = describe_failure(outcome) if isinstance(outcome, Exception) else outcome
                client.channel.send({"op": "reply", "id": request.get("id"), **fields})

        try:
            op = request.get("op")
            if op not in self._requests:
                raise Refusal(f"its agent does not know the request {op!r}")
            handler, phase = self._requests[op]
            if phase not in (None, self.status["phase"]):
                raise self._out_of_turn(op, phase)
            handler(client, request, reply)
        except Exception as error:
            reply(error)

    def _out_of_turn(self, op: str, phase: str | None) -> Refusal:
        stop = self.status["stop"]
        why = stop and stop.get("detail")
        if stop and stop["reason"] == "lost" and phase == "preparing":
            return Refusal(f"lost before the start: {why}", temporary=True, about="lost")
        text = f"its agent is {self.status['phase']}, and cannot take the request {op!r}"
        return Refusal(f"{text}: {why}" if why else text, temporary=True)

    # Requests. Each calls `reply` at most once, now or later.

    def _ping(self, client: Client, request: messages.Ping, reply: Reply[Done]) -> None:
        client.send({"op": "pong", "now": time.monotonic()})
        if self._steers(client) and not self.status.get("detached"):
            self.work.spool.discard_before(request["collected"])

    def _hold_output(self, client: Client, request: messages.HoldOutput, _: Reply[Done]) -> None:
        client.held = request["held"]
        client.channel.flush()

    def _open_hub(self, _: Client, request: messages.OpenHub, reply: Reply[messages.Port]) -> None:
        from ..job.peers import Hub

        self._peers = hub = Hub(self.loop, request["link"], self.work.stop)
        reply({"port": hub.port})

    def _start(self, client: Client, request: messages.Start, reply: Reply[Done]) -> None:
        try:
            with JobMarks(self.folder.job) as marks:
                self._marks = marks.read()
                objection = objection_to_start(self._marks, request["attempt"], client.epoch or [])
                if objection:
                    client.send({"op": "marks", "marks": self._marks})
                    self.work.stop(objection)
                    return
                self._is_chore = not request["data"]
                if not self._is_chore:
                    self._store_manifest(request["data"])
            self._handover = bytes.fromhex(request["handover"])
            self.status.update({"started": True, "detached": request["detached"]})
            self.status["takes_glances"] = True
            if not self._is_chore:
                self._upkeep.show_alive()
            if request["link"] and request["node"]:
                from ..job.peers import Spoke

                self._peers = Spoke(self.loop, request["link"], self.work.stop)
            if self._peers:
                self._peers.begin()
                self._lifeline.send(frames.encode(self._peers.settings))  # in case we are killed
            place = self._preparation.place
            if request["has_spares"]:
                from ..job.writes import WriteWatch

                writes = WriteWatch(self.loop, self.work, self._peers, place.workdir, self._changed)
                self.loop.post(lambda: self.loop.drive(writes.steps()))
            self.work.start(request, place, self._hook_files)
            if limit := request["hang_timeout"]:
                from ..job.hangs import HangWatch

                watch = HangWatch(self.loop, self.work, self._peers, limit, self._changed)
                self.loop.drive(watch.steps())
        except Exception as error:  # the other nodes are starting, and must not wait for this one
            self._lose(f"it could not start the job: {describe_failure(error)['error']}")
            raise

    def _store_manifest(self, manifest: bytes) -> None:
        """Write the manifest. Its existence shows that the attempt has started here."""
        try:
            self.folder.keep("manifest", manifest)
        except OSError as error:
            self.work.warn(
                f"cannot store the job ({error.strerror}); no other machine can take it over"
            )
            disk.touch(self.folder.manifest)

    def _steer(
        self, client: Client, request: messages.Steer, reply: Reply[messages.Handover]
    ) -> None:
        client.epoch = [int(request["epoch"][0]), str(request["epoch"][1])]
        self._claim(client)
        if self.status["phase"] == "preparing" and self._steers(client):
            self._lose("its launcher went away just before the start")
        reply({"data": self._handover})

    def _mark(self, client: Client, request: messages.Mark, reply: Reply[Done]) -> None:
        self._marks = update_marks(self.folder.job, request["marks"])
        self._broadcast({"op": "marks", "marks": self._marks})
        reply({})

    def _stop(self, client: Client, request: messages.StopJob, reply: Reply[Done]) -> None:
        cause, hurry = request["cause"], request["hurry"]
        is_by_user = cause["reason"] == "user" and cause["code"]
        if not (is_by_user or cause["reason"] in ("peer", "wiring", "done")):
            raise Refusal(f"a coordinator cannot stop a job for the reason {cause['reason']!r}")
        if request["cancel"]:
            self.status["cancelled"] = True
            self._changed()
        if request["cancel"] or self._steers(client) or cause["reason"] == "done":
            self.work.stop(cause, hurry)
        reply({})

    def _stacks(
        self, client: Client, _: messages.ReadStacks, reply: Reply[messages.Stacks]
    ) -> None:
        self.loop.drive(self.work.ranks.collect_stacks(lambda found: reply({"stacks": found})))

    def _input(self, client: Client, request: messages.Input, reply: Reply[Done]) -> None:
        self.work.console.write(request, lambda: reply({}))

    def _forward(self, client: Client, request: Any, reply: Reply[Any]) -> None:
        from .tunnels import Tunnels

        self._tunnels = self._tunnels or Tunnels(self.loop)
        self._tunnels.serve(request, reply, lambda: client.heard)

    def _conclude(self, client: Client, request: messages.Conclude, reply: Reply[Done]) -> None:
        result, everyone = request["result"], request["everyone"]
        is_last = result["state"] != "restarting"
        if is_last and not {"exit_code", "report", "unreached"} <= result.keys():
            raise Refusal("the verdict is incomplete")
        if not is_final(self.status.get("result")):
            self.status["result"] = result
        if everyone:
            self._peers = None
        may_release = self._steers(client) or not any(map(self._steers, self._clients))
        if request["op"] == "release" and may_release:
            is_detached = bool(self.status.get("detached"))
            # A replaced node of a detached job keeps its output, so that the next coordinator can
            # see why the node failed.
            is_last = is_last or (request.get("is_replaced", False) and not is_detached)
            self._upkeep.release(is_detached, is_last)
        self._publish()
        reply({})

    def _bye(self, client: Client, request: messages.Bye, reply: Reply[Done]) -> None:
        settled = self.status.get("started") or self.status["phase"] == "finished"
        if settled or not self._steers(client):
            client.channel.close()
        else:
            self.work.stop(
                {"reason": "lost", "detail": "the launcher cancelled the launch"}, hurry=True
            )
            self.loop.later(0.005, lambda: self._bye(client, request, reply))


def _try(chore: Callable[[], object]) -> None:
    try:
        chore()
    except (OSError, Refusal):
        return  # the next tick tries again


def _for_any_client(handler: Callable[[Any, Any], object]) -> Callable[[Client, Any, Any], object]:
    return lambda client, request, reply: handler(request, reply)


def describe_failure(error: Exception) -> messages.Failure:
    if isinstance(error, Refusal):
        return {
            "error": error.message,
            "hint": error.hint,
            "temporary": error.temporary,
            "about": error.about,
        }
    return {"error": f"{type(error).__name__}: {error}"}
