"""An sshd that turns logins away, as it does when too many are under way."""

import subprocess

import pytest

from tests.e2e.ssh.support import BOTH, configure, finish, outcomes, play, sh, start
from tests.harness.cluster.processes import wait_until
from tests.harness.launcher import Launcher
from tests.harness.prompts import ENCRYPT, SECOND_FACTOR_SERVER, require_password

pytestmark = pytest.mark.parametrize("mode", BOTH)

JUMP, COMMAND = "ProxyJump node1", "ProxyCommand ssh -W %h:%p node1"
KEPT_CLOSING = "the host kept closing the connection before login for 2 s"
# How node2 is reached, which sshd is busy, and how an error begins.
ROUTES = {
    "direct": ("", "node2", ""),
    "a jump host": (JUMP, "node1", "jump host node1: "),
    "behind a jump host": (JUMP, "node2", ""),
    "a ProxyCommand": (COMMAND, "node1", "ProxyCommand: "),
    "behind a ProxyCommand": (COMMAND, "node2", ""),
    "behind a silent ProxyCommand": ("ProxyCommand ssh -qW %h:%p node1", "node2", ""),
}
HOLD = """
import socket, sys
with socket.create_connection(("127.0.0.1", 22)) as held:
    print(held.recv(4).decode(), flush=True)
    sys.stdin.read()
"""
# Like sshd before 8.2, it closes a connection without a word.
OLD_SERVER = """
import socket
server = socket.create_server(("", 2222))
print(flush=True)
while True:
    server.accept()[0].close()
"""


class Busy:
    """Takes the only place that the host's sshd has for an unfinished login."""

    def __init__(self, cluster, name, settings=""):
        cluster.configure_sshd(name, f"MaxStartups 1\nLogLevel DEBUG\n{settings}")
        self._log = lambda: cluster.sshd_log(name)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = cluster.popen(name, ["python", "-c", HOLD], **pipes)
        assert self._holder.stdout.readline() == b"SSH-\n"

    def end_after(self, drops):
        wait_until(lambda: self._log().count("drop connection") >= drops, "logins to be dropped")
        self._holder.communicate()


def test_the_command_outlasts_a_busy_sshd(cluster, mode):
    busy = Busy(cluster, "node1")
    job = Launcher(cluster.shared, cluster).begin("--transport", mode, "hostname")
    busy.end_after(4)
    assert sorted(job.finish(0).lines) == cluster.names


@pytest.mark.parametrize("route", ROUTES)
def test_we_try_again_until_the_timeout(cluster, mode, route):
    config, name, prefix = ROUTES[route]
    configure(cluster, f"Host node2\n {config}")
    busy = Busy(cluster, name)
    [result] = play(cluster, "dial", hosts=["node2"], mode=mode, connect_timeout=2)
    assert (result["error"], result["kind"]) == (prefix + KEPT_CLOSING, "Unreachable")
    assert "MaxStartups" in result["hint"]
    drops = cluster.sshd_log(name).count("drop connection")
    assert 2 <= drops <= 6

    launcher = start(cluster, "dial", hosts=["node2"], mode=mode)
    busy.end_after(drops + 2)
    assert outcomes(finish(launcher)) == ["root@node2"]


@pytest.mark.parametrize("config", ["", JUMP, COMMAND])
def test_an_old_sshd_gives_no_reason(cluster, mode, config):
    configure(cluster, f"Host node2\n Port 2222\n {config}")
    cluster.popen("node2", ["python", "-c", OLD_SERVER], stdout=subprocess.PIPE).stdout.readline()
    results = play(cluster, "dial", hosts=["node2"], mode=mode, connect_timeout=2)
    assert outcomes(results) == [KEPT_CLOSING]


def test_a_host_that_hangs_after_one_drop_has_timed_out(cluster, mode):
    configure(cluster, "Port 2222")
    program = OLD_SERVER.replace("while True:", "if True:") + "input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    cluster.popen("node2", ["python", "-c", program], **pipes).stdout.readline()
    results = play(cluster, "dial", hosts=["node2"], mode=mode, connect_timeout=5)
    assert outcomes(results) == ["timed out after 5 s"]


def test_hosts_behind_a_busy_jump_host_give_up_together(cluster, mode):
    configure(cluster, f"Host gpu*\n HostName node2\n {JUMP}")
    Busy(cluster, "node1")
    hosts = [f"gpu{number}" for number in range(12)]
    results = play(cluster, "dial", hosts=hosts, mode=mode, connect_timeout=2)
    assert outcomes(results) == [f"jump host node1: {KEPT_CLOSING}"] * 12
    assert cluster.sshd_log("node1").count("drop connection") <= 6


@pytest.mark.parametrize(
    "config",
    [JUMP, COMMAND, "ProxyCommand ssh -qW %h:%p node1", f"{JUMP}\nHost node1\n LogLevel QUIET"],
)
def test_a_closed_port_or_a_refused_key_is_not_tried_again(cluster, mode, config):
    configure(cluster, f"Host node2\n Port 23\n {config}")
    cluster.configure_sshd("node1", "LogLevel VERBOSE")
    assert "error" in play(cluster, "dial", hosts=["node2"], mode=mode)[0]
    assert cluster.sshd_log("node1").count("Accepted publickey") == 1

    cluster.path("node1", ".ssh/authorized_keys").write_text("")
    assert "error" in play(cluster, "dial", hosts=["node2"], mode=mode)[0]
    assert cluster.sshd_log("node1").count("Failed publickey") == 1


@pytest.mark.parametrize("config", [JUMP, COMMAND])
def test_no_question_is_asked_twice(cluster, terminal, mode, config):
    sh(cluster, ENCRYPT)
    require_password(cluster, "node1")
    configure(cluster, f"Host node2\n {config}\nHost node1\n UserKnownHostsFile /dev/null")
    busy = Busy(cluster, "node2")
    launcher = start(cluster, "dial", hosts=["node2"], mode=mode, terminal=terminal)
    terminal.answer("Trust it?", "yes")
    terminal.answer("assword: ", "hunter2")
    busy.end_after(2)
    terminal.answer("id_ed25519': ", "sesame")
    assert outcomes(finish(launcher)) == ["root@node2"]
    assert [terminal.everything().count(it) for it in ("Trust it?", "assword: ")] == [1, 1]


def test_a_retry_never_costs_another_one_time_code(cluster, terminal, mode):
    forwarding = "    def connection_requested(self, *args):\n        return True\n\ndef run"
    program = SECOND_FACTOR_SERVER.replace("def run", forwarding)
    cluster.popen("node1", ["python", "-c", program], stdout=subprocess.PIPE).stdout.readline()
    configure(cluster, f"Host node2\n {COMMAND}\nHost node1\n Port 2222")
    Busy(cluster, "node2")
    launcher = start(cluster, "dial", hosts=["node2"], mode=mode, terminal=terminal)
    terminal.answer("Verification code: ", "123456")
    assert "error" in finish(launcher)[0]
    assert terminal.everything().count("Verification code") == 1
