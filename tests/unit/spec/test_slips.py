"""Input that is valid, but probably means something else."""

from dataclasses import replace

import pytest

from sshlaunch.spec.build import build_hosts, build_spec, change_options
from sshlaunch.spec.checks import CHECKS
from sshlaunch.spec.options.table import EXEC_OPTIONS
from tests.unit.spec.helpers import ROOT, job, refusal, spec, write


@pytest.mark.parametrize(
    "value",
    [
        *("~/.models", "~", "/a:~/b", "$HOME/x", '"${HOME}/x"', "$(id -u)", "`id`", "'a'\"$HOME\""),
        *("1 B=2", "1 b=2", "1 b=2 c=3", "1;B=2", "1; export b=2", "1 && b=2", "1;"),
    ],
)
def test_a_value_that_was_written_for_a_shell_is_refused(value):
    path = write("vars", f"\nexport A={value}\n")
    said = refusal(spec, env_file=path)
    assert said.startswith("vars:2: a shell would ") and said.endswith("--allow unexpanded")
    assert "A" in spec(env_file=path, allow="unexpanded").environment.explicit


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *((text, text) for text in ("8.0;9.0", "https://x.example/?a=1&b=2", "first try", "a~b")),
        ("--multirun lr=1", "--multirun lr=1"),
        *(
            (text, text)
            for text in ("5$", "a\\b", '{"lr": 1}', "~5 percent", "lr=1 bs=2", "a=b;c=d;")
        ),
        ("'~/x $HOME B=2'", "~/x $HOME B=2"),
        ('"\\$HOME"', "$HOME"),
        ('"a\\nb"', "a\nb"),
    ],
)
def test_a_plain_dotenv_value_passes_in_silence(written, value):
    built = spec(env_file=write("vars", f"A={written}\n"))
    assert (built.environment.explicit, built.warnings) == ({"A": value}, ())


def test_the_value_is_never_shown_and_a_replaced_one_does_not_count():
    said = refusal(spec, env_file=write("vars", "A=~/hunter2\nB=$C\nD=~\nD=1"), env="B=1")
    assert said.startswith("vars:1: a shell would expand the ~ in A, but sshlaunch does not |")
    assert "hunter2" not in said


def test_many_objections_are_cut_short():
    said = refusal(spec, env_file=write("vars", "".join(f"A{n}=~\n" for n in range(500))))
    assert "and 492 more |" in said and said.count("--allow") == 1


@pytest.mark.parametrize(
    "text",
    [
        "hosts: [{host: a, env: {B: $HOME/b}}]\ncommand: t.py",
        *(f"hosts: a\ncommand: t.py\n{line}" for line in ("env: {A: ~/a}", "env: {A: $HOME}")),
        *(f"hosts: a\ncommand: t.py\n{line}" for line in ("env: [A=1 B=2]", "log-dir: $HOME/logs")),
        *(f"hosts: a\ncommand: {line}" for line in ("t.py --out ~/x", "[t.py, --out=$HOME/x]")),
        "hosts: a\ncommand: [t.py, --out=runs/$USER-a]",
    ],
)
def test_what_yaml_does_not_expand_is_refused(text):
    assert refusal(job, text).endswith("--allow unexpanded")
    assert job(text + "\nallow: [unexpanded]").allow == ("unexpanded",)


@pytest.mark.parametrize(
    "command", ["[bash, -c, '$HOME/run.sh']", "[t.py, 'out=${run_dir}/x', ~dropout]"]
)
def test_but_not_what_the_job_expands_itself(command, monkeypatch):
    monkeypatch.setenv("OWN", "$HOME/x")
    assert job(f"hosts: a\nenv: [OWN]\ncommand: {command}").allow == ()


