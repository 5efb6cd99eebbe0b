"""All that comes before the start. No node runs the command until every node is ready."""

from __future__ import annotations

import asyncio
import os
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from sshlaunch.coordinator.prepare.code import CodeCheck
from sshlaunch.coordinator.prepare.container import enter_containers, showing_pulls
from sshlaunch.coordinator.prepare.folder import FolderSearch
from sshlaunch.coordinator.prepare.network import NetworkSearch, hold_port
from sshlaunch.coordinator.prepare.survey import remarks, survey, survey_request, taken_ports
from sshlaunch.coordinator.prepare.waiting import Waiting, manner_of
from sshlaunch.hosts.dialers import dialer_for_launch
from sshlaunch.hosts.node import Context, Node, on_all, try_on_all
from sshlaunch.hosts.pool import Pool
from sshlaunch.hosts.sharing import SharingTest
from sshlaunch.notice import Notice, Say
from sshlaunch.paths import queue_name
from sshlaunch.plan import describe
from sshlaunch.plan.build import Member, Placement, build_plan
from sshlaunch.plan.differences import Surveyed, objections_to
from sshlaunch.plan.environment import variables_for
from sshlaunch.plan.folders import shared_roots, shares_all
from sshlaunch.plan.jobfolder import Asker, Standing
from sshlaunch.plan.model import LAUNCHER, Facts, History, Plan, Share, after_exchange
from sshlaunch.plan.network import master_among
from sshlaunch.spec.checks import enforce
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.options.environment import forward_too
from sshlaunch.spec.options.slips import about_late_options
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import FolderBusy, LaunchError, NoRoom, Refused
from sshlaunch.wire.job import PeerLink
from sshlaunch.wire.link import Request
from sshlaunch.wire.prepare import Survey
from sshlaunch.wire.share import FindUnshared

if TYPE_CHECKING:
    from sshlaunch.coordinator.prepare.exchange import Party
    from sshlaunch.coordinator.prepare.sync import Sync


MOST_RACES = 10  # for a job folder, with launches that come at the same moment


@dataclass
class Prepared:
    plan: Plan
    nodes: list[Node]  # in rank order
    members: list[Member]
    folders: list[int]  # as in `History.folders`. Empty if only one host is listed
    secret: str = field(default_factory=lambda: os.urandom(32).hex(), repr=False)  # for the job
    link: PeerLink | None = None
    unique: list[int] | None = None  # after an exchange: the ranks with outputs that others lack


@asynccontextmanager
async def prepare(
    context: Context,
    job_id: str,
    attempt: int,
    say: Say,
    placement: Placement | None = None,
    waiting: Waiting | None = None,
    is_trial: bool = False,
    givers: Sequence[Party] = (),
) -> AsyncIterator[Prepared]:
    """Prepare the nodes. If the body raises, release all reservations and end the agents.

    The `givers` are nodes that spares replace, and that have outputs for them.
    """
    spec, sync = context.spec, None
    waiting = waiting or Waiting(manner_of(spec))
    if attempt == 0:  # warn first, since a warning may explain a refusal
        for warning in spec.warnings:
            say(Notice("warning", *warning))
    if spec.sync and not (spec.dry_run or placement):
        from sshlaunch.coordinator.prepare.sync import Sync

        sync = Sync(spec, say, job_id)
        await sync.read()

    # A job may have changed a tracked file itself, so a restart looks at those only for a spare.
    whole = placement is None or None in placement.workdirs
    code = await in_thread(lambda: CodeCheck(spec, is_first=placement is None, whole=whole))

    asker = Asker(job_id, spec.queued.time if spec.queued else None, queue_name(), context.standing)
    is_check = is_trial or waiting.manner == "check"
    for races in range(MOST_RACES + 1):
        search = None if placement else FolderSearch(spec, asker, say, is_trial=is_check)
        steps = _Preparation(context, job_id, attempt, sync, code, placement, search, say)
        steps.givers = None if is_check or spec.dry_run else givers
        try:
            try:
                prepared = await steps.run(waiting)
            except FolderBusy as busy:
                if not busy.temporary or races == MOST_RACES:
                    raise
                # Leave the folder on all nodes, or both launches would fail.
                await steps.pool.keep_only([])
                await asyncio.sleep(random.uniform(0, 0.3 * (races + 1)))
                continue
            yield prepared
            return
        except BaseException as error:
            if isinstance(error, Refused) and attempt == 0:
                hints = [error.hint, about_late_options(spec.command)]
                error.hint = ". ".join(filter(None, hints)) or None
            await steps.pool.keep_only([])
            raise


