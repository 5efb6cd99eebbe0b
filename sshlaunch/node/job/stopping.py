"""Ending a job so that each rank can save a checkpoint, and then nothing is left.

The obvious ways fail. SIGTERM to everything, or to torchrun, also kills the DataLoader workers that
a checkpoint handler needs. SIGTERM to a wrapping shell reaches nobody. And once one rank has
exited, torchrun signals the others again and kills them after 30 s. So:

1. pause the wrapping shells, and have the hook hold torchrun back;
2. send each rank SIGTERM, once, and wait for them. For Ctrl-C, a rank that has no handler for
   SIGTERM gets SIGINT, so that its `finally:` blocks run;
3. send SIGTERM to the rest, and let the shells run their traps;
4. let those that read from a pipe, such as tee, reach its end;
5. when the grace is over, kill all that remains.

A torchrun whose ranks have ended may be waiting for the other nodes in native code, where it
ignores SIGTERM. It has nothing to save, so it never gets the whole grace.
"""

from __future__ import annotations

import signal
import time

from ...wire.hook import HoldWorkers, LeaveWorkers
from .. import processes
from ..processes import Process, ancestors
from .interpreters import Interpreter
from .ranks import Ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Iterator

    from ...wire.status import Leftover, Stop, Survivor

CTRL_C = 128 + signal.SIGINT
POLL_SECONDS = 0.05
LEFTOVER_GRACE = 3.0  # for what remains once the command itself has ended
REPORT_PATIENCE = 1.0
INTERRUPT_PATIENCE = 3.0
DRAIN_SECONDS = 10.0


