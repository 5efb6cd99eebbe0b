"""Input that is valid, but probably means something else."""

import subprocess

import pytest

from sshlaunch.spec.build import build_hosts
from tests.spec.helpers import job, refusal, spec, write


def texts(built):
    return [warning.text for warning in built.warnings]


@pytest.mark.parametrize(
    "value",
    [
        *("~/.models", "/a:~/b", "$HOME/x", '"${HOME}/x"', "$(id -u)", "`id`", "a\\b", '"C:\\new"'),
        *("1 B=2", "1;", "x&y", '{"lr":1}', "'a'\"$HOME\""),
        *("plain", "'~/x $HOME'", '"~/x"', '"\\$HOME"', "a~b", "5$", "^lo,docker0", "a#b", "*", ""),
        *('"two words" # note', "'it'\\''s'", '"a\\\\nb"', "a=b?c"),
    ],
)
def test_an_env_file_is_warned_of_exactly_where_bash_reads_it_otherwise(value):
    built = spec(env_file=write("vars", f"\nexport A={value}\n"))
    shell = subprocess.run(["bash", "-c", '. ./vars; printf %s "$A"'], capture_output=True)
    differs = shell.stdout.decode() != built.environment.explicit["A"]
    assert [text[:22] for text in texts(built)] == ["vars:2: a shell would "] * differs


def test_the_value_is_kept_but_never_shown_and_a_replaced_one_is_not_warned_of():
    built = spec(env_file=write("vars", "A=~/hunter2\nB=$C\nD=~\nD=1"), env="B=1")
    assert built.environment.explicit["A"] == "~/hunter2"
    assert texts(built) == ["vars:1: a shell would expand the ~ in A, but sshlaunch does not"]


def test_many_warnings_are_cut_short():
    built = spec(env_file=write("vars", "".join(f"A{n}=~\n" for n in range(500))))
    assert len(built.warnings) == 11


def test_paths_that_yaml_does_not_expand():
    built = job("hosts: [{host: a, env: {B: $HOME/b}}]\nenv: {A: ~/a}\ncommand: t.py --out ~/x")
    assert [text[:16] for text in texts(built)] == [
        *("the path in A st", "a: the path in B", "job.yaml:3: comm")
    ]


@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ({"hosts": "ash gpus=4"}, True),
        ({"hosts": [{"host": "ash", "gpus": 4}]}, True),
        ({"hosts": "ash gpus=4 slots=1"}, False),
        ({"hosts": "ash gpus=0"}, False),
        ({"hosts": "ash gpus=4,5"}, False),
        ({"hosts": [{"host": "ash", "gpus": [4]}]}, False),
        ({"include": "ash:4"}, False),
        ({"hosts": "ash gpus=4,birch", "exclude": "ash"}, False),
    ],
)
def test_a_gpu_number_that_may_be_a_count(options, warned):
    assert [text[:28] for text in texts(spec(**options))] == [
        "ash: gpus=4 means GPU 4 only"
    ] * warned


def test_hosts_says_so_too(local):
    shown = local.call("hosts", "-w", "ash gpus=4")
    assert "GPU 4 only" in shown.stdout
    assert "slots=4" in shown.stderr


@pytest.mark.parametrize("text", ["ash,birch", "ash:4", "gpu[01-04]", "ash"])
def test_hosts_in_place_of_a_hostfile(text):
    assert refusal(build_hosts, {"hostfile": text}).endswith("use -w")


def test_a_hostfile_in_place_of_hosts():
    assert "-H" in spec(hosts=write("hosts.txt", "ash")).warnings[0].hint


def test_only_unusual_variables_count_as_unsent(monkeypatch):
    for name in ("BATCH_SIZE", "HF_TOKEN", "USER", "SLURM_JOB_ID", "RANK", "NCCL_A", "SENT"):
        monkeypatch.setenv(name, "a-value")
    unsent = set(spec(env="SENT").environment.unsent) - {"PYTEST_CURRENT_TEST"}
    assert unsent == {"BATCH_SIZE", "HF_TOKEN"}
