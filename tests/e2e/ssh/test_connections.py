"""Reaching hosts, failing to, and losing them."""

import os
import shutil
import signal

import pytest

from tests.e2e.ssh.support import BOTH, configure, finish, logins, order, outcomes, play, sh, start
from tests.harness.cluster.processes import wait_until

both = pytest.mark.parametrize("mode", BOTH)


def nothing_runs(cluster):
    hosts = ["head", *cluster.names]
    return wait_until(lambda: not any(map(cluster.processes, hosts)), "all processes to end")


@both
def test_each_failure_has_its_reason(cluster, mode):
    cluster.cut_from_head("node2")
    configure(cluster, "Host broken\n ProxyCommand sh -c 'echo no such tunnel >&2'")
    reasons = {
        "node2": "timed out after 2 s",
        "nowhere": "unknown host name",
        "10.99.0.1": "network is unreachable",
        "-oProxyCommand=x": "not a valid host name",
        "$(reboot)": "not a valid host name",
    }
    hosts = [*reasons, {"host": "node1", "port": 23}, "broken"]
    *results, broken = play(cluster, "dial", hosts=hosts, mode=mode, connect_timeout=2)
    assert outcomes(results) == [*reasons.values(), "connection refused at 10.77.0.11 port 23"]
    assert results[0]["kind"] == results[-1]["kind"] == "Unreachable"
    assert broken["error"].endswith("no such tunnel")


@both
def test_a_refused_key_is_offered_once(cluster, mode):
    cluster.path("node1", ".ssh/authorized_keys").write_text("")
    cluster.configure_sshd("node1", "LogLevel VERBOSE")
    configure(cluster, "Host gpu*\n ProxyJump node1\n HostName node2")
    hosts = [f"gpu{number}" for number in range(12 if mode == "asyncssh" else 1)]
    for result in play(cluster, "dial", hosts=hosts, mode=mode):
        assert result["kind"] == "LoginRefused"
        assert result["error"] == "jump host node1: permission denied for user root"
    assert cluster.sshd_log("node1").count("Failed publickey") == 1


def test_mistakes_in_the_settings_are_named(cluster):
    configure(cluster, "Hots node1")
    assert (
        "config: line 1: Bad configuration option: hots"
        in outcomes(play(cluster, "dial", hosts=["node1"]))[0]
    )
    configure(cluster, "ProxyJump node2")
    [circle] = play(cluster, "dial", hosts=["node1"])
    assert "circle" in circle["error"] or "loop" in circle["error"]
    [missing] = play(cluster, "dial", hosts=["node1"], identity="/tmp/none")
    assert missing["error"] == "cannot read /tmp/none"


@pytest.mark.parametrize("mode", [*BOTH, "no-ssh"])
def test_a_named_config_stands_alone(cluster, mode):
    configure(cluster, "Port 23")
    config = cluster.shared / "config"
    config.write_text("Host gpu\n HostName node2\n ProxyJump door\nHost door\n HostName node1")
    results = play(cluster, "dial", hosts=["gpu"], mode=mode, config=str(config))
    assert outcomes(results) == ["root@node2"]


def test_a_config_for_interactive_use_does_not_spoil_the_pipe(cluster):
    configure(
        cluster,
        "RequestTTY force\nRemoteCommand tmux\nPermitLocalCommand yes\nLocalCommand echo hi\n"
        "LocalForward 1.2.3.4:80 localhost:80\nExitOnForwardFailure yes\nStdinNull yes",
    )
    for mode in BOTH:
        assert outcomes(play(cluster, "dial", hosts=["node1"], mode=mode, command="tty")) == [
            "not a tty"
        ]


@pytest.mark.parametrize("shell", ["zsh", "fish", "tcsh"])
def test_the_system_ssh_sees_a_login_through_any_shell(cluster, shell):
    if not shutil.which(shell):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{shell} is not installed")
    cluster.set_shell("node1", shutil.which(shell))
    sh(cluster, "cd; mkdir -p .config/fish", "node1")
    for rc_file in (".zshenv", ".config/fish/config.fish", ".cshrc"):
        cluster.path("node1", rc_file).write_text("printf welcome\n")
    results = play(cluster, "dial", hosts=["node1"], mode="openssh", command="hostname")
    assert outcomes(results) == ["welcomenode1"]


