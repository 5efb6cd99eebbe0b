import shlex

import pytest

from sshlaunch.spec.model import Command
from tests.unit.spec.helpers import refusal, spec

AWKWARD = ['{"lr":1,"wd":2}', "it's", "", " ", "$HOME", "--r", "--nnodes", "--", "a\nb", "\udcff"]


@pytest.mark.parametrize(
    ("typed", "kind", "argv", "flags"),
    [
        ("train.py -m x", "script", "train.py -m x", ""),
        ("python train.py -c x", "script", "train.py -c x", ""),
        ("python3 -u -X dev -Wignore train", "script", "train", "-u -X dev -W ignore"),
        ("python -m pkg.train -u", "module", "pkg.train -u", ""),
        ("python -Oumpkg.train", "module", "pkg.train", "-Ou"),
        ("./job.sh a", "bash", "./job.sh a", ""),
    ],
)
def test_scripts_and_modules(typed, kind, argv, flags):
    built = spec(command=typed.split())
    assert built.command == Command(kind, tuple(argv.split()), tuple(flags.split()))
    assert built.python is None


@pytest.mark.parametrize(
    "typed",
    [
        "bash job.sh",
        "torchrun train.py",
        "python",
        "python -V",
        "python -",
        "python -m",
        "python -uc pass train.py",
        "python -m torch.distributed.run train.py",
        "python -u -m torch.distributed.launch train.py",
        "python-config x.py",
    ],
)
def test_programs_run_as_written(typed):
    assert spec(command=typed.split()).command == Command("program", tuple(typed.split()))


def test_module_and_shell_options():
    assert spec(module="a.b", command=["-x"]).command == Command("module", ("a.b", "-x"))
    assert spec(module="torch.distributed.run").command == Command(
        "program", ("python3", "-m", "torch.distributed.run", "train.py")
    )
    assert spec(shell=" echo $1\n", command=["a"]).command == Command("text", (" echo $1\n", "a"))


def test_arguments_arrive_byte_for_byte():
    assert spec(command=["train.py", *AWKWARD]).command.argv == ("train.py", *AWKWARD)
    assert spec(command=shlex.join(["train.py", *AWKWARD])).command.argv == ("train.py", *AWKWARD)


def test_a_particular_interpreter_becomes_the_jobs():
    built = spec(command=["/opt/env/bin/python", "train.py"])
    assert (built.python, built.command.kind) == ("/opt/env/bin/python", "script")
    assert spec(command=["python3.11", "train.py"]).python == "python3.11"
    assert spec(command=["python", "train.py"], python="/a/python").python == "/a/python"
    assert "another interpreter" in refusal(spec, command=["/b/python", "t.py"], python="/a/python")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"command": None}, "no command"),
        ({"command": [""]}, "empty"),
        ({"command": ["--lr", "1"]}, "not with a program"),
        ({"command": ["A=1", "train.py"]}, "-x A=VALUE"),
        ({"command": ["python train.py"]}, "one quoted word"),
        ({"command": ["train.py", "a\0"]}, "NUL"),
        ({"command": "cd x && train.py"}, "needs a shell"),
        ({"command": 'train.py --out "$HOME/x"'}, "needs a shell"),
        ({"command": "train.py it's"}, "quote"),
        ({"module": "train.py"}, "needs no -m"),
        ({"module": "a", "shell": "b"}, "cannot be used with -m"),
        ({"shell": " "}, "empty"),
    ],
)
def test_mistakes(options, words):
    assert words in refusal(spec, **options)


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("torchrun --nnodes --node_rank train.py", "--nnodes, --node_rank"),
        ("torchrun --nnodes= --nproc-per-node=2 train.py", "--nnodes"),
        ("/env/bin/torchrun --standalone --master-addr '' train.py", "--master-addr"),
        ('python -m torch.distributed.run --master_port "" -m pkg', "--master_port"),
        ("env A=1 torchrun --max-restarts 3 --rdzv_endpoint : train.py", "--rdzv_endpoint"),
        ("conda run -n x torchrun --nnodes", "--nnodes"),
        ("bash -lc 'torchrun --nnodes --node_rank 0 train.py'", "--nnodes"),
    ],
)
def test_values_lost_to_the_users_shell(line, flags):
    in_text = f"cd x # it's here\ntrue && A=1 \\\n {line} 2>&1 | tee log"
    for options in ({"command": shlex.split(line)}, {"shell": in_text}):
        text = refusal(spec, **options)
        assert f"no value for {flags}:" in text
        assert "single quotes" in text


@pytest.mark.parametrize(
    "line",
    [
        "train.py --nnodes --node_rank=",
        "python train.py torchrun --nnodes=",
        "torchrun --nnodes 2 train.py --nnodes --master_addr ''",
        "torchrun -m pkg.train --nnodes=",
        "torchrun --no-python prog --nnodes=",
        'torchrun --nnodes $nnodes --node_rank="$node_rank" --master_port $(cat port) train.py',
        "echo torchrun --nnodes",
        "cat <<EOF\ntorchrun --nnodes\nEOF",
    ],
)
def test_the_users_own_arguments_are_left_alone(line):
    assert spec(command=shlex.split(line)).command.argv[-1] == shlex.split(line)[-1]
    assert spec(shell=line).command.argv[0] == line
