"""Every small program, warm and cold."""

import pytest

from tests.e2e.warm.programs import PROGRAMS, compare, pick
from tests.e2e.warm.training import OTHER_PYTHON, TRAINING

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
PYTHON = ["--python", OTHER_PYTHON] if OTHER_PYTHON else []


# Each of these has variables of its own, and so needs a warm process of its own.
APART = [name for name, program in PROGRAMS.items() if "=" in program.command]
OTHERS = [name for name in PROGRAMS if name not in APART]


@pytest.mark.parametrize("names", [OTHERS[::2], OTHERS[1::2], APART[:2], APART[2:]])
def test_a_warm_job_cannot_be_told_from_a_cold_one(local, names):
    compare(local, pick(*names), *PYTHON)


@pytest.mark.parametrize("name", TRAINING)
def test_training_both_ways(local, name):
    warm = compare(local, {name: TRAINING[name]}, *PYTHON)
    assert (warm.lines[-2][:3], warm.lines[-1]) == ("sum", "status 0"), warm
