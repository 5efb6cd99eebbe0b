"""Placement in words: why a job does not fit, and what its user should know when it does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sshlaunch.notice import Level, Notice, count, fold_by_text
from sshlaunch.plan.build import is_python
from sshlaunch.plan.demand import Demand
from sshlaunch.plan.inventory import Inventory
from sshlaunch.plan.placement import Grant, Obstacles, Shortfall
from sshlaunch.spec.checks import how_to_allow
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_numbers
from sshlaunch.spec.units import format_size

MOST_HOSTS = 8  # the most groups of similar hosts in one message
HOSTS_IN_A_LINE = 3
_LESS = {
    "cpus": "lower --cpus-per-gpu, or take fewer GPUs",
    "memory": "lower --mem-per-gpu, or take fewer GPUs",
    "mps": "use mps=yes, or at least one rank for each GPU",
}


class Placed(NamedTuple):
    host: str
    demand: Demand
    inventory: Inventory
    grant: Grant
    warnings: dict[str, str]  # DCGM's, by UUID


def describe_shortfall(shortfall: Shortfall) -> str:
    holders = [f"held by {', '.join(shortfall.holders)}"] if shortfall.holders else []
    return "\n    ".join([shortfall.text, *_by_gpu(shortfall.obstacles), *holders])


def in_one_line(findings: Sequence[tuple[str, Shortfall | str]]) -> str:
    """Why a job waits, for `ps`."""

    def describe(finding: Shortfall | str) -> str:
        if isinstance(finding, str):
            return " ".join(finding.split())
        text, *details = describe_shortfall(finding).split("\n    ")
        return f"{text} [{'; '.join(details)}]" if details else text

    lines = fold_by_text((host, describe(finding)) for host, finding in findings)
    more = [f"and {len(lines) - HOSTS_IN_A_LINE} more"] if lines[HOSTS_IN_A_LINE:] else []
    return "; ".join([*lines[:HOSTS_IN_A_LINE], *more])


def list_hosts(findings: Sequence[tuple[str, str]]) -> str:
    """Return indented lines to follow a heading. Hosts with the same text share a line."""
    lines = fold_by_text(findings)
    if len(lines) > MOST_HOSTS:
        shown = list(dict.fromkeys(text for _, text in findings))[:MOST_HOSTS]
        rest = sum(text not in shown for _, text in findings)
        lines[MOST_HOSTS:] = [f"and {count(rest, 'more host')}; `sshlaunch gpus` shows them all"]
    return "".join(f"\n  {line}" for line in lines)


def way_out(spec: JobSpec, shortfall: Shortfall) -> str:
    queue = "" if shortfall.lasting else "queue with --wait or `sshlaunch submit`, "
    if shortfall.about in _LESS:
        return queue + _LESS[shortfall.about]
    if shortfall.lasting and spec.gpu == "auto":
        return (
            "run fewer ranks (--nproc-per-node), put several on a GPU (--gpu num=N),"
            " or place them yourself (--gpu none)"
        )
    if shortfall.lasting:
        return "ask for less with --gpu, or for --gpu none; `sshlaunch gpus` shows what there is"
    if isinstance(spec.gpu, str) or spec.gpu.j_exclusive:
        return f"{queue}share with --gpu mode=shared:num=N, or use --gpu none"
    if not spec.gpu.joins_others:
        joining = f"add mode=shared to the request, or {how_to_allow('busy-gpu')}"
        return f"{queue}ask for less with --gpu, {joining}"
    return f"{queue}ask for less with --gpu, or use --gpu none"


def remarks(spec: JobSpec, nodes: Sequence[Placed]) -> Iterator[Notice]:
    findings: dict[tuple[Level, str | None], list[tuple[str, str]]] = {}
    for node in nodes:
        for notice in [*_on_gpus(spec, node), *_on_limits(spec, node)]:
            findings.setdefault((notice.level, notice.hint), []).append((node.host, notice.text))
    for (level, hint), found in findings.items():
        lines = fold_by_text(found)
        if len(lines) > MOST_HOSTS:
            lines[MOST_HOSTS:] = [f"and {len(lines) - MOST_HOSTS} more like these"]
        for position, line in enumerate(lines, 1):
            last = hint if position == len(lines) else None
            yield Notice(level, line, last)
    if not isinstance(spec.gpu, str) and spec.gpu.mps_shared and spec.gpu.j_exclusive:
        yield Notice("info", "no other job can join the MPS daemon of an exclusive job")


def _on_gpus(spec: JobSpec, node: Placed) -> Iterator[Notice]:
    _, demand, inventory, grant, warnings = node
    request, gpus = demand.request, grant.gpus
    if request is None:
        if inventory.found_no_devices:
            yield Notice("info", "nvidia-smi finds no devices, so the job gets no GPUs there")
        if spec.dcgm:
            yield Notice("warning", "the job takes no GPUs there, so --dcgm measures nothing")
        return
    if demand.capped_from:
        text = f"listed {demand.capped_from} times, but capped by its GPUs"
        yield Notice("info", f"{text} at {count(grant.ranks, 'rank')}")
    if demand.gpus is None and grant.obstacles:
        text = f"taking only {len(gpus)} of {count(len(gpus) + len(grant.obstacles), 'GPU')}"
        yield Notice("info", "\n    ".join([text, *_by_gpu(grant.obstacles)]))
    faults = {gpu.index for gpu in inventory.gpus if gpu.failure or gpu.needs_reset}
    for line in _by_gpu(tuple(one for one in grant.obstacles if one[0] in faults)):
        yield Notice("warning", f"passing over {line}")
    for line in _by_gpu(tuple((g.index, warnings[g.uuid]) for g in gpus if g.uuid in warnings)):
        yield Notice("warning", f"DCGM warns of {line}")
    sharers = ((gpu.index, ", ".join(inventory.users_of(gpu))) for gpu in gpus)
    for line in _by_gpu(tuple((index, f"shared with {who}") for index, who in sharers if who)):
        yield Notice("info", line)
    if grant.ranks > len(gpus):
        text = f"{grant.ranks} ranks share {count(len(gpus), 'GPU')}, which NCCL refuses"
        yield Notice("info", f"{text}; gloo does not")
    if request.mode == "exclusive_process" and any(g.compute_mode == "Default" for g in gpus):
        text = "exclusive_process keeps other sshlaunch jobs off, but only root can"
        yield Notice("info", f"{text} set the compute mode, which stays Default")
    once_per_node = not (spec.per_rank or is_python(spec.command))
    if request.mps == "per_gpu" and len(gpus) > 1 and once_per_node:
        text = "a rank uses MPS only if the command gives it its CUDA_MPS_PIPE_DIRECTORY<n>"
        yield Notice("info", f"{text}; --per-rank does that")


def _on_limits(spec: JobSpec, node: Placed) -> Iterator[Notice]:
    _, demand, inventory, grant, _ = node
    if not grant.gpus and (grant.cpus or grant.memory):
        yield Notice("info", "without GPUs, --cpus-per-gpu and --mem-per-gpu count for each rank")
    if grant.affinity:
        yield Notice("verbose", f"pinned to CPUs {fold_numbers(grant.affinity)}")
    if demand.request and demand.request.aff and not all(gpu.near_cpus for gpu in grant.gpus):
        yield Notice("warning", "nvidia-smi does not say which CPUs are near its GPUs (aff=yes)")
    if 0 < inventory.memory_available < grant.memory:
        available, limit = format_size(inventory.memory_available), format_size(grant.memory)
        yield Notice("warning", f"the job may use {limit} of memory, but {available} is available")


def _by_gpu(obstacles: Obstacles) -> list[str]:
    groups: dict[str, list[int]] = {}
    for index, why in obstacles:
        groups.setdefault(why, []).append(index)
    return [
        f"GPU{'s' * (len(indices) > 1)} {fold_numbers(indices)}: {why}"
        for why, indices in groups.items()
    ]
