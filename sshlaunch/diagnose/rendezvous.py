"""Finds nodes that wait for each other, and can never meet.

Settings alone prove little: a node may be late, or meet only some of the others. But once every
node either waits or has ended, nobody else can come. If the waiting processes then form no complete
group, they would wait forever.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sshlaunch.diagnose.advice import advise
from sshlaunch.diagnose.model import NodeState
from sshlaunch.notice import Notice, count, first_lines, fold_by_text
from sshlaunch.plan.model import Plan
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.wire.status import Meeting

SURE_SECONDS = 1.5
# An address that we do not know may still lead to rank 0, and a script may start more processes.
UNSURE_SECONDS = 7.0
LONGEST_REDIAL = 90.0  # torch retries less often the longer it has waited


class Finding(NamedTuple):
    notice: Notice
    patience: float = 0.0  # how many seconds the finding must last before it counts


class Waiter(NamedTuple):
    node: NodeState
    meeting: Meeting
    master: NodeState | None  # the node that its endpoint leads to, if we can tell

    @property
    def location(self) -> tuple[str, ...]:
        meeting = self.meeting
        machine = self.master.plan.address if self.master else meeting["host"]
        return machine, meeting["port"], meeting["backend"], meeting.get("run_id", "")

    @property
    def is_misplaced(self) -> bool:
        """Whether rank 0's endpoint is another machine. Rank 0 always listens on its own."""
        return self.meeting["rank"] == 0 and not self.meeting["is_here"]


def find_deadlock(plan: Plan, nodes: Sequence[NodeState], spec: JobSpec) -> Finding | None:
    pairs = [(node, meeting) for node in nodes for meeting in node.world["waiting"]]
    beyond = next((one for _, one in pairs if (one["rank"] or 0) >= one["sizes"][1]), None)
    if beyond:
        why = f"one has rank {beyond['rank']} in a group of {beyond['sizes'][1]}"
        return Finding(_describe(pairs, why, advise(plan, spec, pairs, True)), SURE_SECONDS)
    for node in () if spec.independent else nodes:
        one = node.world["impossible"]
        if one and one["backend"] == "c10d" and _is_on_a_node(plan, one):
            why = "they come to one rendezvous, which is for one node only"
            return Finding(_describe([(node, one)], why, advise(plan, spec, [(node, one)], True)))
    if not pairs or not all(node.world["is_stuck"] or node.has_ended for node in nodes):
        return None
    named = {meeting["host"]: node for node, meeting in pairs if _names_itself(meeting)}
    known = {node.plan.address: node for node in nodes}
    waiters = [Waiter(node, one, _find_master(node, one, named, known)) for node, one in pairs]
    groups: dict[tuple[str, ...], list[Waiter]] = {}
    for waiter in waiters:
        groups.setdefault(waiter.location, []).append(waiter)
    whole = [group for group in groups.values() if _is_whole(group)]
    if any(group[0].master or group[0].meeting["backend"].startswith("etcd") for group in whole):
        return None
    explained = _explain(waiters, [node for node in nodes if node.has_ended], spec)
    if explained is None:
        return None
    why, hint = explained
    notice = _describe(pairs, why, hint or advise(plan, spec, pairs, True))
    if all(one.master and one.meeting["backend"] != "worker" for one in waiters):
        return Finding(notice, SURE_SECONDS)
    arrivals = [meeting["since"] + node.clock for node, meeting in pairs]
    redial = min(max(arrivals) - min(arrivals), LONGEST_REDIAL)
    return Finding(notice, UNSURE_SECONDS + redial * any(not one.master for one in waiters))


def _is_on_a_node(plan: Plan, meeting: Meeting) -> bool:
    names = {meeting["host"], *meeting["addresses"]}
    return any(names & {node.host, node.address} for node in plan.nodes)


def _names_itself(meeting: Meeting) -> bool:
    """Return whether the endpoint is this machine, under a name that other nodes can use too."""
    return meeting["is_here"] and not meeting["host"].startswith(("localhost", "127.", "::1", "0."))


def _find_master(
    node: NodeState, meeting: Meeting, named: dict[str, NodeState], known: dict[str, NodeState]
) -> NodeState | None:
    if meeting["is_here"]:
        return node
    by_address = (known[address] for address in meeting["addresses"] if address in known)
    return named.get(meeting["host"]) or next(by_address, None)


def _is_whole(group: list[Waiter]) -> bool:
    fewest, most = group[0].meeting["sizes"]
    if group[0].meeting["rank"] is None:
        return len(group) >= fewest
    if any(one.is_misplaced and one.master for one in group):
        return False
    return {one.meeting["rank"] for one in group} >= set(range(min(most, len(group) + 1)))


def _explain(
    waiters: list[Waiter], ended: list[NodeState], spec: JobSpec
) -> tuple[str, str | None] | None:
    """Return the reason for the deadlock, and a hint if there is one for that reason."""
    first = waiters[0].meeting
    for waiter in waiters:
        if waiter.is_misplaced and waiter.master:
            master = waiter.master.plan.host
            why = f"they look for rank 0 on {master}, but it is on {waiter.node.plan.host}"
            is_first = spec.hosts[0].host == master and spec.rank_order != "hostfile"
            option = "--rank-order hostfile" if is_first else f"--master-addr {master}"
            return why, f"launch with {option}, or use $master_addr in the script."
    if spec.independent and not all(one.master for one in waiters):
        return None  # the master may be outside the job, and not yet started
    for waiter in waiters:
        if not waiter.master and len({one.location for one in waiters}) == 1:
            return f"nothing answers at {waiter.meeting['host']}, which is none of the nodes", None
    for part, what in enumerate(("machines", "ports", "rendezvous backends", "rendezvous ids")):
        if len({one.location[part] for one in waiters}) > 1:
            return (
                f"they wait at different {what}" if part < 2 else f"they have different {what}",
                None,
            )
    ranks = Counter(one.meeting["rank"] for one in waiters if one.meeting["rank"] is not None)
    if twice := [rank for rank, times in ranks.items() if times > 1]:
        return f"several of them say that they are rank {twice[0]}", None
    if ended:
        hosts = fold_names(node.plan.host for node in ended)
        alone = "--num_processes 1" if first["flags"].startswith("accelerate") else "--standalone"
        hint = f"run that step on every node. For a step on one node, give its launcher {alone}."
        return f"the command has already ended on {hosts}", hint if first["flags"] else None
    if spec.independent:  # the others may be started from outside the job
        return None
    noun = "rank" if first["backend"] == "worker" else "node"
    wanted = max(one.meeting["sizes"][0] for one in waiters)
    return f"they wait for {count(wanted, noun)}, and the job has {len(waiters)}", None


def _describe(pairs: list[tuple[NodeState, Meeting]], why: str, hint: str) -> Notice:
    lines = fold_by_text((node.plan.host, _settings(meeting)) for node, meeting in pairs)
    lead = f"the workers are not in one world, and can never meet: {why}"
    return Notice("error", "\n  ".join([lead, *first_lines(lines)]), hint)


def _settings(meeting: Meeting) -> str:
    where = f"looks for the master at {meeting['host']}:{meeting['port']}".removesuffix(":")
    size = meeting["sizes"][1]
    if meeting["backend"] == "worker":
        return f"a worker {where}, as rank {meeting['rank']} of {size}"
    launcher, dashes, flags = meeting["flags"].partition(" --")
    given = f"runs with{dashes}{flags}, and " if flags else ""
    role = f"one of {size}" if meeting["rank"] is None else f"node {meeting['rank']} of {size}"
    return f"{launcher} {given}{where}, as {role}"
