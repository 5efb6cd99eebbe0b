"""The Trainer, warm and cold."""

import pytest

from tests.frameworks import venvs
from tests.warm.programs import compare
from tests.warm.training import OTHER_PYTHON, TRAINER


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    "preload", [[], ["--preload=transformers.trainer", "--preload=accelerate"]]
)
def test_the_trainer_both_ways(local, preload):
    python = OTHER_PYTHON or venvs.ensure("trainer") / "bin/python"
    warm = compare(local, {"Trainer": TRAINER}, "--python", python, *preload)
    assert (warm.stdout.count("sum"), warm.lines[-1]) == (2, "status 0"), warm
