"""The table rows about the networks between the nodes."""

from __future__ import annotations

from collections import Counter

from sshlaunch.check.findings.model import Cell, Cluster, Problem, Seen, Topic, warning


def _address(node: Seen, cluster: Cluster) -> Cell | None:
    if node.interface is None:
        return None
    return Cell(f"on {node.interface.name}", address=node.interface.address)


def _speed(node: Seen, cluster: Cluster) -> Cell | None:
    if node.interface is None:
        return None
    speed = node.interface.speed
    fastest = max(one.interface.speed for one in cluster.nodes if one.interface)
    if not 0 < speed < fastest:
        return Cell(_rate(speed))
    text = f"its link runs at {_rate(speed)}, others at {_rate(fastest)}; all wait for the slowest"
    return Cell(_rate(speed), warning(text, "look at its cable and port, or give --network"))


def _rate(speed: int) -> str:
    return f"{speed / 1000:g} Gb/s" if speed >= 1000 else f"{speed} Mb/s" if speed else "unknown"


def _mtu(node: Seen, cluster: Cluster) -> Cell | None:
    mtu = node.details.mtus.get(node.interface.name) if node.details and node.interface else None
    return Cell(mtu) if mtu else None


def _connections(node: Seen, cluster: Cluster) -> Cell | None:
    if node.interface is None:
        return None
    errors = [error for error in (cluster.network_error, cluster.port_error) if error]
    problems = [Problem.of(error, "give --network", of_all=True) for error in errors]
    if cluster.network_error:
        return Cell("some fail", problems)
    if cluster.port_error:
        return Cell("work, but not at --master-port", problems)
    alone = sum(one.interface is not None for one in cluster.nodes) == 1
    return None if alone else Cell("every pair, both ways")


def has_rdma(node: Seen) -> bool:
    return bool(node.details and any(port.state == "ACTIVE" for port in node.details.rdma_ports))


def _infiniband(node: Seen, cluster: Cluster) -> Cell | None:
    if not node.details:
        return None
    ports = node.details.rdma_ports
    active = Counter(
        f"{port.rate} Gb/s" + (" RoCE" if port.layer == "Ethernet" else "")
        for port in ports
        if port.state == "ACTIVE"
    )
    idle = [port for port in ports if port.state != "ACTIVE"]
    parts = [f"{number} x {kind} active" for kind, number in sorted(active.items())]
    text = ", ".join([*parts, *([f"{len(idle)} not active"] if idle else [])]) or "none"
    states = ", ".join(f"{port.name} is {port.state}" for port in idle)
    repair = "look at the cable with ibstat; a port in INIT waits for a subnet manager"
    if not active and any(map(has_rdma, cluster.nodes)):
        lack = f"it has no active RDMA port ({states or 'no device'}), and other nodes do"
        fix = f"{repair}. Or leave it out with -e, or use sockets with -x NCCL_IB_DISABLE=1"
        return Cell(text, warning(f"{lack}; NCCL fails on such a mix", fix))
    if not active and any(port.layer == "InfiniBand" for port in idle):
        return Cell(text, warning(f"{states}, so NCCL would use sockets", repair))
    if active and not node.details.rdma_usable:
        fix = "load ib_uverbs; a container needs --device=/dev/infiniband"
        problem = "/dev/infiniband/uverbs* cannot be opened, so NCCL would use sockets"
        return Cell(f"{text}, no access", warning(problem, fix))
    return Cell(text)


ADDRESS = Topic("address", _address)
SPEED = Topic("link speed", _speed)
MTU = Topic("MTU", _mtu, "give all links one MTU: large packets may vanish while small ones pass")
CONNECTIONS = Topic("connections", _connections)
INFINIBAND = Topic("InfiniBand", _infiniband, "compare `ibstat` on these nodes and on the others")
