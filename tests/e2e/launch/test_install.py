"""The installed product, outside the checkout."""

import re

import pytest

from tests.harness.pythons import assert_install_runs_the_main_job


@pytest.mark.slow
def test_a_wheel_runs_the_main_job(local):
    assert_install_runs_the_main_job(local, "wheel")


def test_help_imports_neither_asyncssh_nor_torch(local):
    shown = local.call("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert "fsdp-plan" in shown.stdout
    assert " typer" in shown.stderr
    assert not re.search(r"\| +(asyncssh|torch)\b", shown.stderr)
