"""A few seconds of the simulation of exchanges. `make soak` runs 2,000 histories."""

import pytest

from sshlaunch.node.folder.ledger import Ledger
from sshlaunch.plan import exchange
from tests.sim.exchange import run_many


def test_the_nodes_have_what_a_shared_disk_would_have():
    counts = run_many(range(60))
    kinds = ("copies", "deletions", "exchanges cut short", "logs of the lowest rank")
    assert min(counts[kind] for kind in kinds) > 10


@pytest.mark.parametrize(
    ("owner", "name", "broken"),
    [(exchange, "_is_deleted", lambda *_: False), (Ledger, "settle", lambda *_: {})],
)
def test_the_simulation_notices_a_missing_safeguard(monkeypatch, owner, name, broken):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match="seed"):
        run_many(range(500))
