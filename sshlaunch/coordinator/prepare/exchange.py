"""Before a start, brings each node the outputs that the others have. The rules are in `plan`."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from typing import NamedTuple

from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.copier import Progress, copy, read_from
from sshlaunch.hosts.node import combine, on_all
from sshlaunch.hosts.sharing import SharingTest
from sshlaunch.notice import Notice, Say, count, fold_by_text, some_of
from sshlaunch.plan.exchange import Changes, Disk, plan_exchange
from sshlaunch.plan.folders import SharedRoot, shared_roots
from sshlaunch.spec.checks import how_to_allow
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.units import format_size
from sshlaunch.wire.copy import Batch, CloseRelay, Wanted, Written
from sshlaunch.wire.errors import SAVES, Refused
from sshlaunch.wire.share import (
    MOST_NAMES,
    ExpectShared,
    FetchShared,
    FinishShared,
    ListShared,
    Shared,
    Starter,
    WriteShared,
    item_of,
)

LEAST_RELAYED = 1 << 20  # less goes through the launcher sooner than the nodes could meet
PATIENT_TRIES = 10  # for the lock, before the user is told
TRIES = 3  # if files change meanwhile, as beside a running job
ROOM_HINT = "make room there, or name only what the job needs to resume with --share PATH"
SAVES_HINT = "if all ranks are to load one of them, `pull` it, and `push --overwrite` it to all"


class Party(NamedTuple):
    """A node of the job, or a host that only gives its outputs."""

    link: Connection
    host: Host
    workdir: str
    only_gives: bool = False
    heir: int | None = None  # the position of the spare that takes its rank

    @property
    def name(self) -> str:
        return self.host.host


async def exchange_all(
    spec: JobSpec, job: str, parties: Sequence[Party], say: Say, *, is_beside: bool
) -> set[int]:
    """Return the parties that have outputs, in the shared paths, which the others do not get."""
    series = spec.continues.series if spec.continues else job
    starter: Starter = {"job": job, "name": spec.name or job, "series": series}
    unique: set[int] = set()
    for root in shared_roots(spec):
        unique.update(await Exchange(spec, root, parties, starter, say, is_beside=is_beside).run())
    return unique


class Exchange:
    """Of one root. The parties are in rank order, and those that only give come last."""

    def __init__(
        self,
        spec: JobSpec,
        root: SharedRoot,
        parties: Sequence[Party],
        starter: Starter,
        say: Say,
        *,
        is_beside: bool,
    ) -> None:
        self._spec, self._root, self._parties = spec, root, parties
        self._starter, self._say, self._is_beside = starter, say, is_beside
        self._progress = Progress("sharing outputs", say)
        self._lists: dict[int, Shared] = {}  # by party, for one party of each disk
        self._firsts: list[int] = []  # for each party, the one that speaks for its disk
        self._reading: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def run(self) -> list[int]:
        """Return the parties that have outputs which the others do not get."""
        for _ in range(TRIES):
            await self._list()
            start = None
            try:
                changes = self._plan()
                failures = await self._carry_out(changes)
                if not failures:
                    start = self._next_start()
                    self._report(changes)
                    return [n for n, first in enumerate(self._firsts) if changes[first].has_unique]
            except BaseException:
                for number in self._lists:  # the next start completes it
                    self._finish(number, None)
                self._lists = {}
                raise
            finally:
                await asyncio.gather(*(self._finish(number, start) for number in self._lists))
        raise combine([(name, Refused(f"cannot bring {why}")) for name, why in failures])

    async def _list(self) -> None:
        """Lock the root on all nodes or on none, since another start may come at the same time."""
        root = self._root
        for tries in itertools.count():
            if tries == PATIENT_TRIES:
                self._say(Notice("info", "waiting for another launch, which shares these outputs"))
            marker = SharingTest().marker
            requests = {
                id(party): ListShared(
                    workdir=party.workdir,
                    root=root.path,
                    patterns=list(root.patterns),
                    marker=marker,
                    number=number,
                    is_beside=self._is_beside,
                )
                for number, party in enumerate(self._parties)
            }
            answers = await on_all(self._parties, lambda one: one.link.call(requests[id(one)]))  # noqa: B023
            self._firsts = [one["first"] for one in answers]
            self._lists = {first: answers[first] for first in self._firsts}
            if not any(one["is_locked"] for one in answers):
                return
            await asyncio.gather(*(self._finish(number, None) for number in self._lists))
            await asyncio.sleep(random.uniform(0.05, 0.5))

    def _plan(self) -> dict[int, Changes]:
        """The sources in the result are parties."""
        numbers, disks = list(self._lists), []
        for number, listed in self._lists.items():
            if listed["has_too_many"] and len(numbers) > 1:
                text = f"{listed['path']} has over {MOST_NAMES:,} outputs, too many to exchange"
                hint = "name those that every node needs with --share PATH, or use --share none"
                raise combine([(self._parties[number].name, Refused(text, hint))])
            parties = [one for n, one in enumerate(self._parties) if self._firsts[n] == number]
            only_gives, heir = all(one.only_gives for one in parties), parties[0].heir
            heir = numbers.index(self._firsts[heir]) if only_gives and heir is not None else None
            items = {name: item_of(row) for name, row in listed["items"].items()}
            disks.append(Disk(items, listed["free"], listed["last_exchange"], only_gives, heir))
        changes = dict(zip(numbers, plan_exchange(disks), strict=True))
        short = []
        for number, own in changes.items():
            own.coming = {name: (numbers[disk], item) for name, (disk, item) in own.coming.items()}
            if own.needed:
                text = (
                    f"has room for {format_size(own.room)} in {self._lists[number]['path']}, and"
                    f" the newest outputs of the other nodes take {format_size(own.needed)}"
                )
                short.append((self._parties[number].name, Refused(text, ROOM_HINT)))
        if short:
            raise combine(short)
        older = sorted({name for own in changes.values() for name in own.older})
        # A running job may be in the middle of saving.
        if older and not self._is_beside and "different-saves" not in self._spec.allow:
            text = f"only some nodes have the latest save of {some_of(older)}"
            raise Refused(text, f"{SAVES_HINT}, or {how_to_allow('different-saves')}", about=SAVES)
        return changes

    async def _carry_out(self, changes: dict[int, Changes]) -> list[tuple[str, str]]:
        """Return the files that have not arrived: each with its node, and why."""
        wanted: dict[int, dict[int, list[Wanted]]] = {number: {} for number in changes}
        offered: dict[int, set[str]] = defaultdict(set)
        for number, own in changes.items():
            for name, (source, item) in own.coming.items():
                if item.is_file:
                    wanted[number].setdefault(source, []).append(
                        Wanted(name, item.size, item.mtime)
                    )
                    offered[source].add(name)
                    self._progress.total += item.size
        reached: dict[int, set[int]] = defaultdict(set)
        links = {number: self._parties[number][:2] for number in changes}
        is_relayed = self._progress.total >= LEAST_RELAYED
        if is_relayed:
            from sshlaunch.hosts.relay import meet

            reached |= await meet(self._spec, links, wanted)
        busy = [n for n, c in changes.items() if c.coming or c.leaving or c.per_node or c.deleted]
        numbers = {self._parties[n]._replace(heir=n): n for n in {*busy, *offered}}
        try:
            await on_all(list(numbers), lambda one: self._expect(numbers[one], changes, offered))
            failed = await on_all(
                list(numbers), lambda one: self._fetch(numbers[one], wanted, reached[numbers[one]])
            )
        finally:
            for link, _ in links.values() if is_relayed else ():
                link.call(CloseRelay())
        return [(one.name, why) for one, whys in zip(numbers, failed, strict=True) for why in whys]

    async def _expect(
        self, number: int, changes: dict[int, Changes], offered: dict[int, set[str]]
    ) -> None:
        own, folders = changes[number], {}
        for name in (*own.coming, *own.leaving):
            while (name := name.rpartition("/")[0]) and name not in folders:
                seen = [
                    one["folders"][name] for one in self._lists.values() if name in one["folders"]
                ]
                folders[name] = max(seen, default=[time.time_ns(), 0o755])
        request = ExpectShared(
            path=self._lists[number]["path"],
            per_node=own.per_node,
            leaving=own.leaving,
            deleted=own.deleted,
            set_aside=own.set_aside,
            coming={name: item for name, (_, item) in own.coming.items()},
            folders=folders,
            starters={k: v for one in self._lists.values() for k, v in one["starters"].items()},
            offered=list(offered.get(number, ())),
        )
        await self._parties[number].link.call(request)

    async def _fetch(
        self, number: int, wanted: dict[int, dict[int, list[Wanted]]], reached: set[int]
    ) -> list[str]:
        failed: dict[str, str] = {}
        for source, files in wanted[number].items():
            if source in reached:
                try:
                    failed |= await self._from_peer(number, source, files)
                    continue
                except Refused as error:
                    if not error.temporary:
                        raise
            async with self._reading[source]:
                failed |= await self._through_launcher(number, source, files)
        return [f"{name}: {why}" for name, why in failed.items()]

    async def _from_peer(self, number: int, source: int, files: list[Wanted]) -> dict[str, str]:
        ours, theirs = self._lists[number]["path"], self._lists[source]["path"]
        failed: dict[str, str] = {}
        while True:
            request = FetchShared(path=ours, peer=source, their_path=theirs, wanted=files)
            fetched, files = await self._parties[number].link.call(request), []
            failed.update((name, why) for name, why, _ in fetched["problems"])
            self._progress.add(fetched["size"])
            if fetched["is_done"]:
                return failed

    async def _through_launcher(
        self, number: int, source: int, files: list[Wanted]
    ) -> dict[str, str]:
        def write(batch: Batch) -> Awaitable[Written]:
            request = WriteShared(path=self._lists[number]["path"], **batch)
            return self._parties[number].link.call(request)

        link, folder = self._parties[source].link, self._lists[source]["path"]
        return await copy(
            files, read_from(link, folder, only_as_listed=True), write, self._progress.note
        )

    def _next_start(self) -> float:
        """Beside a running job, no new start begins: its ranks may be about to write one name."""
        latest = max(one["start"] for one in self._lists.values())
        return latest if self._is_beside else max(time.time(), latest + 0.001)

    def _finish(self, number: int, start: float | None) -> Awaitable[object]:
        runs_there = any(
            first == number and not party.only_gives
            for first, party in zip(self._firsts, self._parties, strict=True)
        )
        request = FinishShared(
            path=self._lists[number]["path"],
            start=start if runs_there else None,
            starter=self._starter,
            had_others=len(self._lists) > 1,
        )
        return self._parties[number].link.call(request)

    def _report(self, changes: dict[int, Changes]) -> None:
        names = {name for own in changes.values() for name in own.coming}
        if names:
            text = f"shared {count(len(names), 'output')} ({format_size(self._progress.total)})"
            self._say(Notice("verbose", f"{text} between the nodes"))
        named = [(self._parties[number].name, own) for number, own in changes.items()]
        text = "what it had written under these names is now in set-aside/"
        aside = (
            (host, f"{text}: {some_of(own.set_aside)}") for host, own in named if own.set_aside
        )
        for line in fold_by_text(aside):
            self._say(Notice("info", line))
        differing = sorted({name for own in changes.values() for name in own.differing})
        if differing and "different-saves" not in self._spec.allow:
            text = f"the nodes have different saves of {some_of(differing)}, and each keeps its own"
            self._say(Notice("warning", text, SAVES_HINT))
        text = "has no room for these older outputs of other nodes"
        left = ((host, f"{text}: {some_of(own.left_out)}") for host, own in named if own.left_out)
        for line in fold_by_text(left):
            self._say(Notice("warning", line, ROOM_HINT))
