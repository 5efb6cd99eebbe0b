"""The Trainer, warm and cold."""

import pytest

from tests.e2e.frameworks import venvs
from tests.e2e.warm.programs import compare
from tests.e2e.warm.training import OTHER_PYTHON, TRAINER


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "preload", [[], ["--preload=transformers.trainer", "--preload=accelerate"]]
)
def test_the_trainer_both_ways(local, preload):
    python = OTHER_PYTHON or venvs.ensure("trainer") / "bin/python"
    warm = compare(local, {"Trainer": TRAINER}, "--python", python, *preload)
    assert (warm.stdout.count("sum"), warm.lines[-1]) == (2, "status 0"), warm
