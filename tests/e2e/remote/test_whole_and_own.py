"""`pull` and `push` bring whole files, of the right job, and replace nothing that is newer."""

import os

import pytest

from tests.harness.files import Project, tree

HERE = {"cwd": "/tmp/proj"}


@pytest.fixture
def alone(make_lab):
    return Project(make_lab(1))


def pull(lab, job, *words, status=0):
    return lab.call("pull", job, *words, "--to", "got", status=status).stderr


def test_a_file_that_is_being_written_is_left_and_a_log_is_not(alone):
    lab, gate = alone.lab, alone.lab.folder / "go"
    whole = "echo whole | tee last.pt scores.csv; exec 3> train.log 4>> notes 5> rows.csv"
    half = "exec 6> last.pt 7> scores.csv; for n in 3 4 5 6 7; do echo 2 >&$n; done; echo half"
    wait = f"until [ -e {gate} ]; do sleep 0.05; done"
    alone.run(f"{whole}; echo 1 >&5; echo open; {wait}; {half}; sleep 600", "-d", "--name", "a")
    lab.until_logged("a", "] open")
    pull(lab, "a")
    gate.touch()
    lab.until_logged("a", "] half")
    said = pull(lab, "a", status=1)
    assert "last.pt: it is still being written" in said and "scores.csv: it is still" in said
    assert tree(lab.folder / "got") == {
        **dict.fromkeys(["last.pt", "scores.csv"], b"whole\n"),
        **dict.fromkeys(["train.log", "notes"], b"2\n"),
        "rows.csv": b"1\n2\n",
    }


def test_a_job_gets_its_own_files_or_a_conflict(alone):
    lab = alone.lab
    alone.run("echo a | tee model a-only rotated", "--name", "a")
    pull(lab, "a")
    lab.call("run", "--in", "a", "-c", "echo again > model")
    assert "warning" not in pull(lab, "a")
    alone.run("echo b > b-only", "--name", "b")
    assert "left out 1 file of later jobs" in pull(lab, "a")
    alone.run("echo c > model; rm rotated", "--name", "c", env={"XDG_STATE_HOME": "/tmp/other"})
    said = pull(lab, "a", status=1)
    assert (
        "model: job c has since written it" in said and "rotated: job c has since removed" in said
    )
    assert "b-only: job b has" in pull(lab, "a", "b-only", status=1)
    alone.run("echo d > model", "--name", "d", "--fresh")
    assert "model: the file of that name is from a pull of another job" in pull(lab, "d", status=1)
    assert tree(lab.folder / "got") == {"model": b"again\n", "a-only": b"a\n", "rotated": b"a\n"}


def test_without_sync_a_later_jobs_file_is_a_conflict_too(make_lab):
    lab = make_lab(1)
    lab.cluster.path("node1", "work").mkdir()
    for name in "ab":
        lab.run("--name", name, "--workdir", "~/work", "-c", f"echo {name} | tee model {name}")
    assert "model: job b has since written it" in pull(lab, "a", status=1)
    assert tree(lab.folder / "got") == {"a": b"a\n"}
    pull(lab, "b")


def test_links_arrive_as_relative_links_or_as_the_jobs_files(alone):
    lab = alone.lab
    for name in ("/tmp/scratch/older", "/tmp/dataset/sample"):
        lab.cluster.path("node1", name).parent.mkdir()
        lab.cluster.path("node1", name).write_text("not the job's")
    links = "ln -s /tmp/scratch ckpt; ln -s /tmp/dataset data; ln -s $PWD/ckpt/step ckpt/latest"
    text = f"{links}; mkdir ckpt/step; echo w > ckpt/step/model; ln -s $PWD/ckpt/step/model best"
    alone.run(text, "--name", "a")
    assert "warning" not in pull(lab, "a")
    expected = {"ckpt/step/model": b"w\n", "ckpt/latest": "step", "best": "ckpt/step/model"}
    assert tree(lab.folder / "got") == expected
    alone.run("echo other > /tmp/scratch/step/model", "--fresh")
    assert "written after the job had ended" in pull(lab, "a", status=1)
    assert tree(lab.folder / "got") == expected


def test_outputs_above_the_workdir_are_not_missed(alone):
    alone.write({"src/main": ""})
    alone.run(
        "mkdir -p ../out/deep; touch ../out/deep/model log", "--workdir", "src", "--name", "a"
    )
    assert "../out/deep/model: the job has also written" in pull(alone.lab, "a", status=1)
    pull(alone.lab, "a", "../**/model")
    assert tree(alone.lab.folder / "got").keys() == {"log", "out/deep/model"}


def test_two_pulls_at_once_have_no_conflict(alone):
    alone.run(
        "for n in $(seq 300); do echo $n > $n; done; head -c 9M /dev/zero > big", "--name", "a"
    )
    pulls = [alone.lab.start("pull", "a", "--to", "got") for _ in range(3)]
    assert [one.finish().status for one in pulls] == [0, 0, 0]
    assert len(tree(alone.lab.folder / "got")) == 301


def test_push_sends_what_links_lead_to_and_keeps_what_is_newer(alone):
    lab = alone.lab
    lab.write("hub/blobs/1", "weights")
    lab.write("hub/snap/config", "config")
    snap, there = lab.folder / "hub/snap", lab.cluster.path("node1", "model")
    (snap / "weights").symlink_to("../blobs/1")
    (snap / "same").symlink_to(snap / "config")
    push = ["push", *lab.hosts, "hub/snap/.", "~/model/"]
    lab.call(*push)
    assert tree(there) == {"weights": b"weights", "config": b"config", "same": "config"}
    (there / "weights").write_text("trained further")
    assert "weights: a conflict" in lab.call(*push, status=1).stderr
    assert (there / "weights").read_text() == "trained further"
    lab.call(*push, "--overwrite")
    assert (there / "weights").read_text() == "weights"
    lab.cluster.path("head", "/tmp/only-here").mkdir()
    os.symlink("/tmp/only-here", snap / "data")
    assert "which is not there" in lab.call(*push, status=1).stderr
