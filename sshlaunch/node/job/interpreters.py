"""The job's Python processes that have the hook, and how to ask them where they are."""

from __future__ import annotations

import signal
import time

from ...wire.channel import LocalChannel
from ...wire.hook import EndThread, ReadStack
from .. import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Generator, Iterator

    from ...wire.hook import Purpose, Whereabouts
    from ...wire.status import Error, Stack


class Interpreter:
    def __init__(self, channel: LocalChannel, pid: int, dump_file: str) -> None:
        self.channel = channel
        self.pid = pid
        self.dump_file = dump_file  # where faulthandler writes its stack
        self.rank: int | None = None
        self.is_torchrun = False
        self.exiting = False
        self.unwinding: Error | None = None  # the error with which it destroys its process group
        self.is_interrupted = False
        self.loaders: list[Interpreter] = []  # the workers of its DataLoaders
        self.latest: Whereabouts = {}  # the answer to the last question; empty until it has come
        self._asked = self._answered = 0

    @property
    def owes_answer(self) -> bool:
        return self._answered < self._asked and not (self.channel.closed or self.exiting)

    def ask(self, purpose: Purpose) -> None:
        def answered(answer: Whereabouts | Exception) -> None:
            self._answered += 1
            if self._answered == self._asked and not isinstance(answer, Exception):
                self.latest = answer

        self._asked, self.latest = self._asked + 1, {}
        self.channel.ask(ReadStack(purpose=purpose), answered)

    def let_exit(self) -> None:
        self.exiting = True
        self.channel.send(EndThread())

    def read_dump(self) -> str:
        try:
            with open(self.dump_file, errors="replace") as file:
                return file.read()
        except OSError:
            return ""


def ask(asked: list[Interpreter], purpose: Purpose, patience: float) -> Iterator[float]:
    for interpreter in asked:
        interpreter.ask(purpose)
    deadline = time.monotonic() + patience
    while any(one.owes_answer for one in asked) and time.monotonic() < deadline:
        yield 0.002


def read_stacks(asked: list[Interpreter], purpose: Purpose) -> Generator[float, None, list[Stack]]:
    yield from ask(asked, purpose, patience=1.0)
    # No answer means that native code holds the GIL. faulthandler works without the GIL.
    dumped = {one: len(one.read_dump()) for one in asked if one.owes_answer}
    for interpreter in dumped:
        # The job may have closed the dump's descriptor, and reused the number for its own file.
        if processes.has_open(interpreter.pid, interpreter.dump_file.rpartition("/")[2]):
            processes.send(interpreter.pid, signal.SIGURG)
    if dumped:
        yield 0.3
    stacks = []
    for interpreter in asked:
        stack: Stack = {"rank": interpreter.rank}
        if interpreter in dumped:
            stack["dump"] = interpreter.read_dump()[dumped[interpreter] :]
        else:
            answer = interpreter.latest
            stack["frames"] = answer.get("frames", [])
            stack["is_waiting"] = answer.get("is_waiting")
            stack["collective"] = answer.get("collective")
        stacks.append(stack)
    for stack, loaders in zip(stacks, (yield from read_loaders(asked))):
        stack["loaders"] = loaders
    return stacks


def read_loaders(asked: list[Interpreter]) -> Generator[float, None, list[list[Stack]]]:
    """For each process, return the stacks of its DataLoader workers, if it waits for a batch."""
    groups = [list(one.loaders) if _waits_for_batch(one) else [] for one in asked]
    loaders = [loader for group in groups for loader in group]
    stacks = dict(zip(loaders, (yield from read_stacks(loaders, "stack")))) if loaders else {}
    return [[stacks[loader] for loader in group] for group in groups]


def _waits_for_batch(interpreter: Interpreter) -> bool:
    frames = interpreter.latest.get("frames", [])
    return any(file.endswith("/dataloader.py") and name == "_get_data" for file, _, name in frames)
