"""Variables reach the job as they would reach a local command, and secrets do not leak."""

import contextlib
from pathlib import Path

import pytest

from sshlaunch.diagnose.withheld import hint_for_withheld
from sshlaunch.spec.build import build_spec
from tests.e2e.checks.helpers import assert_healthy, put


def test_a_variable_that_the_project_mentions_is_sent(lab):
    lab.write("conf/settings.yaml", "batch: ${oc.env:BATCH_SIZE}\ndata: ${oc.env:DATA}")
    lab.write("job.sh", "env | grep -a e-of-; echo $MY_TOKEN $LD_LIBRARY_PATH")
    env = {name: f"value-of-{name}" for name in ("BATCH_SIZE", "BATCH", "MY_TOKEN", "OTHER")}
    env |= {"DATA": "/value-of-no-such-folder", "LD_LIBRARY_PATH": "/tmp"}
    assert_healthy(job := lab.run("-i", "node1", "job.sh", env=env))
    assert sorted(job.lines) == ["", "BATCH_SIZE=value-of-BATCH_SIZE", f"DATA={env['DATA']}"]
    assert "not forwarding MY_TOKEN: looks like a secret" in job.stderr


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("command", ["run", "exec", "submit"])
def test_so_is_one_that_only_the_nodes_code_mentions(lab, command):
    files = {"job.py": "import config", "config.py": "import os; print(os.getenv('BATCH_SIZE'))"}
    put(lab, ["node1", "node2"], files)
    words = [*lab.hosts, "--workdir", "/tmp/proj", *["--per-rank"] * (command != "exec"), "job.py"]
    job = lab.call(command, *words, env={"BATCH_SIZE": "64"})
    if command == "submit":
        job = lab.call("attach", job.stdout.strip())
    assert job.lines == ["64", "64"]


@pytest.mark.parametrize(
    ("said", "name"),
    [
        ("GatedRepoError: 401 Client Error", "HF_TOKEN"),
        ("ImportError: libfoo.so.1: cannot open shared object file", "LD_LIBRARY_PATH"),
        ("Set the OPENAI_API_KEY environment variable", "OPENAI_API_KEY"),
        ("ValueError: bad batch", None),
    ],
)
def test_a_failure_for_want_of_a_withheld_variable_names_it(said, name, monkeypatch):
    for one in ("HF_TOKEN", "LD_LIBRARY_PATH", "OPENAI_API_KEY"):
        monkeypatch.setenv(one, "something")
    hint = hint_for_withheld(said, build_spec({"hosts": "ash", "shell": "true"}))
    assert (hint and hint.rpartition("add ")[2]) == (name and f"-x {name}")
    given = build_spec({"hosts": "ash", "shell": "true", "env": [name or "A=1"]})
    assert hint_for_withheld(said, given) is None


def test_that_hint_reaches_the_user(local):
    text = "echo 'libfoo.so: cannot open shared object file' >&2; exit 127"
    job = local.run("-c", text, env={"LD_LIBRARY_PATH": "/tmp"}, status=127)
    assert job.stderr.endswith("add -x LD_LIBRARY_PATH\n")


@pytest.mark.parametrize("warm", [[], pytest.param(["--warm"], marks=pytest.mark.slow)])
def test_typed_values_leave_the_command_line(local, warm):
    secret = f"hunter{local.folder.stat().st_ino}"
    words = ["-x", f"A={secret}", f"--env=B={secret}", f"-qxC={secret}", *warm]
    words += ["-vx", f"D={secret}"]
    text = "echo $A$B$C ${!_SSHLAUNCH_WORD*}; until [ -e go ]; do sleep 0.02; done"
    if warm:
        local.run(*warm, "true")
    job = local.begin(*words, "-c", text).until(secret * 3, 2)
    shown = b""
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            shown += path.read_bytes()
    (local.folder / "go").touch()
    assert job.finish(0).lines == [secret * 3] * 2
    assert b"\0A=...\0" in shown and secret.encode() not in shown


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(
    ("words", "counts"),
    [
        (["job.py"], ["0 of 2", "1 of 2"]),
        (["--per-rank", "job.py"], ["0 of 2", "1 of 2"]),
        (["-c", "torchrun --max-restarts 1 job.py 2"], ["0 of 5", "1 of 5", "2 of 5"]),
    ],
)
def test_a_script_that_resumes_under_torchrun_resumes_under_us(local, words, counts):
    local.hosts = ["--local", "1"]
    local.write(
        "job.py",
        """
        import os, sys
        count = os.environ["TORCHELASTIC_RESTART_COUNT"]
        print(count, "of", os.environ["TORCHELASTIC_MAX_RESTARTS"])
        sys.exit(count != [*sys.argv, "1"][1])
        """,
    )
    assert local.run("--max-restarts", "2", *words).lines == counts
