"""The cluster keeps its own promises, since every other test leans on them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.cluster.cluster import HERE
from tests.harness.cluster.processes import wait_until


def ssh(cluster, source, target, command="hostname", **options):
    flags = ["-oConnectTimeout=1", "-oKexAlgorithms=curve25519-sha256"]
    return cluster.run(source, ["ssh", *flags, target, command], **options).stdout.strip()


def test_hosts_are_separate_machines(make_cluster):
    cluster = make_cluster(2)
    assert ssh(cluster, "head", "node1", "getent hosts node1 node2").split() == [
        *("127.0.1.1", "node1"),
        *("10.77.0.12", "node2"),
    ]
    for folder in ("/tmp", "/var/tmp", "/dev/shm", "/etc", cluster.home):
        path = f"{folder}/only-on-node1"
        cluster.path("node1", path).write_text("mine")
        assert cluster.run("node1", ["cat", path]).stdout == "mine"
        assert cluster.run("node2", ["cat", path]).returncode == 1
        assert not os.path.exists(path)
    with pytest.raises(ValueError, match="real machine"):
        cluster.path("node1", "/usr/bin/x")
    assert cluster.run("node1", ["ls", "/sys/class/net"]).stdout.split() == ["eth0", "lo"]
    assert "default" not in cluster.run("node1", ["ip", "route"]).stdout


def test_what_is_shared(make_cluster, tmp_path):
    cluster = make_cluster(2, shared_home=True, visible=[tmp_path])
    folders = [cluster.shared, cluster.home, tmp_path]
    cluster.run("node1", ["touch", *(folder / "seen" for folder in folders)], check=True)
    cluster.run("node2", ["rm", *(folder / "seen" for folder in folders)], check=True)
    (cluster.bin("node2") / "hostname").symlink_to("/bin/pwd")
    assert ssh(cluster, "head", "node2") == str(cluster.home)


def test_processes_have_their_real_pid_and_status_and_orphans_are_reaped(make_cluster):
    cluster = make_cluster(1)
    child = cluster.popen("node1", ["sh", "-c", "(true &); exec sleep 99"])
    listed = lambda: [(each.pid, each.argv) for each in cluster.processes("node1")]  # noqa: E731
    wait_until(lambda: listed() == [(child.pid, ("sleep", "99"))], "the command alone")
    assert "Z" not in cluster.run("node1", ["sh", "-c", "grep -h State /proc/[0-9]*/status"]).stdout
    assert cluster.processes("head") == []
    os.kill(child.pid, signal.SIGUSR1)
    assert child.wait() == -signal.SIGUSR1


@pytest.mark.parametrize(("trap", "status"), [("trap 'exit 7' TERM", 7), (":", -signal.SIGTERM)])
def test_argv_passes_on_signals_and_the_status(make_cluster, trap, status):
    cluster = make_cluster(1)
    argv = cluster.argv("node1", ["sh", "-c", f"{trap}; echo $$; sleep 99 & wait"])
    with subprocess.Popen(argv, env=cluster.env, stdout=subprocess.PIPE) as relay:
        own = int(relay.stdout.readline())
        pids = {each.host_pid: each.pid for each in cluster.processes("node1")}
        assert pids[own] == cluster.real_pid(relay.pid)
        relay.terminate()
        assert relay.wait() == status


def test_cables(make_cluster):
    cluster = make_cluster(2)
    cluster.cut_from_head("node1")
    assert (ssh(cluster, "head", "node1"), ssh(cluster, "node2", "node1")) == ("", "node1")
    cluster.mend_from_head("node1")
    cluster.cut("node1")
    assert ssh(cluster, "node2", "node1") == ""
    cluster.mend("node1")
    assert ssh(cluster, "head", "node1") == ssh(cluster, "node2", "node1") == "node1"

    addresses = cluster.add_network("10.9.0.0/24", {"node1": "eno1", "node2": "enp5s0"})
    assert addresses == {"node1": "10.9.0.11", "node2": "10.9.0.12"}
    banner = "exec 3<>/dev/tcp/10.9.0.12/22; head -c3 <&3"
    assert cluster.run("node1", ["bash", "-c", banner]).stdout == "SSH"


def test_reboot(make_cluster):
    cluster = make_cluster(1)
    child = cluster.popen("node1", ["sleep", "99"])
    ssh(cluster, "head", "node1", "touch /tmp/a /var/tmp/b c")
    cluster.reboot("node1")
    assert child.wait() == -signal.SIGKILL
    assert ssh(cluster, "head", "node1", "ls /tmp/a /var/tmp/b c").split() == ["/var/tmp/b", "c"]


def test_a_second_user_can_log_in_and_run_our_interpreter(make_cluster):
    cluster = make_cluster(1)
    cluster.add_user("kim")
    command = f"{sys.executable} -c 'import getpass, pytest; print(getpass.getuser())'"
    assert ssh(cluster, "head", "node1", command, user="kim") == "kim"
    assert "kim:" not in Path("/etc/passwd").read_text()


def test_everything_dies_with_the_owning_process(make_cluster):
    program = (
        "from tests.harness.cluster import Cluster; c = Cluster(1)\n"
        "print(c.popen('node1', ['sleep', '99']).pid, c.shared, flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], cwd=HERE.parents[1], **pipes) as owner:
        pid, shared = owner.stdout.readline().split()
        owner.kill()
    wait_until(lambda: not os.path.exists(f"/proc/{pid}/cwd"), "the process to end")
    wait_until(lambda: not os.path.exists(shared), "the folder to go")