@pytest.mark.parametrize("hosts", ["ash gpus=4", [{"host": "ash", "gpus": 4}]])
def test_a_gpu_number_that_may_be_a_count_is_refused(hosts):
    assert refusal(spec, hosts=hosts).startswith("ash: gpus=4 means GPU 4 only")
    assert spec(hosts=hosts, allow="gpu-index").hosts[0].gpus == (4,)
    assert build_spec({"hosts": hosts, "shell": "x"}, table=EXEC_OPTIONS).hosts[0].gpus == (4,)


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        ({"hosts": "ash gpus=4 slots=1"}, (4,)),
        ({"hosts": "ash gpus=0"}, (0,)),
        ({"hosts": "ash gpus=4,5"}, (4, 5)),
        ({"hosts": [{"host": "ash", "gpus": [4]}]}, (4,)),
        ({"include": "ash:4"}, (4,)),
        ({"hosts": "ash gpus=4,birch", "exclude": "ash"}, None),
    ],
)
def test_a_gpu_number_that_cannot_be_a_count_is_not(options, gpus):
    assert spec(**options).hosts[0].gpus == gpus


def test_hosts_says_so_too(local):
    shown = local.call("hosts", "-w", "ash gpus=4")
    assert "GPU 4 only" in shown.stdout
    assert "slots=4" in shown.stderr


@pytest.mark.parametrize("text", ["ash,birch", "ash:4", "gpu[01-04]", "ash"])
def test_hosts_in_place_of_a_hostfile(text):
    assert refusal(build_hosts, {"hostfile": text}).endswith("use -w")


def test_a_hostfile_in_place_of_hosts():
    assert "read a file with -H" in refusal(spec, hosts=write("hosts.txt", "ash"))


def test_allow_overrides_one_check_alone():
    options = {"hosts": "ash gpus=4", "env": "A=~/x"}
    assert refusal(spec, **options).count("--allow") == 2
    assert "gpu-index" not in refusal(spec, **options, allow="gpu-index")
    assert "did you mean other-code?" in refusal(spec, allow="other-cod")
    assert change_options(spec(allow="apart"), {"allow": ["no-git"]}).allow == ("apart", "no-git")


def test_the_manual_lists_every_check():
    manual = (ROOT / "docs/running.md").read_text()
    assert [name for name in CHECKS if f"`{name}`" not in manual] == []


DEFAULTS = """
defaults: {python: /d, workdir: /d, setup: d, user: d, port: 2, env: {A: d, B: d}}
hosts: [ash, {host: birch, python: /own, user: own, env: {A: own}}]
"""


def test_flags_beat_defaults_but_not_a_hosts_own_settings():
    flags = {
        "python": "/f",
        "workdir": "/f",
        "setup": "f",
        "user": "f",
        "ssh_port": 3,
        "env": "A=f",
    }
    ash, birch = spec(hosts=None, hostfile=write("hosts.yaml", DEFAULTS), **flags).hosts
    assert (ash.python, ash.workdir, ash.setup, ash.user, ash.port) == (None,) * 5
    assert (birch.python, birch.user, birch.workdir) == ("/own", "own", None)
    assert (ash.env, birch.env) == ({"B": "d"}, {"A": "own", "B": "d"})
    assert job(DEFAULTS, command=["/typed/python", "t.py"]).hosts[0].python is None
    stored = job(DEFAULTS + "python: /of-the-file\ncommand: t.py")
    assert stored.hosts[0].python == "/d"
    assert change_options(stored, {"python": "/f"}).hosts[0].python is None


@pytest.mark.parametrize(
    ("stored", "changes"),
    [({"hang_timeout": "10m"}, {"no_hook": True}), ({"no_hook": True}, {"hang_timeout": "10m"})],
)
def test_a_rerun_cannot_lose_the_hook_that_its_hang_timeout_needs(stored, changes):
    assert "cannot see progress" in refusal(change_options, spec(**stored), changes)
    assert not change_options(spec(**stored), {**changes, "allow": ["unguarded"]}).hook


def test_a_rerun_may_build_the_packages_of_a_file_that_it_names():
    file = write("requirements.txt", "numpy")
    stored = replace(spec(deps=file), deps_may_build=False)
    assert not change_options(stored, {}).deps_may_build
    assert change_options(stored, {"deps": file}).deps_may_build
