"""Takes a job's GPUs, CPUs and memory on all its nodes, or on none.

Look at every node, place the job, and take every share at once. If another job was quicker on any
node, give everything back and look again after a random pause. Nothing is held while waiting, so
launchers cannot deadlock, in whatever order they list their hosts.
"""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace

from sshlaunch.coordinator.agents.connection import make_job_dialer
from sshlaunch.coordinator.agents.node import Context, Node, combine, on_all, try_on_all
from sshlaunch.errors import LaunchError, Refused, Unreachable
from sshlaunch.notice import Notice, Say, count, fold_by_text
from sshlaunch.plan import placement_words as words
from sshlaunch.plan.demand import demand_of
from sshlaunch.plan.devices import mps_daemons, share_of
from sshlaunch.plan.inventory import Gpu, Inventory
from sshlaunch.plan.model import Facts, Share
from sshlaunch.plan.placement import Grant, Shortfall, as_holder, place_job
from sshlaunch.plan.placement_words import Placed
from sshlaunch.protocol import messages
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.units import format_duration, format_size

FIRST_PAUSE, LONGEST_PAUSE = 0.1, 3.0
RACE_PATIENCE = 10.0  # for a rival to settle or give way, before its lease counts as it stands
HEALTH_SECONDS = 60.0
NEWS_SECONDS = 30.0  # between two accounts of what the job waits for