class Stopper:
    def __init__(self, ranks: Ranks, roots: dict[int, int], cause: Stop | None) -> None:
        """`roots` is the live table of the processes that the agent itself started."""
        self.deadline = float("inf")
        self.survivors: list[Survivor] = []
        self.ended: list[Leftover] = []  # after a normal end: the topmost leftovers that we ended
        self._ranks = ranks
        self._roots = roots
        self._has_ended_well = cause is None
        self._is_ctrl_c = cause is not None and cause.get("code") == CTRL_C
        self._paused: set[int] = set()
        self._signalled: set[int] = set()
        self._interrupted: list[tuple[float, Interpreter]] = []

    def hurry(self) -> None:
        self.deadline = 0.0

    def steps(self, grace: float) -> Iterator[float]:
        if not processes.descendants():
            return
        self._ranks.tell_torchruns(HoldWorkers())
        yield from self._ranks.note_exceptions_in_flight()
        self.deadline = min(self.deadline, time.monotonic() + grace)
        ended_by_itself = not self._roots
        limit = time.monotonic() + (LEFTOVER_GRACE if self._has_ended_well else grace)
        yield from self._stop_ranks(limit)
        if ended_by_itself:
            limit = min(limit, time.monotonic() + LEFTOVER_GRACE)
        if time.monotonic() < self.deadline:
            yield from self._stop_the_rest(limit)
        for pid in processes.descendants():
            self._ranks.mark_signalled(pid)
        yield from processes.kill_descendants(self.survivors)

    def _stop_ranks(self, limit: float) -> Iterator[float]:
        tree = processes.descendants()
        targets = self._find_targets(tree)
        if not self._roots:
            targets -= self._readers(tree)
        self._paused = {pid for pid in ancestors(tree, *targets) if tree[pid].is_shell()}
        for pid in self._paused:
            processes.send(pid, signal.SIGSTOP)
        # A process that is already exiting gets no signal, so it keeps its own exit code.
        exiting = {one.pid for one in self._ranks.interpreters if one.exiting}
        self._signalled |= targets & exiting
        for pid in targets - exiting:
            self._ask_to_end(tree, pid)
        while time.monotonic() < min(limit, self.deadline):
            alive = processes.descendants()
            # A Python wrapper dies of the signal without passing it on to the real program.
            for pid, process in tree.items():
                orphaned = process.parent in targets and process.parent not in alive
                if orphaned and pid in alive and pid not in targets and self._is_heir(process):
                    targets.add(pid)
                    self._ask_to_end(tree, pid)
            if not targets & alive.keys():
                break
            self._terminate_the_stuck()
            yield POLL_SECONDS
        patience = time.monotonic() + REPORT_PATIENCE
        while self._codes_are_due() and time.monotonic() < min(patience, self.deadline):
            yield POLL_SECONDS

    def _ask_to_end(self, tree: dict[int, Process], pid: int) -> None:
        process = tree[pid]
        has_own_way = process.catches(signal.SIGTERM) or not process.catches(signal.SIGINT)
        if not self._is_ctrl_c or has_own_way or _is_wrapper(tree, process):
            self._terminate(tree, pid)
            return
        self._note_signal(tree, pid)
        if interpreter := self._ranks.interrupt(pid):
            self._interrupted.append((time.monotonic() + INTERRUPT_PATIENCE, interpreter))
        processes.send(pid, signal.SIGCONT)

    def _terminate_the_stuck(self) -> None:
        """Send SIGTERM to ranks that missed the interrupt, as in a collective that never ends."""
        while self._interrupted and self._interrupted[0][0] < time.monotonic():
            _, one = self._interrupted.pop(0)
            if not (one.is_interrupted or one.exiting or one.channel.closed):
                processes.send(one.pid, signal.SIGTERM)

    def _stop_the_rest(self, limit: float) -> Iterator[float]:
        # If torchrun is signalled or allowed to go on, its own traceback hides the real error.
        torchruns = self._torchruns()
        self._ranks.tell_torchruns(LeaveWorkers())
        rest = processes.descendants()
        readers = self._readers(rest)
        for pid in rest:
            if pid not in torchruns | readers | self._signalled:
                self._terminate(rest, pid)
        for pid in rest:
            processes.send(pid, signal.SIGCONT)
        patience = time.monotonic() + LEFTOVER_GRACE
        while (rest := processes.descendants()).keys() - self._readers(rest):
            if time.monotonic() >= self.deadline:
                return
            is_late = time.monotonic() >= limit
            if is_late or time.monotonic() > patience:
                for pid in rest.keys() - self._readers(rest) if is_late else _idle_torchruns(rest):
                    self._ranks.mark_signalled(pid)
                    processes.send(pid, signal.SIGKILL)
            if is_late:
                break
            yield POLL_SECONDS
        yield from self._wait_for_readers(DRAIN_SECONDS)
        for pid in (rest := processes.descendants()):
            self._terminate(rest, pid)
        yield from self._wait_for_readers(LEFTOVER_GRACE)

    def _wait_for_readers(self, seconds: float) -> Iterator[float]:
        patience = time.monotonic() + seconds
        while time.monotonic() < min(patience, self.deadline):
            if not self._readers(processes.descendants()):
                return
            yield POLL_SECONDS

    def _readers(self, tree: dict[int, Process]) -> set[int]:
        """Return the processes that read a pipe. They end when it does, and may still write."""
        fed = {pid for pid, process in tree.items() if process.pipe(0)}
        return fed - self._paused - self._signalled - self._roots.keys()

    def _is_heir(self, process: Process) -> bool:
        return process.name.startswith("python") and process.pid not in self._torchruns()

    def _torchruns(self) -> set[int]:
        return {one.pid for one in self._ranks.interpreters if one.is_torchrun}

    def _terminate(self, tree: dict[int, Process], pid: int) -> None:
        self._note_signal(tree, pid)
        processes.send(pid, signal.SIGTERM)
        processes.send(pid, signal.SIGCONT)

    def _note_signal(self, tree: dict[int, Process], pid: int) -> None:
        if self._has_ended_well and self._signalled.isdisjoint({pid, *ancestors(tree, pid)}):
            self.ended.append({"name": tree[pid].title()})
        self._signalled.add(pid)
        self._ranks.mark_signalled(pid)

    def _codes_are_due(self) -> bool:
        """Whether torchrun has yet to report an exit code. It polls ten times a second."""
        records = self._ranks.records.values()
        return bool(self._torchruns()) and any("code" not in record for record in records)

    def _find_targets(self, tree: dict[int, Process]) -> set[int]:
        """Return the ranks or, in a job without ranks, the programs that its shells run."""
        # Later stages of a pipeline, such as tee, must outlive the rank that feeds them.
        outputs = {process.pipe(1) for process in tree.values()} - {None}
        fed = {pid for pid, process in tree.items() if process.pipe(0) in outputs}
        hooked = [one for one in self._ranks.interpreters if one.pid in tree]
        torchruns = self._torchruns() | _idle_torchruns(tree)
        ranks = {one.pid for one in hooked if one.rank is not None}
        ranks = ranks - fed or ranks
        wrappers = torchruns | ancestors(tree, *ranks)

        def is_program(process: Process) -> bool:
            return not (process.pid in wrappers or process.pid in fed or process.is_shell())

        def is_rank(process: Process) -> bool:
            return process.pid in ranks or (
                process.variable("LOCAL_RANK") is not None and is_program(process)
            )

        pythons = {one.pid for one in hooked} - torchruns
        return (
            ranks | self._topmost(tree, is_rank)
            or pythons - fed
            or pythons
            or self._topmost(tree, is_program)
        )

    def _topmost(self, tree: dict[int, Process], wanted: Callable[[Process], bool]) -> set[int]:
        found: set[int] = set()
        passed: set[int] = set()
        for pid, process in tree.items():
            if pid in self._roots or process.parent in passed:
                (found if wanted(process) else passed).add(pid)
        return found


def _idle_torchruns(tree: dict[int, Process]) -> set[int]:
    parents = {process.parent for process in tree.values()}
    return {pid for pid, process in tree.items() if pid not in parents and process.is_torchrun()}


def _is_wrapper(tree: dict[int, Process], process: Process) -> bool:
    """Whether it is a Python script that only starts another, and so must not get SIGINT.

    On an interrupt, `subprocess.run` kills its child, which would have no time to save.
    """
    children = (one for one in tree.values() if one.parent == process.pid)
    is_other = any(one.is_python() and one.words() != process.words() for one in children)
    return is_other and process.variable("LOCAL_RANK") is None and not process.uses_torch()
