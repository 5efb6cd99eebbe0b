"""Each set-up is tried with the real ssh and with every transport, and all must agree."""

import pytest

from tests.e2e.ssh.support import configure, outcomes, play, sh

MODES = ["auto", "openssh", "no-ssh"]
AWAY = "mv id_ed25519 key; mv id_ed25519.pub key.pub"
FORGET = "sed -i /^node1,/d known_hosts"
SWAP = "sed -i '/^node1,/d; s/^node2,/node1,/' known_hosts"
KEYGEN = {
    kind: f"ssh-keygen -q -N '' -t {kind} -b {bits}"
    for kind, bits in (("rsa", 2048), ("ecdsa", 256), ("ed25519", 256))
}
NEW_CA = "ssh-keygen -q -t ed25519 -N '' -f ca"


def agree(cluster, host, expected, modes=MODES, via_ssh=False, **arguments):
    """`expected` is what the command says, or the reason for the refusal.

    `via_ssh` says whether `--transport auto` leaves the host to the system's ssh.
    """
    results = play(cluster, "compare", host=host, modes=modes, **arguments)
    real = results.pop("ssh")
    for mode, result in results.items():
        assert ("said" in result) == ("said" in real), (mode, result, real)
        assert result.get("said", result.get("error")) == expected, (mode, real)
        if "said" in result:
            assert result["said"] == real["said"]
            assert result["via_ssh"] == (via_ssh if mode == "auto" else mode == "openssh"), mode
    return results


# name: (host, ssh config, shell text run in ~/.ssh)
REACHES_NODE1 = {
    "alias with comments": ("gpu", "Host gpu # big\n  HostName node1 # rack 4\n Port=22 #", ""),
    "upper case": ("NODE1", "", ""),
    "address": ("10.77.0.11", "", ""),
    "missing files": (
        "node1",
        "IdentityFile ~/gone\nIdentityFile ~/.ssh/id_ed25519\n"
        "UserKnownHostsFile ~/lost ~/.ssh/known_hosts",
        "",
    ),
    "damaged known_hosts": (
        "node1",
        "",
        r"sed -i '1i junk\n@odd a b c\n|1|bad ssh-ed25519 AAAA\nnode1 ssh-rsa \xff' known_hosts",
    ),
    "hashed known_hosts": ("node1", "", "ssh-keygen -H -f known_hosts"),
    "wildcard known_hosts": ("node1", "", "sed -i 's/^node1,/node?,!node2,/' known_hosts"),
    "files in /etc/ssh": (
        "gpu",
        "",
        "mv known_hosts /etc/ssh/ssh_known_hosts;"
        r"printf 'Host gpu\nHostName node1\n' >>/etc/ssh/ssh_config",
    ),
    "intervals with units": ("node1", "ServerAliveInterval 1m\nConnectTimeout 1m", ""),
    "match exec": ("gpu", 'Match exec "test %h = gpu"\n HostName node1', ""),
    "match host and user": (
        "gpu",
        "Host gpu\n HostName node1\nMatch host node1 !user kim\n IdentityFile ~/.ssh/key",
        AWAY,
    ),
    "match final": (
        "gpu",
        "Match final host node1\n IdentityFile %d/.ssh/key\nHost gpu\n HostName node1",
        AWAY,
    ),
    "includes in sorted order": (
        "gpu",
        "Include d/*",
        r"mkdir d; for n in 5 9 1 7 3; do printf 'Host gpu\nHostName node%s\n' $n >d/$n; done",
    ),
    "proxy command with shell syntax and noise": (
        "gpu",
        "HostKeyAlias node1\n"
        "ProxyCommand /bin/sh -c 'echo hi >&2; exec /usr/bin/ssh -F none -W $0:%p node2' $N 3<&0",
        "",
    ),
    "two jump hosts": ("node1", "Host node1\n ProxyJump root@node2:22,10.77.0.11", ""),
    "quoted path with a token": (
        "node1",
        'IdentityFile "~/.ssh/key for %h"',
        "mv id_ed25519 'key for node1'",
    ),
    "an algorithm list": ("node1", "Ciphers aes256-ctr\nMACs hmac-sha2-512\nCompression yes", ""),
    "strict checking off": ("node1", "StrictHostKeyChecking no", FORGET),
    "accept-new": ("node1", "StrictHostKeyChecking accept-new", "rm known_hosts"),
    "no known_hosts at all": (
        "node1",
        "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null",
        "",
    ),
    "changed key with checking off": ("node1", "StrictHostKeyChecking no", SWAP),
}


