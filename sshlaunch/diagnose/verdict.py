"""How a job ended, and its last screen. Any coordinator gets the same from the same statuses."""

from __future__ import annotations

import signal
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from sshlaunch.diagnose.culprit import Evidence, Suspect, find_suspects
from sshlaunch.diagnose.model import NodeState, Outcome
from sshlaunch.diagnose.symptoms import hint_for
from sshlaunch.diagnose.usage import describe_usage, gather_usage
from sshlaunch.diagnose.world import check_world
from sshlaunch.notice import Notice, fold_by_text, name_ranks
from sshlaunch.plan.model import Plan
from sshlaunch.protocol.rules import is_final
from sshlaunch.protocol.status import JobState, Status, Stop
from sshlaunch.spec.ranges import fold_names

TAIL_LINES = 12
TRACEBACK_LINES = 30
_STOPPED_BY = {130: "Ctrl-C", 129: "SIGHUP", 141: "a closed output pipe"}
TIMED_OUT = Outcome("timed-out", 124, [Notice("error", "the job ran past its --timeout")])
_DETACH_HINT = (
    "a node cannot tell a closed link from a killed launcher; a job that is run with --detach"
    " outlasts both"
)


def published(statuses: Iterable[Status]) -> Outcome | None:
    """The verdict that the nodes have kept. They come in rank order, and the first counts."""
    return next(
        (Outcome.from_json(one["result"]) for one in statuses if is_final(one.get("result"))), None
    )


def summarise(plan: Plan | None, statuses: Mapping[int, Status], live: bool) -> JobState | Outcome:
    """How a job stands, as far as one look at some of its nodes can tell. `live`: an agent runs."""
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
    return judge(plan, states, None)


def stopped_by_user(exit_code: int) -> Outcome:
    how = f" by {_STOPPED_BY[exit_code]}" if exit_code in _STOPPED_BY else ""
    return Outcome("stopped", exit_code, [Notice("info", f"the job was stopped{how}")])


def judge(plan: Plan, nodes: Sequence[NodeState], own_cause: Stop | None) -> Outcome:
    """`own_cause` is the coordinator's reason to stop, which may have reached no node."""
    outcome = _find_cause(nodes, own_cause)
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
    split = check_world(plan, nodes)
    usage = gather_usage(nodes)
    return replace(
        outcome,
        gpu_usage=usage,
        survivors=sum(len(node.status.get("survivors", [])) for node in nodes),
        report=[
            *describe_usage(usage),
            *notes,
            *outcome.report[:-1],
            *([split] if split else []),
            outcome.report[-1],
        ],
        unreached=[node.plan.host for node in unreached],
    )


def _unfinished(node: NodeState) -> bool:
    return node.status.get("phase") != "finished"


def _find_cause(nodes: Sequence[NodeState], own_cause: Stop | None) -> Outcome:
    stops = [(node, stop) for node in nodes if (stop := node.status.get("stop"))]
    causes = {stop["reason"]: stop for _, stop in stops}
    if own_cause and any(map(_unfinished, nodes)):
        causes.setdefault(own_cause["reason"], own_cause)
    if "user" in causes:
        return stopped_by_user(causes["user"]["code"])
    if "timeout" in causes:
        return TIMED_OUT
    if "limit" in causes:
        over = [
            (node.plan.host, stop["detail"]) for node, stop in stops if stop["reason"] == "limit"
        ]
        report = [Notice("error", "\n".join(fold_by_text(over)), causes["limit"].get("hint"))]
        return Outcome("failed", 1, report, restartable=True)
    suspects = find_suspects(nodes)
    losses = _losses(nodes, suspects)
    agent_lost = any(stop["reason"] in ("lost", "orphaned") for _, stop in stops)
    if suspects and suspects[0].evidence == Evidence.OWN_FAILURE and "failure" in causes:
        return _blame(suspects, nodes)
    if losses or agent_lost:
        hint = _DETACH_HINT if "orphaned" in causes else None
        report = [Notice("error", "\n".join(fold_by_text(losses)), hint)]
        return Outcome("lost", 255, report, restartable="orphaned" not in causes)
    if stops and suspects:
        return _blame(suspects, nodes)
    if stops:
        hosts = fold_names(node.plan.host for node, _ in stops)
        return Outcome("failed", 1, [Notice("error", f"{hosts}: stopped, for no known reason")])
    return Outcome("succeeded", 0, [Notice("info", "the job finished")])


