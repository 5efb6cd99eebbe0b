"""Decides which nodes a restart replaces with spares, or why it cannot. This does no I/O.

At least one node of a detached job must stay. That node has the marks that can refuse a start, and
it shows the next attempt to a coordinator that knows only the current attempt.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from sshlaunch.coordinator.lifecycle.model import NodeView, State
from sshlaunch.coordinator.prepare.spares import Vacancy
from sshlaunch.notice import Notice, count, fold_by_text
from sshlaunch.plan.folders import shares_all
from sshlaunch.plan.model import LAUNCHER, History, Plan
from sshlaunch.wire.errors import LaunchError

KILL_SECONDS = 1.0  # extra time after the grace period
_KEEP_SHARED = "with its checkpoints on storage that all hosts share, a job can move to a spare"


def has_spares(state: State) -> bool:
    """Whether the job was launched with spares, even if all of them have been used."""
    return bool(state.attempt.plan and state.plan.history.folders)


def is_missing(node: NodeView) -> bool:
    """Whether we gave up on the node before the attempt ended there, and still cannot reach it."""
    report = node.report
    return bool(node.given_up) and not (node.is_finished or report.gone or report.reachable)


def lost_nodes(state: State) -> set[int]:
    missing = {rank for rank, node in enumerate(state.attempt.nodes) if is_missing(node)}
    return missing | state.attempt.unusable if has_spares(state) else set()


def nodes_named_in(state: State, error: LaunchError) -> set[int]:
    """Return the ranks that the error names.

    Several nodes may have one name and differ only in their ports. Then only the unreachable count.
    """
    names = [node.host for node in state.plan.nodes]
    return {
        rank
        for rank, (name, node) in enumerate(zip(names, state.attempt.nodes, strict=True))
        if name in error.hosts and (names.count(name) == 1 or not node.report.reachable)
    }


def objections(state: State, leaving: Collection[int]) -> list[Notice]:
    """Why spares cannot take the places of all these nodes. Empty if they can."""
    plan = state.plan
    left = len(state.spec.hosts) - len(plan.nodes) - len(plan.history.replaced)
    found = [(plan.nodes[rank].host, _objection(state, rank, leaving)) for rank in sorted(leaving)]
    if len(leaving) > left:
        lack = f"the host list has only {count(left, 'spare')} left" if left else "none is left"
        found = [(host, (lack, None)) for host, _ in found]
    hint = next((one[1] for _, one in found if one and one[1]), None)
    lines = fold_by_text(
        (host, f"no spare takes its place: {one[0]}") for host, one in found if one
    )
    return [Notice("warning", line, hint) for line in lines]


def find_vacancies(state: State) -> tuple[list[Vacancy], list[Notice]]:
    """Return the nodes to replace in the next launch, and warnings if a faulty node must stay.

    The caller has already checked that spares may replace the lost nodes.
    """
    verdict, leaving = state.attempt.verdict, lost_nodes(state)
    vacancies, warnings = dict.fromkeys(sorted(leaving), True), []
    faulty = verdict.faulty if verdict and has_spares(state) else None
    if faulty is not None and faulty == state.plan.history.faulty and faulty not in leaving:
        warnings = objections(state, {*leaving, faulty})
        vacancies.update({} if warnings else {faulty: False})
    found = [
        Vacancy(rank, lost, _sharer(state, rank, vacancies), _can_give(state, rank))
        for rank, lost in vacancies.items()
    ]
    return found, warnings


def starting_later(state: State, plan: Plan) -> list[int]:
    """Return the nodes that may start `plan` only after another node has accepted it.

    They may lack the marks that refuse an outdated coordinator. A new spare has none. A node that
    was lost and has come back may have been replaced by a newer coordinator, which left it none.
    """
    new = {one.rank for one in plan.history.replaced if one.attempt == plan.attempt}
    lost = {rank for rank, node in enumerate(state.attempt.nodes) if node.given_up}
    for later in (new | lost, new) if has_spares(state) else ():
        if len(later) < len(plan.nodes):
            return sorted(later)
    return []


def time_to_stop(state: State) -> float:
    """Return how long from now a missing node may need to stop by itself.

    In a foreground job, the node's timeout began when it last heard from us. In a detached job, it
    began when the node last heard from its peers, which may be as late as when they began to stop.
    """
    spec, nodes = state.spec, state.attempt.nodes
    accused = {stop.get("node") for node in nodes if (stop := node.report.status.get("stop"))}
    waits = [
        spec.orphan_timeout - (node.awaited if spec.detach else node.missed)
        for rank, node in enumerate(nodes)
        if is_missing(node) and rank not in accused
    ]
    return max([0.0, *waits]) + spec.grace + KILL_SECONDS


def next_history(state: State) -> History:
    verdict = state.attempt.verdict
    assert verdict is not None
    ending, writers = verdict.report[-1].text, sorted(_writers(state))
    return replace(state.plan.history, ending=ending, faulty=verdict.faulty, writers=writers)


def _objection(state: State, rank: int, leaving: Collection[int]) -> tuple[str, str | None] | None:
    spec, nodes = state.spec, state.attempt.nodes
    staying = [node for other, node in enumerate(nodes) if other not in leaving]
    if not staying and (spec.detach or spec.sync):
        flag = "--detach" if spec.detach else "--sync"
        return f"a job with {flag} must keep at least one of its nodes", None
    if rank == 0 and spec.master_addr:
        return "--master-addr names this node", None
    were_stopped = all(node.report.status.get("stop") or node.report.gone for node in staying)
    if spec.detach and is_missing(nodes[rank]) and not were_stopped:
        return "the other nodes finished without an error, so this one may still be working", None
    if _sharer(state, rank, leaving) is not None or _can_give(state, rank):
        return None
    folder, file = state.plan.nodes[rank].workdir, nodes[rank].report.status.get("written")
    if rank in _writers(state):
        what = f"has written files in {folder}{f' (such as {file})' if file else ''}"
        what = (
            f"may have written in {folder} (it has too many files to check)" if file == "" else what
        )
        why = "that folder is not shared, so they may be the only checkpoint"
        return f"the job {what}, and {why}", _KEEP_SHARED
    informed = nodes if spec.detach else [nodes[rank]]
    if not any("writers" in node.report.status for node in informed):
        return f"{folder} is not shared, and may hold the only checkpoint", _KEEP_SHARED
    return None


def _can_give(state: State, rank: int) -> bool:
    """Whether a spare can get the node's outputs from the node itself."""
    report = state.attempt.nodes[rank].report
    is_all = shares_all(state.spec) or report.status.get("has_unshared") is False
    return is_all and report.reachable


def _writers(state: State) -> set[int]:
    reported = (node.report.status.get("writers", []) for node in state.attempt.nodes)
    return set(state.plan.history.writers).union(*reported)


def _sharer(state: State, rank: int, leaving: Collection[int]) -> int | None:
    """Return a remaining node, or LAUNCHER, that shares this node's folder.

    A file that only one of two nodes has seen shows that they no longer share it.
    """
    folders, writers = state.plan.history.folders, _writers(state)
    sharers = (
        other
        for other, folder in enumerate(folders)
        if folder == folders[rank] and other not in leaving
        if other in writers or rank not in writers
    )
    return LAUNCHER if folders[rank] == LAUNCHER else next(sharers, None)
