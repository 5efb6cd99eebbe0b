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
from .progress import ProgressWatch
from .world import WorldWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ..protocol import hook
    from ..protocol.status import Error, Rank, Stack

KEPT_FRAMES = 12
OUTLIVED_SECONDS = 1.0
SIGNALS = ("KeyboardInterrupt", "SignalException")
EXIT_SECONDS = 1.0  # how long a process gets to exit by itself after a fatal error


class Interpreter:
    """A Python process of the job that has the hook."""

    def __init__(self, channel: LocalChannel, pid: int, real_pid: int) -> None:
        self.channel = channel
        self.pid = pid
        self.dump_name = f"stack.{real_pid}"
        self.rank: int | None = None
        self.is_torchrun = False
        self.exiting = False
        self.is_doomed = False  # the process had a fatal error, and may be stuck while it exits
        self.is_interrupted = False
        self.asked = 0
        self.answer: hook.HookAnswer = {"id": 0}


class Ranks:
    """Keeps one record for each global rank. The coordinator gets the records unchanged."""

    def __init__(
        self,
        loop: Loop,
        capture: Capture,
        scratch: str,
        changed: Callable[[], object],
        failed: Callable[[], object],
    ) -> None:
        self.records: dict[int, Rank] = {}
        self.world = WorldWatch(changed)
        self.progress = ProgressWatch(changed)
        self.error: Error | None = None  # the latest error of a process that is not a rank
        self.torchrun_code = 0  # the exit code of a torchrun that failed by itself
        self.on_gpus: Callable[[str, str | None], object] = lambda given, visible: None
        self.warn: Callable[[str], object] = lambda text: None
        self.has_run_cold = False  # a process had a cold start although --warm was given
        self.hooked: set[int] = set()  # every process that has ever reported
        self.interpreters: list[Interpreter] = []
        self.oom = OomWatch()
        self._loop = loop
        self._capture = capture
        self._scratch = scratch
        self._failed = failed
        capture.on_alarm = lambda rank: loop.drive(self._note_place(rank))

    def add(self, channel: LocalChannel, greeting: hook.HookGreeting) -> None:
        if greeting["fork"]:
            processes.add_fork(greeting["pid"], **greeting["fork"])
        pid = greeting["fork"]["stand_in"] if greeting["fork"] else greeting["pid"]
        interpreter = Interpreter(channel, processes.known_pid(pid), greeting["pid"])
        self.interpreters.append(interpreter)
        self.hooked.add(interpreter.pid)
        self.world.add(interpreter.pid)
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
            del record["error"]  # the error came from a helper, and the rank's script went on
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

    def interrupt(self, pid: int) -> Interpreter | None:
        """Send SIGINT. Return the hooked interpreter, if any, which will confirm the signal."""
        interpreter = next((one for one in self.interpreters if one.pid == pid), None)
        is_awake = interpreter is not None and not self._unanswered([interpreter])
        if not is_awake:
            processes.send(pid, signal.SIGINT)
        if interpreter:
            interpreter.channel.send({"op": "interrupt", "must_send": is_awake})
        return interpreter

    def note_exceptions_in_flight(self) -> Iterator[float]:
        """Ask the ranks for current exceptions: the culprit may still be in its `finally`."""
        asked = [interpreter for interpreter in self.interpreters if not interpreter.is_torchrun]
        yield from self._ask(asked, "exception", patience=0.7)
        for interpreter in asked:
            if interpreter.rank is None:
                continue
            answer = interpreter.answer if interpreter.answer["id"] == interpreter.asked else {}
            record = self.records[interpreter.rank]
            record["where"] = answer.get("frames", [])[-KEPT_FRAMES:]
            record["is_waiting"] = answer.get("is_waiting")
            error = answer.get("error")
            if error:
                record.setdefault("error", error)

    def collect_stacks(
        self, done: Callable[[list[Stack]], object], op: str = "stack"
    ) -> Iterator[float]:
        """With `op="stall"`, each rank also says in which collective it waits."""
        asked = [interpreter for interpreter in self.interpreters if interpreter.rank is not None]
        asked = asked or list(self.interpreters)
        yield from self._ask(asked, op, patience=1.0)
        # No answer means that native code holds the GIL. faulthandler works without the GIL.
        stuck = self._unanswered(asked)
        dumped = {interpreter.pid: len(self._dump(interpreter)) for interpreter in stuck}
        for interpreter in stuck:
            # The job may have closed the dump's descriptor, and reused the number for its own file.
            if processes.has_open(interpreter.pid, interpreter.dump_name):
                processes.send(interpreter.pid, signal.SIGURG)
        if stuck:
            yield 0.3
        stacks = []
        for interpreter in asked:
            stack: Stack = {"rank": interpreter.rank}
            if interpreter.pid in dumped:
                stack["dump"] = self._dump(interpreter)[dumped[interpreter.pid] :]
            else:
                answer = interpreter.answer
                stack["frames"] = answer.get("frames", [])
                stack["is_waiting"] = answer.get("is_waiting")
                stack["collective"] = answer.get("collective")
            stacks.append(stack)
        seen = {interpreter.rank for interpreter in asked}
        for rank, record in self.records.items():
            if rank not in seen:
                stacks.append(
                    {"rank": rank, "code": record["code"]} if "code" in record else {"rank": rank}
                )
        done(stacks)

    def _note_place(self, rank: int) -> Iterator[float]:
        """Save the rank's stack after a message from NCCL's watchdog, which soon aborts it."""
        asked = [interpreter for interpreter in self.interpreters if interpreter.rank == rank]
        yield from self._ask(asked, "stack", patience=1.0)
        for interpreter in asked:
            if interpreter.answer["id"] == interpreter.asked and rank in self.records:
                self.records[rank]["where"] = interpreter.answer.get("frames", [])[-KEPT_FRAMES:]

    def _dump(self, interpreter: Interpreter) -> str:
        try:
            with open(os.path.join(self._scratch, interpreter.dump_name), errors="replace") as file:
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
        self.world.remove(interpreter.pid)
        self.progress.remove(interpreter.pid)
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
        if message["op"] in ("waiting", "world") and not interpreter.is_torchrun:
            self._adopt_member(interpreter, message.get("rank"))
        self.world.take(interpreter.pid, message, interpreter.rank is not None)
        if message["op"] == "answer":
            interpreter.answer = message
        elif message["op"] == "progress":
            self.progress.take(interpreter.pid, interpreter.rank, message)
        elif message["op"] in ("world", "stepped"):
            interpreter.channel.send({"op": "watch"})
        elif message["op"] == "torchrun":
            interpreter.is_torchrun, interpreter.rank = True, None
            self._begin_next_step()
        elif message["op"] == "refused":
            text = f"torchrun: error: {message['message']}"
            self._fail_torchrun({"type": "", "message": text, "traceback": ""}, code=2)
            self._loop.later(EXIT_SECONDS, self._failed)
        elif message["op"] == "spawned":
            self.spawned(message["rank"], message["pid"])
        elif message["op"] == "ended":
            self.ended(message["rank"], message["code"])
        elif message["op"] == "gpus":
            self.on_gpus(message["given"], message["visible"])
        elif message["op"] == "cold" and not self.has_run_cold:
            self.has_run_cold = True
            self.warn(f"runs cold: {message['reason']}")
        elif message["op"] == "too_late":
            self.warn(
                f"the job has {message['what']}. That has no effect in this run, because --warm"
                " had already made the imports. Launch it again, and it runs without them"
            )
        elif message["op"] == "exiting":
            interpreter.exiting = True
            self.progress.note_exit(interpreter.pid)
        elif message["op"] == "interrupted":
            interpreter.is_interrupted = True
        elif message["op"] == "unblocked":
            interpreter.is_doomed = False
        elif message["op"] == "error":
            message.update({"at": time.monotonic(), "pid": interpreter.pid})
            self._note_error(interpreter, message)
        elif message["op"] == "left" and (record := self._record_of(interpreter)):
            record.setdefault("left", time.monotonic())

    def _adopt_member(self, interpreter: Interpreter, rank: object) -> None:
        if interpreter.rank is None and isinstance(rank, int):
            self._adopt(interpreter, rank)  # as under torch.multiprocessing.spawn
        if record := self._record_of(interpreter):
            record.pop("left", None)

    def _record_of(self, interpreter: Interpreter) -> Rank | None:
        """Return the rank's record, or None after we signalled it: we caused what follows."""
        record = None if interpreter.rank is None else self.records[interpreter.rank]
        return None if record and record.get("signalled") else record

    def _note_error(self, interpreter: Interpreter, error: Error) -> None:
        def fail_if_stuck() -> None:
            if interpreter.is_doomed and not interpreter.channel.closed:
                self._failed()

        if record := self._record_of(interpreter):
            record["error"] = error
            # A helper of the rank's script may fail harmlessly, unless it is in a process group.
            is_needed = record["pid"] == interpreter.pid or self.world.has_joined(interpreter.pid)
            interpreter.is_doomed = is_needed and error.get("is_fatal", False)
            # After an uncaught exception, its threads and atexit handlers may still be saving.
            interpreter.exiting |= interpreter.is_doomed and not error.get("in_flight")
            self._loop.later(EXIT_SECONDS, fail_if_stuck)
        elif interpreter.rank is None and error["type"] not in SIGNALS:
            self.error, process = error, processes.look_up(processes.real_pid(interpreter.pid))
            if interpreter.is_torchrun or (process and process.is_launcher()):
                self._fail_torchrun(error, code=1)

    def _fail_torchrun(self, error: Error, code: int) -> None:
        """Keep torchrun's code until the script ends, as the script may hide it with `| tee`."""
        self.error, self.torchrun_code = error, self.torchrun_code or code

    def _begin_next_step(self) -> None:
        """Forget ranks that succeeded, because the script has started its next step or a retry."""
        self.error, self.torchrun_code = None, 0
        ended = {rank for rank, record in self.records.items() if record.get("code") == 0}
        for rank in ended - {interpreter.rank for interpreter in self.interpreters}:
            del self.records[rank]
            self._capture.forget(rank)


def _raiser(record: Rank) -> int:
    """Return the pid that raised the record's error: the rank, or a helper of its script."""
    return record["error"].get("pid", record["pid"]) if "error" in record else record["pid"]
