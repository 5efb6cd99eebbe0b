"""The link between nodes that stops all of a detached job after a failure, with no coordinator.

Each node (a spoke) keeps a TCP connection to rank 0 (the hub), and reconnects when it drops. Only
silence for the whole orphan timeout counts as a loss. The link carries one word at a time:

    run    I am alive           stop   the job must stop      lost   stop, because a node is gone
    done   I succeeded          bye    the hub has heard the spoke's last word
    idle   my command has ended, but its leftover processes run. From the hub: true on all nodes,
           or with --end-with-master on the hub
    wrote  the job has written in this node's folder. The hub passes it on
    rest   all my ranks have ended, or have left their group. From the hub: true on all other nodes

A job with --hang-timeout has the link even in the foreground, for the messages in `hangs.py`.
"""

from __future__ import annotations

import socket
import time

from ..loop import Loop
from ..prepare.probes import family_of, start_connecting
from .signed import Wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ...wire.job import PeerLink
    from ...wire.status import Status, Stop

NEWS = ("moved", "stalled", "hung")
RELAY_SECONDS = 0.1
MAX_STRANGERS = 256
STALE_SECONDS = 10.0
REST_SECONDS = 3.0  # how long a `rest` holds. It is repeated every second
LAST_WORD_SECONDS = 3.0  # how long `spread_stop` tries; nodes that miss it stop at the timeout


class Peers:
    def __init__(self, loop: Loop, settings: PeerLink, stop: Callable[[Stop], object]) -> None:
        self._loop = loop
        self.settings = settings
        self._stop = stop
        self._timeout: float = settings["timeout"]
        self._word = "run"
        self._is_idle = False
        self._subject = 0  # the node that was lost
        self.on_news: Callable[[str], object] = lambda word: None
        self.on_writer: Callable[[int], object] = lambda node: None
        self._writers: list[int] = []
        self._is_resting = False
        self._rests_until: dict[int, float] = {}  # by the node that has said so

    def begin(self) -> None:
        self._loop.drive(self._beat())

    def announce(self, status: Status) -> None:
        if len(writers := status.get("writers", [])) > len(self._writers):
            self._writers = list(writers)
            self._speak()
        if self._word == "run" and (status["stop"] or status["phase"] == "finished"):
            self._word = "stop" if status["stop"] else "done"
            self._speak()
        elif self._is_idle != status.get("is_lingering", False):
            self._is_idle = not self._is_idle
            self._speak()

    def set_resting(self, is_resting: bool) -> None:
        if is_resting != self._is_resting:
            self._is_resting = is_resting
            self._speak()

    def are_others_resting(self) -> bool:
        raise NotImplementedError

    def settled(self) -> bool:
        """Return whether this agent may exit: the others have its last message, or are gone."""
        raise NotImplementedError

    def share(self, news: str) -> None:
        """Send `news` to all other nodes that can be reached right now."""
        raise NotImplementedError

    def _speak(self) -> None:
        raise NotImplementedError

    def _check(self, now: float) -> None:
        raise NotImplementedError

    def _rests(self, node: int) -> bool:
        return time.monotonic() < self._rests_until.get(node, 0.0)

    def _name_writers(self, wire: Wire, writers: list[int]) -> None:
        """Send each writer only once on a connection. This works because the list only grows."""
        if wire.is_ready:
            for node in writers[wire.writers_named :]:
                wire.say("wrote", node)
            wire.writers_named = len(writers)

    def _beat(self) -> Iterator[float]:
        while True:
            self._check(time.monotonic())
            self._speak()
            yield min(1.0, self._timeout / 5)

    def _lose(self, node: int) -> None:
        self._stop({"reason": "lost", "node": node, "detail": "the other nodes cannot reach it"})