async def dry_run(
    spec: JobSpec,
    job_id: str,
    say: Say,
    waiting: Waiting | None = None,
    standing: Callable[[str], Standing] = lambda job: "unsure",
) -> str:
    """Do everything up to the start, and return the plan in words."""
    context = Context(spec, dialer_for_launch(spec), epoch=[0, ""], standing=standing)
    try:
        async with prepare(context, job_id, 0, say, waiting=waiting) as prepared:
            await asyncio.gather(*(node.leave() for node in prepared.nodes))
    finally:
        await context.dialer.close()
    plan, spec = prepared.plan, context.spec
    for notice in describe.overview(plan):
        say(notice)
    if spec.has_setup:
        say(Notice("info", "the setup was skipped, and may change the Python"))
    pairs = zip(plan.nodes, prepared.members, strict=True)
    variables = [variables_for(spec, plan, *pair) for pair in pairs]
    return describe.dry_run(plan, variables, synced=spec.sync)


class _Preparation:
    def __init__(
        self,
        context: Context,
        job_id: str,
        attempt: int,
        sync: Sync | None,
        code: CodeCheck,
        placement: Placement | None,
        search: FolderSearch | None,
        say: Say,
    ) -> None:
        """A restart has a `placement`, and a first start has a `search`."""
        self._context, self._spec = context, context.spec
        self._job_id, self._attempt = job_id, attempt
        self._sync, self._code = sync, code
        self._placement, self._search = placement, search
        self._say = say
        self._facts: dict[Node, Facts] = {}
        self.givers: Sequence[Party] | None = None  # None if no outputs are to be exchanged
        self._exchanged: set[Node] = set()
        self._unique: set[Node] | None = None
        hosts = placement.hosts if placement else self._spec.hosts
        self.pool = Pool(context, hosts, job_id, attempt, say, self._ahead)

    async def run(self, waiting: Waiting) -> Prepared:
        try:
            shares = await self._choose_nodes(waiting)
        finally:
            if self._search:
                self._search.close()
        spec, job_id, attempt = self._spec, self._job_id, self._attempt
        nodes = self._in_rank_order(list(shares))
        if self._search:
            self._search.check_order(nodes, self._unique)
        await self.pool.keep_only(nodes)
        for rank, node in enumerate(nodes):
            node.rank = rank
        members = [Member(n.host, n.folder, self._facts[n], shares[n]) for n in nodes]
        if self._sync:
            self._sync.report(nodes)
        members = await enter_containers(spec, nodes, members, self._say, is_first=attempt == 0)
        if (chosen := [(one.host, one.facts) for one in members]) != self._checked:
            await self._check(chosen)
        if attempt == 0:
            enforce(taken_ports(spec, *chosen[0]), spec.allow)
            mentioned = {name for one in members for name in one.facts.mentioned}
            self._context.spec = spec = forward_too(spec, mentioned)
            for notice in remarks(spec, members):
                self._say(notice)
        port = members[0].facts.held_port or await hold_port(nodes[0], spec.master_port)
        search = NetworkSearch(spec, nodes, [member.facts for member in members])
        sharing = asyncio.ensure_future(self._test_sharing(nodes))  # in the same round trip
        try:
            route = await search.find_route(port)
            folders = await sharing
        finally:
            sharing.cancel()
            await asyncio.gather(sharing, return_exceptions=True)
        if attempt == 0:
            for notice in search.remarks(route):
                self._say(notice)
        plan = build_plan(spec, job_id, attempt, members, route, port)
        if self._search:
            plan = replace(plan, history=self._first_history(self._search, nodes, folders))
        unique = (
            None if self._unique is None else [one.rank for one in nodes if one in self._unique]
        )
        if unique is not None:
            plan = replace(plan, history=after_exchange(plan.history, unique))
        return Prepared(plan, nodes, members, folders, unique=unique)

    def _ahead(self, node: Node) -> list[Request[Any]]:
        """Return what to send with the login.

        A setup runs only after all hosts have connected, and a spare may never be needed.
        """
        spec, requests = self._spec, list[Request[Any]]()
        if self._search:
            requests += self._search.request_for(node.listed)
        if not (spec.has_setup or spec.deps or spec.nnodes or self._sync or self._placement):
            requests.append(self._survey_request(node))
        return requests

    async def _choose_nodes(self, waiting: Waiting) -> dict[Node, Share]:
        spec, pool, search = self._spec, self.pool, self._search
        wanted = spec.nnodes or len(pool.nodes)
        if not spec.dry_run and spec.has_setup:
            self._say(Notice("verbose", "each node runs the setup first"))
        if search:
            await search.settle(pool, waiting)
            if wanted < len(pool.nodes):
                pool.preferred = list(dict.fromkeys([*search.preferred(pool), *pool.preferred]))
        held = search.held(pool.nodes) if search else []
        ready: list[Node] = []
        try:
            while len(ready) < wanted:
                taken = await pool.take(wanted - len(ready))
                pool.require(held)
                ready += await self._survey(taken)
            pool.require(held)
            if spec.master_addr and self._master_among(ready) is None:
                others = self._master_first([*ready, *await self._spares()])
                ready = sorted(others, key=lambda node: node not in [others[0], *held])[:wanted]
            # Check now, as the job may wait for hours. Spares and containers need a second check.
            self._checked = [(node.host, self._facts[node]) for node in ready]
            await self._check(self._checked)
            await self._exchange(ready)
            return await self._reserve(ready, held, waiting)
        except LaunchError as error:
            is_about_hosts = isinstance(error, NoRoom) or error.hosts
            if search and is_about_hosts and not isinstance(error, FolderBusy):
                search.explain(error)
            raise

    async def _exchange(self, chosen: list[Node], has_waited: bool = False) -> bool:
        """Exchange the outputs, unless these nodes have just done so. Return whether we did."""
        spec, search, roots = self._spec, self._search, shared_roots(self._spec)
        if self.givers is None or not roots or (set(chosen) == self._exchanged and not has_waited):
            return False
        from sshlaunch.coordinator.prepare.exchange import Party, exchange_all
        from sshlaunch.coordinator.prepare.givers import find_givers

        nodes = self._in_rank_order(chosen)
        workdirs = [(node, self._facts[node].workdir) for node in nodes]
        parties = [*(Party(one.agent, one.host, path) for one, path in workdirs), *self.givers]
        async with AsyncExitStack() as sessions:
            if search:
                parties += await find_givers(self._context, search, self.pool, workdirs, sessions)
            is_beside = bool(search and search.is_beside)
            unique = await exchange_all(spec, self._job_id, parties, self._say, is_beside=is_beside)
        self._exchanged, self._unique = set(nodes), {nodes[n] for n in unique if n < len(nodes)}
        if not shares_all(spec):
            found = await on_all(nodes, lambda node: node.agent.call(FindUnshared()))
            self._unique.update(n for n, one in zip(nodes, found, strict=True) if one["has_any"])
        return True

    def _first_history(
        self, search: FolderSearch, nodes: list[Node], folders: list[int]
    ) -> History:
        is_shared = folders not in ([], [0]) and len(set(folders)) == 1
        notes_order = search.notes_order and bool(search.name or not is_shared)
        return History(
            writers=search.writers(nodes),
            job_folder=search.name,
            is_shared=is_shared,
            # Launchers' clocks differ, and a later order must sort later.
            order_time=max(time.time(), search.latest_time + 0.001) if notes_order else None,
        )

    async def _check(self, nodes: Surveyed) -> None:
        found = list(objections_to(self._spec, nodes))
        if any(facts.checksums for _, facts in nodes):
            found = await in_thread(lambda: self._code.objections(nodes)) + found
        enforce(found, self._spec.allow)

    async def _reserve(
        self, nodes: list[Node], held: list[Node], waiting: Waiting
    ) -> dict[Node, Share]:
        """Reserve as many nodes as given. Spares may stand in for those that are not `held`."""
        spec, facts = self._spec, self._facts
        finds_gpus = spec.gpu == "auto" and any(facts[node].has_nvidia_smi for node in nodes)
        asks = not isinstance(spec.gpu, str) or spec.cpus_per_gpu or spec.mem_per_gpu or spec.dcgm
        # A check skips the setup, which may be what puts nvidia-smi on the PATH.
        lacks_tool = not all(facts[node].has_nvidia_smi for node in nodes)
        cannot_tell = waiting.manner == "check" and spec.has_setup and lacks_tool
        if cannot_tell or not (finds_gpus or asks):
            return {node: Share(spec.nproc_per_node or node.host.slots or 1) for node in nodes}
        from sshlaunch.coordinator.prepare.reserve import Reservation

        async def spares() -> list[Node]:
            await self._spares()
            return [node for node in facts if node not in nodes]

        reservation = Reservation(spec, self._job_id, facts, self._say, waiting, held)
        reservation.before_taking = self._exchange
        has_choice = len(held) < len(nodes) < len(self.pool.nodes)
        return await reservation.make(nodes, spares if has_choice else None)

    async def _test_sharing(self, nodes: list[Node]) -> list[int]:
        """Return the value for `Prepared.folders`."""
        if self._spec.dry_run or len(self._spec.hosts) == 1:
            return []
        test, facts = SharingTest(), self._facts
        firsts = await on_all(
            nodes, lambda node: test.claim(node.agent, facts[node].workdir, node.rank)
        )
        if nodes[1:]:
            return [firsts.index(first) for first in firsts]
        is_here = await in_thread(lambda: test.is_seen_here(facts[nodes[0]].workdir))
        return [LAUNCHER if is_here else 0]

    def _in_rank_order(self, nodes: list[Node]) -> list[Node]:
        search = self._search
        if search is None:
            return nodes
        if self._spec.rank_order == "hostfile":
            nodes = sorted(nodes, key=lambda node: node.listed)
        if search.arranges:
            nodes = [
                self.pool.nodes[n] for n in search.ranks.arrange([one.listed for one in nodes])
            ]
        return self._master_first(nodes)

    def _master_among(self, nodes: list[Node]) -> Node | None:
        index = master_among([self._facts[node] for node in nodes])
        return None if index is None else nodes[index]

    def _master_first(self, nodes: list[Node]) -> list[Node]:
        """Make the owner of --master-addr rank 0, no matter when it connected."""
        may_move = self._spec.rank_order == "connect" and not self._placement
        master = self._master_among(nodes) if may_move else None
        return sorted(nodes, key=lambda node: node is not master)

    async def _spares(self) -> list[Node]:
        return await self._survey(await self.pool.take_the_rest())

    def _survey_request(self, node: Node, copy: str | None = None) -> Survey:
        workdir = self._placement.workdirs[node.listed] if self._placement else None
        links, code = self._sync.links if self._sync else (), self._code.request_for(node.host)
        request = survey_request(
            self._spec, node.host, copy, workdir, links, code=code, for_launch=True
        )
        request.job = None if self._spec.dry_run else self._job_id
        request.is_restart = self._attempt > 0
        # Beside a running job, what changes during the setup may well be that job's.
        is_alone = not (self._search and self._search.is_beside)
        request.notes_setup = is_alone and bool(shared_roots(self._spec))
        return request

    async def _with_environment(self, nodes: list[Node]) -> list[Node]:
        from sshlaunch.deps.provide import provide

        links, context = [(node.host, node.agent) for node in nodes], self._context
        self._spec, failures = await provide(self._spec, context.dialer, links, self._say)
        context.spec = self._spec
        for number, error in failures.items():
            self.pool.pass_over(nodes[number], error)
        return [node for number, node in enumerate(nodes) if number not in failures]

    async def _survey(self, nodes: list[Node]) -> list[Node]:
        """Return the nodes that can run the job. The pool refuses the job if too few are left."""
        sync, search = self._sync, self._search
        nodes = [node for node in nodes if search is None or await search.fits(node)]
        if self._spec.deps:
            nodes = await self._with_environment(nodes)
        copies = await sync.send_to(nodes, search.choice) if sync and search else {}

        async def ask(node: Node) -> Facts:
            copy = copies.get(node)
            if isinstance(copy, LaunchError):
                raise copy
            facts = await survey(self._spec, node, self._survey_request(node, copy))
            if facts.devices:  # as with GPUs, repeated lines give no more ranks than devices
                slots = min(facts.devices, node.host.slots or facts.devices)
                node.host = replace(node.host, slots=slots, slots_from_repeats=False)
            return facts

        with showing_pulls(self._spec, nodes, self._say):
            results = await try_on_all(nodes, ask)
        for node, result in zip(nodes, results, strict=True):
            if isinstance(result, LaunchError):
                self.pool.pass_over(node, result)
            else:
                self._facts[node] = result
        return [node for node in nodes if node in self._facts]
