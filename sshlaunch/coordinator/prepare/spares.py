"""Prepares a restart in which spares replace some nodes.

Each spare first gets a trial launch of its own, so that a spare that does not fit is skipped
without delaying the other nodes. Then the restart is launched as usual, with the spare in it.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from sshlaunch.coordinator.prepare.steps import Prepared, prepare
from sshlaunch.coordinator.prepare.survey import remarks
from sshlaunch.coordinator.prepare.vote import require_majority
from sshlaunch.coordinator.prepare.waiting import Waiting
from sshlaunch.hosts.node import Context, Node, on_all
from sshlaunch.hosts.session import HostSession
from sshlaunch.notice import Notice, Say, count
from sshlaunch.plan.build import Placement, place_again
from sshlaunch.plan.model import LAUNCHER, History, Plan, Replacement, after_exchange
from sshlaunch.spec.model import Host
from sshlaunch.wire.errors import LaunchError, LoginRefused, NoRoom, Refused
from sshlaunch.wire.folder import ReadCode, TakeFolder

if TYPE_CHECKING:
    from sshlaunch.coordinator.prepare.exchange import Party


class Vacancy(NamedTuple):
    rank: int
    is_lost: bool  # if false, the node's hardware is suspect, and it stays if no spare fits
    sharer: int | None  # the spare must share its folder with this remaining node, or with LAUNCHER
    gives_outputs: bool = False  # the node still answers, and the spare needs what it has


def listed_now(listed: Sequence[int], history: History) -> list[int]:
    """Return each node's index in the host list now, given the indexes of any earlier attempt."""
    spares = {one.rank: one.new for one in history.replaced}
    return [spares.get(rank, index) for rank, index in enumerate(listed)]


