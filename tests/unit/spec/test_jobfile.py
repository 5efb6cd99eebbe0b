import re

import pytest

from sshlaunch.spec.build import build_spec
from sshlaunch.spec.model import Command, Host
from tests.unit.spec.helpers import ROOT, job, refusal, spec, write

JOB = """\
hosts: [ash slots=2, {host: birch, port: 2222}]
nproc-per-node: 4
max_restarts: 1
no-hook: true
name:
env: {A: 010, B: no}
setup: |
  cat <<-EOF
  \ttabbed
  EOF
command: [train.py, --lr, 1.10, --on, yes, null]
"""


def test_a_job_file_equals_its_flags():
    assert job(JOB) == spec(
        hosts="ash:2,birch port=2222",
        nproc_per_node=4,
        max_restarts=1,
        no_hook=True,
        env=["A=010", "B=no"],
        setup="cat <<-EOF\n\ttabbed\nEOF",
        command=["train.py", "--lr", "1.10", "--on", "yes", "null"],
    )
    assert job(JOB.replace("\n", "\r\n").encode("utf-16")) == job(f"```yaml\n{JOB}```") == job(JOB)


def test_flags_override_it():
    built = job(JOB, local=1, nproc_per_node="2", no_hook=False, shell="true", env=["B=1", "C=2"])
    assert (built.hosts, built.nproc_per_node, built.hook) == ((Host("local0"),), 2, True)
    assert built.command == Command("text", ("true",))
    assert built.environment.explicit == {"A": "010", "B": "1", "C": "2"}
    assert job("local: 1\npython: /a/python", command=["/b/python", "t.py"]).python == "/b/python"


def test_paths_start_from_its_folder_and_those_of_flags_do_not(tmp_path):
    write("jobs/hosts", "ash")
    write("jobs/vars", "A=1")
    write("vars", "B=2")
    path = write("jobs/j.yaml", "hostfile: hosts\nenv-file: vars\nlog-dir: logs\nmodule: train")
    built = build_spec({"job": path, "env_file": ["vars"]})
    assert (built.hosts, built.log_dir) == ((Host("ash"),), str(tmp_path / "jobs/logs"))
    assert built.environment.explicit == {"A": "1", "B": "2"}


def test_a_yaml_hostfile_is_a_job_file():
    built = job(
        "defaults: {slots: 2}\nhosts: [ash]\ncommand: |\n  sh -c \"echo $A\" \\\n   'b c'\n"
    )
    assert built.hosts == (Host("ash", slots=2),)
    assert built.command.argv == ("sh", "-c", "echo $A", "b c")


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("nproc-per-nod: 2", "did you mean nproc-per-node?"),
        ("grace: soon", "grace: 'soon' is not a duration"),
        ("sync: maybe", "neither yes nor no"),
        ("setup: [a, b]", "not a list"),
        ("num_nodes: 1", "the same option as nnodes"),
        ("nnodes: 1", "already set on line 2"),
        ("job: other.yaml", "cannot name another"),
        ("local: 2", "cannot be used with hosts"),
        ("identity: key", "that file's folder"),
        ("env: [UNSET]", "UNSET is not set here"),
        ("gpu: {num: x}", "gpu num:"),
    ],
)
def test_mistakes_name_their_line(line, words):
    text = refusal(job, f"hosts: ash\nnnodes: 1\n{line}\ncommand: train.py")
    assert text.startswith("job.yaml:3: ")
    assert words in text


def test_other_files_are_refused():
    assert "empty" in refusal(job, "# nothing\n")
    assert "not a job file" in refusal(job, "ash slots=8\n")


@pytest.mark.parametrize("page", ["options.md", "hosts.md"])
def test_the_yaml_in_the_docs_is_valid(page, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "x")
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert examples
    for example in examples:
        assert job(example, command=["train.py"] if page == "hosts.md" else None).hosts
