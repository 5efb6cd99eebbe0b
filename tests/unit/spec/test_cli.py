from __future__ import annotations

import json
import re
import shlex
import subprocess
import sys
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from sshlaunch.cli.app import app as real_app
from sshlaunch.cli.commands.hosts import hosts
from sshlaunch.cli.options import (
    HOST_OPTIONS,
    RUN_OPTIONS,
    SSH_OPTIONS,
    with_options,
)
from sshlaunch.cli.runwords import read_mixed_words, read_run_words
from sshlaunch.spec.options.jobfile import OPTION_NAMES
from sshlaunch.spec.options.table import PUSH_OPTIONS, QUEUE_OPTIONS, SUBMIT_OPTIONS
from sshlaunch.wire.errors import InputError
from tests.unit.spec.helpers import ROOT, refusal, spec, write

app = typer.Typer()
app.command()(hosts)


@app.command()
@with_options(*HOST_OPTIONS, *SSH_OPTIONS)
def logs(
    options: dict[str, object],
    job: Annotated[str, typer.Argument()],
    follow: Annotated[bool, typer.Option("-f")] = False,
) -> None:
    print(json.dumps([options, job, follow]))


def invoke(*words):
    return CliRunner().invoke(app, list(words), catch_exceptions=False)


def parse(words):
    return read_run_words(words)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", {}),
        (
            "-Hh -dq t.py -H x --help",
            {
                "hostfile": "h",
                "detach": True,
                "quiet": True,
                "command": ["t.py", "-H", "x", "--help"],
            },
        ),
        ("-x A=1 --env=B -- -x -- y", {"env": ["A=1", "B"], "command": ["-x", "--", "y"]}),
        ("--name -m t.py", {"name": "-m", "command": ["t.py"]}),
        ("--name '' -", {"name": "", "command": ["-"]}),
        ("-m a --name x -- y", {"module": "a", "command": ["--name", "x", "--", "y"]}),
        ("-qma --help", {"quiet": True, "module": "a", "command": ["--help"]}),
        ("-c hostname -H h -d", {"shell": "hostname", "hostfile": "h", "detach": True}),
        ("-c hostname -- -d", {"shell": "hostname", "command": ["-d"]}),
        ("-c 'x \"$@\"' --nnodes 2", {"shell": 'x "$@"', "command": ["--nnodes", "2"]}),
        ("-c 'x $1' --lr -d", {"shell": "x $1", "command": ["--lr", "-d"]}),
        ("-c 'x $1' -- -d", {"shell": "x $1", "command": ["-d"]}),
        ("--num_gpus=8 --num_nodes 2", {"nproc_per_node": "8", "nnodes": "2"}),
        (
            "--master_addr a --master_port 1 --ssh_port 2",
            {"master_addr": "a", "master_port": "1", "ssh_port": "2"},
        ),
        ("--nproc_per_node 1 --nproc-per-node 2", {"nproc_per_node": "2"}),
    ],
)
def test_where_options_end(line, expected):
    assert parse(shlex.split(line)) == expected


def test_arguments_arrive_byte_for_byte():
    words = ["t.py", '{"a":1}', "", " x ", "$HOME", "*", "~", "--", "[b]", "a\nb", "\udcff"]
    assert parse(["-x", "A=\udcff\n", *words]) == {"env": ["A=\udcff\n"], "command": words}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--snyc", "a"], "No such option: --snyc"),
        (["--no=secret"], "No such option: --no"),
        (["-qzsecret"], "No such option: -z"),
        (["--sync=1"], "--sync takes no value"),
        (["-qx"], "-x needs a value"),
    ],
)
def test_a_word_that_is_not_understood_is_named_without_its_value(words, message):
    with pytest.raises(InputError) as caught:
        read_run_words(words)
    assert caught.value.message == message


def test_the_options_of_a_copy_may_be_anywhere_before_two_dashes():
    words = ["a", "-w", "--", "-", "-q", "--", "-q"]
    assert read_mixed_words(words, PUSH_OPTIONS) == (
        {"hosts": ["--"], "quiet": True},
        ["a", "-", "-q"],
    )


def test_options_after_the_command_are_not_lost_in_silence():
    assert "may be meant for" in refusal(parse, ["-c", "awk '{print $1}'", "--dry-run"])
    assert "No such option" in refusal(parse, ["-c", "hostname", "--dry-rnu"])
    assert "move -H before" in refusal(spec, hosts=None, command=["train.py", "-H", "hostfile"])


def test_a_command_keeps_its_own_parameters():
    output = invoke("logs", "j1", "-f", "-w", "ash", "--ssh_port", "2").stdout
    assert json.loads(output) == [{"hosts": ["ash"], "ssh_port": "2"}, "j1", True]


def test_help_shows_each_option_once():
    text = CliRunner().invoke(real_app, ["run", "--help"]).stdout
    assert "gpu[01-04]" in text
    for option in RUN_OPTIONS:
        assert all(flag in text for flag in option.flags)
    assert "--num_gpus" not in text


def test_the_spec_takes_exactly_the_options_of_the_cli():
    assert {option.key for option in SUBMIT_OPTIONS} == {*OPTION_NAMES, "job"}


def test_the_reference_lists_exactly_the_options_of_the_cli():
    page = (ROOT / "docs/options.md").read_text().partition("## Hosts")[2]
    rows = dict(re.findall(r"(?m)^\| `(-[^`]+)` \|(.*)", page))
    usages = {
        " ".join(filter(None, [", ".join(option.flags), option.metavar])): option
        for option in (*RUN_OPTIONS, *QUEUE_OPTIONS)
        if option.flags
    }
    assert list(rows) == list(usages)
    for usage, option in usages.items():
        assert all(f"`{spelling}`" in rows[usage] for spelling in option.spellings)


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("cli.options", "rich"),
        ("cli.own_words", "typer"),
        ("cli.commands.hosts", "rich"),
        ("spec.build", "typer"),
    ],
)
def test_imports_stay_light(module, unwanted):
    code = f"import sys, sshlaunch.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=ROOT).split()
    assert not {"asyncssh", "torch", "yaml", unwanted} & set(loaded)


def test_hosts_as_json():
    listed = json.loads(invoke("hosts", "--json", "-w", "z,kim@a:2 port=3,b", "-e", "b").stdout)
    assert [[host[key] for key in ("host", "user", "port", "slots")] for host in listed] == [
        ["z", None, None, None],
        ["a", "kim", 3, 2],
    ]


def test_hosts_shows_text_as_it_is_and_no_values():
    path = write("h", "- {host: ash, setup: 'echo [bold] :smile:', env: {A: s3cret}}\n- b\n- b")
    lines = invoke("hosts", "-H", path).stdout.splitlines()
    assert [line.split() for line in lines[:3]] == [
        ["HOST", "SLOTS", "SETUP", "ENV"],
        ["ash", "auto", "echo", "[bold]", ":smile:", "A"],
        ["b", "2*"],
    ]
    assert "s3cret" not in invoke("hosts", "-H", path, "--json").stdout
