"""The job cannot tell that the hook is there, and its scripts do not lose it."""

import glob
import os
import subprocess

import pytest

from tests.harness.launcher import cold_only, require

PYTHONS = sorted(glob.glob(os.path.expanduser("~/.pyenv/versions/3.1[2-9]*/bin/python")))
HOOKED = "import os, sys; print('sshlaunch_hook' in sys.modules, *sys.argv[1:])"


@pytest.mark.parametrize("variables", [[], ["-x", "PYTHONPATH=."]])
def test_a_projects_modules_are_its_own_whatever_their_names(local, variables):
    names = ("signal", "json", "struct", "fcntl", "token")
    for name in names:
        local.write(f"{name}.py", f"print('{name}')")
    local.write("job.py", f"import {', '.join(names)}\n{HOOKED}")
    local.hosts = ["--local", "1", *variables]
    with_hook = local.run("--per-rank", "job.py").lines
    without = local.run("--per-rank", "--no-hook", "job.py").lines
    assert (with_hook[:-1], with_hook[-1]) == (without[:-1], "True")
    assert "signal" in with_hook


@pytest.mark.skipif(not PYTHONS, reason="needs Python 3.12 or later under pyenv")
@pytest.mark.parametrize("threads", [0, 1])
def test_only_the_jobs_own_threads_make_python_warn_at_a_fork(local, threads):
    local.write(
        "job.py",
        f"""
        import os, threading, time
        for _ in range({threads}):
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
        if os.fork() == 0:
            os._exit(0)
        """,
    )
    for python in PYTHONS:
        job = local.run("--per-rank", python, "-W", "always", "job.py")
        assert ("multi-threaded" in job.stderr) == bool(threads), job


SCRIPT = """
    set -eu
    export PYTHONPATH=$PWD
    python hooked.py "exported $PYTHONPATH"
    "$(command -v python)" hooked.py by its path
    PYTHONPATH=. python hooked.py prefix
    env PYTHONPATH=. python hooked.py env | cat
    train() { local -x PYTHONPATH=lib; python hooked.py function; echo $PYTHONPATH; }
    train
    (unset PYTHONPATH; python hooked.py unset; echo "${PYTHONPATH-is unset}")
    bash -c 'echo inner $PYTHONPATH; python hooked.py inner'
    python $PYTHONPATH/hooked.py as a folder
    echo "$(which python)"
    true kept; echo $_
    false || echo $?
    readonly hook=1 state=2 PYTHONPATH
    set -x
    : traced
"""


@cold_only
def test_a_bash_script_keeps_the_hook_and_sees_what_it_would_without(local):
    local.write("hooked.py", HOOKED)
    local.hosts = ["--local", "1", "--quiet"]
    local.write("job.sh", SCRIPT)
    with_hook, without = local.run("job.sh"), local.run("--no-hook", "job.sh")
    assert with_hook.stdout == without.stdout.replace("False", "True")
    assert (with_hook.stdout.count("True"), with_hook.stderr) == (8, without.stderr)


@pytest.mark.parametrize("shell", ["sh", "zsh"])
def test_other_shells_keep_the_hook(local, shell):
    require(subprocess.run(["which", shell], capture_output=True).stdout, shell)
    local.write("hooked.py", HOOKED)
    lines = ["export PYTHONPATH=$PWD", "python hooked.py", "command -v deepspeed || :"]
    local.write("job.sh", "\n".join([f"#!/usr/bin/env {shell}", *lines]))
    assert local.run("job.sh").lines == ["True"] * 2


def test_the_users_own_bash_env_is_read(local):
    local.write("start.sh", "greeting=hello")
    assert local.run("-x", "BASH_ENV=start.sh", "-c", "echo $greeting").lines == ["hello"] * 2
