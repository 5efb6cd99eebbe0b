import json
import os
import random
import sys
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import pytest

from sshlaunch.spec.build import build_ssh
from sshlaunch.spec.codec import spec_from_json, spec_to_json
from sshlaunch.spec.model import Command, GpuRequest, Host, JobSpec, Origin, SshOptions
from sshlaunch.spec.options.jobfile import OPTION_NAMES
from sshlaunch.wire.errors import InputError
from tests.unit.spec.helpers import refusal, spec, write


def test_defaults_are_the_models(tmp_path):
    assert spec(name=None, env=[], detach=False) == JobSpec(
        Command("script", ("train.py",)),
        (Host("ash"), Host("birch")),
        Origin(str(tmp_path), str(tmp_path / "home"), (sys.executable,)),
    )


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("nnodes", ["2", 2], 2),
        ("grace", ["90", 90, 90.0, "1m30s", timedelta(seconds=90)], 90),
        ("idle_warning", ["0", 0], 0),
        ("stdin", ["0", 0], 0),
        ("sync", [True, "yes", "True"], True),
        ("only", ["0,2-3", [0, "2-3"], {0, 2, 3}], frozenset({0, 2, 3})),
        ("only", [0, range(1)], frozenset({0})),
        ("network", ["192.0.2.0/24", "192.0.2.7/24"], "192.0.2.0/24"),
        ("network", ["eth0.100"], "eth0.100"),
        ("master_addr", ["[::1]", "::1"], "::1"),
        ("workdir", ["~/proj", Path("~/proj")], "~/proj"),
        ("mem_per_gpu", ["2G", 2 << 30], 2 << 30),
        ("dcgm", ["5555", 5555, ":5555", "localhost"], "localhost:5555"),
        ("dcgm", ["[::1]:6"], "[::1]:6"),
        ("gpu", ["none", "None"], "none"),
        ("gpu", ["-", "num=1/host:mps=no:j_exclusive=no"], GpuRequest()),
        ("gpu", ["mode=shared"], GpuRequest(joins_others=True)),
        (
            "gpu",
            ["num=2/task:aff=yes", {"num": "2/task", "aff": True}],
            GpuRequest(2, True, aff=True),
        ),
        ("gpu", ["mode=exclusive_process"], GpuRequest(mode="exclusive_process", j_exclusive=True)),
        ("gpu", ["block=yes:aff=yes:gpack=yes"], GpuRequest(block=True, gpack=True)),
        ("gpu", ["gmem=2G", "gmem=2048"], GpuRequest(gmem=2 << 30)),
        ("gpu", ["gmodel=Tesla V100-16G"], GpuRequest(gmodel="TeslaV100", gmodel_memory=16 << 30)),
        ("gpu", ["gmodel=RTX-4090"], GpuRequest(gmodel="RTX-4090")),
        ("gpu", ["mps=yes", {"mps": True}], GpuRequest(mps="yes")),
        (
            "gpu",
            ["mps=per_gpu,shared,nocvd"],
            GpuRequest(mps="per_gpu", mps_shared=True, nocvd=True),
        ),
    ],
)
def test_typed_and_natural_values(name, values, expected):
    assert [getattr(spec(**{name: value}), name) for value in values] == [expected] * len(values)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("nnodes", 3, "the list has 2"),
        ("nnodes", "1:2", "MIN:MAX"),
        ("nnodes", True, "not a whole number"),
        ("nproc_per_node", "gpu", "leave it out"),
        ("master_port", 0, "free one"),
        ("master_addr", "ash:29500", "without a port"),
        ("rank_order", "file", "did you mean hostfile?"),
        ("network", "192.0.2.1", "prefix length"),
        ("network", "192.0.2.0/33", "neither"),
        ("network", "eth0,eth1", "neither"),
        ("name", "../x", "not a valid job name"),
        ("timeout", "0", "zero"),
        ("grace", "soon", "not a duration"),
        ("identity", "key", "does not exist"),
        ("ssh_config", "config", "does not exist"),
        ("env_file", ".env", "does not exist"),
        ("user", "-oProxyCommand=x", "not valid"),
        ("log_dir", os.devnull, "not a folder"),
        ("local", 2, "cannot be used with --hosts"),
        ("mem_per_gpu", "200", "give a unit"),
        ("dcgm", "ash:x", "not a whole number"),
        ("only", "3-1", "backwards"),
        ("gpu", "0", "--gpu none"),
        ("gpu", "num=0", "--gpu none"),
        ("gpu", "num=1:num=2", "twice"),
        ("gpu", "num=2,mode=shared", "colons"),
        ("gpu", "nun=2", "did you mean num?"),
        ("gpu", "mode=exclusive", "did you mean exclusive_process?"),
        ("gpu", "gtile=2", "gtile is not supported"),
        ("gpu", "mig=1/1", "mig is not supported"),
        ("gpu", "mps=per_socket", "per_socket is not supported"),
        ("gpu", "mps=no,nocvd", "needs an MPS daemon"),
        ("gpu", "gpack=yes:j_exclusive=yes", "exclusive"),
        ("nnode", 1, "did you mean nnodes?"),
    ],
)
def test_mistakes_name_the_option(name, value, words):
    text = refusal(spec, **{name: value})
    assert text.startswith("--" + name.replace("_", "-"))
    assert words in text


