"""Which variables a program is seen to set, without running it."""

import sys
import textwrap

import pytest

from sshlaunch.hook.warm.scan import Scan
from sshlaunch.hook.warm.variables import ALL


def scan(folder, text, **modules):
    for name, source in modules.items():
        path = folder / f"{name.replace('_in_', '/')}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
    found = Scan([str(folder), str(folder / "site-packages"), *sys.path])
    found.read_source(text.replace("; ", "\n").encode(), "main.py", "", True)
    return found


@pytest.mark.parametrize(
    ("above", "names"),
    [
        ("os.environ['A'] = '1'", {"A"}),
        ("from os import environ; del environ['A']", {"A"}),
        ("os.environ.setdefault('A', '1'); os.environ.pop('B', None)", {"A", "B"}),
        ("os.environ.update({'A': '1'}, B='2'); os.putenv('C', '3')", {"A", "B", "C"}),
        ("if rare:\n os.environ['A'] += '1'", {"A"}),
        ("os.environ[name] = '1'", {ALL}),
        ("os.environ.update(config)", {ALL}),
        ("os.environ |= config", {ALL}),
        ("apply(os.environ)", {ALL}),
        ("env = os.environ", {ALL}),
        ("from os import environ as env", {ALL}),
        ("dotenv.load_dotenv()", {ALL}),
        ("exec(text)", {ALL}),
        ("[name for name in os.environ]; run(env=os.environ); log.info('%s', os.environ)", set()),
        ("try:\n import optional_extra\nexcept ImportError:\n pass", set()),
        ("print(os.environ['A'], os.environ.get('B'), 'C' in os.environ, {**os.environ})", set()),
        ("def unused():\n os.environ['A'] = '1'", set()),
        ("def inner():\n os.environ['A'] = '1'\ndef outer():\n inner()\nouter()", {"A"}),
        ("def load():\n import torch\nos.environ['A'] = '1'", {"A"}),
        ("if rare:\n import torch\nos.environ['A'] = '1'", {"A"}),
        ("os.environ['SAME'] = 'value'; os.environ.setdefault('SAME', 'other')", set()),
        ("os.environ['SAME'] = 'other'", {"SAME"}),
    ],
)
def test_settings_above_the_import(tmp_path, monkeypatch, above, names):
    monkeypatch.setenv("SAME", "value")
    assert set(scan(tmp_path, f"import os, sys; {above}; import torch").early) == names


def test_settings_below_the_import_count_only_for_later_imports(tmp_path):
    text = "def setup():\n os.environ['A'] = '1'\nfrom torch import nn; os.environ['B'] = '1'"
    found = scan(tmp_path, text)
    assert (found.early, set(found.late), found.imported) == ({}, {"A", "B"}, {"torch"})


def test_the_users_modules_are_followed_up_to_their_own_import_of_torch(tmp_path):
    found = scan(
        tmp_path,
        "from proj.train import main; import never_reached",
        proj_in___init__="from . import settings",
        proj_in_settings="import os\ndef apply():\n os.environ['A'] = '1'",
        proj_in_train="from .settings import apply as go\ngo()\nimport torch",
        never_reached="import os\nos.environ['B'] = '1'",
    )
    assert found.early == {"A": str(tmp_path / "proj/settings.py")}


def test_a_folder_that_the_script_adds_to_the_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "sys.path.insert(0, os.path.join(here, 'src')); import model; import torch"
    found = scan(tmp_path, text, src_in_model="import os\nos.environ['A'] = '1'")
    assert set(found.early) == {"A"}


def test_of_an_installed_package_only_plain_settings_count(tmp_path):
    source = "import os\nos.environ['A'] = '1'\nos.environ[name] = '1'"
    found = scan(tmp_path, "import fast, json", **{"site-packages_in_fast": source})
    assert (set(found.early), found.imported) == ({"A"}, {"fast"})
