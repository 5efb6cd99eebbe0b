"""Kept connections, on OpenSSH hosts. These jobs have a Python without torch, which saves time."""

import json
import shutil
import signal
import sys

import pytest

from tests.e2e.ssh.support import BOTH, configure, logins, quicken, sh
from tests.harness.cluster.processes import SSHD_NAMES, signal_all, wait_until
from tests.harness.launcher import ROOT
from tests.harness.terminal import Terminal

WARM = ("--warm", "--python", "/usr/bin/python3")
HOSTS = ["node1", "node2"]


def relaunch(lab, *words, **options):
    done = lab.run(*WARM, *words, "hostname", **options)
    assert (sorted(done.lines), "cold" in done.stderr) == (HOSTS, False), done
    return [logins(lab.cluster, name) for name in HOSTS]


def kept(lab):
    return json.loads(lab.call("warm", "--json").stdout)


def send(lab, host, names, number):
    pids = lab.cluster.pids_named(host, *names)
    assert pids
    signal_all(pids, number)


def until_nothing_is_kept(lab):
    wait_until(lambda: not (lab.leftovers() or lab.cluster.processes("head")), "all to end")
    assert not [
        path for host in HOSTS for path in lab.cluster.path(host, "/var/tmp").glob("*/warm*")
    ]


@pytest.mark.parametrize("transport", BOTH)
def test_later_launches_do_not_log_in_but_read_the_shells_files(lab, transport):
    quicken(lab.cluster)
    assert relaunch(lab, "--transport", transport) == [1, 1]
    for name in HOSTS:
        lab.cluster.path(name, ".bashrc").write_text("export EDITED=yes")
    words = ["--transport", transport, "-c", "echo $EDITED $LC_PAPER"]
    assert lab.run(*WARM, *words, env={"LC_PAPER": "C"}).lines == ["yes C"] * 2
    assert relaunch(lab, "--transport", transport) == [1, 1]
    assert sorted(host["host"] for host in kept(lab)["hosts"]) == HOSTS
    assert "node2   a connection" in lab.call("warm").stdout
    lab.call("warm", "--stop")
    assert lab.cluster.pids_named("head", "sshlaunchd") == []
    until_nothing_is_kept(lab)
    assert kept(lab) == {"daemon": None, "hosts": []}


def test_each_fault_costs_one_login_and_no_launch(lab):
    relaunch(lab)
    lab.cluster.reboot("node1")
    assert relaunch(lab) == [2, 1]
    send(lab, "node2", SSHD_NAMES, signal.SIGSTOP)  # the connection is open, and dead
    assert relaunch(lab) == [2, 2]
    configure(lab.cluster, "Host *\n  SetEnv LC_NAME=C\n")
    assert relaunch(lab) == [3, 3]
    with lab.cluster.path("node1", "/etc/group").open("a") as groups:
        groups.write("gpus:x:4321:root\n")
    assert relaunch(lab) == [4, 3]
    send(lab, "head", ["sshlaunchd"], signal.SIGKILL)
    assert relaunch(lab) == [5, 4]
    send(lab, "head", ["sshlaunchd", "sshlaunch-run"], signal.SIGSTOP)
    assert relaunch(lab) == [6, 5]
    assert relaunch(lab) == [6, 5]


@pytest.mark.parametrize("end", ["expiry", "death"])
def test_nothing_stays(lab, end):
    relaunch(lab, "--warm-for", "0.1" if end == "expiry" else "1h")
    if end == "death":
        send(lab, "head", ["sshlaunchd"], signal.SIGKILL)
    until_nothing_is_kept(lab)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_jobs_outlive_the_daemon(lab, end):
    text = "echo began; until [ -e go ]; do sleep 0.05; done; echo ended"
    detached = lab.detach(*WARM, "-c", text)
    attached = lab.begin(*WARM, "-c", text).until("began", 2)
    if end == "stop":
        assert "2 running jobs" in lab.call("warm", "--stop").stderr
    else:
        send(lab, "head", ["sshlaunchd"], signal.SIGKILL)
    lab.write("go", "")
    assert attached.finish(0).lines.count("ended") == 2
    lab.call("wait", detached)
    assert lab.call("logs", detached).lines.count("ended") == 2
    until_nothing_is_kept(lab)


def test_launches_at_once_and_past_the_limit_on_sessions(lab):
    lab.cluster.configure_sshd("node1", "MaxSessions 2")
    text = "echo began; until [ -e go ]; do sleep 0.05; done"
    jobs = [lab.begin(*WARM, "-c", text) for _ in range(3)]
    for job in jobs:
        job.until("began", 2)
    lab.write("go", "")
    assert ["cold" in job.finish(0).stderr for job in jobs] == [False] * 3
    wait_until(lambda: len(kept(lab)["hosts"]) == 2, "the spare connections to close")
    before = [logins(lab.cluster, name) for name in HOSTS]
    assert relaunch(lab) == before


