"""Every small program, warm and cold."""

import pytest

from tests.warm.programs import PROGRAMS, compare


@pytest.mark.timeout(900)
def test_a_warm_job_cannot_be_told_from_a_cold_one(local):
    compare(local, list(PROGRAMS))
