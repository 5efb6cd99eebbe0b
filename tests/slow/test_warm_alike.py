"""Every small program, warm and cold."""

import pytest

from tests.warm.programs import PROGRAMS, compare
from tests.warm.training import OTHER_PYTHON, TRAINING

pytestmark = pytest.mark.timeout(900)
PYTHON = ["--python", OTHER_PYTHON] if OTHER_PYTHON else []


@pytest.mark.parametrize("third", range(3))
def test_a_warm_job_cannot_be_told_from_a_cold_one(local, third):
    compare(local, dict(list(PROGRAMS.items())[third::3]), *PYTHON)


@pytest.mark.parametrize("name", TRAINING)
def test_training_both_ways(local, name):
    warm = compare(local, {name: TRAINING[name]}, *PYTHON)
    assert (warm.lines[-2][:3], warm.lines[-1]) == ("sum", "status 0"), warm
