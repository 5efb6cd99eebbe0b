"""All that comes before the start. No node runs the command until every node is ready."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from sshlaunch.coordinator.prepare.code import CodeCheck
from sshlaunch.coordinator.prepare.container import enter_containers, showing_pulls
from sshlaunch.coordinator.prepare.network import NetworkSearch, hold_port
from sshlaunch.coordinator.prepare.order import Order, arrange, earlier_order, login_of
from sshlaunch.coordinator.prepare.survey import remarks, survey, survey_request, taken_ports
from sshlaunch.coordinator.prepare.waiting import Waiting, manner_of
from sshlaunch.hosts.dialers import dialer_for_launch
from sshlaunch.hosts.node import Context, Node, combine, on_all, try_on_all
from sshlaunch.hosts.pool import Pool
from sshlaunch.hosts.sharing import SharingTest
from sshlaunch.notice import Notice, Say
from sshlaunch.plan import describe
from sshlaunch.plan.build import Member, Placement, build_plan
from sshlaunch.plan.differences import Surveyed, objections_to
from sshlaunch.plan.environment import variables_for
from sshlaunch.plan.model import LAUNCHER, Facts, Plan, Share
from sshlaunch.plan.network import master_among
from sshlaunch.spec.checks import enforce
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.options.environment import forward_too
from sshlaunch.spec.options.slips import about_late_options
from sshlaunch.spec.ranges import fold_names
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import LaunchError, Refused
from sshlaunch.wire.job import PeerLink
from sshlaunch.wire.prepare import Survey

if TYPE_CHECKING:
    from sshlaunch.coordinator.prepare.sync import Sync


@dataclass
class Prepared:
    plan: Plan
    nodes: list[Node]  # in rank order
    members: list[Member]
    folders: list[int]  # as in `History.folders`. Empty if only one host is listed
    link: PeerLink | None = None

    @property
    def is_shared(self) -> bool:
        """Whether the nodes have the very same folder. One node is compared with ours."""
        return self.folders != [0] and len(set(self.folders)) <= 1


@asynccontextmanager
async def prepare(
    context: Context,
    job_id: str,
    attempt: int,
    say: Say,
    placement: Placement | None = None,
    waiting: Waiting | None = None,
    is_trial: bool = False,
) -> AsyncIterator[Prepared]:
    """Prepare the nodes. If the body raises, release all reservations and end the agents."""
    spec, sync = context.spec, None
    waiting = waiting or Waiting(manner_of(spec))
    if attempt == 0:  # warn first, since a warning may explain a refusal
        for warning in spec.warnings:
            say(Notice("warning", *warning))
    if spec.sync and not (spec.dry_run or placement):
        from sshlaunch.coordinator.prepare.sync import Sync

        sync = Sync(spec, say, None if is_trial and not spec.queued else job_id)
        await sync.scan()

    # A job may have changed a tracked file itself, so a restart looks at those only for a spare.
    whole = placement is None or None in placement.workdirs
    code = await in_thread(lambda: CodeCheck(spec, is_first=placement is None, whole=whole))

    def survey_ahead(host: Host) -> Survey | None:
        """Return the survey to send with the login, or None if the survey must wait.

        A setup runs only after all hosts have connected, and a spare may never be needed.
        """
        must_wait = spec.has_setup or spec.nnodes or sync or placement
        if must_wait:
            return None
        return survey_request(spec, host, code=code.request_for(host), for_launch=True)

    hosts = placement.hosts if placement else spec.hosts
    pool = Pool(context, hosts, job_id, attempt, say, survey_ahead)
    try:
        preparation = _Preparation(context, pool, sync, code, placement, say)
        yield await preparation.run(job_id, attempt, waiting)
    except BaseException as error:
        if isinstance(error, Refused) and attempt == 0:
            hints = [error.hint, about_late_options(spec.command)]
            error.hint = ". ".join(filter(None, hints)) or None
        await pool.keep_only([])
        raise


async def dry_run(spec: JobSpec, job_id: str, say: Say, waiting: Waiting | None = None) -> str:
    """Do everything up to the start, and return the plan in words."""
    context = Context(spec, dialer_for_launch(spec), epoch=[0, ""])
    try:
        async with prepare(context, job_id, 0, say, waiting=waiting) as prepared:
            await asyncio.gather(*(node.leave() for node in prepared.nodes))
    finally:
        await context.dialer.close()
    plan, spec = prepared.plan, context.spec
    say(Notice("info", describe.overview(plan)))
    if spec.has_setup:
        say(Notice("info", "the setup was skipped, and may change the Python"))
    pairs = zip(plan.nodes, prepared.members, strict=True)
    variables = [variables_for(spec, plan, *pair) for pair in pairs]
    return describe.dry_run(plan, variables, synced=spec.sync)


def _arranged(nodes: list[Node], earlier: Order) -> list[Node]:
    indexes = arrange([login_of(node.host) for node in nodes], earlier.logins)
    return [nodes[index] for index in indexes]


class _Preparation:
    def __init__(
        self,
        context: Context,
        pool: Pool,
        sync: Sync | None,
        code: CodeCheck,
        placement: Placement | None,
        say: Say,
    ) -> None:
        self._context = context
        self._spec = context.spec
        self._code = code
        self._pool = pool
        self._sync = sync
        self._placement = placement
        self._say = say
        self._facts: dict[Node, Facts] = {}

    async def run(self, job_id: str, attempt: int, waiting: Waiting) -> Prepared:
        spec = self._spec
        wanted = spec.nnodes or len(self._pool.nodes)
        if not spec.dry_run and spec.has_setup:
            self._say(Notice("info", "each node runs the setup first"))
        earlier = await self._prefer_earlier_hosts(wanted)
        ready: list[Node] = []
        while len(ready) < wanted:
            ready += await self._survey(await self._pool.take(wanted - len(ready)))
        if spec.master_addr and self._master_among(ready) is None:
            ready = self._master_first([*ready, *await self._spares()])[:wanted]
        # Check now, since the job may wait for hours. Spares and containers need a second check.
        checked = [(node.host, self._facts[node]) for node in ready]
        await self._check(checked)
        shares = await self._reserve(job_id, ready, waiting)
        nodes = self._in_rank_order(
            list(shares), None if earlier and earlier.is_shared else earlier
        )
        await self._pool.keep_only(nodes)
        for rank, node in enumerate(nodes):
            node.rank = rank
        members = [Member(n.host, n.folder, self._facts[n], shares[n]) for n in nodes]
        if self._sync:
            self._sync.report(nodes)
        members = await enter_containers(spec, nodes, members, self._say, is_first=attempt == 0)
        if (chosen := [(one.host, one.facts) for one in members]) != checked:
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
        return Prepared(plan, nodes, members, folders)

    async def _check(self, nodes: Surveyed) -> None:
        found = list(objections_to(self._spec, nodes))
        if any(facts.checksums for _, facts in nodes):
            found = await in_thread(lambda: self._code.objections(nodes)) + found
        enforce(found, self._spec.allow)

    async def _reserve(self, job_id: str, nodes: list[Node], waiting: Waiting) -> dict[Node, Share]:
        """Reserve as many nodes as given, perhaps using spares. Return shares in rank order."""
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

        reservation = Reservation(spec, job_id, facts, self._say, waiting)
        return await reservation.make(nodes, spares if len(nodes) < len(self._pool.nodes) else None)

    async def _prefer_earlier_hosts(self, wanted: int) -> Order | None:
        """Return the earlier order that a relaunch may keep. With spares, wait for its hosts."""
        spec, nodes = self._spec, self._pool.nodes
        is_free = spec.keeps_order and spec.rank_order == "connect" and not self._placement
        if not is_free or spec.local or len(nodes) == 1:
            return None
        earlier = await in_thread(lambda: earlier_order(spec, wanted))
        if earlier and not earlier.is_shared and wanted < len(nodes):
            self._pool.preferred = _arranged(nodes, earlier)
        return earlier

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

    def _in_rank_order(self, nodes: list[Node], earlier: Order | None) -> list[Node]:
        nodes = self._master_first(_arranged(nodes, earlier) if earlier else nodes)
        if earlier is None:
            return nodes
        pairs = enumerate(zip(nodes, earlier.logins, strict=True))
        moved = [(rank, node.name) for rank, (node, was) in pairs if login_of(node.host) != was]
        if not moved:
            text = "keeping the order of the last launch on these hosts, so that each rank finds"
            self._say(Notice("info", f"{text} its files; --rank-order connect turns this off"))
        elif later := [name for rank, name in moved if rank or len(nodes) == 1]:
            text = (
                "another host had its rank last time, and this folder is not shared, so what that"
                " rank saved is not here"
            )
            self._say(Notice("warning", f"{fold_names(later)}: {text}"))
        return nodes

    def _master_among(self, nodes: list[Node]) -> Node | None:
        index = master_among([self._facts[node] for node in nodes])
        return None if index is None else nodes[index]

    def _master_first(self, nodes: list[Node]) -> list[Node]:
        """Make the owner of --master-addr rank 0, no matter when it connected."""
        may_move = self._spec.rank_order == "connect" and not self._placement
        master = self._master_among(nodes) if may_move else None
        return sorted(nodes, key=lambda node: node is not master)

    async def _spares(self) -> list[Node]:
        return await self._survey(await self._pool.take_the_rest())

    async def _survey(self, nodes: list[Node]) -> list[Node]:
        """Return the nodes that can run the job. The pool refuses the job if too few are left."""
        copies = await self._sync.send_to(nodes) if self._sync else {}

        async def ask(node: Node) -> Facts:
            copy = copies.get(node)
            if isinstance(copy, LaunchError):
                raise copy
            workdir = self._placement.workdirs[node.listed] if self._placement else None
            links = self._sync.links if self._sync else ()
            spec, code = self._spec, self._code.request_for(node.host)
            request = survey_request(
                spec, node.host, copy, workdir, links, code=code, for_launch=True
            )
            facts = await survey(spec, node, request)
            if facts.devices:  # as with GPUs, repeated lines give no more ranks than devices
                slots = min(facts.devices, node.host.slots or facts.devices)
                node.host = replace(node.host, slots=slots, slots_from_repeats=False)
            return facts

        asked = list(copies or nodes)  # includes earlier nodes if a spare made them change copies
        with showing_pulls(self._spec, asked, self._say):
            results = await try_on_all(asked, ask)
        for node, result in zip(asked, results, strict=True):
            if not isinstance(result, LaunchError):
                self._facts[node] = result
            elif node in self._facts:
                raise combine([(node.name, result)])
            else:
                self._pool.pass_over(node, result)
                if self._sync:
                    self._sync.forget(node)
        return [node for node in nodes if node in self._facts]
