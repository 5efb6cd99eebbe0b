"""Judges every node on every topic, and merges equal results."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from sshlaunch.check.findings import allreduce, gpus, machine, software, wiring
from sshlaunch.check.findings.model import Cell, Cluster, Problem, Seen, Topic
from sshlaunch.check.findings.nccl import read_carrier
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_size

TOPICS = (
    *(software.LOGIN, software.IMAGE, software.SETUP, software.PYTHON, software.TORCH),
    *(gpus.CUDA, gpus.NCCL, gpus.DRIVER, gpus.GPUS, gpus.REQUEST),
    *(wiring.ADDRESS, wiring.SPEED, wiring.MTU, wiring.CONNECTIONS, wiring.INFINIBAND),
    *(machine.MEMLOCK, machine.SHM, machine.FOLDER, machine.SHARED, machine.DISK, machine.SPOOL),
    *(machine.CLOCK, software.LOGOUT, software.CONTAINER),
    *(allreduce.ALL_REDUCE, allreduce.CARRIER),
)
# `run` skips a node that fails in these topics, if --nnodes leaves a spare node.
ENTRY_TOPICS = ("login", "image", "setup", "python", "torch", "GPUs", "folder")


class Line(NamedTuple):
    """Nodes that are alike in one topic. `status` is ok, differs, warning or error."""

    topic: str
    status: str
    cells: dict[str, Cell]

    @property
    def text(self) -> str:
        return _describe(list(self.cells.values()))


class Finding(NamedTuple):
    topic: str
    hosts: list[str]
    problem: Problem


@dataclass(frozen=True)
class Report:
    cluster: Cluster
    lines: list[Line]
    findings: list[Finding]  # errors come last, where the user looks first

    @property
    def exit_code(self) -> int:
        errors = [one.problem for one in self.findings if one.problem.level == "error"]
        return 255 if any(one.unreachable for one in errors) else 125 if errors else 0

    def to_json(self) -> dict[str, Any]:
        checks: dict[str, dict[str, Any]] = {node.name: {} for node in self.cluster.nodes}
        for line in self.lines:
            for host, cell in line.cells.items():
                checks[host][line.topic] = {"status": line.status, "found": _describe([cell])}
        return {
            "exit_code": self.exit_code,
            "hosts": [{"host": host, "checks": found} for host, found in checks.items()],
            "findings": [
                {
                    "level": problem.level,
                    "check": topic,
                    "hosts": hosts,
                    "message": problem.text,
                    "fix": problem.fix,
                }
                for topic, hosts, problem in self.findings
            ],
            "all_reduce": _all_reduce_json(self.cluster),
        }


def build_report(cluster: Cluster) -> Report:
    lines: list[Line] = []
    hosts: dict[tuple[str, Problem], list[str]] = {}
    spared = cluster.wanted and sum(node.could_run for node in cluster.nodes) >= cluster.wanted
    for topic in TOPICS:
        judged = ((node.name, _judge(topic, node, cluster)) for node in cluster.nodes)
        cells = {name: cell for name, cell in judged if cell}
        if spared and topic.name in ENTRY_TOPICS:
            cells = {name: _excuse(cell) for name, cell in cells.items()}
        for line in _fold(topic, cells):
            lines.append(line)
            for name, cell in line.cells.items():
                for problem in cell.problems:
                    hosts.setdefault((topic.name, problem), []).append(name)
    findings = [Finding(topic, names, problem) for (topic, problem), names in hosts.items()]
    everyone = [node.name for node in cluster.nodes]
    findings += [Finding("input", everyone, problem) for problem in cluster.objections]
    return Report(cluster, lines, sorted(findings, key=lambda one: one.problem.level == "error"))


def _judge(topic: Topic, node: Seen, cluster: Cluster) -> Cell | None:
    if error := node.errors.get(topic.name):
        problem = Problem.of(error, "fix that, or leave the host out with -e")
        return Cell("failed", [problem])
    return topic.judge(node, cluster) if "login" not in node.errors else None


def _excuse(cell: Cell) -> Cell:
    problems = [
        one._replace(level="warning", text=f"{one.text}; a spare would take its place")
        if one.level == "error"
        else one
        for one in cell.problems
    ]
    return cell._replace(problems=problems)


def _fold(topic: Topic, cells: dict[str, Cell]) -> list[Line]:
    """Group nodes with equal cells. The most common cell comes first, and others are marked."""
    sound = Counter(cell.text for cell in cells.values() if not cell.problems)
    usual = max(sound, key=sound.__getitem__, default=None)
    groups: dict[tuple[str, str], dict[str, Cell]] = {}
    for name, cell in cells.items():
        if topic.if_unequal and not cell.problems and cell.text != usual:
            text = f"{topic.name} is {cell.text} there, and {usual} on other nodes"
            cell = cell._replace(problems=[Problem("warning", text, topic.if_unequal)])
        levels = sorted(problem.level for problem in cell.problems)
        status = levels[0] if levels else "ok" if cell.text == usual else "differs"
        groups.setdefault((status, cell.text), {})[name] = cell
    lines = [Line(topic.name, status, group) for (status, _), group in groups.items()]
    return sorted(lines, key=lambda line: (line.status != "ok", -len(line.cells)))


def _describe(cells: Sequence[Cell]) -> str:
    sizes = [cell.size for cell in cells if cell.size is not None]
    spread = dict.fromkeys(map(format_size, (min(sizes), max(sizes)))) if sizes else {}
    addresses = fold_names(cell.address for cell in cells if cell.address)
    return " ".join(filter(None, [" to ".join(spread), addresses, cells[0].text]))


def _all_reduce_json(cluster: Cluster) -> dict[str, Any] | None:
    measured = allreduce.measure(cluster)
    if measured is None:
        return None
    parts = {node.name: node.part for node in cluster.nodes if node.part}
    carrier = read_carrier(line for part in parts.values() for line in part.nccl_lines)
    return {
        "hosts": list(parts),
        "world_size": cluster.trial.world_size,
        "backend": measured.backend,
        "bytes": measured.size,
        "bus_bytes_per_second": measured.bandwidth and round(measured.bandwidth),
        "nccl_network": carrier.kind if carrier and len(parts) > 1 else None,
    }
