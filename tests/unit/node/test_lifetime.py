"""When an agent stops its job by itself, and when it exits."""

import pytest

from sshlaunch.node.agent.lifetime import Sight, is_needed, reason_to_stop

RUNNING, ENDED = {"phase": "running"}, {"phase": "finished", "started": True}


def sight(steering=(), watching=(), unsteered=0):
    return Sight(60, [*steering, *watching], list(steering), unsteered)


@pytest.mark.parametrize(
    ("status", "seen", "reason"),
    [
        (RUNNING, sight([59]), None),
        (RUNNING, sight([61, 1]), None),
        (RUNNING, sight([61], watching=[0]), "orphaned"),
        (RUNNING, sight(unsteered=9), None),
        (RUNNING, sight(watching=[0], unsteered=11), "orphaned"),
        ({**RUNNING, "detached": True}, sight(unsteered=1e6), None),
        ({"phase": "preparing"}, sight([1]), None),
        ({"phase": "preparing"}, sight(), "lost"),
    ],
)
def test_only_a_coordinator_that_steers_keeps_a_foreground_job_alive(status, seen, reason):
    assert (reason_to_stop(status, seen) or {}).get("reason") == reason


@pytest.mark.parametrize(
    ("status", "seen", "has_record", "is_safe", "stays"),
    [
        (ENDED, sight(watching=[59]), True, True, True),
        (ENDED, sight(watching=[61]), True, True, False),
        (ENDED, sight(unsteered=59), True, False, True),
        (ENDED, sight(unsteered=61), True, False, False),
        ({**ENDED, "detached": True}, sight(unsteered=1e6), True, False, True),
        (ENDED, sight(unsteered=9), False, False, True),
        (ENDED, sight(unsteered=11), False, False, False),
        ({"phase": "finished"}, sight(), False, False, False),
    ],
)
def test_it_stays_while_it_alone_has_an_awaited_result(status, seen, has_record, is_safe, stays):
    assert is_needed(status, seen, has_record, lambda: is_safe) == stays
