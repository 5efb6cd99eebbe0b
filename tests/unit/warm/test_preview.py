"""What is seen of a program without running it, and which variables a warm process keeps."""

import pytest

from sshlaunch.warm.node.preview import Preview
from sshlaunch.warm.node.variables import for_parent


def preview(folder, text, **modules):
    for name, source in modules.items():
        path = folder / f"{name.replace('_in_', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(source)
    found = Preview([str(folder)], ["heavy.part"])
    found.read_text(text, "main.py", is_main=True)
    return found


@pytest.mark.parametrize(
    ("above", "names"),
    [
        ("os.environ['A'] = '1'", {"A"}),
        ('os.environ["A"]=value  # why', {"A"}),
        ("os.environ.setdefault('A', '1')", {"A"}),
        ("if rare:\n    os.environ['A'] = '1'", {"A"}),
        ("# os.environ['A'] = '1'", set()),
        ("print(os.environ['A'], os.environ.get('B')); os.environ['C'] == '1'", set()),
        ("os.environ['CUDA_VISIBLE_DEVICES'] = '1'; os.environ['MASTER_PORT'] = '1'", set()),
        ("os.environ['SAME'] = 'value'; os.environ.setdefault('SAME', 'other')", set()),
        ("os.environ['SAME'] = 'other'", {"SAME"}),
    ],
)
def test_settings_above_the_import(tmp_path, monkeypatch, above, names):
    monkeypatch.setenv("SAME", "value")
    assert set(preview(tmp_path, f"import os, sys\n{above}\nimport torch").early) == names


def test_settings_below_the_import_count_only_for_later_imports(tmp_path):
    found = preview(tmp_path, "from torch import nn\nos.environ['B'] = '1'")
    assert (found.early, found.late, found.uses_torch) == ({}, {"B": "main.py"}, True)


def test_the_users_modules_are_followed_up_to_their_own_import_of_torch(tmp_path):
    found = preview(
        tmp_path,
        "from proj import train as t\nimport never_reached",
        proj_in___init__="import os\nos.environ['A'] = '1'\ndef f():\n os.environ['B'] = '1'",
        proj_in_train="import proj, torch",
        never_reached="import os\nos.environ['C'] = '1'",
    )
    assert (set(found.early), set(found.late), found.uses_torch) == ({"A"}, {"B"}, True)


@pytest.mark.parametrize(
    ("text", "uses_torch"),
    [("import json, heavy", True), ("from trl import SFTTrainer", True), ("print('torch')", False)],
)
def test_whether_it_uses_torch(tmp_path, text, uses_torch):
    assert preview(tmp_path, text).uses_torch == uses_torch


def test_a_warm_process_has_every_variable_but_those_of_one_launch():
    lasting = {"TRITON_DEBUG": "1", "LOCAL_DATA": "/data", "RANKING": "a", "TOKEN": "s3cret"}
    own = {"RANK": "1", "PET_NNODES": "2", "CUDA_VISIBLE_DEVICES": "0", "_SSHLAUNCH_SCRATCH": "/j"}
    kept = for_parent({**lasting, **own, "PATH": "/j/shims:/bin", "PYTHONPATH": "/j/hook:lib"})
    assert kept == {**lasting, "PATH": "/bin", "PYTHONPATH": "lib"}