def test_an_upgrade_replaces_the_daemon(lab):
    shutil.copytree(ROOT / "sshlaunch", lab.folder / "lib/sshlaunch")
    copy = {"env": {"PYTHONPATH": lab.folder / "lib"}}
    relaunch(lab, **copy)
    assert relaunch(lab, **copy) == [1, 1]
    with (lab.folder / "lib/sshlaunch/cli/commands/run.py").open("a") as source:
        source.write("print('upgraded', flush=True)\n")
    first = lab.run(*WARM, "true", **copy)
    assert ("upgraded" in first.stdout, "version of sshlaunch" in first.stderr) == (True, True)
    assert relaunch(lab, **copy) == [2, 2]
    wait_until(lambda: len(lab.cluster.pids_named("head", "sshlaunchd")) == 1, "the old to end")


@pytest.mark.parametrize("transport", BOTH)
def test_a_login_asks_on_the_terminal_of_the_typed_command(lab, transport):
    sh(quicken(lab.cluster), "ssh-keygen -q -p -a 1 -N sesame -f id_ed25519")
    words = ["run", *lab.hosts, *WARM, "--transport", transport, "hostname"]
    for _ in range(2):  # the second command is only a stand-in for a fork in the daemon
        with Terminal(lab, *words) as terminal:
            terminal.until("Enter passphrase")
            terminal.type("sesame\n")
            terminal.finish(0)
            assert "sesame" not in terminal.text
        relaunch(lab, "--transport", transport)
        lab.cluster.reboot("node1")
    with Terminal(lab, *words) as terminal:
        terminal.until("Enter passphrase")
        terminal.type("\x03")
        terminal.finish(130)
        assert terminal.echoes
    assert "node1" in lab.run(*WARM, "--transport", transport, "true", status=255).stderr


def test_the_ssh_agent_is_that_of_the_typed_command(lab):
    relaunch(lab)
    sh(lab.cluster, "ssh-agent -a /tmp/agent; SSH_AUTH_SOCK=/tmp/agent ssh-add; rm id_ed25519")
    lab.cluster.reboot("node1")
    assert relaunch(lab, env={"SSH_AUTH_SOCK": "/tmp/agent"}) == [2, 1]


def test_the_stand_in_is_the_command(lab):
    """Its signals and its death are those of the coordinator."""
    relaunch(lab)
    job = lab.begin(*WARM, "-c", "echo began; sleep 600").until("began", 2)
    assert len(lab.cluster.pids_named("head", "sshlaunch-run")) == 3
    job.send(signal.SIGINT).finish(130)
    job = lab.begin(*WARM, "-c", "echo began; sleep 600").until("began", 2)
    job.send(signal.SIGKILL).finish()
    wait_until(lambda: len(lab.cluster.pids_named("head", "sshlaunch-run")) == 1, "its end")
    assert lab.run(*WARM, "--no-such-option", "true", status=2).stderr.count("No such option")


def test_only_the_user_can_reach_what_is_kept(lab):
    lab.cluster.add_user("kim")
    relaunch(lab, "-x", "TOKEN", env={"TOKEN": "s3cret"})
    assert lab.run(*WARM, "-c", "echo ${TOKEN-unset}").lines == ["unset"] * 2
    for host, pattern in (("head", "*/daemon*socket*"), ("node1", "*/warm*/socket")):
        (path,) = lab.cluster.path(host, "/var/tmp").glob(pattern)
        name = str(path).partition("/root")[2]
        code = f"import socket; socket.socket(socket.AF_UNIX).connect({name!r})"
        tried = lab.cluster.run(host, ["/usr/bin/python3", "-c", code], user="kim", cwd="/")
        assert "PermissionError" in tried.stderr
        for process in lab.cluster.processes(host):
            with open(f"/proc/{process.pid}/environ", "rb") as variables:
                assert b"s3cret" not in variables.read()


def test_the_variable_and_the_api(lab):
    env = {"SSHLAUNCH_WARM": "1"}
    lab.call("check", *lab.hosts, "--python", "/usr/bin/python3", env=env, status=None)
    lab.run("--dry-run", "true", env=env)
    assert kept(lab)["daemon"] is None
    code = """import sshlaunch
spec = sshlaunch.make_spec(hostfile="hostfile", command=["true"], python="/usr/bin/python3")
assert sshlaunch.launch_blocking(spec).wait().exit_code == 0"""
    lab.call("-c", code, program=[sys.executable], env=env)
    assert len(kept(lab)["hosts"]) == 2
