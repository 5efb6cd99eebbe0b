"""`sshlaunch fsdp-plan`. Most cases run in this process, where torch is already loaded."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sshlaunch.cli.app import app
from sshlaunch.fsdp import by_size, by_type, hybrid, per_expert
from sshlaunch.wire.errors import InputError
from tests.unit.fsdp.models import EXAMPLES

SMALL = f"{EXAMPLES}/fsdp_model.py:small"
LARGE = f"{EXAMPLES}/fsdp_model.py:large"


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    runner = CliRunner()
    yield lambda *words: runner.invoke(app, ["fsdp-plan", *words], catch_exceptions=False).stdout
    sys.modules.pop("users_model", None)


def test_without_a_policy_it_compares_likely_ones(command):
    output = command(LARGE, "--world-size", "16")
    assert "[1] by_type('ImageBlock', 'DecoderBlock'), world size 16" in output
    assert "[2] by_type('ImageBlock', 'DecoderBlock') | per_expert(), world size 16" in output
    assert "[3] by_size(" in output
    assert "└─ moe.experts.[0-7]" in output


@pytest.mark.parametrize(
    "policy",
    [
        hybrid("ImageBlock", min_params=1000),
        (by_type("Expert") | by_type("encoder.blocks.*")) & by_size(2200),
        (by_size(10) | per_expert()).excluding("encoder", "Embedding"),
    ],
    ids=repr,
)
def test_a_printed_policy_reads_back(command, policy):
    (made,) = json.loads(command(SMALL, "-p", repr(policy), "--json"))["plans"]
    assert made["policy"] == repr(policy)


def test_bare_class_names_and_a_policy_from_the_users_code(command):
    written = "by_type(ImageBlock, DecoderBlock, TextDecoder) | per_expert(Expert)"
    named = SMALL.replace(":small", ":POLICY")
    first, second = json.loads(command(SMALL, "-p", written, "-p", named, "--json"))["plans"]
    assert first["units"] == second["units"]
    assert len(first["units"]) == 14


@pytest.mark.parametrize(("budget", "size"), [("3GiB", 3 * 2**30), ("2.75g", 2.75 * 2**30)])
def test_a_budget(command, budget, size):
    answer = json.loads(command(LARGE, "-n16", "--budget", budget, "--json"))
    (made,) = answer["plans"]
    assert made["policy"] == repr(by_size(answer["min_params"]))
    assert size * 0.8 < made["peak_bytes"] <= size


def test_a_module_in_this_folder_may_print(command, tmp_path):
    source = "import torch\nprint('hello')\ndef build(): return torch.nn.Linear(4, 4)"
    (tmp_path / "users_model.py").write_text(source)
    output = command("users_model:build", "-n2", "--param-dtype", "bfloat16", "--json")
    assert json.loads(output)["plans"][0]["units"][0]["gathered_bytes"] == 40


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import not_installed_here", "No module named 'not_installed_here'"),
        ("def build(:", "SyntaxError"),
        ("raise SystemExit(3)", "cannot import users_model: SystemExit"),
        ("other = 1", "users_model.py has no build"),
        ("build = 1", "cannot be called"),
        ("def build(config): pass", "missing 1 required positional argument"),
        ("def build(): pass", "expected a torch.nn.Module, not NoneType"),
        ("import torch\ndef build(): torch.ones(1).item()", "users_model.py, line 2)"),
    ],
)
def test_bad_factories(command, tmp_path, source, message):
    (tmp_path / "users_model.py").write_text(source)
    with pytest.raises(InputError) as caught:
        command("users_model:build")
    assert message in caught.value.message
    assert caught.value.hint


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["model.py"], "expected MODULE:FACTORY"),
        (["absent.py:build"], "absent.py does not exist"),
        ([SMALL, "-p", "by_size("], "cannot read the policy"),
        ([SMALL, "-p", "by_size()"], "min_params"),
        ([SMALL, "-p", "by_size(-1)"], "positive"),
        ([SMALL, "-p", "print('hi')"], "is not a call of by_type"),
        ([SMALL, "-p", "by_size(open('x', 'w'))"], "is not a number"),
        ([SMALL, "-p", "by_size(1)|" * 500], "limited to 2000 characters"),
        ([SMALL, "-p", "by_type(DecoderBlok)"], "matches no module"),
        ([SMALL, "-p", SMALL], "is a function, not a policy"),
        ([SMALL, "--budget", "10"], "is not a size"),
        ([SMALL, "--budget", "0GiB"], "is not a size"),
        ([SMALL, "--budget", "1KiB"], "no size threshold fits"),
        ([SMALL, "--param-dtype", "int4"], "unknown --param-dtype"),
        ([SMALL, "-n0"], "the world size must be"),
    ],
)
def test_bad_words(command, words, message):
    with pytest.raises(InputError) as caught:
        command(*words)
    assert message in caught.value.message


def test_without_torch(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match="needs PyTorch") as caught:
        command(SMALL)
    assert sys.executable in caught.value.hint


def test_other_commands_do_not_pay_for_torch_or_rich():
    code = "import sys, sshlaunch.cli.commands.fsdp_plan; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "rich"}.intersection(loaded)
