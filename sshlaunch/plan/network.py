"""Which addresses may carry the training, and which of those that work is best.

gloo and NCCL are told an interface, not an address. They listen on its first address, IPv4 first,
so that is the one that the other nodes must reach.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sshlaunch.plan.model import Facts, Interface
from sshlaunch.wire.errors import Refused

MOST_DIALLED = 8
GLOO, NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


class Route(NamedTuple):
    master_addr: str
    interfaces: list[Interface]  # by node rank


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address.startswith("localhost")


def usable_interfaces(
    host: str, facts: Facts, *, addr: str | None, network: str | None, one_machine: bool
) -> list[Interface]:
    """The node's addresses that satisfy every setting, best first."""
    refuse_missing_interfaces(host, facts)
    usable = [one for one in facts.interfaces if one_machine or not is_loopback(one.address)]
    wishes = []
    if addr:
        wishes.append(f"addr={addr}")
        usable = [one for one in usable if one.address in (addr, *facts.own_addresses)]
    if network:
        wishes.append(f"--network {network}")
        usable = [one for one in usable if _is_on(one, network)]
    # The user may give gloo and NCCL different interfaces on purpose. Then we can try only gloo's.
    preset = next((name for name in (GLOO, NCCL) if name in facts.preset_interfaces), None)
    if preset and not wishes:
        wishes.append(preset)
        pattern = facts.preset_interfaces[preset]
        selects = _gloo_selects if preset == GLOO else _nccl_selects
        usable = [one for one in usable if selects(pattern, one.name)]
    if not usable:
        wanted = " and ".join(wishes) or "a job on several machines"
        raise Refused(f"{host}: no address fits {wanted}", _offer(facts))
    loopback = [one for one in usable if one.address == "127.0.0.1"]
    return loopback or sorted(
        usable, key=lambda one: (one.is_virtual, -one.speed, ":" in one.address, ":" in one.name)
    )


def addresses_to_dial(
    interfaces: Sequence[Interface], addr: str | None, network: str | None, *, is_here: bool
) -> list[str]:
    """Return the addresses at which a node may be reached for a copy, best first."""
    if is_here:
        return ["127.0.0.1"]
    usable = [one for one in interfaces if not is_loopback(one.address)]
    usable = [one for one in usable if not network or _is_on(one, network)]
    usable.sort(key=lambda one: (one.is_virtual, -one.speed, ":" in one.address))
    return [addr] if addr else [one.address for one in usable][:MOST_DIALLED]


def refuse_missing_interfaces(host: str, facts: Facts) -> None:
    """gloo opens every interface in its list, and fails if it cannot open one."""
    known = {one.name for one in facts.interfaces}
    if missing := [repr(name) for name in _gloo_names(facts) if name not in known]:
        text = f"{host}: no address fits {GLOO}, which names {' and '.join(missing)}"
        hint = f"gloo needs every interface in {GLOO}, by its exact name; {_offer(facts)}"
        raise Refused(text, hint)


def one_per_interface(usable: Sequence[Interface]) -> list[Interface]:
    return list(dict.fromkeys(_best_of_its_interface(usable, one) for one in usable))


def listening_address(facts: Facts, chosen: Interface) -> Interface:
    """Where gloo and NCCL listen when they are given the interface of `chosen`."""
    name = chosen.name if chosen.name in _gloo_names(facts) else _device(chosen)
    own = [one for one in facts.interfaces if one.name == name]
    return min(own, key=lambda one: ":" in one.address, default=chosen)


def paths_to_try(route: Route, facts: Sequence[Facts], *, gloo_decides: bool) -> list[Route]:
    """Every set of addresses, one for each node, at which the nodes will connect to each other."""
    paths = [route.interfaces]
    if gloo_decides:  # it connects over each interface in its list
        named = [[_named(one, name) for name in _gloo_names(one)] for one in facts]
        paths = [list(path) for path in zip(*named, strict=False)] or paths
    paths = [list(map(listening_address, facts, path)) for path in paths]
    distinct = dict.fromkeys(map(tuple, [*paths, route.interfaces]))
    return [route._replace(interfaces=list(path)) for path in distinct]


