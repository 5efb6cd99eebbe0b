"""Sends the same files to many nodes, and each byte leaves the launcher once.

The batches go to a few of the nodes in turn, the seeds. Every node then gets each batch from its
seed, and writes it. A node that falls behind, or cannot reach the seeds, drops out. It gets the
rest straight from the launcher, afterwards. If a seed is lost, the others begin a new round.
"""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import median

from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.copier import Source, copy, write_to
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.wire.copy import Applied, ApplyBatch, Batch, CloseRelay, KeepBatch, Problem, Wanted
from sshlaunch.wire.errors import LaunchError

LEAST_BYTES = 4 << 20  # less is sent to each node sooner than the nodes could meet
BUSY_HOSTS = 8  # that are served straight from the launcher at a time
MOST_SEEDS = 8
MOST_ROUNDS = 3
WINDOW = 16  # batches under way
LAG_SECONDS = 3.0
SLOW_SEED_SECONDS, SLOW_SEED_FACTOR = 0.25, 8


@dataclass(eq=False)
class _Member:
    link: Connection
    host: Host
    folder: str
    wanted: dict[str, Wanted]  # what it still lacks
    on_copied: Callable[[Batch], object]
    failed: dict[str, str] = field(default_factory=dict)
    released: asyncio.Event = field(default_factory=asyncio.Event)
    may_retry: bool = False  # it has dropped out, but not by its own fault
    _spoiled: set[str] = field(default_factory=set)  # files whose further pieces are ignored

    def note(self, batch: Batch, problems: Sequence[Problem]) -> None:
        for problem in (one for one in (*batch["problems"], *problems) if one.name in self.wanted):
            self._spoiled.add(problem.name)
            self.wanted[problem.name] = Wanted(problem.name)
            if not problem.is_temporary:
                self.failed[problem.name] = problem.why
                del self.wanted[problem.name]
        pieces = [
            one
            for one in batch["pieces"]
            if one.name in self.wanted and one.name not in self._spoiled
        ]
        for name, _, size, mtime, offset, length, _, _ in pieces:
            self.wanted[name] = Wanted(name, size, mtime, offset + length)
            if offset + length == size:
                del self.wanted[name]
        self.on_copied({**batch, "pieces": pieces})

    def begin_round(self) -> None:
        self.may_retry = False
        self._spoiled.clear()


class Spread:
    """Each of the `expected` hosts calls `copy` or `skip`. Close this when all are done."""

    def __init__(self, spec: JobSpec, source: Source, expected: int, patience: float) -> None:
        """The hosts that are ready wait for the others for `patience` seconds."""
        self._spec, self._source, self._patience = spec, source, patience
        self._expected, self._has_several = expected, expected > 1
        self._all_here = asyncio.Event()
        self._busy = asyncio.Semaphore(BUSY_HOSTS)
        self._waiting: list[_Member] = []
        self._leader: asyncio.Task[None] | None = None

    def skip(self) -> None:
        self._expected -= 1
        if self._expected <= 0:
            self._all_here.set()

    def close(self) -> None:
        if self._leader:
            self._leader.cancel()

    async def copy(
        self,
        link: Connection,
        host: Host,
        folder: str,
        wanted: Sequence[Wanted],
        on_copied: Callable[[Batch], object],
    ) -> dict[str, str]:
        """Like `copier.copy`."""
        member = _Member(link, host, folder, {one.name: one for one in wanted}, on_copied)
        self.skip()
        if self._has_several and sum(one.size - one.kept for one in wanted) >= LEAST_BYTES:
            self._waiting.append(member)
            if self._leader is None or self._leader.done():
                self._leader = asyncio.create_task(self._lead())
            leader = self._leader
            await member.released.wait()
            if leader.done():
                leader.result()
        async with self._busy if member.wanted else contextlib.nullcontext():
            rest, sink = list(member.wanted.values()), write_to(link, folder)
            return member.failed | await copy(rest, self._source, sink, on_copied)

    async def _lead(self) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._all_here.wait(), self._patience)
        while self._waiting:
            members = everyone = self._waiting
            self._waiting = []
            try:
                for _ in range(MOST_ROUNDS):
                    if len(members) > 1:
                        await _Round(members).run(self._spec, self._source)
                    for member in (one for one in members if not one.wanted):
                        member.released.set()
                    members = [one for one in members if one.may_retry and one.wanted]
            finally:
                for member in everyone:
                    member.released.set()


class _TooFew(Exception):
    """No two nodes are left in the round."""


