"""Sweeps, from their text to the commands that they make."""

import subprocess

import pytest

from sshlaunch.spec.options import sweep
from tests.unit.spec.helpers import job, refusal, spec

ODD = ["a b", "$(echo run)", "`echo run`", "it's", '"', "*", "a;b", "\\", "{v}", "$HOME", "-n\nx"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_each_combination_fills_the_command_and_the_name():
    words = ["train.py", "--lr={lr}", "{size}", "{other}"]
    made = sweep.variants(
        spec(command=words, sweep=["lr=1e-3, 0.10", r"size=8\,8"], name="{lr}-{size}")
    )
    assert [(one.name, *one.command.argv[1:]) for one in made] == [
        ("1e-3-8_8", "--lr=1e-3", "8,8", "{other}"),
        ("0.10-8_8", "--lr=0.10", "8,8", "{other}"),
    ]


def test_a_job_file_keeps_values_as_written():
    made = job("hosts: ash\ncommand: [x, '{a}{b}']\nsweep:\n  a: [0.10, no, '']\n  b: 1,2\n")
    assert made.sweep == (("a", ("0.10", "no", "")), ("b", ("1", "2")))


@pytest.mark.parametrize(
    "text",
    [
        "printf '<%s>' {v}",
        "printf '<%s>' \"{v}\"",
        "printf '<%s>' '{v}'",
        "printf '<%s>' $'{v}'",
        "printf '<%s>' \"$(printf %s {v})\"",
        "printf '<%s>' \"`printf %s {v}`\"",
        "# it's a comment\nprintf '<%s>' {v}",
        "v=$((1 << 2)); printf '<%s>' {v}",
        "printf '<%s>' \"$(cat <<END\n{v}\nEND\n)\"",
    ],
)
def test_a_value_in_shell_text_stays_one_word_and_is_never_run(text):
    for options in ({"command": None, "shell": text}, {"command": ["bash", "-c", text]}):
        for one in sweep.variants(spec(sweep=[{"v": ODD}], **options)):
            env = {"PATH": "/usr/bin:/bin", **sweep.variables(one.values)}
            printed = subprocess.check_output(
                ["bash", "-c", one.command.argv[-1]], env=env, text=True
            )
            assert printed == f"<{one.values[0][1]}>"


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        (["lr"], "'lr' has no values"),
        (["lr=1,,2"], "lr has an empty value"),
        (["1x=1"], "not a valid name"),
        (["lr=1", "lr=2"], "lr is given twice"),
        ([f"{name}={','.join('0123456789')}" for name in "abcdefghij"], "the limit is 10,000"),
    ],
)
def test_bad_sweeps_are_refused(values, complaint):
    assert complaint in refusal(spec, sweep=values)


def test_a_name_that_the_command_does_not_use_is_refused():
    options = {"sweep": ["lr=1,2"], "name": "a{lr}", "command": ["train.py", "{Lr}", "${lr}"]}
    assert "the command has no {lr}" in refusal(lambda: spec(**options))
    assert len(sweep.variants(spec(**options, allow=["unused-sweep"]))) == 2


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("[64,64],[128, 128]", ["[64,64]", "[128, 128]"]),
        ("{a:1,b:(2,3)},x", ["{a:1,b:(2,3)}", "x"]),
        (":(,b,:|", [":(", "b", ":|"]),
        ("1),2)", ["1)", "2)"]),
    ],
)
def test_a_comma_inside_brackets_is_part_of_the_value(text, values):
    assert spec(sweep=[f"v={text}"], command=["echo", "{v}"]).sweep == (("v", tuple(values)),)


def test_words_that_start_with_an_option_are_added_to_a_job_files_command():
    text = "hosts: ash\ncommand: train.py --lr 1\n"
    assert job(text, command=["--lr", "2"]).command.argv == ("train.py", "--lr", "1", "--lr", "2")
    assert job(text, command=["eval.py"]).command.argv == ("eval.py",)
    assert "no effect" in refusal(lambda: job("hosts: ash\nshell: train\n", command=["--lr"]))


@pytest.mark.parametrize("options", [{"env": ["OUT=runs/{lr}"]}, {"on_end": "echo {lr}"}])
def test_a_placeholder_that_would_stay_as_it_is_is_refused(options):
    made = spec(sweep=["lr=1,2"], command=["train.py", "{lr}"], **options)
    assert "replaced only in the command" in refusal(sweep.variants, made)