@pytest.mark.parametrize("case", REACHES_NODE1)
def test_what_works_with_ssh_works(cluster, case):
    host, config, script = REACHES_NODE1[case]
    configure(cluster, config)
    sh(cluster, script)
    is_rare = "ProxyCommand" in config or "StrictHostKeyChecking" in config
    agree(cluster, host, "root@node1", via_ssh=is_rare, env={"N": "node1"})


UNKNOWN, CHANGED = "its host key is not known", "its host key has changed"
DENIED = "permission denied for user root"
REFUSED = {
    "unknown key": ("", FORGET, UNKNOWN),
    "known by address only": ("", "sed -i s/^node1,// known_hosts", UNKNOWN),
    "known_hosts none": ("UserKnownHostsFile none", "", UNKNOWN),
    "known_hosts none with accept-new": (
        "UserKnownHostsFile none\nStrictHostKeyChecking accept-new",
        "",
        UNKNOWN,
    ),
    "changed key": ("", SWAP, CHANGED),
    "changed key with accept-new": ("StrictHostKeyChecking accept-new", SWAP, CHANGED),
    "key of another type": (
        "StrictHostKeyChecking accept-new",
        'ssh-keygen -q -t ecdsa -N "" -f other; echo "node1 $(cat other.pub)" >known_hosts',
        CHANGED,
    ),
    "revoked key": (
        "",
        "sed -i '/^node1,/{p;s/^[^ ]*/@revoked */}' known_hosts",
        "its host key is revoked",
    ),
    "no key": ("", "rm id_ed25519*", DENIED),
    "key type ruled out": ("PubkeyAcceptedAlgorithms rsa-sha2-512", "", DENIED),
    "keys turned off": ("PubkeyAuthentication no", "", DENIED),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_ssh_refuses_is_refused(cluster, case):
    config, script, reason = REFUSED[case]
    configure(cluster, config)
    sh(cluster, script)
    results = agree(cluster, "node1", reason)
    assert {result["kind"] for result in results.values()} == {"LoginRefused"}


def test_ports_and_users_differ_by_host(cluster):
    cluster.add_user("kim")
    cluster.configure_sshd("node1", "Port 2222")
    sh(cluster, "cp /home/kim/.ssh/id_ed25519 kim")
    configure(cluster, "Host node1\n User kim\n Port 2222\n IdentityFile ~/.ssh/kim")
    agree(cluster, "node1", "kim@node1")  # known_hosts has it without the port

    configure(cluster, "IdentityFile ~/.ssh/id_ed25519")
    hosts = [{"host": "node1", "port": 2222}, {"host": "node2", "user": "root"}]
    options = {"user": "kim", "identity": f"{cluster.home}/.ssh/kim"}
    for mode in MODES:
        results = play(cluster, "dial", hosts=hosts, mode=mode, **options)
        assert outcomes(results) == ["kim@node1", "root@node2"]


@pytest.mark.parametrize("kind", ["rsa", "ecdsa"])
def test_other_kinds_of_key(cluster, kind):
    sh(cluster, f"rm id_*; {KEYGEN[kind]} -f id_{kind}")
    public = cluster.path("head", f".ssh/id_{kind}.pub").read_text()
    cluster.path("node1", ".ssh/authorized_keys").write_text(public)
    sh(cluster, f"{KEYGEN[kind]} -f /etc/ssh/second", "node1")
    cluster.configure_sshd("node1", "HostKey /etc/ssh/second")
    second = cluster.path("node1", "/etc/ssh/second.pub").read_text()
    cluster.path("head", ".ssh/known_hosts").write_text(f"node1 {second}")
    agree(cluster, "node1", "root@node1")


def test_agent_keys_and_forwarding(cluster):
    env = {"SSH_AUTH_SOCK": "/tmp/agent"}
    sh(cluster, "eval $(ssh-agent -sa /tmp/agent); ssh-add; rm id_ed25519")
    agree(cluster, "node1", "root@node1", env=env)

    configure(cluster, "IdentityAgent /tmp/agent\nIdentitiesOnly yes\nForwardAgent yes")
    agree(cluster, "node1", "1", command="ssh-add -L | grep -c ^ssh-")

    sh(cluster, "rm id_ed25519.pub")
    agree(cluster, "node1", DENIED)


def test_no_agent_is_forwarded_to_a_host_whose_key_has_changed(cluster):
    sh(cluster, f"eval $(ssh-agent -sa /tmp/agent); {SWAP}")
    configure(cluster, "IdentityAgent /tmp/agent\nForwardAgent yes\nStrictHostKeyChecking no")
    agree(cluster, "node1", "none", via_ssh=True, command="echo ${SSH_AUTH_SOCK-none}")


def test_a_dead_agent_does_no_harm(cluster):
    agree(cluster, "node1", "root@node1", env={"SSH_AUTH_SOCK": "/tmp/gone"})


@pytest.mark.parametrize("kind", ["ed25519", "rsa"])
def test_user_certificate(cluster, kind):
    sh(cluster, f"rm id_*; {KEYGEN[kind]} -f id_{kind}; {NEW_CA}")
    sh(cluster, f"ssh-keygen -q -s ca -I me -n root id_{kind}.pub; cp ca.pub {cluster.shared}")
    cluster.configure_sshd("node1", f"TrustedUserCAKeys {cluster.shared}/ca.pub")
    agree(cluster, "node1", "root@node1", via_ssh=True)

    sh(cluster, f"eval $(ssh-agent -sa /tmp/agent); ssh-add; rm id_{kind}*")
    agree(cluster, "node1", "root@node1", env={"SSH_AUTH_SOCK": "/tmp/agent"})


@pytest.mark.parametrize(
    ("flags", "plain_key_known", "expected"),
    [
        ("-n node1", False, "root@node1"),
        ("-n other", False, UNKNOWN),
        ("-n node1 -V -2d:-1d", False, UNKNOWN),
        ("-n node1 -V -2d:-1d", True, "root@node1"),
    ],
)
def test_host_certificate(cluster, flags, plain_key_known, expected):
    key = "/etc/ssh/ssh_host_ed25519_key"
    sh(cluster, f"{NEW_CA}; ssh-keygen -q -s ca -I it -h {flags} {key}.pub", "node1")
    cluster.configure_sshd("node1", f"HostCertificate {key}-cert.pub")
    authority = cluster.path("node1", ".ssh/ca.pub").read_text()
    with cluster.path("head", ".ssh/known_hosts").open("a" if plain_key_known else "w") as file:
        file.write(f"@cert-authority node* {authority}")
    agree(cluster, "node1", expected, via_ssh=True)


def test_variables_that_the_config_sends(cluster):
    configure(cluster, 'SetEnv LC_ONE="a b" LC_TWO=c')
    command = 'echo "$LC_ONE,$LC_TWO,$LC_MINE,$SECRET"'
    agree(cluster, "node1", "a b,c,d,", command=command, env={"LC_MINE": "d", "SECRET": "e"})


@pytest.mark.parametrize(
    "config",
    [
        "ControlMaster auto\nControlPath ~/.ssh/%C",
        "KexAlgorithms sntrup761x25519-sha512@openssh.com,curve25519-sha256",
        "UserKnownHostsFile /dev/null\nKnownHostsCommand /bin/cat %d/.ssh/known_hosts",
    ],
)
def test_the_system_ssh_takes_what_asyncssh_cannot_honour(cluster, config):
    configure(cluster, config)
    agree(cluster, "node1", "root@node1", modes=["auto"], via_ssh=True)


def test_the_system_ssh_takes_a_host_with_no_algorithm_that_asyncssh_has(cluster):
    cluster.configure_sshd("node1", "KexAlgorithms sntrup761x25519-sha512@openssh.com")
    configure(cluster, "KexAlgorithms -sntrup*")
    agree(cluster, "node1", "no key exchange method in common", modes=["auto"])
    configure(cluster, "KexAlgorithms -diffie*")
    agree(cluster, "node1", "root@node1", modes=["auto"], via_ssh=True)


@pytest.mark.parametrize("has_ticket", [True, False])
def test_a_kerberos_ticket_calls_for_the_system_ssh(cluster, has_ticket):
    (cluster.bin("head") / "klist").symlink_to("/bin/true" if has_ticket else "/bin/false")
    agree(cluster, "node1", "root@node1", modes=["auto"], via_ssh=has_ticket)


def test_a_safeguard_is_never_dropped(cluster):
    sh(cluster, "grep ^node1, known_hosts | cut -d' ' -f2- >revoked")
    configure(cluster, f"RevokedHostKeys {cluster.home}/.ssh/revoked")
    agree(cluster, "node1", "its host key is revoked", modes=["auto"])
    [result] = play(cluster, "dial", hosts=["node1"], mode="asyncssh")
    assert result["error"] == "asyncssh cannot honour RevokedHostKeys"
    [result] = play(cluster, "dial", hosts=["node1"], mode="no-ssh")
    assert result["error"] == "RevokedHostKeys needs ssh, which is not on PATH"


@pytest.mark.parametrize(
    ("config", "cipher"),
    [("", "aes128-gcm@openssh.com"), ("Ciphers aes256-ctr,aes128-gcm@openssh.com", "aes256-ctr")],
)
def test_gcm_goes_first_unless_the_user_chose(cluster, config, cipher):
    configure(cluster, config)
    cluster.configure_sshd("node1", "LogLevel DEBUG1")
    play(cluster, "dial", hosts=["node1"])
    assert f"client->server cipher: {cipher} " in cluster.sshd_log("node1")
