"""What a node says about a job's scripts, variables and setup. The survey runs in this process."""

import os
import subprocess
import sys

import pytest

from sshlaunch.node.prepare import survey as agent_survey
from sshlaunch.node.rejections import refuse_torch_values
from sshlaunch.spec.given import Given
from sshlaunch.spec.options.command import build_command
from sshlaunch.wire.errors import Refused
from sshlaunch.wire.prepare import Survey

GUARDED_BASHRC = "case $- in *i*) ;; *) return;; esac\nconda() { :; }\n"


@pytest.fixture
def survey(tmp_path, monkeypatch):
    """Writes `files`, surveys the command, and returns the texts of the objections."""
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(*words, files=None, shell=None, **changes):
        for name, content in (files or {}).items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
            path.chmod(0o755)
        command, _ = build_command(Given(list(words)), None, shell and Given(shell))
        run.workspace = agent_survey.Workspace()
        run.workspace.env = {"PATH": os.defpath, "HOME": str(tmp_path), "ON_NODE": "1"}
        request = dict.fromkeys(Survey.__annotations__) | {
            "workdirs": [str(tmp_path)],
            **{name: {} for name in ("forwarded", "paths", "explicit")},
            "pythons": [sys.executable],
            "kind": command.kind,
            "argv": list(command.argv),
            "unsent": ["A", "ON_NODE"],
            "links": [],
        }
        run.facts = run.workspace.survey(Survey(**request | changes), 0, "")
        return [text for _, text, _ in run.facts["objections"]]

    return run


def refusal(survey, *words, **options):
    with pytest.raises(Refused) as caught:
        survey(*words, **options)
    return caught.value.message


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("echo ${A:-128}", ["A"]),
        ("cat <<'END'\nit's\nEND\ntorchrun --nnodes 2 \\\n  imports.py", ["A"]),
        ("source reads.sh", ["A"]),
        ("cat reads.sh; echo $ON_NODE $NOT_SET_HERE $AB", []),
    ],
)
def test_the_launchers_variables_that_the_nodes_scripts_mention(survey, text, names):
    files = {"imports.py": "import reads", "reads.py": "os.getenv('A')", "reads.sh": "echo $A"}
    assert survey("job.sh", files={"job.sh": text, **files}) == []
    assert survey.facts["mentioned"] == names


@pytest.mark.parametrize(
    ("text", "is_ours"),
    [
        ("cd .; python3 -c pass", True),
        ("nsys profile torchrun train.py", True),
        ("./tool", True),
        ("hostname; echo python", False),
        ("/opt/env/bin/python train.py", False),
        ("uv run python train.py", False),
        ("source tool/../activate; python train.py", False),
    ],
)
def test_whether_the_job_runs_the_python_that_we_chose(survey, text, is_ours):
    survey(shell=text, files={"tool": "#!/usr/bin/env python3\n"})
    assert survey.facts["uses_python"] == is_ours


@pytest.mark.parametrize(
    ("words", "content"),
    [
        ("job.sh", "#!/bin/bash\r\nmkdir run1\r\n"),
        ("job.sh", "true\nmkdir run1\r\n"),
        ("bash job.sh", "mkdir run1\r\n"),
    ],
)
def test_windows_line_ends(survey, words, content):
    (text,) = survey(*words.split(), files={"job.sh": content})
    assert text.startswith("job.sh has Windows line ends")


@pytest.mark.parametrize(
    ("words", "content", "message"),
    [
        ("./job", "#!/usr/bin/env python3\r\n", "Windows line ends"),
        ("job.sh", "\ufeff#!/bin/bash\n", "byte order mark"),
        ("./job", "\ufeff#!/usr/bin/env python3\n", "byte order mark"),
        ("job.py", "print()".encode("utf-16"), "UTF-16"),
        ("job.sh", "#!/no/bash\n", "names `/no/bash`"),
        ("./job", "#!/usr/bin/env no-such\n", "names `no-such`"),
        ("./job", "#!/usr/bin/env bash -e\n", "names `bash -e`"),
    ],
)
def test_scripts_that_cannot_work_are_refused(survey, words, content, message):
    assert message in refusal(survey, *words.split(), files={words.split()[-1]: content})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("job.py", "\ufeffprint()\r\n"),
        ("job.sh", "# pasted\r\ntr -d '\r' <<END\na\r\nEND\n"),
        ("job.sh", "#!/usr/bin/env -S bash -e\n"),
    ],
)
def test_odd_scripts_that_work_are_left_alone(survey, name, content):
    assert survey(name, files={name: content}) == []


def test_windows_line_ends_elsewhere(survey):
    (text,) = survey(shell="[ -e x ] && source env.sh", files={"env.sh": "export B=1\r\n"})
    assert text.startswith("env.sh has Windows line ends")
    assert "env.sh has Windows" in refusal(survey, "true", setup="source env.sh")
    assert "-c has Windows" in survey(shell="true\r\ntrue")[0]


