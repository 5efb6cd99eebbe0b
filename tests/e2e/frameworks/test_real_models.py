"""sshlaunch.fsdp on models that were not written for it."""

import json

import pytest

from tests.e2e.frameworks import venvs
from tests.harness.launcher import ROOT

SCRIPT = ROOT / "tests/e2e/frameworks/shard_real_models.py"


@pytest.mark.timeout(3600)
def test_the_finest_policy_is_safe_on_hugging_face_models(lab):
    python = venvs.ensure("trainer") / "bin/python"
    run = lab.run("--python", python, "-x", f"PYTHONPATH={ROOT}", SCRIPT)
    results = list(map(json.loads, run.lines))
    assert len(results) == 6 * 2 * 2  # models, versions of FSDP, ranks
    for result in results:
        assert result["world"] == 2
        assert result["units"] > 5
        assert result["error"] < 1e-5, result
