"""Tables of events, replayed against a fake clock. Each row is an event and what must follow."""

import pytest

from sshlaunch.coordinator.lifecycle import model
from sshlaunch.coordinator.lifecycle.decide import begin, decide
from sshlaunch.coordinator.lifecycle.model import (
    Found,
    LaunchFailed,
    LaunchPrepared,
    LaunchWaits,
    MarksSeen,
    StopRequested,
)
from sshlaunch.diagnose.verdict import stopped_by_user
from sshlaunch.wire.errors import LoginRefused, Refused, Unreachable
from tests.harness.lifecycle import node, plan_of, spec_of

FIRST, SECOND = plan_of(2), plan_of(2, 1)
NEWER = [5000, "other"]
LOST = Unreachable("node1: no route to host")


def ended(**more):
    """Node 0 has failed, and node 1 was stopped for it."""
    return [node("finished", "failure", code=7, **more), node("finished", "peer", **more)]


def with_verdict(reports, verdict):
    return [one._replace(status={**one.status, "result": verdict}) for one in reports]


RUNNING = [node(), node()]
DOWN = node()._replace(reachable=False)
VERDICT = {"state": "failed", "exit_code": 7, "report": [], "unreached": [], "gpu_usage": []}
STOPPED = stopped_by_user(143).to_json()
LAUNCH = [([], ["launch 0"]), (LaunchPrepared(1, FIRST), ["start 0"]), (RUNNING, ["running"])]
RESTART = (ended(), ["restarting", "conclude 0", "conclude 1", "launch 1"])

# A list is what the nodes report, a number is seconds of the same, and `("sleep", N)` is our own.
TABLES = {
    "a foreground success needs no round trip": (
        {},
        [*LAUNCH, ([node("finished"), node()], []), ([node("finished")] * 2, ["exit 0"])],
    ),
    "a failure stops the others, and its verdict is left on the nodes": (
        {},
        [
            *LAUNCH,
            ([node("stopping", "failure"), node()], ["stop 0", "stop 1"]),
            (ended(), ["conclude 0", "conclude 1"]),
            (with_verdict(ended(), VERDICT), ["exit 7"]),
        ],
    ),
    "the verdict that the lowest node kept beats our own": (
        {},
        [
            *LAUNCH,
            (ended(), ["conclude 0", "conclude 1"]),
            (with_verdict(ended()[:1], STOPPED) + with_verdict(ended()[1:], VERDICT), ["exit 143"]),
        ],
    ),
    "an order is repeated until it has had its effect": (
        {},
        [*LAUNCH, (StopRequested(130), ["stop 0", "stop 1"]), (2, []), (2, ["stop 0", "stop 1"])],
    ),
    "a stop before the start cancels the launch": (
        {},
        [LAUNCH[0], (StopRequested(130), ["cancel", "exit 130"]), (LAUNCH[1][0], [])],
    ),
    "a first launch that fails is not tried again": (
        {"wait": True},
        [LAUNCH[0], (LaunchFailed(1, LOST), ["exit 255"])],
    ),
    "a wait for GPUs outlasts a lost link, but not a refusal": (
        {"wait": True},
        [
            LAUNCH[0],
            (LaunchWaits(1), []),
            (LaunchFailed(1, LOST), []),
            (1, ["launch 0"]),
            (LaunchFailed(2, Refused("port 1 is taken")), ["exit 125"]),
        ],
    ),
    "a first restart comes at once, and is tried until the login is refused": (
        {"max_restarts": 1},
        [
            *LAUNCH,
            RESTART,
            (LaunchFailed(2, LOST), []),
            (1, ["launch 1"]),
            (LaunchFailed(3, LoginRefused("no")), ["conclude 0", "conclude 1", "mark 0", "mark 1"]),
        ],
    ),
    "a stop that we slept through is seen before the start": (
        {"max_restarts": 1, "detach": True},
        [
            *LAUNCH,
            RESTART,
            (("sleep", 3600), []),
            (
                MarksSeen({"stopped": 143}),
                ["cancel", "conclude 0", "conclude 1", "mark 0", "mark 1"],
            ),
            (with_verdict(ended(marks={"stopped": 143}), STOPPED), ["exit 143"]),
        ],
    ),
    "a stop between attempts names the node that has not confirmed it": (
        {"max_restarts": 1},
        [
            *LAUNCH,
            RESTART,
            (
                StopRequested(143, hurry=True),
                ["cancel", "conclude 0", "conclude 1", "mark 0", "mark 1"],
            ),
            ([with_verdict(ended(marks={"stopped": 143}), STOPPED)[0], ended()[1]], []),
            (1, ["exit 143 without node1"]),
        ],
    ),
    "the timeout ends a restart that waits for GPUs": (
        {"max_restarts": 1, "timeout": 60},
        [
            *LAUNCH,
            RESTART,
            (59.5, []),
            (0.5, ["cancel", "conclude 0", "conclude 1", "mark 0", "mark 1"]),
        ],
    ),
    "our own sleep is no silence of a node": (
        {"orphan_timeout": 10},
        [
            *LAUNCH,
            ([node(), DOWN], []),
            (("sleep", 3600), []),
            (8, []),
            (2, ["stop 0", "stop 1"]),
        ],
    ),
    "a detached job goes on out of our reach": (
        {"detach": True, "orphan_timeout": 10},
        [*LAUNCH, ([DOWN, DOWN], []), (100, [])],
    ),
    "an older coordinator leaves the restart to the newer, and follows it": (
        {"max_restarts": 1, "detach": True},
        [
            *LAUNCH,
            (ended(epoch=NEWER), ["restarting"]),
            (30, []),
            (ended(epoch=NEWER, marks={"latest": SECOND.nodes[0].folder}), ["search"]),
            (Found(FIRST), []),
            (3, ["search"]),
            (Found(SECOND), ["watch 1"]),
        ],
    ),
    "an older coordinator steps in when the newer has gone": (
        {"max_restarts": 1, "detach": True},
        [
            *LAUNCH,
            ([node(epoch=NEWER)] * 2, []),
            ([node(epoch=NEWER, steered=False)] * 2, ["steer 0", "steer 1"]),
        ],
    ),
    "a successor without the variables cannot restart": (
        {"max_restarts": 1, "detach": True, "role": "successor"},
        [
            (ended(steered=False), ["running", "steer 0", "steer 1"]),
            (ended(has_restart_data=False), ["conclude 0", "conclude 1", "mark 0", "mark 1"]),
        ],
    ),
    "a successor with the variables restarts": (
        {"max_restarts": 1, "detach": True, "role": "successor"},
        [
            (RUNNING, ["steer 0", "steer 1", "running"]),
            (ended(has_restart_data=True), RESTART[1]),
        ],
    ),
    "output that we hold back is no silence": (
        {"idle_warning": 5},
        [*LAUNCH, ([node()._replace(held=True)] * 2, []), (60, []), (RUNNING, []), (5, ["stacks"])],
    ),
    "a bystander waits for the frozen coordinator": (
        {"max_restarts": 1, "detach": True, "role": "observer"},
        [(ended(steered=False), ["running", "restarting"]), (1000, [])],
    ),
}


