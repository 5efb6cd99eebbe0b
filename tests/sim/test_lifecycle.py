"""A few seconds of the simulation. `make soak` runs 100,000 histories."""

import pytest

from sshlaunch.coordinator.lifecycle import decide, model
from tests.sim import lifecycle


def test_no_history_breaks_an_invariant():
    counts = lifecycle.run_histories(range(1000))
    assert counts["violations"] == 0
    assert counts["starts on a spare"] > 10
    assert min(counts["restarts"], counts["verdicts that name a node as not reached"]) > 30


@pytest.mark.parametrize(
    ("module", "name", "broken"),
    [
        pytest.param(lifecycle, "objection_to_start", lambda *_: None, marks=pytest.mark.slow),
        (model.Attempt, "is_superseded", False),
        (decide, "published", lambda statuses: None),
    ],
)
def test_the_simulation_notices_a_missing_safeguard(monkeypatch, module, name, broken):
    monkeypatch.setattr(module, name, broken)
    assert any(lifecycle.run_histories([seed])["violations"] for seed in range(20_000))
