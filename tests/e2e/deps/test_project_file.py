"""sshlaunch.yaml, and how little a healthy launch says."""

import pytest

from tests.harness.files import Project

HERE = {"cwd": "/tmp/proj"}


def test_the_file_is_the_whole_launch_and_flags_win(lab):
    project = Project(lab)
    text = "hosts: node[1-2]\nsync: true\nenv: {A: a}\nshell: echo $A $PWD; touch out$node_rank\n"
    project.write({"sshlaunch.yaml": text, ".gitignore": "*.log", "old.log": ""})
    for _ in range(2):
        job = lab.call("run", env={"NCCL_DEBUG": "WARN", "HF_TOKEN": "secret"}, **HERE)
        assert [line.split("/sync/")[0] for line in job.lines] == [
            f"a {lab.cluster.home}/.local/share/sshlaunch"
        ] * 2
        said = job.stderr.splitlines()
        assert len(said) == 4 and said[0] == "sshlaunch: reading sshlaunch.yaml", job
    assert "forwarding NCCL_DEBUG" in lab.call("run", "-v", env={"NCCL_DEBUG": "1"}, **HERE).stderr
    assert lab.call("run", "--no-sync", "--workdir", "/tmp", **HERE).lines == ["a /tmp"] * 2
    assert lab.call("exec", "-c", "echo $A", **HERE).lines == ["a"] * 2
    assert "no command" in lab.call("exec", status=2, **HERE).stderr
    lab.call("push", "old.log", "/tmp/", **HERE)
    lab.call("wait", lab.call("submit", **HERE).stdout.strip())
    assert "no hosts" in lab.call("run", "-f", "none", "true", status=2, **HERE).stderr


@pytest.mark.parametrize(
    "line",
    [
        "on-end: touch x",
        "local: 1",
        "host-keys: accept-new",
        "ssh-config: keys",
        "env: [MY_TOKEN]",
        "env-file: keys",
        "allow: env-secret",
        "hosts: [{host: a, env: [MY_TOKEN]}]",
        "hosts: localhost",
        "hosts: [a, me@127.0.0.2]",
        "deps: keys\ndeps-arg: --keyring-provider=subprocess",
    ],
)
def test_what_needs_trust_is_refused_unless_the_file_is_named(local, line):
    hosts = "" if line.startswith(("local", "hosts")) else "hosts: a\n"
    local.write("sshlaunch.yaml", f"{hosts}{line}\n")
    local.write("keys", "OUR_PASSWORD=hunter2\n")
    refused = local.call("run", "true", env={"MY_TOKEN": "hunter2"}, status=2).stderr
    assert "read without -f" in refused and "hunter2" not in refused


@pytest.mark.parametrize("words", ["run", "run true", "run -- --steps 9", "check"])
def test_in_a_folder_without_the_file_the_error_says_so(local, words):
    local.write("sshlaunch.yml", "hosts: a\ncommand: train.py\n")
    assert "This folder has no sshlaunch.yaml" in local.call(*words.split(), status=2).stderr


def test_a_named_file_is_trusted(local):
    local.write("sshlaunch.yaml", "local: 1\non-end: touch ended\nenv: [MY_TOKEN]\n")
    job = local.call("run", "-f", "sshlaunch.yaml", "-c", "echo $MY_TOKEN", env={"MY_TOKEN": "t"})
    assert job.lines == ["t"] and (local.folder / "ended").exists()


def test_a_proxy_that_runs_no_commands_is_recognised(lab):
    proxy = lab.cluster.bin("node1") / "proxy"
    proxy.write_text('#!/bin/sh\necho "Error: Your SSH client doesn\'t support PTY"\n')
    proxy.chmod(0o755)
    lab.cluster.configure_sshd("node1", "ForceCommand /usr/local/sbin/proxy")
    assert "node1: this is a cloud's ssh proxy" in lab.run("true", status=255).stderr


def test_a_stale_gid_index_is_recognised(local):
    said = "NCCL WARN Call to ibv_modify_qp failed with error Invalid argument; ncclSystemError"
    assert "NCCL_IB_GID_INDEX" in local.run("-c", f"echo '{said}' >&2; exit 1", status=1).stderr