WORDS = (model.Say, model.Stopping)


def in_words(action):
    match action:
        case model.Send(rank, order):
            return f"{type(order).__name__.lower().removesuffix('job')} {rank}"
        case model.Launch(_, attempt):
            return f"launch {attempt}"
        case model.Start(plan) | model.Watch(plan):
            return f"{type(action).__name__.lower()} {plan.attempt}"
        case model.Announce(state):
            return state
        case model.Finish(outcome):
            return f"exit {outcome.exit_code}" + "".join(f" without {x}" for x in outcome.unreached)
    return {model.CancelLaunch: "cancel", model.Search: "search", model.ShowStacks: "stacks"}[
        type(action)
    ]


@pytest.mark.parametrize("name", TABLES)
def test_table(name):
    options, rows = TABLES[name]
    options, now, reports = {"role": "launcher", "idle_warning": 0, **options}, 1000.0, []
    role = options.pop("role")
    state, _ = begin(spec_of(2, **options), role, "us", None if role == "launcher" else FIRST, None)
    for number, (happens, expected) in enumerate(rows):
        if isinstance(happens, list):
            reports = [one._replace(name=f"node{rank}") for rank, one in enumerate(happens)]
            steps = [(0, model.Observed(reports))]
        elif isinstance(happens, int | float):
            steps = [(0.5, model.Observed(reports))] * round(happens * 2)
        elif happens[0] == "sleep":
            steps = [(happens[1], model.Observed(reports))]
        else:
            steps = [(0, happens)]
        actions = []
        for seconds, event in steps:
            now += seconds
            actions += decide(state, event, now)
        done = [in_words(action) for action in actions if not isinstance(action, WORDS)]
        assert done == expected, f"row {number}"
