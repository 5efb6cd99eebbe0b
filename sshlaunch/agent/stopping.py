"""Ending a job so that each rank can save a checkpoint, and then nothing is left.

The obvious ways fail. SIGTERM to everything, or to torchrun, also kills the DataLoader workers that
a checkpoint handler needs. SIGTERM to a wrapping shell reaches nobody. And once one rank has
exited, torchrun signals the others again and kills them after 30 s. So:

1. pause the wrapping shells, and have the hook hold torchrun back;
2. send each rank SIGTERM, once, and wait for them;
3. send SIGTERM to the rest, and let the shells run their traps;
4. when the grace is over, kill all that remains.

A torchrun whose ranks have ended may be waiting for the other nodes in native code, where it
ignores SIGTERM. It has nothing to save, so it never gets the whole grace.
"""

from __future__ import annotations

import signal
import time

from . import processes
from .processes import Process
from .ranks import Ranks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Generator, Iterator

    from ..protocol.status import Survivor

POLL_SECONDS = 0.05
LEFTOVER_GRACE = 3.0  # for what remains once the command itself has ended
REPORT_PATIENCE = 1.0


class Stopper:
    def __init__(self, ranks: Ranks, roots: dict[int, int]) -> None:
        """`roots` is the live table of the processes that the agent itself started."""
        self.deadline = float("inf")
        self.survivors: list[Survivor] = []
        self._ranks = ranks
        self._roots = roots

    def hurry(self) -> None:
        self.deadline = 0.0

    def steps(self, grace: float) -> Iterator[float]:
        if not processes.descendants():
            return
        self._ranks.tell_torchruns("hold")
        yield from self._ranks.note_exceptions_in_flight()
        self.deadline = min(self.deadline, time.monotonic() + grace)
        ended_by_itself = not self._roots
        signalled = yield from self._stop_ranks()
        if ended_by_itself:
            self.deadline = min(self.deadline, time.monotonic() + LEFTOVER_GRACE)
        if time.monotonic() < self.deadline:
            yield from self._stop_the_rest(signalled)
        for pid in processes.descendants():
            self._ranks.mark_signalled(pid)
        yield from processes.kill_descendants(self.survivors)

    def _stop_ranks(self) -> Generator[float, None, set[int]]:
        tree = processes.descendants()
        targets = self._find_targets(tree)
        for pid in {above for target in targets for above in _ancestors(tree, target)}:
            if tree[pid].is_shell():
                processes.send(pid, signal.SIGSTOP)
        # One that is already on its way out keeps its own exit code.
        exiting = {one.pid for one in self._ranks.interpreters if one.exiting}
        for pid in targets - exiting:
            self._terminate(pid)
        while time.monotonic() < self.deadline:
            alive = processes.descendants()
            # A Python wrapper dies of the signal without passing it on to the real program.
            for pid, process in tree.items():
                orphaned = process.parent in targets and process.parent not in alive
                if orphaned and pid in alive and pid not in targets and self._is_heir(process):
                    targets.add(pid)
                    self._terminate(pid)
            if not targets & alive.keys():
                break
            yield POLL_SECONDS
        patience = time.monotonic() + REPORT_PATIENCE
        while self._codes_are_due() and time.monotonic() < min(patience, self.deadline):
            yield POLL_SECONDS
        return targets

    def _stop_the_rest(self, signalled: set[int]) -> Iterator[float]:
        # A torchrun that is signalled, or let go, buries the culprit under its own traceback.
        torchruns = self._torchruns()
        self._ranks.tell_torchruns("leave")
        rest = processes.descendants()
        for pid in rest:
            if pid not in torchruns and pid not in signalled:
                self._terminate(pid)
        for pid in rest:
            processes.send(pid, signal.SIGCONT)
        patience = time.monotonic() + LEFTOVER_GRACE
        while time.monotonic() < self.deadline:
            rest = processes.descendants()
            if not rest:
                break
            if time.monotonic() > patience:
                for pid in _idle_torchruns(rest):
                    processes.send(pid, signal.SIGKILL)
            yield POLL_SECONDS

    def _is_heir(self, process: Process) -> bool:
        return process.name.startswith("python") and process.pid not in self._torchruns()

    def _torchruns(self) -> set[int]:
        return {one.pid for one in self._ranks.interpreters if one.is_torchrun}

    def _terminate(self, pid: int) -> None:
        self._ranks.mark_signalled(pid)
        processes.send(pid, signal.SIGTERM)
        processes.send(pid, signal.SIGCONT)

    def _codes_are_due(self) -> bool:
        """torchrun looks at its workers ten times a second."""
        records = self._ranks.records.values()
        return bool(self._torchruns()) and any("code" not in record for record in records)

    def _find_targets(self, tree: dict[int, Process]) -> set[int]:
        """The ranks; in a job without any, the programs that its shells are running."""
        # Later stages of a pipeline, such as tee, must outlive the rank that feeds them.
        outputs = {process.pipe(1) for process in tree.values()} - {None}
        fed = {pid for pid, process in tree.items() if process.pipe(0) in outputs}
        hooked = [one for one in self._ranks.interpreters if one.pid in tree]
        torchruns = self._torchruns() | _idle_torchruns(tree)
        ranks = {one.pid for one in hooked if one.rank is not None}
        ranks = ranks - fed or ranks
        wrappers = torchruns | {above for rank in ranks for above in _ancestors(tree, rank)}

        def is_program(process: Process) -> bool:
            return not (process.pid in wrappers or process.pid in fed or process.is_shell())

        def is_rank(process: Process) -> bool:
            return process.pid in ranks or (
                process.has_variable("LOCAL_RANK") and is_program(process)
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


def _ancestors(tree: dict[int, Process], pid: int) -> Iterator[int]:
    while tree[pid].parent in tree:
        pid = tree[pid].parent
        yield pid
