"""A few seconds of the simulation of job folders. `make soak` runs 2,000 histories."""

import pytest

from sshlaunch.node.folder import history, place, update
from sshlaunch.plan import jobfolder, ranks
from tests.sim.folders import run_many


def test_jobs_run_their_own_code_find_their_outputs_and_lose_none():
    counts = run_many(range(60))
    kinds = ("continuing starts", "restarts", "removed outputs", "outputs set aside", "spares")
    assert min(counts[kind] for kind in (*kinds, "ranks that found their checkpoints")) > 0


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("owner", "name", "broken", "fault"),
    [
        (ranks, "keep_ranks", lambda *_: ranks.Ranks(), "has left its checkpoint"),
        (place.JobFolder, "is_locked", lambda *_: False, "code|lost"),
        (history.History, "waiting", lambda *_, **__: [], "a hold was passed over"),
        (jobfolder, "overwritten", lambda *_: [], "continues another's work"),
        (update.os, "renames", lambda *_: None, "an output is lost"),
    ],
)
def test_the_simulation_notices_a_missing_safeguard(monkeypatch, owner, name, broken, fault):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=fault):
        run_many(range(500))
