"""--help, and output on terminals that are not the usual kind."""

import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from sshlaunch.cli import help
from sshlaunch.cli.app import app

COMMANDS = typer.main.get_command(app).commands
ASCII = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}


def shown(*words):
    return CliRunner().invoke(app, [*words, "--help"], catch_exceptions=False).stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_examples_that_parse_and_shows_no_python_types(name):
    text = shown(name)
    assert not re.search(r"<\w+|x>=|\[default|\[required| $", text, re.MULTILINE)
    examples = re.findall(r"^  sshlaunch (.*)", text, re.MULTILINE)
    assert examples
    for example in examples:
        first, *words = shlex.split(example)
        assert COMMANDS[first].callback.__name__ == COMMANDS[name].callback.__name__
        COMMANDS[first].make_context(first, words)


def test_every_command_is_in_a_group():
    assert set(re.findall(r"^  ([a-z][a-z-]+)  ", shown(), re.MULTILINE)) == {*COMMANDS} - {
        "status"
    }


def test_the_common_options_of_run_come_first():
    flags = re.findall(r"^  (?:-\w, )?(--[a-z-]+)", shown("run"), re.MULTILINE)
    assert sorted(flags[:10]) == sorted(help.COMMON_OPTIONS)


def test_no_command_fails_on_what_the_terminal_cannot_show(local):
    local.run("--name", "j", "-c", "echo 训练; exit 3 # 数据", status=3)
    local.run("--name", "a-longer-name", "true")
    local.write("job.yaml", "local: 1\nsetup: ': 数据'\ncommand: [echo, 数据]\n")
    local.write("hosts.yaml", "hosts:\n  - host: ash\n    workdir: /数据\n")
    for env in (ASCII, {"PYTHONIOENCODING": "latin-1"}):
        table = local.call("status", "--all", env=env).stdout
        assert r"\u6570\u636e" in table
        assert " \n" not in table
    assert r"\u6570" in local.call("hosts", "-H", "hosts.yaml", env=ASCII).stdout
    assert r"\u6570" in local.call("run", "-f", "job.yaml", "--dry-run", env=ASCII).stdout
    assert "训练" in local.call("logs", "j", env=ASCII).stdout
