"""`push` and `pull`, on OpenSSH hosts."""

import os
import signal

import pytest

from tests.harness.cluster.processes import SSHD_NAMES, signal_all, wait_until
from tests.harness.files import MIB, tree
from tests.harness.pythons import hide_system_python, old_python


def test_push_copies_a_tree_once_and_then_only_changes(lab):
    lab.write("config", "Host node2\n ProxyJump node1")
    lab.write("data/sub/odd \udcff[b]name", "odd")
    lab.write("data/empty", "")
    data = lab.folder / "data"
    (data / "large").write_bytes(os.urandom(3 * MIB + 1))
    (data / "large").chmod(0o751)
    (data / "link").symlink_to("sub")
    (data / "hollow").mkdir()
    push = ["push", *lab.hosts, "--ssh-config", "config", "data", "~/copy"]
    assert "node[1-2]: copied 4 files (3 MiB) to /home/lab/copy\n" in lab.call(*push).stderr
    lab.write("data/sub/odd \udcff[b]name", "ODD")
    os.utime(data / "large")
    again = lab.call(*push, "--transport", "openssh")
    assert "copied 1 file (3 B) to /home/lab/copy; 3 files unchanged" in again.stderr
    for name in lab.cluster.names:
        copy = lab.cluster.path(name, "copy")
        assert tree(copy) == tree(data)
        assert (copy / "hollow").is_dir() and (copy / "large").stat().st_mode & 0o777 == 0o751
    lab.until_nothing_left()


def test_a_shared_disk_gets_one_copy_and_a_dead_host_stops_nobody(lab):
    lab.write("hosts", "node1\nnode2\n127.0.0.1 port=1\n")
    sources = [lab.write("a", "1"), lab.write("b/c", "22")]
    done = lab.call("push", "-H", "hosts", *sources, "new/place/", status=255)
    assert done.stderr.count("copied 2 files (3 B)") == done.stderr.count(": shares ") == 1
    assert "failed on 1 of 3 hosts:\n  127.0.0.1: " in done.stderr
    assert tree(lab.folder / "new/place") == {"a": b"1", "c": b"22"}


def test_push_resumes_after_a_cut(make_lab):
    lab = make_lab(1)
    content, there = os.urandom(24 * MIB), lab.cluster.path("node1", "in")
    (lab.folder / "large").write_bytes(content)
    there.mkdir()
    (there / "large").write_text("old")
    os.utime(there / "large", (1, 1))
    slow = ["tc", "qdisc", "add", "dev", "eth0", "root", "tbf", "rate", "80mbit", "burst", "1m"]
    lab.cluster.run("head", [*slow, "latency", "1s"], check=True)

    def until_written(size):
        def written():
            return any(one.stat().st_size > size for one in there.glob(".*.*-*"))

        wait_until(written, "a part of the file")

    first = lab.start("push", *lab.hosts, "large", "~/in/")
    until_written(2 * MIB)
    first.send(signal.SIGINT).finish(130)
    assert (there / "large").read_text() == "old"
    second = lab.start("push", *lab.hosts, "large", "~/in/")
    until_written(12 * MIB)
    signal_all(lab.cluster.pids_named("node1", *SSHD_NAMES), signal.SIGKILL)
    second.finish(0)
    assert "connecting again" in second.stderr and "resuming after" in second.stderr
    assert tree(there) == {"large": content}


JOB = """
    mkdir -p ckpt __pycache__
    echo "$1" > ckpt/shard$node_rank; echo same > config; hostname > log; echo $1 > notes
    head -c 2500000 /dev/zero > ckpt/large; hostname > __pycache__/x.pyc
    ln -sfn ckpt latest; ln -sfn /usr/share/misc outside
"""


