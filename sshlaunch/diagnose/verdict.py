"""How a job ended, and its final report. The same statuses always give the same verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from sshlaunch.diagnose.blame import blame
from sshlaunch.diagnose.culprit import Evidence, Suspect, find_suspects
from sshlaunch.diagnose.hang import judge_hang
from sshlaunch.diagnose.model import NodeState, Outcome
from sshlaunch.diagnose.usage import describe_usage, gather_usage
from sshlaunch.diagnose.world import review_world
from sshlaunch.notice import Notice, fold_by_text
from sshlaunch.plan.differences import fold_objections
from sshlaunch.plan.model import Plan
from sshlaunch.spec.checks import Objection
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.wire.job import is_final
from sshlaunch.wire.status import JobState, Status, Stop

_STOPPED_BY = {130: "Ctrl-C", 129: "SIGHUP", 141: "a closed output pipe"}
TIMED_OUT = Outcome("timed-out", 124, [Notice("error", "the job ran past its --timeout")])
_DETACH_HINT = (
    "to survive a broken connection, run the job with --detach. A node cannot tell that"
    " from a killed launcher"
)


def published(statuses: Iterable[Status]) -> Outcome | None:
    """Return the first final verdict that a node has stored. `statuses` are in rank order."""
    return next(
        (Outcome.from_json(one["result"]) for one in statuses if is_final(one.get("result"))), None
    )


def summarise(
    plan: Plan | None, statuses: Mapping[int, Status], live: bool, spec: JobSpec
) -> JobState | Outcome:
    """Return the job's state, judged from some of its nodes. `live` says that an agent runs."""
    seen = [status for _, status in sorted(statuses.items())]
    results = [status["result"] for status in seen if status.get("result")]
    if final := published(seen):
        return final
    if results:
        last = next((one for one in results if one["state"] != "restarting"), None)
        return Outcome.from_json(last) if last else "restarting"
    is_running = live and any(status.get("phase") != "finished" for status in seen)
    has_stopped = any(status.get("stop") for status in seen)
    if plan is None or is_running or (len(seen) < len(plan.nodes) and not has_stopped):
        return "running"
    states = []
    for node in plan.nodes:
        status = statuses.get(node.rank, {"phase": "finished"})
        dead = None if status.get("phase") == "finished" else "it was restarted"
        states.append(NodeState(node, status, unreachable=dead, gone=True))
    return judge(plan, states, None, spec)


def stopped_by_user(exit_code: int) -> Outcome:
    how = f" by {_STOPPED_BY[exit_code]}" if exit_code in _STOPPED_BY else ""
    return Outcome("stopped", exit_code, [Notice("info", f"the job was stopped{how}")])


def judge(
    plan: Plan, nodes: Sequence[NodeState], own_cause: Stop | None, spec: JobSpec | None = None
) -> Outcome:
    """`own_cause` is the coordinator's reason to stop, which may have reached no node."""
    late = _failed_after_master(nodes) if spec and spec.end_with_master else []
    if late:
        nodes = [replace(node, status={**node.status, "stop": None}) for node in nodes]
    outcome = _find_cause(plan, nodes, own_cause, spec)
    unreached = [node for node in nodes if node.unreachable and _unfinished(node) and not node.gone]
    notes = [
        Notice("warning", line, "the job stops there by itself, at --orphan-timeout at the latest")
        for line in fold_by_text(
            (node.plan.host, f"not reached: {node.unreachable}") for node in unreached
        )
        if outcome.state != "lost"
    ]
    for node in nodes:
        for survivor in node.status.get("survivors", []):
            what = f"process {survivor['pid']} ({survivor['name']}, state {survivor['state']})"
            notes.append(Notice("warning", f"{node.plan.host}: {what} could not be killed"))
    if late:
        text = f"{fold_names(late)} failed only after node 0 had ended, which does not count"
        notes.append(Notice("info", text))
    notes += _leftovers(nodes)
    errors = [Notice("error", one.text, one.hint) for one in _objections(nodes)]
    if outcome.state == "succeeded":
        errors += filter(None, [review_world(plan, nodes, spec)])
    stops = (node.status.get("stop") for node in nodes)
    was_stopped_for_it = any(stop and stop["reason"] == "objection" for stop in stops)
    if errors and (outcome.state == "succeeded" or was_stopped_for_it):
        outcome = Outcome("failed", 1, errors)
    else:
        notes += errors
    usage = gather_usage(nodes)
    return replace(
        outcome,
        gpu_usage=usage,
        survivors=sum(len(node.status.get("survivors", [])) for node in nodes),
        report=[*describe_usage(usage), *notes, *outcome.report],
        unreached=[node.plan.host for node in unreached],
    )


