"""Takes a job's GPUs, CPUs and memory on all its nodes, or on none.

Look at every node, place the job, and take every share at once. If another job was quicker on any
node, give everything back and look again after a random pause. A job that waits holds no lease,
only its place in the queue, by the rules of `plan.turns`.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import time
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from dataclasses import replace

from sshlaunch.coordinator.prepare.waiting import Waiting
from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.node import Node, combine, on_all, try_on_all
from sshlaunch.hosts.session import HostSession, sessions_to
from sshlaunch.notice import Notice, Say, count, fold_by_text
from sshlaunch.plan import placement_words as words
from sshlaunch.plan import turns
from sshlaunch.plan.demand import demand_of, needs_cpus
from sshlaunch.plan.devices import mps_daemons, share_of
from sshlaunch.plan.inventory import Gpu, Holder, Inventory
from sshlaunch.plan.model import Facts, Share
from sshlaunch.plan.placement import Grant, Shortfall, as_holder, place_job
from sshlaunch.plan.placement_words import Placed
from sshlaunch.spec.checks import how_to_allow
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.units import format_duration, format_size
from sshlaunch.wire.errors import LaunchError, NoRoom, Refused, Unreachable
from sshlaunch.wire.gpus import (
    AwaitChange,
    CheckHealth,
    GiveBack,
    GpuName,
    HoldPlaces,
    Look,
    Settle,
    Take,
    Taken,
)
from sshlaunch.wire.link import Done

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 3.0
# A waiting job also polls at this interval, to notice GPUs that are used without a lease.
LOOK_SECONDS = 0.5
# How long a rival job gets to settle or give way. After that, its lease counts as it is.
RACE_PATIENCE = 10.0
HEALTH_SECONDS = 60.0
NEWS_SECONDS = 30.0  # between two messages about what the job waits for


class Reservation:
    def __init__(
        self,
        spec: JobSpec,
        job_id: str,
        facts: Mapping[Node, Facts],
        say: Say,
        waiting: Waiting,
        held: Collection[Node] = (),
    ) -> None:
        """No spare may stand in for the `held` nodes."""
        self._held = held
        # Gets the nodes on which the job fits. It returns True if that has taken time.
        self.before_taking: Callable[[list[Node], bool], Awaitable[bool]] | None = None
        self._waiting = waiting
        self._may_wait = waiting.manner == "wait" and not spec.dry_run
        self._owner = os.urandom(8).hex()
        self._is_new = waiting.ticket is None
        self._has_place: set[Node] = set()
        self._spec = spec
        self._job_id = job_id
        self._facts = facts
        self._say = say
        self._request = None if isinstance(spec.gpu, str) else spec.gpu
        self._broken: dict[Node, LaunchError] = {}
        self._health: dict[Node, tuple[float, dict[str, list[str]]]] = {}
        self._seen: set[Node] = set()
        self._waiting_since: float | None = None
        self._news = ("", float("-inf"))

    async def make(
        self, nodes: list[Node], spares: Callable[[], Awaitable[list[Node]]] | None
    ) -> dict[Node, Share]:
        wanted = len(nodes)
        if spares and self._request and self._request.gpack:
            nodes, spares = [*nodes, *await spares()], None
        pause, patience = FIRST_PAUSE, time.monotonic() + RACE_PATIENCE
        has_just_waited = False
        while True:
            began = time.monotonic()
            views = await self._look_at(nodes)
            if self._is_new:  # a ticket must not change once other jobs can see it
                self._waiting.ticket = turns.next_ticket(views.values())
            placed, short, claims = self._place(views, wanted)
            if len(placed) == wanted:
                has_waited, has_just_waited = has_just_waited, False
                if self.before_taking and await self.before_taking(list(placed), has_waited):
                    continue
                if self._spec.dry_run or await self._take(placed):
                    self._tell(placed, short)
                    return await self._settle_all(placed)
            elif spares:
                nodes, spares = [*nodes, *await spares()], None
                continue
            else:
                hopeful = sum(not one.lasting for one in short.values()) + len(self._may_recover())
                lasting = {*self._broken, *(node for node in short if short[node].lasting)}
                is_stuck = lasting.intersection(self._held).difference(self._may_recover())
                hopeless = hopeful + len(placed) < wanted or bool(is_stuck)
                racing = any(not job.settled for node in short for job in views[node].jobs)
                if self._may_wait and not hopeless:
                    await self._hold_places(claims)
                if hopeless or not racing or time.monotonic() > patience:
                    self._wait_or_refuse(short, wanted - len(placed), hopeless, views)
                    await _until_change(views, time.monotonic() - began)
                    pause, has_just_waited = FIRST_PAUSE, True
                    continue
            await asyncio.sleep(pause * random.uniform(0.3, 1))
            pause = min(pause * 1.5, LONGEST_PAUSE)

    async def _hold_places(self, claims: Mapping[Node, Holder]) -> None:
        """Hold the job's places in the queue. If a node fails here, the next look reports why."""

        def hold(node: Node) -> Awaitable[Done]:
            places = [turns.as_place(self._signed(claims[node]))] if node in claims else []
            return node.agent.call(HoldPlaces(owner=self._owner, places=places))

        await try_on_all({*claims, *self._has_place}, hold)
        self._has_place, self._is_new = set(claims), False

    def _signed(self, holder: Holder) -> Holder:
        return replace(holder, name=self._spec.name or "", ticket=self._waiting.ticket or 0)

    def _earlier(self, view: Inventory) -> list[Holder]:
        return turns.places_before(view, (self._waiting.ticket or 0, self._job_id), self._owner)

    async def _look_at(self, nodes: list[Node]) -> dict[Node, Inventory]:
        for node in self._may_recover():
            del self._broken[node]
        views, nodes = {}, [node for node in nodes if node not in self._broken]
        for node, view in zip(nodes, await try_on_all(nodes, self._look), strict=True):
            if not isinstance(view, LaunchError):
                views[node] = view
                self._seen.add(node)
            elif self._waiting_since is not None and not _is_ready(node):
                raise combine([(node.name, Unreachable(view.message))])  # the launch starts again
            else:
                self._broken[node] = view
        return views

    def _may_recover(self) -> list[Node]:
        """Return the failed nodes that a waiting job retries: they were slow, or worked before."""
        return [
            node
            for node, error in self._broken.items()
            if self._may_wait and _is_ready(node) and (error.temporary or node in self._seen)
        ]

    async def _look(self, node: Node) -> Inventory:
        spec = self._spec
        gpus = spec.gpu != "none" and self._facts[node].has_nvidia_smi
        if self._request and not gpus:
            hint = "leave out --gpu, skip the host with --exclude, or extend its PATH with --setup"
            raise Refused("has no GPUs: nvidia-smi is not on its PATH", hint)
        cpus = needs_cpus(spec)
        if not (gpus or cpus or spec.mem_per_gpu):
            return Inventory()
        view = await look(node.agent, gpus, cpus, bool(spec.mem_per_gpu))
        visible = [gpu for gpu in view.gpus if gpu.visible]
        if not (spec.dcgm and visible) or spec.dry_run:
            return view
        if node not in self._health or time.monotonic() > self._health[node][0]:
            asked = list(map(_identify, visible))
            answer = await node.agent.call(CheckHealth(dcgm=spec.dcgm, gpus=asked))
            self._health[node] = (time.monotonic() + HEALTH_SECONDS, answer["verdicts"])
        failures = self._verdicts(node, "Failure")
        return replace(
            view, gpus=tuple(replace(g, failure=failures.get(g.uuid)) for g in view.gpus)
        )

    def _verdicts(self, node: Node, level: str) -> dict[str, str]:
        verdicts = self._health.get(node, (0, {}))[1]
        return {uuid: reason for uuid, (verdict, reason) in verdicts.items() if verdict == level}

    def _place(
        self, views: dict[Node, Inventory], wanted: int
    ) -> tuple[dict[Node, Placed], dict[Node, Shortfall], dict[Node, Holder]]:
        """Return where the job fits, where it does not, and what it claims if it has to wait."""
        nodes, manner = list(views), self._waiting.manner
        plain = [(demand_of(self._spec, node.host, view), view) for node, view in views.items()]
        if manner == "check":
            plain = [(demand, replace(view.emptied(), places=())) for demand, view in plain]
        hosts = [(demand, turns.behind(view, self._earlier(view))) for demand, view in plain]
        needed = [position for position, node in enumerate(nodes) if node in self._held]
        possible = wanted - len(self._held) + len(needed)
        results = place_job(self._job_id, hosts, possible, needed)
        if manner == "jump" and hosts != plain:  # avoid waiting jobs' GPUs if that costs nothing
            at_once = place_job(self._job_id, plain, possible, needed)
            if _size(at_once) > _size(results) or _size(at_once)[0] < wanted:
                hosts, results = plain, at_once
        placed, short = {}, {}
        for position, result in sorted(results.items()):
            node = nodes[position]
            if isinstance(result, Grant):
                warnings = self._verdicts(node, "Warning")
                placed[node] = Placed(node.name, *plain[position], result, warnings)
            else:
                short[node] = result
        claims = turns.claims_of(self._job_id, hosts, results, wanted)
        short = {node: short[node] for node in self._as_listed(short)}
        return placed, short, {nodes[position]: claim for position, claim in claims.items()}

    def _as_listed(self, nodes: Iterable[Node]) -> list[Node]:
        """Sort nodes for messages, which follow the host list and not the order of connection."""
        return sorted(nodes, key=lambda node: node.listed)

    async def _take(self, placed: dict[Node, Placed]) -> bool:
        def take(node: Node) -> Awaitable[Taken]:
            _, demand, inventory, grant, _ = placed[node]
            lease = turns.as_lease(self._signed(as_holder(self._job_id, demand, grant)))
            return node.agent.call(Take(lease=lease, seen=[job.file for job in inventory.jobs]))

        nodes = [node for node in placed if _holds_anything(placed[node].grant)]
        if all(answer["taken"] for answer in await on_all(nodes, take)):
            return True
        await on_all(nodes, lambda node: node.agent.call(GiveBack()))
        return False

    async def _settle_all(self, placed: dict[Node, Placed]) -> dict[Node, Share]:
        shares = await on_all(list(placed), lambda node: self._settle(node, placed[node]))
        return dict(zip(placed, shares, strict=True))

    async def _settle(self, node: Node, placed: Placed) -> Share:
        spec, demand, grant = self._spec, placed.demand, placed.grant
        if not _holds_anything(grant):
            return share_of(spec, node.host, demand, grant)
        each = count(len(grant.gpus), "GPU") if grant.gpus else count(grant.ranks, "rank")
        answer = await node.agent.call(
            Settle(
                has_lease=not spec.dry_run,
                may_restart=node.attempt < spec.max_restarts,
                gpus=list(map(_identify, grant.gpus)),
                daemons=mps_daemons(demand, grant, owner=node.folder),
                dcgm=spec.dcgm if grant.gpus else None,
                cpus=list(grant.affinity),
                memory=grant.memory,
                allowance=f"{format_size(grant.memory)} for {each}",
            )
        )
        return share_of(spec, node.host, demand, grant, answer["pipes"])

    def _tell(self, placed: dict[Node, Placed], short: dict[Node, Shortfall]) -> None:
        if self._waiting_since is not None:
            waited = format_duration(round(time.monotonic() - self._waiting_since))
            self._say(Notice("info", f"the job fits now, after {waited}"))
        for line in fold_by_text((n.name, error.message) for n, error in self._broken.items()):
            self._say(Notice("warning", f"passing over {line}"))
        if short:
            full = words.list_hosts([(node.name, one.text) for node, one in short.items()])
            self._say(Notice("info", f"passing over hosts without room:{full}"))
        listed = [placed[node] for node in self._as_listed(placed)]
        for notice in words.remarks(self._spec, listed):
            self._say(notice)

    def _wait_or_refuse(
        self,
        short: dict[Node, Shortfall],
        missing: int,
        hopeless: bool,
        views: dict[Node, Inventory],
    ) -> None:
        spec = self._spec
        broken = [(node.name, self._broken[node]) for node in self._as_listed(self._broken)]
        if hopeless:  # nodes that are only busy are not the cause
            short = {node: one for node, one in short.items() if one.lasting}
        if not short and (hopeless or not self._may_wait):
            raise combine(broken)
        findings = [(name, error.message) for name, error in broken]
        findings += [(node.name, words.describe_shortfall(one)) for node, one in short.items()]
        listing = words.list_hosts(findings)
        need = f" on {missing} of these hosts" if missing < len(findings) else ""
        if hopeless or not self._may_wait:
            hints = [words.way_out(spec, one) for one in short.values() if one.lasting == hopeless]
            hints += [error.hint for _, error in broken if error.hint and hopeless]
            if spec.wait and not hopeless:
                hints = ["without --dry-run, it would wait"]
            elif not hopeless and self._fits_ahead_of_the_queue(views, missing, short):
                queue = "queue with --wait or `sshlaunch submit`"
                hints = [f"{queue}, or {how_to_allow('queue-jump')}"]
            lead = "the job cannot fit" if hopeless else f"there is no room for the job{need}"
            raise (Refused if hopeless else NoRoom)(
                f"{lead}:{listing}", "; ".join(dict.fromkeys(hints))
            )
        ahead = (sum(one.count for one in self._earlier(views[node])) for node in self._has_place)
        place = f"place {max(ahead, default=0) + 1} in the queue"
        why = words.in_one_line([(node.name, one) for node, one in short.items()] or findings)
        self._waiting.on_waiting(f"{place}; {why}")
        now = time.monotonic()
        self._waiting_since = self._waiting_since or now
        if listing != self._news[0] and now > self._news[1] + NEWS_SECONDS:
            self._news = (listing, now)
            self._say(Notice("info", f"waiting for room{need}, at {place}:{listing}"))

    def _fits_ahead_of_the_queue(
        self, views: dict[Node, Inventory], missing: int, short: Iterable[Node]
    ) -> bool:
        hosts = [(demand_of(self._spec, node.host, views[node]), views[node]) for node in short]
        return _size(place_job(self._job_id, hosts, missing))[0] >= missing