def test_pull_merges_and_keeps_what_is_ours(lab):
    lab.write("project/job.sh", JOB)
    project = lab.folder / "project"
    run = ["--sync", "--name", "job", "--rank-order", "hostfile", "job.sh"]
    lab.run(*run, "one", cwd=project)
    done = lab.call("pull", "job", "--to", "out")
    expected = {
        **dict.fromkeys(["ckpt/shard0", "ckpt/shard1", "notes"], b"one\n"),
        "config": b"same\n",
        "log": b"node1\n",
        "node2/log": b"node2\n",
        "latest": "ckpt",
        "ckpt/large": bytes(2_500_000),
    }
    assert tree(lab.folder / "out") == expected
    assert "kept as HOST/NAME:\n  log\n" in done.stderr and "outside -> /usr" in done.stderr
    assert "warning" not in done.stderr

    lab.write("out/notes", "my\n")
    lab.call("exec", "--in", "job", "job.sh", "two")
    done = lab.call("pull", "job", "--to", "out", "--transport", "openssh", status=1)
    assert "notes: changed here since it was pulled" in done.stderr
    assert "copied 2 files (8 B)" in done.stderr
    expected |= {"ckpt/shard0": b"two\n", "ckpt/shard1": b"two\n", "notes": b"my\n"}
    assert tree(lab.folder / "out") == expected
    done = lab.call("pull", "--to=out", "--overwrite", "--", "job", "not*", "nothing.pt", status=1)
    assert "has no nothing.pt" in done.stderr
    assert tree(lab.folder / "out") == {**expected, "notes": b"two\n"}
    lab.until_nothing_left()


def test_pull_from_a_folder_that_we_did_not_send(lab):
    lab.write("project/older", "older")
    project = lab.folder / "project"
    lab.run("--name", "job", "-c", "echo made > shard$node_rank", cwd=project)
    done = lab.call("pull", "job", cwd=project)
    assert (
        "the job ran in the target folder itself" in done.stderr and "copied 0 files" in done.stderr
    )
    done = lab.call("pull", "job", "--to", "out", cwd=project)
    assert "left out 1 file that the folder had before the job" in done.stderr
    assert tree(project / "out") == {"shard0": b"made\n", "shard1": b"made\n"}
    lab.call("pull", "job", ".", "--to", "out", cwd=project)
    assert tree(project / "out").keys() == {"older", "shard0", "shard1"}


@pytest.mark.parametrize("size", [MIB - 1, 3 * MIB])
def test_a_full_disk_loses_nothing(make_lab, size):
    lab = make_lab(1)
    host, way = ("node1", "push") if size < MIB else ("head", "pull")
    small = lab.cluster.path(host, "small")
    small.mkdir()
    lab.cluster.run(
        host, ["mount", "-t", "tmpfs", "-o", "size=512k", "none", "/home/lab/small"], check=True
    )
    (small / "file").write_text("old")
    (lab.folder / "file").write_bytes(bytes(size))
    if way == "push":
        done = lab.call("push", *lab.hosts, "file", "/home/lab/small/", status=1)
    else:
        lab.run("--name", "job", "true")
        done = lab.call("pull", "job", "file", "--overwrite", "--to", "/home/lab/small", status=1)
    assert "the disk is full: no space for /home/lab/small/file" in done.stderr
    assert tree(small) == {"file": b"old"}


def test_a_node_with_only_python_38(make_lab):
    python = old_python()
    lab = make_lab(1, visible=[os.path.dirname(os.path.dirname(python))])
    hide_system_python(lab, "node1")
    lab.cluster.bin("node1").joinpath("python3").symlink_to(python)
    (lab.folder / "large").write_bytes(content := os.urandom(2 * MIB))
    lab.call("push", *lab.hosts, "large", "~/in/")
    lab.run("--name", "job", "--workdir", "~/in", "-c", 'cat /proc/$PPID/maps > "maps"')
    lab.call("pull", "job", ".", "--to", "out")
    pulled = tree(lab.folder / "out")
    assert pulled["large"] == content and b"python3.8" in pulled["maps"]
