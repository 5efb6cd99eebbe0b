"""Whether the job trains one model, or a separate one on each node.

Nodes that train separately also exit with 0, so we judge by which processes stepped an optimizer,
and in which process group. Each separate run has its own rank 0. Data preparation steps no
optimizer, and a single-node step of a script has only one rank 0, so both are healthy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from sshlaunch.diagnose.advice import MUTE_ADVICE, advise
from sshlaunch.diagnose.model import NodeState
from sshlaunch.notice import Notice, count, fold_by_text
from sshlaunch.plan.build import starts_ranks
from sshlaunch.plan.model import Plan
from sshlaunch.spec.checks import how_to_allow
from sshlaunch.spec.model import JobSpec
from sshlaunch.wire.status import Trainer

OR_INDEPENDENT = (
    f"\nIf they are meant to train apart, add --independent, or {how_to_allow('apart')}"
)

Trainers = list[tuple[NodeState, Trainer]]


def find_split(plan: Plan, nodes: Sequence[NodeState], spec: JobSpec) -> Notice | None:
    """Find workers that have trained apart for a minute, and that are sure never to meet.

    A process in no group may yet join one, and ranks may average their weights only now and then.
    But a group is a choice, and so is a library's decision to exchange nothing.
    """
    trainers = [(node, one) for node in nodes for one in node.world["trainers"]]
    firm = [
        (node, one)
        for node, one in trainers
        if one.get("is_lasting")
        and (one["is_sure"] if one["is_mute"] else one["is_grouped"] or one["library"])
    ]
    is_mixed = len({one["is_mute"] for _, one in trainers}) > 1
    return None if _is_meant(spec) or is_mixed else _judge(plan, firm, spec)


def review_world(plan: Plan, nodes: Sequence[NodeState], spec: JobSpec | None) -> Notice | None:
    """Check at the end. A job with no optimizer is judged by whether a group spanned two nodes."""
    if _is_meant(spec):
        return None
    if trainers := [(node, one) for node in nodes for one in node.world["trainers"]]:
        return _judge(plan, [pair for pair in trainers if not _is_small_fit(*pair)], spec)
    if any(map(_groups_with_others, nodes)):
        return None
    joined = ([(node, one) for one in node.world["joined"] if one["rank"] == 0] for node in nodes)
    firsts = [pairs[-1] for pairs in joined if pairs]
    return _describe(plan, firsts, spec) if len(firsts) > 1 else None


def _is_meant(spec: JobSpec | None) -> bool:
    return spec is not None and (spec.independent or "apart" in spec.allow)


def _judge(plan: Plan, trainers: Trainers, spec: JobSpec | None) -> Notice | None:
    firsts = [(node, one) for node, one in trainers if one["rank"] == 0]
    firsts = [(node, one) for node, one in firsts if not _is_shared(node, one, firsts)]
    # On one node, a script may well start several runs side by side, each with its own torchrun.
    ranks = [
        one for _, one in firsts if one["is_rank"] and (starts_ranks(plan) or not one["is_grouped"])
    ]
    if len({node.plan.rank for node, _ in firsts}) > 1 or len(ranks) > 1:
        return _describe(plan, firsts, spec)
    if len(trainers) > 1 and all(one["is_mute"] for _, one in trainers):
        first = trainers[0][1]
        text = (
            f"the workers train apart: they are in one process group of {first['size']} ranks, but"
            " step their optimizers without exchanging anything"
        )
        hint = MUTE_ADVICE.get(first["library"], MUTE_ADVICE[""]) + OR_INDEPENDENT
        return Notice("error", text, hint)
    return None


def _groups_with_others(node: NodeState) -> list[Trainer]:
    """Return the node's memberships of groups that had ranks on other nodes too."""
    here = Counter(one["size"] for one in node.world["joined"])
    return [one for one in node.world["joined"] if here[one["size"]] < one["size"]]


def _is_small_fit(node: NodeState, fit: Trainer) -> bool:
    """Whether it is a short run with no group, before or after the nodes have worked together."""
    return not (fit["is_grouped"] or fit.get("is_lasting")) and any(
        group.get("has_trained") or group.get("since", 0) > fit.get("since", 0)
        for group in _groups_with_others(node)
    )


def _is_shared(node: NodeState, first: Trainer, firsts: Trainers) -> bool:
    """Return whether the nodes of all other runs took part in this run, the main training."""

    def took_part(other: NodeState) -> bool:
        ranks = [one["rank"] for one in other.world["joined"] if one["size"] == first["size"]]
        return bool(ranks) and 0 not in ranks

    others = [other for other, _ in firsts if other is not node]
    return bool(others) and all(map(took_part, others))


def _describe(plan: Plan, firsts: Trainers, spec: JobSpec | None) -> Notice:
    lead = "the workers are not in one world"
    lead += ": each of these trains a model of its own" if "is_mute" in firsts[0][1] else ""
    lines = fold_by_text((node.plan.host, _situation(one)) for node, one in firsts)
    hint = advise(plan, spec, firsts, firsts[0][1]["is_grouped"]) + OR_INDEPENDENT
    return Notice("error", "\n  ".join([lead, *lines]), hint)


def _situation(one: Trainer) -> str:
    if not one["is_grouped"]:
        return f"{one['program'] or 'a worker'} steps an optimizer, and is in no process group"
    world = f"a worker is in a world of {count(one['size'], 'rank')}"
    launcher, dashes, flags = one["flags"].partition(" --")
    return f"{launcher} runs with{dashes}{flags}, so {world}" if flags else world
