import os

import pytest


@pytest.fixture(autouse=True)
def clean_launcher(tmp_path, monkeypatch):
    """A spec depends on the folder and the variables, so each test gets its own."""
    for name in list(os.environ):
        if name not in ("PATH", "PYTEST_CURRENT_TEST"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