class Reservation:
    def __init__(
        self,
        spec: JobSpec,
        job_id: str,
        facts: Mapping[Node, Facts],
        say: Say,
        on_waiting: Callable[[], None] | None,
    ) -> None:
        """Without `on_waiting`, a job that does not fit at once is refused."""
        self._on_waiting = on_waiting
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
        while True:
            views = await self._look_at(nodes)
            placed, short = self._place(views, wanted)
            if len(placed) == wanted:
                if self._spec.dry_run or await self._take(placed):
                    self._tell(placed, short)
                    return await self._settle_all(placed)
            elif spares:
                nodes, spares = [*nodes, *await spares()], None
                continue
            else:
                hopeful = sum(not one.lasting for one in short.values()) + len(self._may_recover())
                hopeless = hopeful + len(placed) < wanted
                racing = any(not job.settled for node in short for job in views[node].jobs)
                if hopeless or not racing or time.monotonic() > patience:
                    self._wait_or_refuse(short, wanted - len(placed), hopeless)
            await asyncio.sleep(pause * random.uniform(0.3, 1))
            pause = min(pause * 1.5, LONGEST_PAUSE)

    async def _look_at(self, nodes: list[Node]) -> dict[Node, Inventory]:
        for node in self._may_recover():
            del self._broken[node]
        views, nodes = {}, [node for node in nodes if node not in self._broken]
        for node, view in zip(nodes, await try_on_all(nodes, self._look), strict=True):
            if not isinstance(view, LaunchError):
                views[node] = view
                self._seen.add(node)
            elif self._waiting_since is not None and not _is_ready(node):
                raise combine([(node.name, Unreachable(view.message))])  # the launch begins anew
            else:
                self._broken[node] = view
        return views

    def _may_recover(self) -> list[Node]:
        """A job that may wait looks again at a node whose tools were slow, or worked before."""
        return [
            node
            for node, error in self._broken.items()
            if self._on_waiting and _is_ready(node) and (error.temporary or node in self._seen)
        ]

    async def _look(self, node: Node) -> Inventory:
        spec = self._spec
        gpus = spec.gpu != "none" and self._facts[node].has_nvidia_smi
        if self._request and not gpus:
            hint = "leave it out with --exclude, or put nvidia-smi on the PATH with --setup"
            raise Refused("has no GPUs: nvidia-smi is not on its PATH", hint)
        cpus = bool(spec.cpus_per_gpu or (self._request and self._request.aff))
        if not (gpus or cpus or spec.mem_per_gpu):
            return Inventory()
        view = await look(node, gpus, cpus, bool(spec.mem_per_gpu))
        visible = [gpu for gpu in view.gpus if gpu.visible]
        if not (spec.dcgm and visible) or spec.dry_run:
            return view
        if node not in self._health or time.monotonic() > self._health[node][0]:
            asked = list(map(_identify, visible))
            answer = await node.agent.call({"op": "check_health", "dcgm": spec.dcgm, "gpus": asked})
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
    ) -> tuple[dict[Node, Placed], dict[Node, Shortfall]]:
        hosts = [(demand_of(self._spec, node.host, view), view) for node, view in views.items()]
        results = place_job(self._job_id, hosts, wanted)
        placed, short = {}, {}
        for position, node in enumerate(views):
            result = results.get(position)
            if isinstance(result, Grant):
                warnings = self._verdicts(node, "Warning")
                placed[node] = Placed(node.name, *hosts[position], result, warnings)
            elif result:
                short[node] = result
        return placed, {node: short[node] for node in self._as_listed(short)}

    def _as_listed(self, nodes: Iterable[Node]) -> list[Node]:
        """Messages follow the host list, not the order of connection."""
        return sorted(nodes, key=lambda node: node.listed)

    async def _take(self, placed: dict[Node, Placed]) -> bool:
        def take(node: Node) -> Awaitable[messages.Taken]:
            _, demand, inventory, grant, _ = placed[node]
            holder = as_holder(self._job_id, demand, grant)
            lease: messages.LeaseRecord = {
                "job": holder.job,
                "name": self._spec.name or "",
                "gpus": list(holder.gpus),
                "exclusive": holder.exclusive,
                "gmem": holder.gmem,
                "cpus": list(holder.cpus),
                "memory": holder.memory,
                "mps": holder.mps,
            }
            return node.agent.call(
                {"op": "take", "lease": lease, "seen": [job.file for job in inventory.jobs]}
            )

        nodes = [node for node in placed if _holds_anything(placed[node].grant)]
        if all(answer["taken"] for answer in await on_all(nodes, take)):
            return True
        await on_all(nodes, lambda node: node.agent.call({"op": "give_back"}))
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
            {
                "op": "settle",
                "dry_run": spec.dry_run,
                "gpus": list(map(_identify, grant.gpus)),
                "daemons": mps_daemons(demand, grant, owner=node.folder),
                "dcgm": spec.dcgm if grant.gpus else None,
                "cpus": list(grant.affinity),
                "memory": grant.memory,
                "allowance": f"{format_size(grant.memory)} for {each}",
            }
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
        for notice in words.remarks(self._spec, [placed[node] for node in self._as_listed(placed)]):
            self._say(notice)

    def _wait_or_refuse(self, short: dict[Node, Shortfall], missing: int, hopeless: bool) -> None:
        spec = self._spec
        broken = [(node.name, self._broken[node]) for node in self._as_listed(self._broken)]
        if hopeless:  # those that are only busy are not the trouble
            short = {node: one for node, one in short.items() if one.lasting}
        if not short and (hopeless or not self._on_waiting):
            raise combine(broken)
        findings = [(name, error.message) for name, error in broken]
        findings += [(node.name, words.describe_shortfall(one)) for node, one in short.items()]
        listing = words.list_hosts(findings)
        need = f" on {missing} of these hosts" if missing < len(findings) else ""
        if hopeless or not self._on_waiting:
            hints = [words.way_out(spec, one) for one in short.values() if one.lasting == hopeless]
            hints += [error.hint for _, error in broken if error.hint and hopeless]
            if spec.wait and not hopeless:
                hints = ["without --dry-run, it would wait"]
            lead = "the job cannot fit" if hopeless else f"there is no room for the job{need}"
            raise Refused(f"{lead}:{listing}", "; ".join(dict.fromkeys(hints)))
        self._on_waiting()
        now = time.monotonic()
        self._waiting_since = self._waiting_since or now
        if listing != self._news[0] and now > self._news[1] + NEWS_SECONDS:
            self._news = (listing, now)
            self._say(Notice("info", f"waiting for room{need}:{listing}"))


async def look(
    node: Node, gpus: bool = True, cpus: bool = False, memory: bool = False
) -> Inventory:
    return Inventory.from_json(
        await node.agent.call({"op": "look", "gpus": gpus, "cpus": cpus, "memory": memory})
    )


async def take_census(spec: JobSpec, job_id: str) -> list[Inventory | LaunchError]:
    """The GPUs of every host, in the order of the hosts. It takes none."""
    context = Context(spec, make_job_dialer(spec, own=True), epoch=[0, ""])

    async def visit(node: Node) -> Inventory:
        try:
            await node.connect("create", {})
            return await look(node)
        finally:
            await node.leave()

    nodes = [Node(context, host, f"{job_id}.0.{index}") for index, host in enumerate(spec.hosts)]
    try:
        return await try_on_all(nodes, visit)
    finally:
        await context.dialer.close()


def _is_ready(node: Node) -> bool:
    return node.reachable and node.status.get("phase") == "preparing"


def _holds_anything(grant: Grant) -> bool:
    return bool(grant.gpus or grant.cpus or grant.memory)


def _identify(gpu: Gpu) -> messages.GpuName:
    return {"index": gpu.index, "uuid": gpu.uuid, "name": gpu.name}
