"""Questions on a real terminal."""

import subprocess
import time

import pytest

from tests.e2e.ssh.support import (
    BOTH,
    ROOT,
    configure,
    finish,
    hear,
    logins,
    order,
    outcomes,
    play,
    quicken,
    sh,
    start,
    tell,
)
from tests.harness.cluster.processes import wait_until
from tests.harness.prompts import ENCRYPT, SECOND_FACTOR_SERVER, require_password

pytestmark = pytest.mark.parametrize("mode", BOTH)

NODES = ["node1", "node2"]
IN = ["root@node1", "root@node2"]
QUESTION = "each new host of this job) "


def test_a_trusted_host_key_is_saved_for_ssh_too(cluster, terminal, mode):
    sh(cluster, "sed -i /^node1,/d known_hosts")
    if mode == "asyncssh":
        sh(cluster, "truncate -s -1 known_hosts")  # no final newline
    fingerprint = sh(cluster, "ssh-keygen -lf /etc/ssh/ssh_host_ed25519_key", "node1").split()[1]
    launcher = start(cluster, "dial", hosts=NODES, mode=mode, terminal=terminal)
    terminal.expect(fingerprint)
    terminal.answer(QUESTION, "y")
    terminal.answer("Please type yes, no or all: ", "yes")
    assert outcomes(finish(launcher)) == IN
    assert sh(cluster, "ssh node1 hostname; ssh node2 hostname").split() == NODES
    assert "node1" not in sh(cluster, "cat known_hosts")  # HashKnownHosts is on


def test_no_refuses_each_host_and_all_trusts_the_rest(cluster, terminal, mode):
    sh(cluster, "rm known_hosts")
    launcher = start(cluster, "dial", hosts=NODES, mode=mode, terminal=terminal)
    for _ in NODES:
        terminal.answer(QUESTION, "no")
    assert outcomes(finish(launcher)) == ["its host key is not known"] * 2
    assert not cluster.path("head", ".ssh/known_hosts").exists()

    launcher = start(cluster, "dial", hosts=NODES, mode=mode, terminal=terminal)
    terminal.answer(QUESTION, "all")
    assert outcomes(finish(launcher)) == IN


def test_the_host_keys_option_beats_the_config_and_covers_jump_hosts(cluster, terminal, mode):
    sh(cluster, "rm known_hosts")
    configure(cluster, "Host node2\n ProxyJump node1\n StrictHostKeyChecking no")
    arguments = {"hosts": ["node2"], "mode": mode, "terminal": terminal}
    [refused] = play(cluster, "dial", host_keys="strict", **arguments)
    assert refused["error"] == "jump host node1: its host key is not known"
    assert outcomes(play(cluster, "dial", host_keys="accept-new", **arguments)) == IN[1:]
    assert terminal.everything() == ""


def test_a_passphrase_is_asked_for_once_and_outside_the_timeout(cluster, terminal, mode):
    sh(cluster, ENCRYPT)
    arguments = {"hosts": NODES, "mode": mode, "connect_timeout": 3}
    launcher = start(cluster, "reconnect", terminal=terminal, **arguments)
    terminal.answer("id_ed25519': ", "wrong")
    terminal.expect("id_ed25519': ")
    time.sleep(3.2)  # a slow typist
    terminal.type("sesame\n")
    assert outcomes(finish(launcher)) == IN * 2
    assert terminal.everything().count("passphrase") == 2
    assert "sesame" not in terminal.screen and terminal.echoes


def test_a_key_that_the_server_does_not_want_stays_locked(cluster, terminal, mode):
    sh(cluster, "ssh-keygen -q -t ecdsa -a 1 -N sesame -f id_ecdsa; rm id_ecdsa.pub")
    assert outcomes(play(cluster, "dial", hosts=NODES, mode=mode, terminal=terminal)) == IN
    assert terminal.everything() == ""


def test_an_encrypted_key_in_the_old_format(cluster, terminal, mode):
    sh(cluster, "rm id_*; ssh-keygen -q -t ecdsa -m PEM -N sesame -f id_ecdsa")
    cluster.path("node1", ".ssh/authorized_keys").write_text(sh(cluster, "cat *.pub; rm *.pub"))
    launcher = start(cluster, "dial", hosts=["node1"], mode=mode, terminal=terminal)
    terminal.answer("id_ecdsa': ", "sesame")
    assert outcomes(finish(launcher)) == IN[:1]


def test_without_a_terminal_the_hint_says_what_would_be_asked(cluster, mode):
    sh(cluster, ENCRYPT)
    require_password(cluster, "node2")
    locked, password = play(cluster, "dial", hosts=NODES, mode=mode)
    assert locked["kind"] == password["kind"] == "LoginRefused"
    assert "id_ed25519 needs its passphrase" in locked["hint"]
    assert "no terminal to ask for a password" in password["hint"]
    assert "Failed password" not in cluster.sshd_log("node2")