@both
def test_a_login_shell_that_refuses_is_heard(cluster, mode):
    cluster.set_shell("node1", "/usr/sbin/nologin")
    assert "not available" in outcomes(play(cluster, "dial", hosts=["node1"], mode=mode))[0]


def test_this_machine_needs_no_ssh_unless_the_login_differs(cluster):
    configure(cluster, "Host me\n HostName 10.77.0.1\nHost vm\n HostName localhost\n Port 2222")
    here = ["localhost", "head", "10.77.0.1", "127.0.0.1", "me", {"host": "head", "user": "root"}]
    elsewhere = ["vm", {"host": "head", "port": 2222}, {"host": "localhost", "user": "kim"}]
    expected = ["root@head"] * len(here) + ["connection refused"] * len(elsewhere)
    results = outcomes(play(cluster, "dial", hosts=here + elsewhere))
    assert [one.partition(" at ")[0] for one in results] == expected


@pytest.mark.parametrize(
    ("config", "runs"),
    [
        ("Host *\n IdentityFile ~/.ssh/id_ed25519\n IdentityFile ~/%h\nMatch final all", 1),
        ("Host node2\n Compression yes", 2),
        ("Host gpu\n HostName node1", 1),
        ("HostName %h", 3),
        ("UserKnownHostsFile ~/.ssh/known_hosts ~/%h", 3),
        ("Match exec true\n Compression yes", 3),
    ],
)
def test_hosts_that_must_be_alike_share_one_ssh_g(make_cluster, config, runs):
    cluster = make_cluster(3)
    configure(cluster, config)
    counter = cluster.bin("head") / "ssh"
    counter.write_text('#!/bin/sh\necho >>/tmp/runs\nexec /usr/bin/ssh "$@"\n')
    counter.chmod(0o755)
    results = play(cluster, "dial", hosts=cluster.names)
    assert outcomes(results) == [f"root@{name}" for name in cluster.names]
    assert cluster.path("head", "/tmp/runs").read_text().count("\n") == runs


def test_30_nodes_behind_one_bastion(make_cluster):
    cluster = make_cluster(31)
    nodes = cluster.names[1:]
    for name in nodes:
        cluster.cut_from_head(name)
    configure(cluster, "KexAlgorithms curve25519-sha256\nHost node* !node1\n ProxyJump node1")
    expected = [f"root@{name}" for name in nodes]
    assert outcomes(play(cluster, "dial", hosts=nodes)) == expected
    assert logins(cluster, "node1") == 1
    assert outcomes(play(cluster, "dial", hosts=nodes, mode="openssh")) == expected
    assert "MaxStartups" not in cluster.sshd_log("node1")
    assert nothing_runs(cluster)


def test_200_connections_within_the_usual_file_limit(cluster):
    configure(cluster, "Host a*\n HostName node1\nHost b*\n HostName node2")
    results = play(cluster, "dial", hosts=["a", "b"] * 100, command="echo in", open_files=300)
    assert outcomes(results) == ["in"] * 200


@both
def test_failures_behind_a_bastion_say_whose_they_are(cluster, mode):
    configure(cluster, "Host * !node1\n ProxyJump node1")
    hosts = ["nowhere", {"host": "node2", "port": 23}, "node2"]
    results = play(cluster, "dial", hosts=hosts, mode=mode)
    refused = "connection refused at node2 port 23"
    assert outcomes(results) == ["unknown host name", refused, "root@node2"]

    cluster.configure_sshd("node1", "AllowTcpForwarding no")
    results = play(cluster, "dial", hosts=["node2"], mode=mode)
    assert outcomes(results) == ["the jump host does not allow forwarding"]

    cluster.configure_sshd("node1", "Port 2222")
    results = play(cluster, "dial", hosts=["node2"], mode=mode)
    assert outcomes(results) == ["jump host node1: connection refused"]


def test_a_bastion_connection_that_went_silent_is_replaced(cluster):
    configure(cluster, "Host node2\n ProxyJump node1")
    launcher = start(cluster, "obey", mode="asyncssh", connect_timeout=2)
    assert order(launcher, "open node2") == "open"
    for process in cluster.processes("node1"):
        os.kill(process.pid, signal.SIGSTOP)
    assert order(launcher, "open node2") == "timed out after 2 s"
    assert order(launcher, "open node2") == "open"
    assert order(launcher, "echo node2") == "echoed"
    finish(launcher)


