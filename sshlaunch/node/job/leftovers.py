"""Decides what to wait for when the command has succeeded, but has left processes running.

    a torchrun, or a process that has stepped an optimizer    is the job, and is waited for
    a script that was just started, or a busy process          gets a minute to end or to train
    all else                                                   is a helper, and is ended

Helpers live until every node's command has ended, since other nodes may need them.
"""

from __future__ import annotations

import os
import signal
import time

from .. import processes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable, Generator, Iterator

    from ..processes import Process
    from .ranks import Ranks

SETTLE_SECONDS = 1.0  # time for leftover processes to exit, or to exec a torchrun
NEW_SECONDS = 0.5  # a script that is younger when the command ends was its last step
TOGETHER_SECONDS = 5.0  # if other nodes go on for longer, that script was there to serve them
PATIENCE = 60.0
REST_SECONDS = 3.0  # a process that has been busy may pause this long
LOOKS, LOOK_SECONDS = 8, 0.05
BUSY_SHARE, BUSY_BYTES = 0.3, 1 << 18  # of a core, or written, during those looks


class Leftovers:
    def __init__(
        self, ranks: Ranks, waits_for_work: bool, on_lingering: Callable[[bool], object]
    ) -> None:
        """Without `waits_for_work`, only launchers are waited for."""
        self.is_last = False  # no other node's command can still need our helpers
        self.is_stopped = False
        self.unfinished: list[str] = []  # the processes that were at work, and took too long
        self._parts: set[int] = set()  # these are known to be the job
        self._maybe_parts: set[int] = set()
        self._ranks = ranks
        self._on_lingering = on_lingering
        self._ended = time.monotonic()
        self._newer_than = processes.ticks_since_boot() - NEW_SECONDS * os.sysconf("SC_CLK_TCK")
        self._may_be_the_job = self._waits_for_work = waits_for_work
        self._shells: set[int] = set()
        self._settled: set[int] = set()  # later processes are a helper's rounds, unless Python

    def counts(self, pid: int, code: int) -> bool:
        """Return whether this exit code is the job's. The command may have killed a helper."""
        is_killed = code in (-signal.SIGTERM, 128 + signal.SIGTERM)
        return pid in self._parts or (pid in self._maybe_parts and not is_killed)

    def steps(self) -> Iterator[float]:
        """End when all that is left may be ended."""
        deadline, busy_at = self._ended + PATIENCE, float("-inf")
        while not self.is_stopped and (tree := processes.descendants()):
            launchers, trainers, scripts = self._sort(tree)
            now = time.monotonic()
            if now < self._ended + SETTLE_SECONDS:
                self._settled = set(tree)
                yield 0.02
            elif launchers or not (trainers or self._shells or self.is_last):
                self._on_lingering(not launchers)
                yield from self._wait_for_change(tree)
                deadline = time.monotonic() + PATIENCE
                self._may_be_the_job &= time.monotonic() < self._ended + TOGETHER_SECONDS
            elif self._shells and not trainers:
                yield from self._wait_for_change(tree)
            elif not self._waits_for_work:
                return
            else:
                self._on_lingering(False)
                steps = self._ranks.progress.steps()
                busy = yield from self._find_busy(tree)
                self._maybe_parts |= busy
                busy_at = time.monotonic() if busy else busy_at
                if trainers & busy or (trainers and self._ranks.progress.steps() != steps):
                    deadline = time.monotonic() + PATIENCE
                if not (trainers or scripts or time.monotonic() < busy_at + REST_SECONDS):
                    return
                if (unfinished := trainers | scripts | busy) and now > deadline:
                    self.unfinished = sorted({tree[pid].title() for pid in unfinished})
                    return

    def _sort(self, tree: dict[int, Process]) -> tuple[set[int], set[int], set[int]]:
        """Return the launchers, the processes that train, and the newly started scripts."""
        launchers = {pid for pid, process in tree.items() if process.is_launcher()}
        trainers = self._ranks.world.trainers & tree.keys() if self._waits_for_work else set()
        new = [one for one in tree.values() if int(one.identity[1] or 0) >= self._newer_than]
        new = new if self._may_be_the_job else []
        scripts = {one.pid for one in new if _is_script(one)}
        above = processes.ancestors(tree, *launchers, *trainers)
        # Such a shell may have further steps.
        self._shells = self._shells & tree.keys() | {pid for pid in above if tree[pid].is_shell()}
        self._parts |= launchers | trainers | self._shells
        self._maybe_parts |= scripts | {one.pid for one in new if one.is_python()}
        return launchers, trainers, scripts

    def _find_busy(self, tree: dict[int, Process]) -> Generator[float, None, set[int]]:
        """A process is busy if it uses a CPU, writes, or mostly waits for a CPU or a disk."""
        watched = [one for pid, one in tree.items() if pid in self._settled or one.is_python()]
        before = [one.effort() for one in watched]
        waits = [0] * len(watched)
        for _ in range(LOOKS):
            yield LOOK_SECONDS
            for index, process in enumerate(watched):
                latest = processes.look_up(process.real_pid)
                waits[index] += latest is not None and latest.state in "RD"
        busy = set()
        for process, (seconds, written), waited in zip(watched, before, waits):
            seconds_now, written_now = process.effort()
            is_computing = seconds_now - seconds > BUSY_SHARE * LOOKS * LOOK_SECONDS
            if is_computing or written_now - written > BUSY_BYTES or waited > LOOKS / 2:
                busy.add(process.pid)
        return busy

    def _wait_for_change(self, tree: dict[int, Process]) -> Iterator[float]:
        """Poll only the topmost processes, because reading all of /proc often is too costly."""
        was_last = self.is_last
        topmost = [pid for pid, process in tree.items() if process.parent not in tree]
        for _ in range(40):
            if self.is_last != was_last or not all(map(processes.look_up, topmost)):
                return
            yield 0.25


def _is_script(process: Process) -> bool:
    words = process.words()[:4]
    if process.is_shell():
        return any(word.endswith(".sh") for word in words) and not process.is_subshell()
    return process.is_python() and any(w.endswith(".py") and "-packages/" not in w for w in words)