class Hub(Peers):
    def __init__(self, loop: Loop, settings: PeerLink, stop: Callable[[Stop], object]) -> None:
        super().__init__(loop, settings, stop)
        address = settings["address"]
        where = (address, settings["port"])
        self._listener = socket.create_server(where, family=family_of(address), backlog=1024)
        self._listener.setblocking(False)
        self.port = settings["port"] = self._listener.getsockname()[1]
        self._wires: list[Wire] = []
        self._awaited: dict[int, float] = {}  # node -> when last heard
        self._idle: set[int] = set()
        self._news: list[str] = []

    def begin(self) -> None:
        self._awaited = dict.fromkeys(range(1, self.settings["nnodes"]), time.monotonic())
        self._loop.on_readable(self._listener.fileno(), self._accept)
        super().begin()

    def settled(self) -> bool:
        return not self._awaited

    def are_others_resting(self) -> bool:
        return not self._working()

    def _working(self) -> set[int]:
        """Return the spokes that may have a rank at work."""
        return {node for node in self._awaited if not self._rests(node)}

    def share(self, news: str) -> None:
        """Collect news briefly and send it once, since all nodes report at about the same time."""
        if not self._news:
            self._loop.later(RELAY_SECONDS, self._relay)
        self._news = [*(word for word in self._news if word != news), news]

    def _relay(self) -> None:
        words, self._news = self._news, []
        for wire in self._wires:
            for word in words:
                if wire.node is not None and not wire.closed:
                    wire.say(word, 0)

    def _accept(self) -> None:
        try:
            connection = self._listener.accept()[0]
        except OSError:
            return
        self._wires = [wire for wire in self._wires if not wire.closed]
        strangers = [wire for wire in self._wires if wire.node is None]
        if len(strangers) >= MAX_STRANGERS + self.settings["nnodes"]:
            strangers[0].close()
        secret = self.settings["secret"]
        self._wires.append(Wire(self._loop, connection, secret, True, lambda _: None, self._hear))

    def _hear(self, wire: Wire, word: str, node: int) -> None:
        wire.node = node
        if word == "wrote":
            self.on_writer(node)
            return
        if word == "rest":
            self._rests_until[node] = wire.heard + REST_SECONDS
            return
        if word in NEWS:
            self.on_news(word)
            self.share(word)
            return
        if word in ("run", "idle"):
            self._awaited[node] = wire.heard
            (self._idle.add if word == "idle" else self._idle.discard)(node)
            return
        self._awaited.pop(node, None)
        wire.say("bye", 0)
        if word != "done" and self._word in ("run", "done"):
            self._word = "stop"
            self._stop({"reason": "peer"})
            self._speak()

    def _speak(self) -> None:
        has_ended = self._word == "done" or (self._word == "run" and self._is_idle)
        is_over = has_ended and self._awaited.keys() <= self._idle
        if is_over:
            self._stop({"reason": "done"})
        is_over = is_over or (has_ended and self.settings["ends_with_master"])
        working = self._working()
        for wire in self._wires:
            if wire.node is not None and not wire.closed:
                if (self._is_resting or has_ended) and working == {wire.node}:
                    wire.say("rest", 0)
                self._name_writers(wire, self._writers)
                wire.say("idle" if is_over else self._word, self._subject)

    def _check(self, now: float) -> None:
        for wire in self._wires:
            if now - wire.heard > STALE_SECONDS:
                wire.close()
        for node in [node for node, heard in self._awaited.items() if now - heard > self._timeout]:
            del self._awaited[node]
            if self._word in ("run", "done"):
                self._word, self._subject = "lost", node
                self._lose(node)


class Spoke(Peers):
    def __init__(self, loop: Loop, settings: PeerLink, stop: Callable[[Stop], object]) -> None:
        super().__init__(loop, settings, stop)
        self._wire: Wire | None = None
        self._heard = time.monotonic()
        self._over = False

    def settled(self) -> bool:
        return self._over

    def are_others_resting(self) -> bool:
        return self._rests(0)

    def share(self, news: str) -> None:
        if self._wire and not self._wire.closed:
            self._wire.say(news, self.settings["node"])

    def _hear(self, wire: Wire, word: str, node: int) -> None:
        self._heard = wire.heard
        if word in NEWS:
            self.on_news(word)
        elif word == "wrote":
            self.on_writer(node)
        elif word == "rest":
            self._rests_until[0] = wire.heard + REST_SECONDS
        elif word == "bye":
            self._over = True
        elif word == "stop":
            self._stop({"reason": "peer"})
        elif word == "idle":
            self._stop({"reason": "done"})
        elif word == "lost":
            self._lose(node)

    def _speak(self) -> None:
        if self._wire and not self._wire.closed and not self._over:
            own = self.settings["node"]
            self._name_writers(self._wire, [own] * (own in self._writers))
            if self._is_resting:
                self._wire.say("rest", own)
            word = "idle" if self._word == "run" and self._is_idle else self._word
            self._wire.say(word, self.settings["node"])

    def _check(self, now: float) -> None:
        if self._over:
            return
        if now - self._heard > self._timeout:
            self._over = True
            self._lose(0)
            return
        # Reconnect, because TCP waits longer and longer between retransmissions.
        if self._wire and now - self._wire.heard > min(STALE_SECONDS, self._timeout / 3):
            self._wire.close()
        if self._wire is None or self._wire.closed:
            try:
                connection = start_connecting(self.settings["address"], self.settings["port"])
            except OSError:
                return
            secret = self.settings["secret"]
            self._wire = Wire(
                self._loop, connection, secret, False, lambda _: self._speak(), self._hear
            )


def spread_stop(settings: PeerLink) -> None:
    """Act for a dead agent, just long enough to tell the other nodes to stop."""
    loop = Loop()
    peers = (Spoke if settings["node"] else Hub)(loop, settings, lambda cause: None)
    peers.begin()
    peers.announce({"stop": {"reason": "peer"}})

    def until_heard() -> Iterator[float]:
        deadline = time.monotonic() + LAST_WORD_SECONDS
        while not peers.settled() and time.monotonic() < deadline:
            yield 0.05
        loop.running = False

    loop.drive(until_heard())
    loop.run()