@both
@pytest.mark.parametrize("victim", ["node1", "node2"])
def test_a_reboot_ends_the_pipe_and_another_can_be_opened(cluster, mode, victim):
    configure(cluster, "Host node2\n ProxyJump node1")
    launcher = start(cluster, "obey", mode=mode)
    assert order(launcher, "open node2") == "open"
    cluster.reboot(victim)
    assert order(launcher, "await-end node2") == "ended"
    assert order(launcher, "open node2") == "open"
    assert order(launcher, "echo node2") == "echoed"
    finish(launcher)


def test_the_configs_keepalive_does_not_drop_a_silent_link(cluster):
    configure(cluster, "ServerAliveInterval 1\nServerAliveCountMax 1")
    launchers = [start(cluster, "obey", mode=mode) for mode in BOTH]
    assert [order(launcher, "open node1") for launcher in launchers] == ["open"] * 2
    witness = cluster.popen("head", ["ssh", "-q", "node1", "echo in; sleep 99"], stdout=-1)
    witness.stdout.readline()
    cluster.cut_from_head("node1")
    assert witness.wait() == 255
    cluster.mend_from_head("node1")
    for launcher in launchers:
        assert order(launcher, "echo node1") == "echoed"
        finish(launcher)


def test_an_existing_master_is_used_and_left_running(cluster):
    configure(cluster, "ControlPath ~/.ssh/%C")
    sh(cluster, "ssh -MNf node1 >/dev/null 2>&1; rm id_ed25519")
    for _ in range(2):
        assert outcomes(play(cluster, "dial", hosts=["node1"])) == ["root@node1"]
    assert logins(cluster, "node1") == 1


@both
@pytest.mark.parametrize("config", ["", "ProxyJump node1", "ProxyCommand ssh -W %h:%p node1"])
def test_a_cancelled_open_leaves_nothing(cluster, mode, config):
    configure(cluster, f"KexAlgorithms curve25519-sha256\nHost node2\n {config}")
    leftovers = play(cluster, "cancel_at_every_moment", host="node2", mode=mode)
    # A handshake cut short makes the shared bastion connection suspect, and a second is kept.
    allowed = [[0, 0], [0, 1]] if (mode, config) == ("asyncssh", "ProxyJump node1") else [[0, 0]]
    assert leftovers and all(each in allowed for each in leftovers), leftovers
    assert nothing_runs(cluster)


def test_a_cancelled_open_does_not_spoil_the_next_ones_signature(cluster):
    """The agent is frozen, so the first login is cancelled while it waits for its signature."""
    sh(cluster, "eval $(ssh-agent -sa /tmp/agent); ssh-add; rm id_ed25519")
    [agent] = cluster.processes("head")
    env = {"SSH_AUTH_SOCK": "/tmp/agent"}
    launcher = start(cluster, "obey", mode="asyncssh", env=env, connect_timeout=2)
    assert order(launcher, "open node1") == "open"
    os.kill(agent.pid, signal.SIGSTOP)
    assert order(launcher, "open node1") == "timed out after 2 s"
    os.kill(agent.pid, signal.SIGCONT)
    assert order(launcher, "open node1") == "open"
    finish(launcher)


@both
def test_a_killed_launcher_leaves_nothing(cluster, mode):
    launcher = start(cluster, "obey", mode=mode)
    assert order(launcher, "open node1") == "open"
    launcher.kill()
    launcher.communicate()
    assert nothing_runs(cluster)
    assert not list(cluster.path("head", "/tmp").glob("sshlaunch*"))


def test_webauthn_certificates_may_be_among_the_algorithms(cluster):
    """They are among the defaults of OpenSSH 10.5."""
    name = "webauthn-sk-ecdsa-sha2-nistp256-cert-v01@openssh.com"
    configure(cluster, f"PubkeyAcceptedAlgorithms +{name}")
    assert outcomes(play(cluster, "dial", hosts=["node1"], mode="no-ssh")) == ["root@node1"]