async def look(
    link: Connection, gpus: bool = True, cpus: bool = False, memory: bool = False
) -> Inventory:
    return Inventory.from_json(await link.call(Look(gpus=gpus, cpus=cpus, memory=memory)))


async def take_census(spec: JobSpec) -> list[Inventory | LaunchError]:
    """Return the GPUs of every host, in the order of the hosts, without leasing any."""

    async def visit(session: HostSession) -> Inventory:
        return Inventory.from_json(await session.call(Look(gpus=True, cpus=False, memory=False)))

    async with sessions_to(spec, spec.hosts) as sessions:
        return await try_on_all(sessions, visit)


async def await_change(
    link: Connection, view: Inventory, look_took: float, least: float = 0.0
) -> None:
    """Wait until another look may show something new. Wait longer if nvidia-smi is slow."""
    timeout = min(max(LOOK_SECONDS, least, 3 * look_took), LONGEST_PAUSE)
    await link.call(AwaitChange(stamp=view.stamp, timeout=timeout))


async def _until_change(views: Mapping[Node, Inventory], look_took: float) -> None:
    async def watch(node: Node) -> None:
        with contextlib.suppress(LaunchError):  # the next look reports the error
            await await_change(node.agent, views[node], look_took)

    watched = [watch(node) for node in views if views[node].machine_key]
    tasks = [asyncio.create_task(one) for one in watched or [asyncio.sleep(LONGEST_PAUSE)]]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    await asyncio.sleep(FIRST_PAUSE * random.uniform(0.3, 1))


def _size(results: Mapping[int, Grant | Shortfall]) -> tuple[int, int]:
    grants = [one for one in results.values() if isinstance(one, Grant)]
    return len(grants), sum(len(grant.gpus) for grant in grants)


def _is_ready(node: Node) -> bool:
    return node.reachable and node.status.get("phase") == "preparing"


def _holds_anything(grant: Grant) -> bool:
    return bool(grant.gpus or grant.cpus or grant.memory)


def _identify(gpu: Gpu) -> GpuName:
    return {"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name}