def test_stdin_needs_a_terminal():
    assert "--stdin: cannot be used with --detach" in refusal(spec, stdin=0, detach=True)


def test_local():
    built = spec(hosts=None, local="2")
    assert (built.local, built.hosts, built.gpu) == (True, (Host("local0"), Host("local1")), "none")
    assert spec(hosts=None, local=1, gpu="auto").gpu == "auto"


def test_ssh_paths_become_absolute(tmp_path):
    write("home/key", "")
    options = {
        "user": "kim",
        "ssh_port": "2",
        "identity": "~/key",
        "ssh_config": write("cfg", ""),
        "transport": "openssh",
        "host_keys": "accept-new",
        "connect_timeout": "1m",
    }
    assert build_ssh(options) == SshOptions(
        "kim", 2, f"{tmp_path}/home/key", f"{tmp_path}/cfg", "openssh", "accept-new", 60
    )


def test_origin(tmp_path, monkeypatch):
    (tmp_path / "link").symlink_to(tmp_path)
    monkeypatch.setenv("PWD", str(tmp_path / "link"))
    monkeypatch.setenv("VIRTUAL_ENV", "/venv")
    monkeypatch.setenv("CONDA_PREFIX", "/conda")
    assert spec().origin.folder == str(tmp_path / "link")
    assert spec().origin.pythons == ("/venv/bin/python", "/conda/bin/python", sys.executable)
    os.mkdir("sub")
    os.chdir("sub")
    assert spec().origin.folder == str(tmp_path / "sub")
    os.rmdir(tmp_path / "sub")
    assert "no longer exists" in refusal(spec)


def test_json_with_and_without_values(monkeypatch):
    monkeypatch.setenv("NCCL_A", "s3cret")
    monkeypatch.setenv("HF_TOKEN", "s3cret")
    hosts = [{"host": "ash", "gpus": [0, 2], "env": {"B": "s3cret"}}]
    built = spec(hosts=hosts, env="C=s3cret", gpu="num=2", only="1,3", command="python -u t.py")
    assert spec_from_json(json.loads(json.dumps(spec_to_json(built, values=True)))) == built

    stored = spec_to_json(built, values=False)
    assert "s3cret" not in json.dumps(stored)
    assert (stored["hosts"][0]["env"], stored["environment"]["explicit"]) == (["B"], ["C"])
    assert spec_from_json(stored) == replace(
        built,
        hosts=(replace(built.hosts[0], env={}),),
        environment=replace(built.environment, explicit={}, forwarded={}),
    )
    least = {key: stored[key] for key in ("command", "origin")} | {
        "hosts": [{"host": "a"}],
        "new": 1,
    }
    assert spec_from_json(least) == JobSpec(built.command, (Host("a"),), built.origin)


def test_no_input_raises_anything_but_an_input_error():
    rng = random.Random(7)
    pieces = [
        *"a1 \n\t,:=@[]{}-#'\"\\$*&!|/.~%²\udcff\xa0",
        "hosts",
        "gpus",
        "env",
        "num",
        "mps",
        "slots",
        "::1",
        "<<",
        ": ",
        "- ",
        "python",
        "torchrun",
        "defaults",
        "command",
    ]
    odd = [True, -1, 1e99, float("nan"), [], [[]], {}, {1: None}, [None], b"\xff", object()]
    accepted = 0
    for _ in range(2000):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        file = write("input", text.encode(errors="surrogateescape"))
        for options in (
            {rng.choice(OPTION_NAMES): rng.choice([text, text, [text], rng.choice(odd)])},
            {"hosts": None, rng.choice(["hostfile", "job"]): file},
            {"env_file": file},
        ):
            with suppress(InputError):
                json.dumps(spec_to_json(spec(**options), values=True), allow_nan=False)
                accepted += 1
    assert 100 < accepted < 5900