class Restart:
    """The launch that follows one attempt, however many tries it takes."""

    def __init__(self, context: Context, earlier: Plan, listed: Sequence[int], say: Say) -> None:
        self.earlier = earlier
        self._context = context
        self._listed = listed_now(listed, earlier.history)
        self._placement = place_again(context.spec, self._listed, earlier)
        self._say = say
        self._unfit: dict[int, str] = {}  # by index in the host list, with the reason
        self._locked_out: set[int] = set()

    @asynccontextmanager
    async def prepare(
        self, history: History, vacancies: Sequence[Vacancy], waiting: Waiting
    ) -> AsyncIterator[Prepared]:
        """Like `prepare`. The plan has this history, with the replacements added."""
        plan, hosts, workdirs = self.earlier, [*self._placement.hosts], [*self._placement.workdirs]
        placement = Placement(hosts, workdirs)
        chosen: dict[Vacancy, int] = {}
        givers: list[Party] = []
        async with AsyncExitStack() as launched:
            async with AsyncExitStack() as copies:  # locks the copies until the launch locks them
                for vacancy in vacancies:
                    found = await self._find(vacancy, vacancies, chosen, waiting, copies)
                    if found:
                        if vacancy.gives_outputs:
                            givers.append(await self._as_giver(vacancy.rank, copies))
                        chosen[vacancy], hosts[vacancy.rank], workdirs[vacancy.rank] = found
                if chosen and self._context.spec.detach:
                    leaving = [vacancy.rank for vacancy in chosen]
                    await require_majority(self._context, plan, self._listed, leaving)
                with self._set_aside_on_failure(chosen):
                    arguments = plan.job_id, plan.attempt + 1, self._say, placement, waiting
                    prepared = await launched.enter_async_context(
                        prepare(self._context, *arguments, givers=givers)
                    )
                    await self._check(prepared, chosen)
            if prepared.unique is not None:
                history = after_exchange(history, prepared.unique)
            if chosen:
                history = await self._announce(prepared, chosen, history)
            prepared.plan = replace(prepared.plan, history=history)
            yield prepared

    async def _as_giver(self, rank: int, sessions: AsyncExitStack) -> Party:
        from sshlaunch.coordinator.prepare.exchange import Party

        host = self._placement.hosts[rank]
        session = HostSession.of(self._context.spec, self._context.dialer, host)
        sessions.push_async_callback(session.leave)
        await on_all([session], HostSession.connect)
        workdir = self.earlier.nodes[rank].workdir
        return Party(session.link, host, workdir, only_gives=True, heir=rank)

    async def _find(
        self,
        vacancy: Vacancy,
        vacancies: Sequence[Vacancy],
        chosen: dict[Vacancy, int],
        waiting: Waiting,
        copies: AsyncExitStack,
    ) -> tuple[int, Host, str | None] | None:
        """Find the first spare that has room now, or else the first that fits but is busy."""
        old, busy = self.earlier.nodes[vacancy.rank], []
        for index in self._candidates(old.rank):
            if index in self._unfit or index in chosen.values():
                continue
            host, workdir = self._context.spec.hosts[index], None
            try:
                host = self._with_ranks(host, old.nproc)
                if self._context.spec.sync:
                    workdir = await self._copy_code(host, vacancies, copies)
                await self._try(host, workdir, waiting)
                return index, host, workdir
            except NoRoom:
                busy.append((index, host, workdir))
            except LaunchError as error:
                self._unfit[index] = error.message
                self._locked_out.update([index] * isinstance(error, LoginRefused))
        if busy and vacancy.is_lost:
            return busy[0]
        reasons = [*self._unfit.values(), *(f"{host.host}: it is busy" for _, host, _ in busy)]
        text = "\n  ".join([f"no spare can take the place of {old.host}:", *reasons]).rstrip(":")
        if vacancy.is_lost:
            # The next try asks these spares again, unless that would earn a penalty from sshd.
            self._unfit = {index: self._unfit[index] for index in self._locked_out}
            raise Refused(text)
        self._say(Notice("warning", text, f"{old.host} stays, though its hardware may be faulty"))
        return None

    def _candidates(self, rank: int) -> list[int]:
        """List the unused hosts. A host that left the job is excluded, even if listed twice."""
        hosts = self._context.spec.hosts
        gone = [self._listed[rank], *(one.old for one in self.earlier.history.replaced)]
        logins = {hosts[index].login for index in gone}
        return [
            index
            for index, host in enumerate(hosts)
            if index not in self._listed and host.login not in logins
        ]

    def _with_ranks(self, host: Host, nproc: int) -> Host:
        spec = self._context.spec
        counts_slots = isinstance(spec.gpu, str) or not spec.gpu.rank_each
        if counts_slots and not spec.nproc_per_node and (host.slots or nproc) < nproc:
            raise Refused(f"{host.host}: has slots={host.slots}, for {count(nproc, 'rank')}")
        return replace(host, slots=nproc, slots_from_repeats=False)

    async def _try(self, host: Host, workdir: str | None, waiting: Waiting) -> None:
        context, plan = self._context, self.earlier
        spec = replace(context.spec, nnodes=None, master_addr=None, master_port=None, stdin=None)
        alone = Context(spec, context.dialer, epoch=context.epoch, on_marks=context.on_marks)
        placement, trying = Placement([host], [workdir]), Waiting("try", waiting.ticket)
        arguments = plan.job_id, plan.attempt + 1, lambda notice: None, placement, trying
        async with prepare(alone, *arguments, is_trial=True) as prepared:
            await prepared.nodes[0].leave()

    async def _copy_code(
        self, host: Host, vacancies: Sequence[Vacancy], copies: AsyncExitStack
    ) -> str | None:
        """Copy the code to a spare, and return the workdir there.

        The code comes from a node that stays, since the launcher's folder may have changed.
        """
        leaving = {vacancy.rank for vacancy in vacancies}
        staying = next(node for node in self.earlier.nodes if node.rank not in leaving)
        source, target = sessions = [
            HostSession.of(self._context.spec, self._context.dialer, one)
            for one in (self._placement.hosts[staying.rank], host)
        ]
        for session in sessions:
            copies.push_async_callback(session.leave)
        await on_all(sessions, HostSession.connect)
        (workdir,) = await on_all(
            [target], lambda _: self._relay_code(source, target, staying.workdir)
        )
        return workdir

    async def _relay_code(self, source: HostSession, target: HostSession, workdir: str) -> str:
        from sshlaunch.coordinator.prepare.sync import send_code
        from sshlaunch.hosts.copier import copy, read_from, write_to

        stored = await source.link.call(ReadCode(workdir=workdir))
        request = TakeFolder(
            name=stored["name"],
            root=target.host.sync_root or self._context.spec.sync_root,
            kind=stored["kind"],
            job=self.earlier.job_id,
            code=stored["code"],
            sizes=stored["sizes"],
            pulled=[],
            stores_code=True,
            later_holds=[],
            void_holds=[],
        )
        read, link = read_from(source.link, stored["store"]), target.link
        path, _ = await send_code(
            link, request, lambda staging, wanted: copy(wanted, read, write_to(link, staging))
        )
        return os.path.normpath(os.path.join(path, stored["inside"]))

    @contextlib.contextmanager
    def _set_aside_on_failure(self, chosen: dict[Vacancy, int]) -> Iterator[None]:
        """The next try takes another spare, unless only nodes that stay were at fault."""
        try:
            yield
        except LaunchError as error:
            for index in chosen.values():
                if not error.hosts or self._context.spec.hosts[index].host in error.hosts:
                    self._unfit[index] = error.message
            raise

    async def _check(self, prepared: Prepared, chosen: dict[Vacancy, int]) -> None:
        async def check(node: Node) -> None:
            member, old = prepared.members[node.rank], self.earlier.nodes[node.rank]
            sharer = next(vacancy.sharer for vacancy in chosen if vacancy.rank == node.rank)
            if member.share.nproc != old.nproc:
                raise Refused(f"would run {count(member.share.nproc, 'rank')}, not {old.nproc}")
            wanted = sharer if sharer in (None, LAUNCHER) else prepared.folders[sharer or 0]
            is_shared = wanted in (None, prepared.folders[node.rank])
            if not is_shared:
                folder = member.facts.workdir
                raise Refused(f"its {folder} is not the shared folder that {old.host} had")

        await on_all([prepared.nodes[vacancy.rank] for vacancy in chosen], check)

    async def _announce(
        self, prepared: Prepared, chosen: dict[Vacancy, int], history: History
    ) -> History:
        spec, attempt, replaced = self._context.spec, prepared.plan.attempt, [*history.replaced]
        spares = [prepared.members[vacancy.rank] for vacancy in chosen]
        notices = [Notice("warning", f"passing over {why}") for why in self._unfit.values()]
        notices += [*remarks(spec, prepared.members)]
        for (vacancy, index), spare in zip(chosen.items(), spares, strict=True):
            old, name = self.earlier.nodes[vacancy.rank], spare.host.host
            why = "is lost" if vacancy.is_lost else "failed twice with a sign of faulty hardware"
            text = f"the spare {name} replaces {old.host} (node {old.rank}), which {why}"
            if not vacancy.gives_outputs:
                text += f". Files that were only on {old.host} are missing on {name}"
            notices.append(Notice("warning", text))
            was = old.host, old.user, old.port, self._listed[old.rank]
            replaced.append(Replacement(attempt, old.rank, *was, index))
        for notice in notices:
            if notice.level == "warning":
                self._say(notice)
        ranks = {vacancy.rank for vacancy in chosen}
        faulty = None if history.faulty in ranks else history.faulty
        return replace(history, faulty=faulty, replaced=replaced)
