"""What the node knows about its ranks, from the hook inside them and inside torchrun."""

from __future__ import annotations

import os
import signal
import time

from . import processes
from .capture import Capture
from .channel import LocalChannel
from .loop import Loop
from .oom import OomWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ..protocol import hook, messages
    from ..protocol.status import Rank, Torchrun

KEPT_FRAMES = 12
OUTLIVED_SECONDS = 1.0


class Interpreter:
    """A Python process of the job that has the hook."""

    def __init__(self, channel: LocalChannel, pid: int) -> None:
        self.channel = channel
        self.pid = pid
        self.rank: int | None = None
        self.is_torchrun = False
        self.exiting = False
        self.asked = 0
        self.answer: hook.HookAnswer = {"id": 0}


class Ranks:
    """Keeps one record per global rank, which the coordinator gets as it is."""

    def __init__(
        self,
        loop: Loop,
        capture: Capture,
        scratch: str,
        changed: Callable[[], object],
        failed: Callable[[], object],
    ) -> None:
        self.records: dict[int, Rank] = {}
        self.torchrun: Torchrun | None = None  # the settings of the latest torchrun
        self.interpreters: list[Interpreter] = []
        self.oom = OomWatch()
        self._loop = loop
        self._capture = capture
        self._scratch = scratch
        self._changed = changed
        self._failed = failed

    def add(self, channel: LocalChannel, greeting: hook.HookGreeting) -> None:
        interpreter = Interpreter(channel, greeting["pid"])
        self.interpreters.append(interpreter)
        channel.on_message = lambda message: self._handle(interpreter, message)
        channel.on_close = lambda: self._forget(interpreter)
        if greeting["rank"] is not None:
            for fd, stream in zip(channel.descriptors, greeting["streams"]):
                self._capture.add(fd, greeting["rank"], stream)
            self._adopt(interpreter, greeting["rank"])

    def spawned(self, rank: int, pid: int) -> None:
        if rank not in self.records or self.records[rank]["pid"] != pid:
            self.records[rank] = {"rank": rank, "pid": pid}

    def ended(self, rank: int, code: int) -> None:
        record = self.records[rank]
        record.update({"code": code, "ended": time.monotonic()})
        if _raiser(record) != record["pid"] and code != 1:
            del record["error"]  # it was a helper's, which the rank's script got over
        if code == -signal.SIGKILL and not record.get("signalled"):
            record["oom"] = self.oom.killed_lately()
        if code != 0:
            self._failed()

    def mark_signalled(self, pid: int) -> None:
        numbers = [interpreter.rank for interpreter in self.interpreters if interpreter.pid == pid]
        for rank, record in self.records.items():
            if (rank in numbers or record["pid"] == pid) and "code" not in record:
                record["signalled"] = True

    def tell_torchruns(self, op: str) -> None:
        for interpreter in list(self.interpreters):
            if interpreter.is_torchrun:
                interpreter.channel.send({"op": op})

    def note_exceptions_in_flight(self) -> Iterator[float]:
        """A culprit may still be unwinding, or stuck in its `finally`, after its victims died."""
        asked = [interpreter for interpreter in self.interpreters if interpreter.rank is not None]
        yield from self._ask(asked, "exception", patience=0.7)
        for interpreter in asked:
            if interpreter.rank is None:
                continue
            answer = interpreter.answer if interpreter.answer["id"] == interpreter.asked else {}
            record = self.records[interpreter.rank]
            record["where"] = answer.get("frames", [])[-KEPT_FRAMES:]
            error = answer.get("error")
            if error:
                record.setdefault("error", error)

    def collect_stacks(self, done: Callable[[list[messages.Stack]], object]) -> Iterator[float]:
        asked = [interpreter for interpreter in self.interpreters if interpreter.rank is not None]
        asked = asked or list(self.interpreters)
        yield from self._ask(asked, "stack", patience=1.0)
        # No answer means that native code holds the GIL. faulthandler needs none.
        stuck = self._unanswered(asked)
        dumped = {interpreter.pid: len(self._dump(interpreter.pid)) for interpreter in stuck}
        for interpreter in stuck:
            # The job may have closed the dump's descriptor, and have a file of its own there.
            if processes.has_open(interpreter.pid, f"stack.{interpreter.pid}"):
                processes.send(interpreter.pid, signal.SIGURG)
        if stuck:
            yield 0.3
        stacks = []
        for interpreter in asked:
            stack: messages.Stack = {"rank": interpreter.rank}
            if interpreter.pid in dumped:
                stack["dump"] = self._dump(interpreter.pid)[dumped[interpreter.pid] :]
            else:
                stack["frames"] = interpreter.answer.get("frames", [])
            stacks.append(stack)
        seen = {interpreter.rank for interpreter in asked}
        for rank, record in self.records.items():
            if rank not in seen:
                stacks.append(
                    {"rank": rank, "code": record["code"]} if "code" in record else {"rank": rank}
                )
        done(stacks)

    def _dump(self, pid: int) -> str:
        try:
            with open(os.path.join(self._scratch, f"stack.{pid}"), errors="replace") as file:
                return file.read()
        except OSError:
            return ""

    def _ask(self, asked: list[Interpreter], op: str, patience: float) -> Iterator[float]:
        for interpreter in asked:
            interpreter.asked += 1
            interpreter.channel.send({"op": op, "id": interpreter.asked})
        deadline = time.monotonic() + patience
        while self._unanswered(asked) and time.monotonic() < deadline:
            yield 0.002

    def _unanswered(self, asked: list[Interpreter]) -> list[Interpreter]:
        waiting = [one for one in asked if one.answer["id"] < one.asked]
        return [one for one in waiting if not (one.channel.closed or one.exiting)]

    def _forget(self, interpreter: Interpreter) -> None:
        def drop_outlived_error() -> None:
            for record in self.records.values():
                lives_on = "code" not in record and "signalled" not in record
                if lives_on and record["pid"] != interpreter.pid == _raiser(record):
                    del record["error"]

        self.interpreters.remove(interpreter)
        self._loop.later(OUTLIVED_SECONDS, drop_outlived_error)

    def _adopt(self, interpreter: Interpreter, rank: int) -> None:
        interpreter.rank = rank
        record = self.records.get(rank)
        if record is None or ("code" in record and record["pid"] != interpreter.pid):
            self.spawned(rank, interpreter.pid)
        elif "code" not in record:  # a rank that is a script may run one Python after another
            record.pop("error", None)
            record.pop("left", None)

    def _handle(self, interpreter: Interpreter, message: hook.HookReport) -> None:
        if message["op"] == "answer":
            interpreter.answer = message
        elif message["op"] == "torchrun":
            interpreter.is_torchrun, interpreter.rank = True, None
            self.torchrun = message
            self._changed()
        elif message["op"] == "spawned":
            self.spawned(message["rank"], message["pid"])
        elif message["op"] == "ended":
            self.ended(message["rank"], message["code"])
        elif message["op"] == "exiting":
            interpreter.exiting = True
        else:
            self._note(interpreter, message)

    def _note(self, interpreter: Interpreter, message: hook.GroupChanged | hook.Raised) -> None:
        if interpreter.rank is None and message["op"] != "error" and message.get("rank", -1) >= 0:
            self._adopt(interpreter, message["rank"])  # as under torch.multiprocessing.spawn
        if interpreter.rank is None:
            return
        record = self.records[interpreter.rank]
        if record.get("signalled"):
            return  # what a rank does once we have signalled it is our doing
        if message["op"] == "error":
            message.update({"at": time.monotonic(), "pid": interpreter.pid})
            record["error"] = message
        elif message["op"] == "left":
            record["left"] = time.monotonic()
        else:
            record[message["op"]] = message
            record.pop("left", None)
            self._changed()


def _raiser(record: Rank) -> int:
    """The process whose error the record has: the rank's own, or a helper that its script ran."""
    return record["error"].get("pid", record["pid"]) if "error" in record else record["pid"]
