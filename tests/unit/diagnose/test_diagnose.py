"""Histories that are hard to stage, replayed as the statuses that nodes would send."""

import pytest

from sshlaunch.diagnose.model import NodeState
from sshlaunch.diagnose.stacks import NodeStacks, format_stacks
from sshlaunch.diagnose.verdict import judge
from sshlaunch.node.job import oom
from sshlaunch.plan.describe import rank_table
from sshlaunch.spec.build import build_spec
from tests.harness.plans import plan_of


def error(text, **more):
    kind, _, message = text.partition(": ")
    return {"type": kind, "message": message, "traceback": text, **more}


def verdict(*records, clocks=None):
    plan = plan_of(len(records))
    states = [
        NodeState(
            node,
            {
                "phase": "finished",
                "stop": {"reason": "failure"},
                "ranks": [{"rank": node.rank, **one}],
            },
            clocks[node.rank] if clocks else 0.0,
        )
        for node, one in zip(plan.nodes, records, strict=True)
    ]
    return judge(plan, states, None)


RESET = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer"
VICTIM = {"code": 1, "ended": 5.5, "error": error(RESET, at=5.0)}
STOPPED = {"code": -15, "ended": 9.0, "signalled": True}
ABORTED = {"code": -6, "ended": 5.0, "tail": "Watchdog caught collective operation timeout"}


@pytest.mark.parametrize(
    ("culprit", "status", "words"),
    [
        ({"code": 3, "ended": 8.0}, 3, "exited with code 3"),
        ({"code": -11, "ended": 8.0}, 139, "killed by SIGSEGV"),
        ({"code": -9, "ended": 8.0, "oom": True}, 137, "out-of-memory killer"),
        ({**STOPPED, "left": 4.9, "error": error("KeyError: x", in_flight=True)}, 1, "raised Key"),
        ({**STOPPED, "error": error("KeyError: x", in_flight=True)}, 1, "was handling KeyError"),
        ({**STOPPED, "error": error("SystemExit: 4", in_flight=True, code=4)}, 4, "code 4"),
        ({"code": 0, "ended": 4.9}, 1, "code 0 early"),
        ({"code": 0, "left": 4.9, "ended": 8.0}, 1, "code 0 early"),
        ({**STOPPED, "left": 4.9}, 1, "left the process group"),
    ],
)
@pytest.mark.parametrize("victim", [VICTIM, ABORTED])
def test_evidence_outranks_time(victim, culprit, status, words):
    outcome = verdict(victim, STOPPED, culprit)
    assert outcome.exit_code == status
    assert outcome.report[-1].text.startswith("rank 2 on gpu03")
    assert words in outcome.report[-1].text


@pytest.mark.parametrize(("failed_at", "status"), [(4.0, 5), (6.0, 0)])
def test_with_end_with_master_a_worker_may_fail_only_after_node_0_has_ended(failed_at, status):
    plan, ahead = plan_of(2), 100.0  # the worker's clock is ahead
    failure = {"reason": "failure", "at": failed_at + ahead}
    statuses = [
        {"phase": "finished", "code": 0, "ended": 5.0},
        {"phase": "finished", "code": 5, "ended": failure["at"], "stop": failure},
    ]
    nodes = list(map(NodeState, plan.nodes, statuses, (1.0, 1.0 - ahead)))
    spec = build_spec({"local": 2, "shell": "true", "end_with_master": True})
    outcome = judge(plan, nodes, None, spec)
    assert outcome.exit_code == status
    assert ("gpu02 failed only after node 0" in outcome.report[0].text) == (status == 0)


def test_a_rank_that_finished_or_was_handling_something_is_not_blamed_for_a_real_failure():
    handling = {**STOPPED, "error": error("ImportError: optional", in_flight=True)}
    assert verdict({"code": 0, "ended": 1.0}, handling, {"code": 7, "ended": 8.0}).exit_code == 7
    assert verdict(VICTIM, handling, {"code": 0, "ended": 4.9}).report[-1].text.startswith("rank 2")


def test_after_a_timeout_the_odd_stack_is_blamed_and_a_majority_is_not():
    waiting, odd = ({**STOPPED, "where": [["/t.py", 1, name]]} for name in ("step", "load"))
    assert verdict(ABORTED, waiting, odd, waiting).report[-1].text.startswith("rank 2 ")
    assert verdict(ABORTED, waiting, waiting, waiting).report[-1].text.startswith("rank 0 ")


def test_a_rank_whose_teardown_waits_for_a_collective_has_not_left_early():
    leaving = {**STOPPED, "left": 1.0, "where": [["/t.py", 9, "destroy_process_group"]]}
    assert "left the process group early" in verdict(ABORTED, leaving).report[-1].text
    assert "every rank" in verdict(ABORTED, {**leaving, "is_waiting": True}).report[-1].text


def test_time_breaks_ties_on_the_coordinators_clock():
    first, second = {"code": 3, "ended": 1000.0}, {"code": 4, "ended": 2.0}
    assert verdict(first, second, clocks=[-999.0, 0.0]).exit_code == 3


def test_only_a_recent_kill_by_the_kernel_is_evidence(tmp_path, monkeypatch):
    counter = tmp_path / "memory.events"
    counter.write_text("oom 9\noom_kill 4\n")
    monkeypatch.setattr(oom, "_counter_files", lambda _: [str(tmp_path / "absent"), str(counter)])
    watch = oom.OomWatch()
    assert not watch.killed_lately()
    counter.write_text("oom 9\noom_kill 5\n")
    watch.sample()
    assert watch.killed_lately()
    for _ in range(oom.SAMPLES):
        watch.sample()
    assert not watch.killed_lately()


def test_screens_for_64_nodes_fold_to_fit_80_columns():
    report = verdict(*[VICTIM] * 40, {"code": 3, "ended": 8.0}, *[STOPPED] * 23).report
    assert report[0].text == "ranks 0-39,41-63 on gpu[01-40,42-64] ended as a consequence"
    table = rank_table(plan_of(64)).splitlines()
    assert (len(table), "gpu[02-64]" in table[2], max(map(len, table)) <= 80) == (3, True, True)
    nodes = [
        NodeStacks(
            f"gpu{n + 1:02}", f"/home/{n}", [{"rank": n, "frames": [[f"/home/{n}/t.py", 1, name]]}]
        )
        for n, name in enumerate(["all_reduce"] * 63 + ["load_batch"])
    ]
    assert format_stacks(nodes).splitlines()[-2:] == [
        *("ranks 0-62 on gpu[01-63]: all_reduce", "rank 63 on gpu64: load_batch")
    ]
