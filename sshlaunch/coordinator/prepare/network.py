"""Finds the training network by trying it. A host's ssh name says nothing about it.

First every node dials each of rank 0's interfaces at the master port. Then, on the best network
that all could use, nodes dial each other at ports of the kernel's choice, as gloo and NCCL will.
To save a round trip, the second step is tried on the likeliest network during the first.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from sshlaunch.hosts.node import Node, on_all
from sshlaunch.notice import Notice, first_lines, fold_by_text
from sshlaunch.plan import network
from sshlaunch.plan.model import Facts, Interface
from sshlaunch.plan.network import Route
from sshlaunch.spec.model import JobSpec
from sshlaunch.tasks import TaskOwner
from sshlaunch.wire.errors import LaunchError, Refused
from sshlaunch.wire.prepare import HoldPort, Probe

PROBE_SECONDS = 4.0  # enough to send a SYN three times
LINGER_SECONDS = 0.3
ROUTES_TO_TRY = 3
HINT = (
    "training needs TCP between all nodes on any port: open the firewall between them, or name"
    " the right network with --network"
)
OWN_INTERFACE = "to train on another address, make it the first, or give it an interface of its own"


class NetworkSearch:
    def __init__(self, spec: JobSpec, nodes: Sequence[Node], facts: Sequence[Facts]) -> None:
        self._spec = spec
        self._nodes = nodes
        self._facts = dict(zip(nodes, facts, strict=True))

    async def find_route(self, master_port: int, *, every_pair: bool = False) -> Route:
        try:
            return await self._search(master_port, every_pair)
        except Refused:
            # To the others, a node that we have just lost looks like one behind a firewall.
            await on_all(self._nodes, lambda node: node.agent.ping())
            raise

    async def _search(self, master_port: int, every_pair: bool) -> Route:
        usable = [self._usable(node) for node in self._nodes]
        likely, tasks, failures = network.likely_interfaces(usable), TaskOwner(), []
        early = tasks.start(self._try_route(Route("", likely), every_pair), LaunchError)
        try:
            routes = await self._reach_master(usable, master_port)
            for route in network.best_first(routes)[:ROUTES_TO_TRY]:
                trial = early if route.interfaces == likely else self._try_route(route, every_pair)
                failures.append(await trial)
                if not failures[-1]:
                    return route
        finally:
            await tasks.close()
        raise self._refusal("the nodes cannot all reach each other", failures[0])

    def remarks(self, route: Route) -> Iterator[Notice]:
        """Warn if the user chose an address that gloo and NCCL cannot be made to use."""
        moved = []
        for node, chosen in zip(self._nodes, route.interfaces, strict=True):
            used = network.listening_address(self._facts[node], chosen)
            if used != chosen and self._is_chosen_by_user(node) and self._nodes[1:]:
                text = f"gloo and NCCL will use {used.address}, not {chosen.address}"
                moved.append((node.name, f"{text}, since it is the first address of {used.name}"))
        if moved:
            yield Notice("warning", "\n  ".join(first_lines(fold_by_text(moved))), OWN_INTERFACE)

    def _is_chosen_by_user(self, node: Node) -> bool:
        return bool(self._spec.network or node.host.addr)

    def _refusal(self, lead: str, lines: list[str]) -> Refused:
        text = "\n  ".join([f"{lead}:", *first_lines(lines)])
        for node, facts in self._facts.items():
            for other in (one for one in facts.interfaces if ":" not in one.address):
                used = network.listening_address(facts, other)
                if used != other and f" {node.name} at {used.address} " in text:
                    also = f"{node.name} also has {other.address} on {used.name}"
                    why = "gloo and NCCL use only an interface's first address"
                    return Refused(text, f"{HINT}. {also}, but {why}; {OWN_INTERFACE}")
        return Refused(text, HINT)

    def _usable(self, node: Node) -> list[Interface]:
        facts = self._facts[node]
        if self._spec.local:
            if sys.platform == "linux":  # elsewhere the agent lists only loopback
                network.refuse_missing_interfaces(node.name, facts)
            loopback = [one for one in facts.interfaces if one.address == "127.0.0.1"]
            facts = replace(facts, interfaces=loopback, preset_interfaces={})
        one_machine = all(other.machine == facts.machine for other in self._facts.values())
        return network.usable_interfaces(
            node.name,
            facts,
            addr=node.host.addr,
            network=self._spec.network,
            one_machine=one_machine,
        )

    async def _reach_master(self, usable: list[list[Interface]], port: int) -> list[Route]:
        master, *others = self._nodes
        named = self._spec.master_addr
        offered = [one.address for one in network.one_per_interface(usable[0])]
        addresses = {n: self._facts[n].master_addresses if named else offered for n in self._nodes}
        if self._spec.local and not all(map(network.is_loopback, addresses[master])):
            raise Refused("--local uses only loopback", "leave out --master-addr")

        async def dial(node: Node, linger: float) -> list[dict[str, str]]:
            return await self._probe(node, [(master, one, port) for one in addresses[node]], linger)

        # Rank 0 also connects to the master address, so --master-addr must work on rank 0 too.
        dialers = self._nodes if named else others
        for linger in (LINGER_SECONDS, 0.0):
            results = await on_all(dialers, lambda node: dial(node, linger))  # noqa: B023
            worked = [[probe for probe in probes if "source" in probe] for probes in results]
            if not all(worked):
                break
            if named:
                return [network.route_through(named, usable, [probes[0] for probes in worked[1:]])]
            routes = [
                network.route_through(address, usable, [probes[index] for probes in results])
                for index, address in enumerate(offered)
                if all("source" in probes[index] for probes in results)
            ]
            if routes:
                return routes
        failures = [
            (node.name, f"cannot reach {master.name} at {address} port {port}: {probe['problem']}")
            for node, probes, good in zip(dialers, results, worked, strict=True)
            for address, probe in zip(addresses[node], probes, strict=True)
            if "problem" in probe and (not good or all(worked))
        ]
        raise self._refusal("the nodes have no network in common", fold_by_text(failures))

    async def _try_route(self, route: Route, every_pair: bool) -> list[str]:
        gloo_decides = not (self._spec.local or any(map(self._is_chosen_by_user, self._nodes)))
        facts = list(self._facts.values())
        for path in network.paths_to_try(route, facts, gloo_decides=gloo_decides):
            if failures := await self._try_pairs(path, every_pair):
                return failures
        return []

    async def _try_pairs(self, route: Route, every_pair: bool) -> list[str]:
        async def dial(node: Node) -> list[tuple[str, str]]:
            peers = network.peers_to_try(node.rank, len(self._nodes), every_pair)
            targets = [
                (peer, route.interfaces[peer.rank].address, self._facts[peer].probe_port)
                for peer in (self._nodes[rank] for rank in peers)
            ]
            probes = await self._probe(node, targets, linger=0.0)
            return [
                (
                    node.name,
                    f"cannot reach {peer.name} at {address} port {port}: {probe['problem']}",
                )
                for (peer, address, port), probe in zip(targets, probes, strict=True)
                if "problem" in probe
            ]

        return fold_by_text(line for lines in await on_all(self._nodes, dial) for line in lines)

    async def _probe(
        self, node: Node, targets: Sequence[tuple[Node, str, int]], linger: float
    ) -> list[dict[str, str]]:
        if not targets:
            return []
        dialled = [(address, port, self._facts[peer].nonce) for peer, address, port in targets]
        request = Probe(targets=dialled, timeout=PROBE_SECONDS, linger=linger)
        return (await node.agent.call(request))["results"]


async def hold_port(master: Node, port: int | None) -> int:
    (held,) = await on_all([master], lambda node: node.agent.call(HoldPort(port=port)))
    return held["port"]
