"""Finds the training network by trying it. A host's ssh name says nothing about it.

First every node dials each of rank 0's addresses at the master port. Then, on the fastest network
that all could use, nodes dial each other at ports of the kernel's choice, as gloo and NCCL will.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from sshlaunch.coordinator.agents.node import Node, on_all
from sshlaunch.errors import Refused
from sshlaunch.notice import fold_by_text
from sshlaunch.plan import network
from sshlaunch.plan.model import Facts, Interface
from sshlaunch.plan.network import Route
from sshlaunch.protocol.messages import Probe
from sshlaunch.spec.model import JobSpec

PROBE_SECONDS = 4.0  # three tries of a SYN
LINGER_SECONDS = 0.3
ROUTES_TO_TRY = 3
LINES_SHOWN = 8
HINT = (
    "training needs TCP between all nodes on any port: open the firewall between them, or name"
    " the right network with --network"
)


class NetworkSearch:
    def __init__(self, spec: JobSpec, nodes: Sequence[Node], facts: Sequence[Facts]) -> None:
        self._spec = spec
        self._nodes = nodes
        self._facts = dict(zip(nodes, facts, strict=True))

    async def find_route(self, master_port: int, *, every_pair: bool = False) -> Route:
        usable = [self._usable(node) for node in self._nodes]
        routes = await self._reach_master(usable, master_port)
        failures = []
        for route in network.best_first(routes)[:ROUTES_TO_TRY]:
            failures.append(await self._try_pairs(route, every_pair))
            if not failures[-1]:
                return route
        raise _refusal("the nodes cannot all reach each other", failures[0])

    def _usable(self, node: Node) -> list[Interface]:
        facts = self._facts[node]
        if self._spec.local:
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
        offered = [one.address for one in usable[0]]
        addresses = {n: self._facts[n].master_addresses if named else offered for n in self._nodes}
        if self._spec.local and not all(map(network.is_loopback, addresses[master])):
            raise Refused("--local uses only loopback", "leave out --master-addr")

        async def dial(node: Node, linger: float) -> list[dict[str, str]]:
            return await self._probe(node, [(master, one, port) for one in addresses[node]], linger)

        # Rank 0 uses the master address too, so a named one must lead there from there.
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
        raise _refusal("the nodes have no network in common", fold_by_text(failures))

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
        dialled = [(address, port, self._facts[peer].nonce) for peer, address, port in targets]
        request: Probe = {
            "op": "probe",
            "targets": dialled,
            "timeout": PROBE_SECONDS,
            "linger": linger,
        }
        return (await node.agent.call(request))["results"]


async def hold_port(master: Node, port: int | None) -> int:
    (held,) = await on_all(
        [master], lambda node: node.agent.call({"op": "hold_port", "port": port})
    )
    return held["port"]


def _refusal(lead: str, lines: list[str]) -> Refused:
    more = [f"and {len(lines) - LINES_SHOWN} more"] if len(lines) > LINES_SHOWN else []
    return Refused("\n  ".join([f"{lead}:", *lines[:LINES_SHOWN], *more]), HINT)
