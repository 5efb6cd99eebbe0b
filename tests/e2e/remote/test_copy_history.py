"""`push` and `pull` where an earlier copy, or a later job, has been before."""

import os

from sshlaunch.files.reader import read_batches
from sshlaunch.wire.copy import Wanted
from tests.harness.files import MIB, tree


def test_push_writes_through_no_link_and_never_guesses_between_hosts(lab):
    lab.write("ck/step1/model", "first")
    (lab.folder / "ck/last").symlink_to("step1")
    lab.call("push", *lab.hosts, "ck", "~/")
    (lab.folder / "ck/last").unlink()
    lab.write("ck/last/model", "later")
    assert "last: a link of that name" in lab.call("push", *lab.hosts, "ck", "~/", status=1).stderr
    assert tree(lab.cluster.path("node1", "ck")) == {"step1/model": b"first", "last": "step1"}
    lab.cluster.path("node1", "v2").mkdir()
    assert "on some hosts only" in lab.call("push", *lab.hosts, "ck", "~/v2", status=None).stderr
    assert not any(lab.cluster.path("node1", "v2").iterdir())
    assert not lab.cluster.path("node2", "v2").exists()


def test_a_second_pull_into_a_nodes_own_folder(lab):
    home = {"on": "node1", "cwd": lab.cluster.home}
    job = [
        "-w",
        "localhost,node2",
        "--rank-order",
        "hostfile",
        "--name",
        "job",
        "--workdir",
        "~/out",
    ]
    for name in lab.cluster.names:
        lab.cluster.path(name, "out").mkdir()
    lab.call("run", *job, "-c", "echo 1 > shard$node_rank", **home)
    lab.call("pull", "job", "--to", "out", **home)
    lab.call("exec", "--in", "job", "-c", "echo 2 > shard$node_rank", **home)
    assert "warning" not in lab.call("pull", "job", "--to", "out", **home).stderr
    assert tree(lab.cluster.path("node1", "out")) == {"shard0": b"2\n", "shard1": b"2\n"}


def test_a_synced_copy_after_a_push_and_after_another_job(lab):
    here = {"cwd": lab.folder / "proj"}
    lab.write("proj/eval.sh", "echo first")
    lab.run("--sync", "--name", "early", "eval.sh", **here)
    lab.write("proj/eval.sh", "echo pushed")
    lab.call(
        "push", "--in", "early", "eval.sh", lab.folder / lab.write("data", "kept"), "./", **here
    )
    lab.write("proj/eval.sh", "echo edited; cat data")
    assert "copied 0 files" in lab.call("pull", "early", **here).stderr
    later = lab.run("--sync", "--name", "late", "eval.sh", **here)
    assert (sorted(set(later.lines)), "warning" in later.stderr) == (["edited", "kept"], False)
    for words in (["pull", "early"], ["exec", "--in", "early", "true"]):
        assert "warning" not in lab.call(*words, **here).stderr


def test_a_growing_log_is_copied_and_a_growing_checkpoint_is_not(tmp_path):
    def problems(name):
        path = tmp_path / name
        path.write_bytes(os.urandom(3 * MIB))
        batches = read_batches(
            [Wanted(name, 3 * MIB, path.stat().st_mtime_ns, 0)], lambda _: str(path)
        )
        next(batches)
        with path.open("ab") as file:
            file.write(b"more")
        return [problem[0] for batch in batches for problem in batch["problems"]]

    assert (problems("train.log"), problems("model.pt")) == ([], ["model.pt"])


def test_a_table_that_is_written_anew_while_it_is_read_does_not_arrive_as_a_mix(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_bytes(b"1" * 3 * MIB)
    batches = read_batches([Wanted(path.name)], lambda _: str(path))
    next(batches)
    path.write_bytes(b"2" * 4 * MIB)
    assert [problem[0] for batch in batches for problem in batch["problems"]] == [path.name]
