"""Finds which ranks wait for which in a hung job, from the stacks that its nodes saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from sshlaunch.diagnose.model import NodeState, Outcome
from sshlaunch.diagnose.stacks import (
    Frame,
    NodeStacks,
    describe_location,
    format_stacks,
    read_frames,
)
from sshlaunch.notice import Notice, name_ranks
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_duration
from sshlaunch.wire.status import Stack

_C10D = "torch/distributed/distributed_c10d.py"
_UNNAMED = "a collective"
_MAY_BE_HEALTHY = "if that is a checkpoint or an evaluation, give --hang-timeout twice its length"
_NOBODY_MISSING = "the network or a GPU may have failed: run `sshlaunch check`"
_MISMATCH = "all ranks of a group must call the same collectives, in the same order"


class _Rank(NamedTuple):
    number: int
    host: str
    waits_in: str | None
    location: str


def warn_of_stall(nodes: Sequence[NodeState], limit: float) -> Notice | None:
    """Warn at half the limit, once every running node has reported its ranks' stacks."""
    running = [node for node in nodes if not node.has_ended]
    if not running or not all("stall" in node.status for node in running):
        return None
    situation, hint = _describe(nodes)
    text = (
        f"no collective has completed for {format_duration(limit / 2)}, and --hang-timeout stops"
        f" the job at {format_duration(limit)}: {situation}"
    )
    return Notice("warning", text, hint)


def judge_hang(nodes: Sequence[NodeState], limit: float | None) -> Outcome:
    stacks = format_stacks(
        [
            NodeStacks(node.plan.host, node.plan.workdir, _stacks_of(node), "no stacks were saved")
            for node in nodes
        ]
    )
    situation, hint = _describe(nodes)
    length = f" for {format_duration(limit)}" if limit else ""
    error = Notice("error", f"the job hung, with no progress{length}: {situation}", hint)
    return Outcome(
        "failed", 1, [Notice("detail", f"\n{stacks}"), error], restartable=True, stacks=stacks
    )


def _stacks_of(node: NodeState) -> list[Stack]:
    """Return the saved stacks. A node whose ranks had all ended saved none, so use exit codes."""
    ended: list[Stack] = [
        {"rank": one["rank"], "code": one["code"]}
        for one in node.status.get("ranks", [])
        if "code" in one and not one.get("signalled")
    ]
    return node.status.get("stall", ended)


def _describe(nodes: Sequence[NodeState]) -> tuple[str, str | None]:
    ranks = [
        _read_rank(node, stack, number)
        for node in nodes
        for stack in _stacks_of(node)
        if (number := stack["rank"]) is not None
    ]
    waiting = [one for one in ranks if one.waits_in]
    absent = [one for one in ranks if not one.waits_in]
    by_collective: dict[str | None, list[_Rank]] = {}
    for one in waiting:
        by_collective.setdefault(one.waits_in, []).append(one)
    waits = " and ".join(
        f"{name_ranks(one.number for one in group)} wait{'' if group[1:] else 's'} in {name}"
        for name, group in by_collective.items()
    )
    if waiting and absent:
        return f"{waits} for {_locate(absent, 'which')}", _MAY_BE_HEALTHY
    if silent := [node.plan.host for node in nodes if not _stacks_of(node)]:
        return "; ".join(
            filter(None, [waits, f"there are no stacks from {fold_names(silent)}"])
        ), None
    if waiting:
        differ = len(by_collective.keys() - {_UNNAMED}) > 1
        return f"every rank is in a collective: {waits}", _MISMATCH if differ else _NOBODY_MISSING
    return f"no rank waits in a collective; {_locate(absent)}", _MAY_BE_HEALTHY


def _read_rank(node: NodeState, stack: Stack, number: int) -> _Rank:
    frames = read_frames(stack, node.plan.workdir)
    if frames:
        location = f"at {describe_location(frames)}"
    else:
        location = f"ended with code {stack['code']}" if "code" in stack else "not answering"
    return _Rank(number, node.plan.host, _waits_in(stack, frames), location)


def _waits_in(stack: Stack, frames: Sequence[Frame]) -> str | None:
    if recorded := stack.get("collective"):
        return recorded
    # torch does not record send and recv, so use the stack. A rank in destroy_process_group waits
    # too, but it has left the others.
    calls = [frame.function for frame in frames if frame.file == _C10D]
    if calls and frames[-1].file == _C10D and "destroy_process_group" not in calls:
        return calls[0]
    return _UNNAMED if stack.get("is_waiting") else None


def _locate(ranks: Sequence[_Rank], pronoun: str = "") -> str:
    hosts = fold_names(dict.fromkeys(one.host for one in ranks))
    who = f"{name_ranks(one.number for one in ranks)} on {hosts}"
    locations = {one.location for one in ranks}
    where = locations.pop() if len(locations) == 1 else "at different places"
    verb = (("is", "are"), ("has", "have"))[where.startswith("ended")][len(ranks) > 1]
    return f"{who}, {pronoun} {verb} {where}" if pronoun else f"{who} {verb} {where}"
