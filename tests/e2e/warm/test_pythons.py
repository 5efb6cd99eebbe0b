"""A fork leans on how the interpreter starts and ends. This tries each Python that pyenv has.

torch is a stand-in here, with only what the warm process asks of it.
"""

from pathlib import Path

import pytest

from tests.e2e.warm.programs import compare, pick

pytestmark = pytest.mark.slow

PYTHONS = [
    path
    for path in sorted(Path.home().glob(".pyenv/versions/3.*/bin/python"))
    if int(path.parts[-3].split(".")[1]) >= 8
]
TORCH = """
import types
default_generator = types.SimpleNamespace(seed=bool)
cuda = types.SimpleNamespace(is_initialized=bool)
"""
NAMES = ["exit", "a module", "text", "a link to a script", "a message as the status", "interrupted"]


@pytest.mark.parametrize("python", PYTHONS, ids=lambda path: path.parts[-3])
def test_programs_both_ways(local, python):
    local.call("-m", "venv", "--without-pip", "venv", program=[python])
    (packages,) = local.folder.glob("venv/lib/python3.*/site-packages")
    local.write(packages / "torch/__init__.py", TORCH)
    for name in ("_dynamo", "distributed/argparse_util", "distributed/launcher/api"):
        local.write(packages / f"torch/{name}.py", "")
    # From 3.13 on, a cold traceback also shows the text after -c.
    names = [name for name in NAMES if name != "text" or int(python.parts[-3].split(".")[1]) < 13]
    warm = compare(local, pick(*names), "--python", local.folder / "venv/bin/python")
    assert "cold" not in warm.stderr