@pytest.mark.parametrize(
    "settings", ["PasswordAuthentication yes", "UsePAM yes\nKbdInteractiveAuthentication yes"]
)
def test_a_password_is_asked_per_host_and_serves_to_reconnect(cluster, terminal, mode, settings):
    for name in NODES:
        require_password(cluster, name, settings)
    launcher = start(cluster, "reconnect", hosts=NODES, mode=mode, terminal=terminal)
    for _ in NODES:
        terminal.answer("assword: ", "hunter2")
    assert outcomes(finish(launcher)) == IN * 2
    assert "root@node1" in terminal.everything() and "root@node2" in terminal.screen
    assert "hunter2" not in terminal.screen


def test_no_password_goes_to_a_host_whose_key_has_changed(cluster, terminal, mode):
    require_password(cluster, "node1")
    sh(cluster, "sed -i '/^node1,/d; s/^node2,/node1,/' known_hosts")
    configure(cluster, "StrictHostKeyChecking no")
    [result] = play(cluster, "dial", hosts=["node1"], mode=mode, terminal=terminal)
    assert result["kind"] == "LoginRefused"
    assert terminal.everything() == ""


def test_a_background_job_never_asks(cluster, terminal, mode):
    sh(cluster, "rm known_hosts")
    in_background = "import subprocess as s, sys, os; s.run(sys.argv[1:], preexec_fn=os.setpgrp)"
    wrapper = ["python", "-c", in_background]
    results = play(cluster, "dial", hosts=NODES, mode=mode, terminal=terminal, wrapper=wrapper)
    assert outcomes(results) == ["its host key is not known"] * 2
    assert terminal.everything() == ""


def test_a_second_factor_is_asked_for_and_never_used_twice(cluster, terminal, mode):
    """A stand-in server: sshd would need a PAM module from outside Debian's base to ask this."""
    server = cluster.popen(
        "node1", ["python", "-c", SECOND_FACTOR_SERVER], cwd=ROOT, stdout=subprocess.PIPE
    )
    server.stdout.readline()
    configure(cluster, "Port 2222")
    launcher = start(cluster, "reconnect", hosts=["node1"], mode=mode, terminal=terminal)
    terminal.answer("Verification code: ", "123456")
    assert outcomes(finish(launcher)) == ["root@node1", "permission denied for user root"]


def test_batch_mode_never_asks(cluster, terminal, mode):
    require_password(cluster, "node1")
    sh(cluster, "sed -i /^node2,/d known_hosts")
    configure(cluster, "BatchMode yes")
    results = play(cluster, "dial", hosts=NODES, mode=mode, terminal=terminal)
    assert outcomes(results) == ["permission denied for user root", "its host key is not known"]
    assert terminal.everything() == ""


def test_a_bastion_with_a_master_asks_once(make_cluster, terminal, mode):
    cluster = quicken(make_cluster(4))
    require_password(cluster, "node1")
    master = "ControlMaster auto\nControlPath ~/.ssh/%C\nControlPersist 60"
    configure(cluster, f"Host node1\n{master}\nHost * !node1\nProxyJump node1")
    launcher = start(cluster, "dial", hosts=cluster.names[1:], mode=mode, terminal=terminal)
    terminal.answer("assword: ", "hunter2")
    assert outcomes(finish(launcher)) == [f"root@{name}" for name in cluster.names[1:]]
    assert logins(cluster, "node1") == 1


def test_cancelling_ends_a_prompt_and_restores_the_terminal(cluster, terminal, mode):
    sh(cluster, ENCRYPT)
    launcher = start(cluster, "obey", mode=mode, terminal=terminal)
    tell(launcher, "interruptible-open node1")
    terminal.expect("id_ed25519': ")
    assert not terminal.echoes
    terminal.type("\x03")
    assert hear(launcher) == "cancelled"
    assert terminal.echoes
    finish(launcher)
    wait_until(lambda: not cluster.processes("head"), "the askpass program to end")
    assert not list(cluster.path("head", "/tmp").glob("sshlaunch*"))


def test_pipes_outlive_ctrl_c_and_a_hang_up(cluster, terminal, mode):
    configure(cluster, "Host node2\n ProxyCommand ssh -W %h:%p node1")
    launcher = start(cluster, "obey", mode=mode, terminal=terminal)
    names = ["head", *NODES]
    assert [order(launcher, f"open {name}") for name in names] == ["open"] * 3
    for disturb in (lambda: terminal.type("\x03"), terminal.close):
        disturb()
        assert order(launcher, "await-signal -") == "signalled"
        assert [order(launcher, f"echo {name}") for name in names] == ["echoed"] * 3
    finish(launcher)