def test_the_longest_string_is_the_kernels(survey):
    longest = "x" * (32 * os.sysconf("SC_PAGE_SIZE") - 1)
    assert survey("true", longest) == []
    assert subprocess.call(["true", longest]) == 0
    with pytest.raises(OSError, match="too long"):
        subprocess.call(["true", longest + "x"])
    assert "word 2 of the command is too long" in refusal(survey, "true", longest + "x")
    assert "variable B is too long" in refusal(survey, "true", explicit={"B": longest}, setup=":")
    many = [longest] * (os.sysconf("SC_ARG_MAX") // len(longest) + 1)
    assert "in all" in refusal(survey, "true", *many)


@pytest.mark.parametrize(
    ("name", "bad", "good"),
    [
        ("TORCH_DISTRIBUTED_DEBUG", ["1", "", "WARN"], ["detail", "OFF"]),
        ("TORCH_LOGS", ["1", "a b", "a,", "help"], ["", "+dynamo, my.module"]),
        ("PYTORCH_JIT", ["off"], ["0", "False"]),
        ("TORCH_LOGS_OUT", ["/no/such/log"], ["log", "/tmp/log"]),
        ("PYTHONHASHSEED", ["none"], ["", "random", "42"]),
    ],
)
def test_values_on_which_torch_dies(name, bad, good):
    for value in good:
        refuse_torch_values({name: value}, "/")
    for value in bad:
        with pytest.raises(Refused, match=name):
            refuse_torch_values({name: value}, "/")


def test_such_a_value_matters_only_where_torch_gets_it(survey):
    explicit = {"TORCH_DISTRIBUTED_DEBUG": "1"}
    assert "TORCH_DISTRIBUTED_DEBUG" in refusal(survey, shell="torchrun t.py", explicit=explicit)
    assert survey("true", explicit=explicit) == []
    assert survey(shell="TORCH_DISTRIBUTED_DEBUG=INFO torchrun t.py", explicit=explicit) == []


@pytest.mark.parametrize(
    ("text", "bashrc", "is_sure"),
    [
        ("source ~/.bashrc; conda activate x", GUARDED_BASHRC, True),
        ("conda activate x", "conda() { :; }", True),
        ("module load cuda", "", True),
        ("set -u\nsource venv/bin/activate", "", True),
        ("source activate x", "", True),
        ('. "$HOME/.bashrc"; conda activate x', "conda() { :; }", False),
        ("#!/bin/bash -i\nconda activate x", GUARDED_BASHRC, False),
        ('eval "$(conda shell.bash hook)"; conda activate x', "", False),
        ("source $(conda info --base)/etc/profile.d/conda.sh; conda activate x", "", False),
        ("uv sync; source .venv/bin/activate", "", False),
        ("echo conda activate x", "", False),
        ("if true; then echo; fi\ncd /tmp && conda activate x >/dev/null 2>&1", "", True),
        ("conda activate x 2>&1 || true", "", False),
        ("command -v module >/dev/null &&\n  module load cuda", "", False),
        ('if [ -n "$SLURM_JOB_ID" ]; then\n  module load cuda\nfi', "", False),
        ("[ ! -d venv ] || source venv/bin/activate", "", False),
        ("unused() {\n conda activate x\n}", "", False),
    ],
)
def test_an_activation_that_will_fail(survey, text, bashrc, is_sure):
    found = survey("job.sh", files={"job.sh": text, ".bashrc": bashrc})
    assert ["in job.sh will fail" in one for one in found] == [True] * is_sure


@pytest.mark.parametrize(("before", "count"), [("true", 0), ("cd sub", 0), ("set -u", 1)])
def test_the_text_of_bash_c_is_read_like_a_script(survey, before, count):
    assert len(survey("bash", "-c", f"{before}; source v/bin/activate")) == count


def test_an_environment_that_the_setup_has_activated_is_fine(survey):
    assert survey(shell="conda activate x", setup="export CONDA_DEFAULT_ENV=x") == []


@pytest.mark.parametrize(
    ("setup", "shell", "words"),
    [
        ("NCCL_DEBUG=INFO", "true", "sets NCCL_DEBUG without export"),
        ("data=/x; ls $data || true", "echo $data", "sets data without export"),
        ("for i in 1; do data=$i; done", "for i in 2; do echo data $i; done", None),
        ("ROOT=/x; export B=$ROOT", "python -c 'getenv(\"ROOT\")'", "sets ROOT without export"),
        ("ROOT=/x; export B=$ROOT", "python -c 'ROOT = 1'  # needs ROOT", None),
        ("train() { :; }", "train", "runs train"),
        ("alias train=true", "train", "runs train"),
        ("ROOT=/x; export B=$ROOT; C=1 true; f() { :; }; export -f f", "f $B", None),
    ],
)
def test_what_does_not_reach_the_setup_or_stays_there_is_named(survey, setup, shell, words):
    assert [words in one for one in survey(shell=shell, setup=setup)] == [True] * bool(words)


@pytest.mark.parametrize(
    ("words", "shell"), [("job.py", None), ("python -m job", None), ("", "python job.py; date")]
)
def test_a_script_that_the_setups_cd_left_behind_still_runs(survey, tmp_path, words, shell):
    files = {"job.py": "", "env/file": ""}
    assert survey(*words.split(), shell=shell, files=files, setup="cd env") == []
    assert survey.workspace.workdir == str(tmp_path)


@pytest.mark.parametrize("last", ["exec sh -l", "exec no-such-shell"])
def test_a_profile_that_starts_another_shell(survey, last):
    files = {".bash_profile": f"export B=$(~/shim)\n{last}\n", "shim": "#!/bin/bash\nexec echo b\n"}
    survey("true", files=files, setup="export C=c")
    assert (survey.workspace.env["B"], survey.workspace.env["C"]) == ("b", "c")
    assert not [name for name in survey.workspace.env if "exec" in name]


def test_a_profile_that_exits_is_named(survey):
    assert "~/.bash_profile" in refusal(survey, "true", files={".bash_profile": "exit"}, setup=":")


def test_nvidia_smi_is_found_where_wsl_keeps_it(survey, tmp_path, monkeypatch):
    monkeypatch.setattr(agent_survey, "WSL_TOOLS", str(tmp_path / "wsl"))
    survey("true", files={"wsl/nvidia-smi": ""}, explicit={"PATH": "/bin"})
    assert survey.workspace.find_tool("nvidia-smi") == str(tmp_path / "wsl/nvidia-smi")