def _losses(nodes: Sequence[NodeState], suspects: Sequence[Suspect]) -> list[tuple[str, str]]:
    """What nodes say of themselves comes first, since a node that is cut off accuses others."""
    own, accused = [], []
    for node in nodes:
        stop = node.status.get("stop")
        if node.unreachable and _unfinished(node):
            own.append((node.plan.host, f"lost: {node.unreachable}"))
        elif stop and "node" in stop:
            accused.append((nodes[stop["node"]].plan.host, f"lost: {stop['detail']}"))
        elif stop and stop["reason"] in ("lost", "orphaned"):
            own.append((node.plan.host, f"lost: {stop['detail']}"))
    # A firewall that hides closed ports makes every node look cut off, so that takes more evidence.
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


def _blame(suspects: Sequence[Suspect], nodes: Sequence[NodeState]) -> Outcome:
    culprit = suspects[0]
    place = f"{culprit.node.plan.host} (node {culprit.node.plan.rank})"
    who = place if culprit.rank is None else f"rank {culprit.rank} on {place}"
    if culprit.error:
        title, lines = "traceback", culprit.error["traceback"].splitlines()[-TRACEBACK_LINES:]
    elif culprit.stack:
        title, lines = "stack", [str(frame) for frame in culprit.stack]
    else:
        drawn = [line.rstrip("\r").rpartition("\r")[2] for line in culprit.tail.split("\n")]
        title, lines = "last output", [line[-500:] for line in drawn if line][-TAIL_LINES:]
    report = []
    if lines:
        report.append(Notice("detail", "\n  ".join([f"\n{title} of {who}:", *lines])))
    report += [Notice("detail", line) for line in _others(suspects, nodes)]
    if culprit.node.log:
        report.append(Notice("detail", f"log: {culprit.node.log}"))
    ending = _ending(culprit)
    hint = hint_for("\n".join([*lines, ending]))
    if culprit.out_of_memory:
        hint = "the node ran out of memory: use fewer DataLoader workers, or fewer ranks on it"
    report.append(Notice("error", f"{who} {ending}", hint))
    code = culprit.code or 1
    return Outcome("failed", code if code > 0 else 128 - code, report, restartable=True)


def _ending(culprit: Suspect) -> str:
    if culprit.evidence == Evidence.LEFT_EARLY:
        how = "exited with code 0" if culprit.code == 0 else "left the process group"
        return f"{how} early, while other ranks still needed it"
    if culprit.evidence == Evidence.ABSENT:
        where = f": it was at {culprit.stack[-1]}" if culprit.stack else ""
        return f"never arrived where other ranks timed out waiting for it{where}"
    raised = ""
    if culprit.error:
        message = culprit.error["message"].strip().partition("\n")[0][:200]
        verb = "was handling" if culprit.evidence == Evidence.HANDLING else "raised"
        raised = f"{verb} {culprit.error['type']}" + (f": {message}" if message else "")
    if culprit.code is None:
        return raised
    if culprit.code > 0:
        return f"exited with code {culprit.code}" + (f"; it {raised}" if raised else "")
    names = {one.value: one.name for one in signal.Signals}
    by = " (the kernel's out-of-memory killer)" if culprit.out_of_memory else ""
    return f"was killed by {names.get(-culprit.code, f'signal {-culprit.code}')}{by}"


def _others(suspects: Sequence[Suspect], nodes: Sequence[NodeState]) -> list[str]:
    """One line for the ranks that failed as well, and one for those that died as a consequence."""
    culprit = suspects[0]
    own = {one.rank for one in suspects if one.evidence == Evidence.OWN_FAILURE}
    groups: dict[str, list[tuple[int, str]]] = {}
    for node in nodes:
        for record in node.status.get("ranks", []):
            if record["rank"] == culprit.rank and node is culprit.node:
                continue
            if record["rank"] in own:
                groups.setdefault("also failed", []).append((record["rank"], node.plan.host))
            elif record.get("code") != 0 or record.get("signalled"):
                entry = (record["rank"], node.plan.host)
                groups.setdefault("ended as a consequence", []).append(entry)
    return [
        f"{name_ranks(rank for rank, _ in members)} on "
        f"{fold_names(sorted({host for _, host in members}))} {fate}"
        for fate, members in groups.items()
    ]
