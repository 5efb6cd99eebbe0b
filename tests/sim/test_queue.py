import pytest

from tests.sim.queue import run_many


def test_no_starvation_no_deadlock_and_no_gpu_given_twice():
    counts = run_many(range(3))
    assert min(counts[kind] for kind in ("starts", "whole", "returns", "crashes")) > 0


def test_the_simulation_finds_starvation_when_places_are_hidden():
    with pytest.raises(AssertionError, match="starvation"):
        run_many(range(6), shows_places=False)
