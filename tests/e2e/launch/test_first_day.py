"""The slips of a first day each get a hint that leads on."""

import sys

import pytest


def test_options_after_the_script_are_named_if_the_launch_is_refused(local):
    script = local.write("job.sh", "echo $1")
    refused = local.run("--workdir", "/nowhere", script, "--sync", "--python=x", status=125)
    assert "You typed --sync and --python after the command" in refused.stderr
    assert "You typed" not in local.run(script, "--sync").stderr


def test_a_misspelled_name_and_a_pattern_lead_to_the_job(local):
    local.run("--name", "first", "true")
    assert "did you mean first?" in local.call("logs", "frist", status=2).stderr
    assert "name one of first" in local.call("stacks", "fir*", status=2).stderr


def test_python_names_the_folder_of_a_venv(local):
    refused = local.run("--python", sys.prefix, "true", status=125)
    assert f"use --python {sys.prefix}/bin/python" in refused.stderr


def test_a_failed_setup_shows_no_line_number_of_our_own_script(local):
    refused = local.run("--setup", "no-such-tool activate", "true", status=125)
    assert "\n  no-such-tool: command not found" in refused.stderr


def test_pull_says_why_a_path_had_nothing_to_copy(local):
    local.write("project/results/old.pt", "sent")
    project = local.folder / "project"
    local.run("--sync", "--name", "first", "true", cwd=project)
    assert "no output in results" in local.call("pull", "first", "results", cwd=project).stderr


@pytest.mark.parametrize(
    ("words", "hint"),
    [(["run", "--sweep=a=1,2", "true"], "sshlaunch submit"), (["kill", "job"], "mean 'stop'")],
)
def test_the_right_command_is_named(local, words, hint):
    assert hint in local.call(*words, status=2).stderr
