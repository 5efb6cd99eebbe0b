"""What the node knows about its ranks, from the hook inside them and inside torchrun."""

from __future__ import annotations

import signal
import time

from ...files.disk import remove_tree
from ...wire import hook
from ...wire.channel import LocalChannel
from .. import processes
from ..loop import Loop
from .capture import Capture
from .interpreters import Interpreter, ask, read_loaders, read_stacks
from .oom import OomWatch
from .progress import ProgressWatch
from .world import WorldWatch

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ...wire.link import Done, Request, Route
    from ...wire.status import Error, Meeting, Rank, Stack, Trainer

KEPT_FRAMES = 40
OUTLIVED_SECONDS = 1.0
SIGNALS = ("KeyboardInterrupt", "SignalException")
EXIT_SECONDS = 1.0  # how long a process gets to exit by itself after an uncaught error
# How long a teardown may take with an error in flight. A healthy one of NCCL takes a few seconds.
UNWINDING_SECONDS = 10.0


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
        self.note: Callable[[str], object] = lambda text: None
        self.has_run_cold = False  # a process had a cold start although --warm was given
        self.hooked: set[int] = set()  # every process that has ever reported
        self.interpreters: list[Interpreter] = []
        self.oom = OomWatch()
        self._loop = loop
        self._capture = capture
        self._scratch = scratch
        self._failed = failed
        capture.on_alarm = lambda rank: loop.drive(self._note_stack(rank))

    def add(self, channel: LocalChannel, greeting: hook.Register) -> None:
        if greeting.fork:
            processes.add_fork(greeting.pid, **greeting.fork)
        pid = greeting.fork["stand_in"] if greeting.fork else greeting.pid
        dump_file = f"{self._scratch}/stack.{greeting.pid}"
        interpreter = Interpreter(channel, processes.known_pid(pid), dump_file)
        if greeting.loads_for:
            self._add_loader(interpreter, processes.known_pid(greeting.loads_for))
            return
        self.interpreters.append(interpreter)
        self.hooked.add(interpreter.pid)
        self.world.add(interpreter.pid)
        channel.dispatcher.add(*self._routes(interpreter))
        channel.on_close = lambda: self._forget(interpreter)
        if greeting.rank is not None:
            for fd, stream in zip(greeting.fds, greeting.streams):
                self._capture.add(fd, greeting.rank, stream)
            self._adopt(interpreter, greeting.rank)

    def at_work(self) -> list[Interpreter]:
        """Return the ranks that have neither ended nor begun to leave their process group."""
        alive = (one for one in self.interpreters if not one.exiting)
        return [
            one for one in alive if one.rank is not None and "left" not in self.records[one.rank]
        ]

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

    def tell_torchruns(self, order: Request[Done]) -> None:
        for interpreter in list(self.interpreters):
            if interpreter.is_torchrun:
                interpreter.channel.send(order)

    def interrupt(self, pid: int) -> Interpreter | None:
        """Send SIGINT. Return the hooked interpreter, if any, which will confirm the signal."""
        interpreter = next((one for one in self.interpreters if one.pid == pid), None)
        is_awake = interpreter is not None and not (interpreter.owes_answer or interpreter.exiting)
        if not is_awake:
            processes.send(pid, signal.SIGINT)
        if interpreter:
            interpreter.channel.send(hook.Interrupt(must_send=is_awake))
        return interpreter

    def note_exceptions_in_flight(self) -> Iterator[float]:
        """Ask the ranks for current exceptions: the culprit may still be in its `finally`."""
        asked = [interpreter for interpreter in self.interpreters if not interpreter.is_torchrun]
        yield from ask(asked, "ending", patience=0.7)
        for interpreter, loaders in zip(asked, (yield from read_loaders(asked))):
            if interpreter.rank not in self.records:
                continue
            answer, record = interpreter.latest, self.records[interpreter.rank]
            record["where"] = answer.get("frames", [])[-KEPT_FRAMES:]
            record.update({"is_waiting": answer.get("is_waiting"), "loaders": loaders})
            if error := answer.get("error") or interpreter.unwinding:
                record.setdefault("error", error)

    def collect_stacks(
        self, done: Callable[[list[Stack]], object], purpose: hook.Purpose = "stack"
    ) -> Iterator[float]:
        asked = [interpreter for interpreter in self.interpreters if interpreter.rank is not None]
        asked = asked or list(self.interpreters)
        stacks = yield from read_stacks(asked, purpose)
        seen = {interpreter.rank for interpreter in asked}
        for rank, record in self.records.items():
            if rank not in seen:
                stacks.append(
                    {"rank": rank, "code": record["code"]} if "code" in record else {"rank": rank}
                )
        done(stacks)

    def _note_stack(self, rank: int) -> Iterator[float]:
        """Save the rank's stack after a message from NCCL's watchdog, which soon aborts it."""
        asked = [interpreter for interpreter in self.interpreters if interpreter.rank == rank]
        yield from ask(asked, "stack", patience=1.0)
        for interpreter in asked:
            if interpreter.latest and rank in self.records:
                self.records[rank]["where"] = interpreter.latest.get("frames", [])[-KEPT_FRAMES:]

    def _add_loader(self, loader: Interpreter, owner: int) -> None:
        """A DataLoader's worker is only asked for its stack. Its rank reports all else."""
        group = next((one.loaders for one in self.interpreters if one.pid == owner), [])
        group.append(loader)

        def forget() -> None:
            group.remove(loader)
            remove_tree(loader.dump_file)

        loader.channel.on_close = forget
        loader.channel.dispatcher.add(hook.Exiting.heard_by(lambda _: loader.let_exit()))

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

    def _routes(self, one: Interpreter) -> list[Route]:
        return [
            hook.TorchrunBegan.heard_by(lambda it: self._note_torchrun(one, it.flags)),
            hook.TorchrunRefused.heard_by(self._note_refusal),
            hook.WorkerSpawned.heard_by(lambda it: self.spawned(it.rank, it.pid)),
            hook.WorkerEnded.heard_by(lambda it: self.ended(it.rank, it.code)),
            hook.Waiting.heard_by(lambda it: self._note_waiting(one, it.meeting)),
            hook.Met.heard_by(lambda _: self.world.note_met(one.pid)),
            hook.JoinedGroup.heard_by(lambda it: self._note_joined(one, it)),
            hook.Leaving.heard_by(lambda _: self._note_leaving(one)),
            hook.Unwinding.heard_by(lambda it: self._note_unwinding(one, _dated(it.error, one))),
            hook.Unblocked.heard_by(lambda _: setattr(one, "unwinding", None)),
            hook.Stepped.heard_by(lambda it: self._note_stepped(one, it.trainer)),
            hook.SteppedElsewhere.heard_by(lambda _: one.channel.send(hook.Watch())),
            hook.Progressed.heard_by(lambda it: self._note_progress(one, it)),
            hook.OtherGpus.heard_by(lambda it: self.on_gpus(it.given, it.visible)),
            hook.RunsCold.heard_by(self._note_cold),
            hook.Note.heard_by(lambda it: self.note(it.text)),
            hook.Raised.heard_by(lambda it: self._note_error(one, _dated(it.error, one))),
            hook.Interrupted.heard_by(lambda _: setattr(one, "is_interrupted", True)),
            hook.Exiting.heard_by(lambda _: self._note_exiting(one)),
        ]

    def _note_torchrun(self, interpreter: Interpreter, flags: str) -> None:
        self.world.note_torchrun(interpreter.pid, flags)
        interpreter.is_torchrun, interpreter.rank = True, None
        self._begin_next_step()

    def _note_refusal(self, report: hook.TorchrunRefused) -> None:
        text = f"torchrun: error: {report.text}"
        self._fail_torchrun({"type": "", "message": text, "traceback": ""}, code=2)
        self._loop.later(EXIT_SECONDS, self._failed)

    def _note_waiting(self, interpreter: Interpreter, meeting: Meeting) -> None:
        self._adopt_member(interpreter, meeting.get("rank"))
        self.world.note_waiting(interpreter.pid, meeting)

    def _note_joined(self, interpreter: Interpreter, report: hook.JoinedGroup) -> None:
        self._adopt_member(interpreter, report.rank)
        self.world.note_joined(interpreter.pid, report.rank, report.size)
        interpreter.channel.send(hook.Watch())

    def _note_leaving(self, interpreter: Interpreter) -> None:
        if record := self._record_of(interpreter):
            record.setdefault("left", time.monotonic())

    def _note_stepped(self, interpreter: Interpreter, trainer: Trainer) -> None:
        self.world.note_stepped(interpreter.pid, trainer, interpreter.rank is not None)
        interpreter.channel.send(hook.Watch())

    def _note_progress(self, interpreter: Interpreter, report: hook.Progressed) -> None:
        self.world.note_steps(interpreter.pid, report.steps)
        self.progress.take(interpreter.pid, interpreter.rank, report)

    def _note_cold(self, report: hook.RunsCold) -> None:
        if not self.has_run_cold:
            self.has_run_cold = True
            self.note(f"runs cold: {report.reason}")

    def _note_exiting(self, interpreter: Interpreter) -> None:
        interpreter.let_exit()
        self.progress.note_exit(interpreter.pid)

    def _adopt_member(self, interpreter: Interpreter, rank: object) -> None:
        if interpreter.is_torchrun:
            return
        if interpreter.rank is None and isinstance(rank, int):
            self._adopt(interpreter, rank)  # as under torch.multiprocessing.spawn
        if record := self._record_of(interpreter):
            record.pop("left", None)

    def _record_of(self, interpreter: Interpreter) -> Rank | None:
        """Return the rank's record, or None after we signalled it: we caused what follows."""
        record = None if interpreter.rank is None else self.records[interpreter.rank]
        return None if record and record.get("signalled") else record

    def _note_unwinding(self, interpreter: Interpreter, error: Error) -> None:
        """The job may yet handle this error. But a teardown that others never join ends nothing."""

        def fail_if_stuck() -> None:
            is_stuck = interpreter.unwinding is error and not interpreter.channel.closed
            if is_stuck and (record := self._record_of(interpreter)):
                record["error"] = error
                self._failed()

        if self._record_of(interpreter):
            interpreter.unwinding = error
            self._loop.later(UNWINDING_SECONDS, fail_if_stuck)

    def _note_error(self, interpreter: Interpreter, error: Error) -> None:
        def fail_if_stuck() -> None:
            if not interpreter.channel.closed:
                self._failed()

        if record := self._record_of(interpreter):
            record["error"] = error
            # A helper of the rank's script may fail harmlessly, unless it is in a process group.
            is_needed = record["pid"] == interpreter.pid or self.world.has_joined(interpreter.pid)
            if is_needed and error.get("ends_job"):
                interpreter.exiting = True  # its threads and atexit handlers may still be saving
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


def _dated(error: Error, interpreter: Interpreter) -> Error:
    return {**error, "at": time.monotonic(), "pid": interpreter.pid}


def _raiser(record: Rank) -> int:
    """Return the pid that raised the record's error: the rank, or a helper of its script."""
    return record["error"].get("pid", record["pid"]) if "error" in record else record["pid"]
