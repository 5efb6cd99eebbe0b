"""What is said of a hang, given where the ranks were."""

import pytest

from sshlaunch.diagnose.hang import warn_of_stall
from sshlaunch.diagnose.model import NodeState, Outcome
from sshlaunch.diagnose.verdict import judge
from tests.harness.lifecycle import plan_of, spec_of

C10D = "/venv/lib/python3.11/site-packages/torch/distributed/distributed_c10d.py"
LOADING = {"frames": [("/train.py", 7, "load")]}
REDUCING = {"frames": [("/train.py", 9, "step")], "collective": "all_reduce"}
GATHERING = {"frames": [("/train.py", 3, "log")], "collective": "all_gather"}
IN_ITEM = {"frames": [("/train.py", 9, "step")], "is_waiting": True}
RECEIVING = {"frames": [("/train.py", 9, "step"), (C10D, 1, "recv")]}
LEAVING = {"frames": [("/train.py", 9, "step"), (C10D, 1, "destroy_process_group")]}


def nodes_at(stacks, phase="finished"):
    nodes = []
    for planned, stack in zip(plan_of(len(stacks)).nodes, stacks, strict=True):
        notes = {} if stack is None else {"stall": [{"rank": planned.rank, **stack}]}
        nodes.append(NodeState(planned, {"phase": phase, "stop": {"reason": "hang"}, **notes}))
    return nodes


def verdict_on(nodes):
    return judge(plan_of(len(nodes)), nodes, None, spec_of(len(nodes), hang_timeout=300))


@pytest.mark.parametrize(
    ("stacks", "words"),
    [
        (
            [REDUCING, REDUCING, LOADING],
            "ranks 0-1 wait in all_reduce for rank 2 on node2, which is at train.py:7 in load",
        ),
        ([RECEIVING, {"dump": ""}], "waits in recv for rank 1 on node1, which is not answering"),
        (
            [IN_ITEM, {"code": 0}],
            "in a collective for rank 1 on node1, which has ended with code 0",
        ),
        ([REDUCING, LEAVING], "which is at train.py:9 in step, inside destroy_process_group"),
        ([REDUCING, REDUCING], "every rank is in a collective: ranks 0-1 wait in all_reduce"),
        ([REDUCING, GATHERING], "rank 0 waits in all_reduce and rank 1 waits in all_gather"),
        ([LOADING, LOADING], "no rank waits in a collective; ranks 0-1 on node[0-1] are at train"),
        ([REDUCING, None], "rank 0 waits in all_reduce; there are no stacks from node1"),
    ],
)
def test_who_waits_for_whom(stacks, words):
    outcome = verdict_on(nodes_at(stacks))
    assert (outcome.state, outcome.exit_code, outcome.restartable) == ("failed", 1, True)
    assert words in outcome.report[-1].text
    assert "train.py" in Outcome.from_json(outcome.to_json()).stacks


def test_a_node_that_vanished_is_the_cause_of_the_hang():
    first, second = nodes_at([REDUCING, None])
    outcome = verdict_on([first, NodeState(second.plan, {"phase": "running"}, 0, "no answer")])
    assert (outcome.state, outcome.report[-1].text) == ("lost", "node1: lost: no answer")


def test_the_warning_waits_for_every_node():
    assert warn_of_stall(nodes_at([REDUCING, None], "running"), 600) is None
    warning = warn_of_stall(nodes_at([REDUCING, LOADING], "running"), 600)
    assert "for 5m, and --hang-timeout stops the job at 10m: rank 0 waits" in warning.text