def master_among(facts: Sequence[Facts]) -> int | None:
    """Return the index of the --master-addr node. A node may resolve its own name to 127.0.1.1."""
    named = {address for one in facts for address in one.master_addresses}
    for index, one in enumerate(facts):
        own = {each.address for each in one.interfaces if not is_loopback(each.address)}
        if named & own or "127.0.1.1" in one.master_addresses:
            return index
    return None


def route_through(
    master_addr: str, usable: Sequence[Sequence[Interface]], probes: Sequence[Mapping[str, str]]
) -> Route:
    """Build the route from one successful probe by each node except the first."""
    reached = [probe["reached"] for probe in probes] or [master_addr]
    first = next((one for one in usable[0] if one.address in reached), usable[0][0])
    others = [
        _closest(own, probe["source"], first) for own, probe in zip(usable[1:], probes, strict=True)
    ]
    return Route(master_addr, list(map(_best_of_its_interface, usable, [first, *others])))


def likely_interfaces(usable: Sequence[Sequence[Interface]]) -> list[Interface]:
    """Guess the winning route: rank 0's best interface, and each other node's closest match."""
    first = usable[0][0]
    others = [_closest(own, "", first) for own in usable[1:]]
    return list(map(_best_of_its_interface, usable, [first, *others]))


def best_first(routes: Sequence[Route]) -> list[Route]:
    """Sort routes: fewest virtual links first, then by the speed of the slowest link."""

    def key(route: Route) -> tuple[int, int]:
        links = route.interfaces
        return sum(one.is_virtual for one in links), -min(one.speed for one in links)

    return sorted(routes, key=key)


def peers_to_try(rank: int, nnodes: int, every_pair: bool) -> list[int]:
    """Return the ranks to probe. gloo connects all pairs; a large job tests rank 0 and a ring."""
    if every_pair or nnodes <= 8 or rank == 0:
        return [peer for peer in range(nnodes) if peer != rank]
    return sorted({0, (rank + 1) % nnodes})


def interface_variables(facts: Facts, name: str) -> dict[str, str]:
    if any(one.name == name.partition(":")[0] for one in facts.interfaces):
        name = name.partition(":")[0]  # NCCL cannot be given a label such as eth0:1
    # NCCL matches by prefix unless told otherwise: eth1 would also select eth10.
    ambiguous = any(one.name != name and one.name.startswith(name) for one in facts.interfaces)
    ours = {GLOO: name, NCCL: f"={name}" if ambiguous else name}
    return {key: value for key, value in ours.items() if key not in facts.preset_interfaces}


def _offer(facts: Facts) -> str:
    return "it has " + ", ".join(f"{one.name} {one.address}" for one in facts.interfaces)


def _device(address: Interface) -> str:
    """Return the device's name: eth0 for an address with the label eth0:1."""
    return address.name.partition(":")[0]


def _named(facts: Facts, name: str) -> Interface:
    return next(one for one in facts.interfaces if one.name == name)


def _best_of_its_interface(usable: Sequence[Interface], address: Interface) -> Interface:
    return next(one for one in usable if _device(one) == _device(address))


def _closest(usable: Sequence[Interface], source: str, master: Interface) -> Interface:
    subnet = f"{master.address}/{master.prefix}"
    return min(usable, key=lambda one: (one.address != source, not _is_on(one, subnet)))


def _is_on(interface: Interface, network: str) -> bool:
    try:
        return ipaddress.ip_address(interface.address) in ipaddress.ip_network(network, False)
    except ValueError:
        return network in (interface.name, _device(interface))


def _gloo_names(facts: Facts) -> list[str]:
    return [name for name in facts.preset_interfaces.get(GLOO, "").split(",") if name]


def _gloo_selects(pattern: str, name: str) -> bool:
    return name in pattern.split(",")


def _nccl_selects(pattern: str, name: str) -> bool:
    """NCCL's syntax: a list of prefixes, `^` to negate it, `=` for whole names."""
    negated = pattern.startswith("^")
    pattern = pattern.removeprefix("^")
    exact = pattern.startswith("=")
    words = [word.partition(":")[0] for word in pattern.removeprefix("=").split(",") if word]
    return negated != any(name == word if exact else name.startswith(word) for word in words)