class _Round:
    def __init__(self, members: list[_Member]) -> None:
        self._members = dict(enumerate(members))  # those that have not dropped out
        self._seeds: list[int] = []
        self._turns = itertools.count()
        self._keep_seconds: dict[int, float] = {}  # by seed, for its last batch
        self._serve_seconds: dict[int, float] = {}
        for member in members:
            member.begin_round()

    async def run(self, spec: JobSpec, source: Source) -> None:
        from sshlaunch.hosts.relay import meet

        links = {number: (one.link, one.host) for number, one in self._members.items()}
        seeds = list(links)[:MOST_SEEDS]
        tasks: list[asyncio.Task[None]] = []
        try:
            reached = await meet(spec, links, dict.fromkeys(links, seeds))
            self._choose_seeds(seeds, reached)
            await self._send(source, tasks)
        except _TooFew:
            pass
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for link, _ in links.values():
                link.call(CloseRelay())

    def _choose_seeds(self, seeds: list[int], reached: dict[int, set[int]]) -> None:
        """Leave out the seeds that fewer nodes reach than reach the best, and who misses a seed."""
        readers = {seed: sum(seed in peers for peers in reached.values()) for seed in seeds}
        self._seeds = [seed for seed in seeds if readers[seed] == max(readers.values())]
        for number in [one for one in self._members if not reached[one].issuperset(self._seeds)]:
            del self._members[number]
        self._seeds = [seed for seed in self._seeds if seed in self._members]

    async def _send(self, source: Source, tasks: list[asyncio.Task[None]]) -> None:
        wanted: dict[str, Wanted] = {}
        for one in (one for member in self._members.values() for one in member.wanted.values()):
            known = wanted.setdefault(one.name, one)
            wanted[one.name] = known._replace(kept=min(known.kept, one.kept))
        before, number = asyncio.Event(), 0
        before.set()
        self._require_two()
        async with contextlib.aclosing(source(list(wanted.values()))) as batches:
            async for batch in batches:
                number, ordered = number + 1, asyncio.Event()
                tasks.append(asyncio.create_task(self._pass_on(number, batch, before, ordered)))
                before = ordered
                if len(tasks) >= WINDOW:
                    await tasks[0]
                    del tasks[0]
        for task in tasks:
            await task

    async def _pass_on(
        self, number: int, batch: Batch, before: asyncio.Event, ordered: asyncio.Event
    ) -> None:
        """`before` is set when the nodes have been told of the batch before this one."""
        seed = await self._plant(number, batch)
        await before.wait()
        calls = {self._apply(one, seed, number, batch): one for one in self._members}
        ordered.set()
        began, pending = time.monotonic(), set(calls)
        while len(pending) > len(calls) // 2:
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        patience = LAG_SECONDS + time.monotonic() - began
        pending = {call for call in pending if calls[call] in self._members}
        for call in (await asyncio.wait(pending, timeout=patience))[1] if pending else ():
            self._drop(calls[call])
        fetches = [
            one for one in calls if calls[one] != seed and one.done() and not one.exception()
        ]
        if fetches:
            self._judge_seed(seed, median(one.result()["seconds"] for one in fetches))

    async def _plant(self, number: int, batch: Batch) -> int:
        """Give the batch to the next seed. Take another if that one is far slower than the rest."""
        while True:
            self._require_two()
            seed = self._seeds[next(self._turns) % len(self._seeds)]
            kept = self._members[seed].link.call(KeepBatch(number=number, **batch))
            began = time.monotonic()
            while not kept.done() and seed in self._members:
                await asyncio.wait([kept], timeout=0.25)
                others = [took for one, took in self._keep_seconds.items() if one != seed]
                if others and time.monotonic() - began > LAG_SECONDS + 3 * max(others):
                    self._drop(seed)
            if kept.done() and not kept.exception():
                self._keep_seconds[seed] = time.monotonic() - began
                return seed
            self._drop(seed)

    def _apply(
        self, number: int, seed: int, batch_number: int, batch: Batch
    ) -> asyncio.Future[Applied]:
        member = self._members[number]
        skipped = list({one.name for one in batch["pieces"] if one.name not in member.wanted})
        peer = None if seed == number else seed
        request = ApplyBatch(folder=member.folder, number=batch_number, peer=peer, skipped=skipped)

        def applied(call: asyncio.Future[Applied]) -> None:
            error = call.exception()
            if error is None:
                member.note(batch, list(map(Problem._make, call.result()["problems"])))
            elif number in self._members:
                member.may_retry = isinstance(error, LaunchError) and error.temporary
                self._drop(number)

        call = member.link.call(request)
        call.add_done_callback(applied)
        return call

    def _judge_seed(self, seed: int, seconds: float) -> None:
        self._serve_seconds[seed] = seconds
        best = min((self._serve_seconds.get(one, seconds) for one in self._seeds), default=seconds)
        if seed in self._seeds and seconds > max(SLOW_SEED_SECONDS, SLOW_SEED_FACTOR * best):
            self._seeds.remove(seed)

    def _drop(self, number: int) -> None:
        self._members.pop(number, None)
        self._keep_seconds.pop(number, None)
        self._seeds = [seed for seed in self._seeds if seed != number]

    def _require_two(self) -> None:
        if len(self._members) < 2 or not self._seeds:
            for member in self._members.values():
                member.may_retry = True
            raise _TooFew