def _failed_after_master(nodes: Sequence[NodeState]) -> list[str]:
    """Name the workers that failed, if all did so after node 0 succeeded, as its clients may."""
    master, stops = nodes[0], [(one, stop) for one in nodes if (stop := one.status.get("stop"))]
    if "ended" not in master.status or master.status["code"] or not master.clock:
        return []
    failures = [(node, stop) for node, stop in stops if stop["reason"] != "peer"]
    are_late = all(
        stop["reason"] == "failure"
        and node.clock
        and stop["at"] + node.clock > master.status["ended"] + master.clock
        for node, stop in failures
    )
    return [node.plan.host for node, _ in failures] if are_late else []


def _leftovers(nodes: Sequence[NodeState]) -> Iterator[Notice]:
    found = [(node.plan.host, node.status.get("leftovers", [])) for node in nodes]
    names = [(host, ", ".join(sorted({one["name"] for one in left}))) for host, left in found]
    lines = fold_by_text(
        (host, f"ended {text}, which the command left running") for host, text in names if text
    )
    if lines:
        yield Notice("info", "\n".join(lines))


def _objections(nodes: Sequence[NodeState]) -> Iterator[Objection]:
    return fold_objections(
        (node.plan.host, Objection(*one))
        for node in nodes
        for one in node.status.get("objections", ())
    )


def _unfinished(node: NodeState) -> bool:
    return node.status.get("phase") != "finished"


def _find_cause(
    plan: Plan, nodes: Sequence[NodeState], own_cause: Stop | None, spec: JobSpec | None
) -> Outcome:
    stops = [(node, stop) for node in nodes if (stop := node.status.get("stop"))]
    causes = {stop["reason"]: stop for _, stop in stops}
    if own_cause and any(map(_unfinished, nodes)):
        causes.setdefault(own_cause["reason"], own_cause)
    if "user" in causes:
        return stopped_by_user(causes["user"]["code"])
    if "timeout" in causes:
        return TIMED_OUT
    if known := causes.get("wiring") or causes.get("too_late"):
        return Outcome("failed", 1, [Notice("error", known["detail"], known["hint"])])
    if "limit" in causes:
        over = [
            (node.plan.host, stop["detail"]) for node, stop in stops if stop["reason"] == "limit"
        ]
        report = [Notice("error", "\n".join(fold_by_text(over)), causes["limit"].get("hint"))]
        return Outcome("failed", 1, report, restartable=True)
    agent_lost = any(stop["reason"] in ("lost", "orphaned") for _, stop in stops)
    if "hang" in causes and not (
        agent_lost or any(n.unreachable and _unfinished(n) for n in nodes)
    ):
        return judge_hang(nodes, spec.hang_timeout if spec else None)
    suspects = find_suspects(nodes)
    losses = _losses(nodes, suspects)
    if suspects and suspects[0].evidence == Evidence.OWN_FAILURE and "failure" in causes:
        return blame(plan, suspects, nodes, spec)
    if losses or agent_lost:
        hint = _DETACH_HINT if "orphaned" in causes else None
        report = [Notice("error", "\n".join(fold_by_text(losses)), hint)]
        return Outcome("lost", 255, report, restartable="orphaned" not in causes)
    if stops and suspects:
        return blame(plan, suspects, nodes, spec)
    if stops:
        hosts = fold_names(node.plan.host for node, _ in stops)
        return Outcome("failed", 1, [Notice("error", f"{hosts}: stopped, for no known reason")])
    return Outcome("succeeded", 0, [Notice("info", "the job finished")])


def _losses(nodes: Sequence[NodeState], suspects: Sequence[Suspect]) -> list[tuple[str, str]]:
    """List the lost nodes. Trust a node's own report first: a cut-off node blames the others."""
    own, accused = [], []
    for node in nodes:
        stop = node.status.get("stop")
        if node.unreachable and _unfinished(node):
            own.append((node.plan.host, f"lost: {node.unreachable}"))
        elif stop and "node" in stop:
            accused.append((nodes[stop["node"]].plan.host, f"lost: {stop['detail']}"))
        elif stop and stop["reason"] in ("lost", "orphaned"):
            own.append((node.plan.host, f"lost: {stop['detail']}"))
    # A firewall that hides closed ports makes every node look cut off, so require more evidence.
    cut, evidence = _cut_off(nodes), suspects[0].evidence if suspects else None
    if len(cut) == len(nodes) and (accused or evidence == Evidence.COMMUNICATION):
        own = own or [
            (host, "lost: they cannot reach each other over the training network") for host in cut
        ]
    elif len(cut) < len(nodes) and (accused or (evidence or 0) >= Evidence.ABSENT):
        own = own or [(host, "lost: it is cut off from the training network") for host in cut]
    return own or [pair for pair, _ in Counter(accused).most_common(1)]


def _cut_off(nodes: Sequence[NodeState]) -> list[str]:
    """The hosts from which, and to which, every connection failed when the job stopped."""
    outcomes: dict[int, set[bool]] = {}
    for node in nodes:
        for other, worked in node.status.get("reaches", []):
            outcomes.setdefault(node.plan.rank, set()).add(worked)
            outcomes.setdefault(other, set()).add(worked)
    return [node.plan.host for node in nodes if outcomes.get(node.plan.rank) == {False}]
