"""What job folders cost, and how they are found and removed."""

import json
import os
import shutil

import pytest

from tests.harness.files import MIB, Project, small_disk, tree

HERE = {"cwd": "/tmp/proj"}
ELSEWHERE = {"env": {"XDG_STATE_HOME": "/tmp/desktop"}}  # a launcher with no records
ROOT = ".local/share/sshlaunch/sync"


def folders(lab, *words, **options):
    return json.loads(lab.call("folders", *lab.hosts, "--json", *words, **options).stdout)


def test_a_sync_that_does_not_fit_leaves_nothing_and_another_volume_takes_it(alone):
    lab = alone.lab
    small_disk(lab, "2m")
    (alone.folder / "data").write_bytes(os.urandom(3 * MIB))
    assert "--sync-root" in alone.run("true", status=125).stderr
    assert tree(lab.cluster.path("node1", ROOT)) == {}
    (there,) = alone.run("pwd; echo saved > ckpt", "--sync-root", "/tmp/volume").lines
    assert there.startswith("/tmp/volume/")
    for words in ([], ["--sync-root", "/tmp/volume"]):
        assert alone.run("cat ckpt", *words).lines == ["saved"]
    assert there in alone.run("true", "--sync-root", "/tmp/other", status=125).stderr
    assert [one["paths"] for one in folders(lab, **ELSEWHERE)] == [[there]]
    (fresh,) = alone.run(
        "pwd | tee ckpt", "--sync-root", "/tmp/volume", "--fresh", "--name", "new"
    ).lines
    assert fresh.startswith(there)
    lab.until_nothing_left()
    shutil.rmtree(lab.cluster.path("node1", fresh))
    assert "is gone on node1" in lab.call("rerun", "new", status=125, **HERE).stderr


@pytest.mark.timeout(600)
@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize(("jobs", "disk"), [(4, "25m"), (100, "50m")])
def test_an_ended_job_costs_only_its_outputs(alone, jobs, disk):
    lab = alone.lab
    small_disk(lab, disk)
    alone.write({f"data/{n // 20}/{n}": os.urandom(25 * 1024).hex() for n in range(200)})
    alone.write({"config": "ours\n"})
    values = ",".join(map(str, range(jobs)))
    words = ["--sync", "--name", "s{n}", "--sweep", f"n={values}"]
    lab.call("submit", *lab.hosts, *words, "-c", "echo {n} >> config; rm data/0/0", **HERE)
    lab.start("wait", "s*").process.wait(500)
    assert {job["state"] for job in lab.jobs().values()} == {"succeeded"}
    look = "echo $(cat config; find data -type f | wc -l)"
    assert lab.call("exec", "--in", "s2", "-c", look).lines == ["ours 2 199"]
    lab.until_nothing_left()
    listed = folders(lab)
    assert [one["kind"] for one in listed] == ["job"] * jobs + ["code"]
    assert max(one["size_bytes"] for one in listed[:-1]) < 10_000 < listed[-1]["size_bytes"]
    lab.call("rm", "--outputs", "s*")
    assert folders(lab) == []
    assert list(tree(lab.cluster.path("node1", ROOT))) == [".sshlaunch/code-lock"]


def test_rm_removes_only_what_the_named_jobs_alone_have_made(alone):
    lab = alone.lab
    alone.write({"code": ""})
    folder = alone.copy_on("node1", alone.run("mkdir a; touch a/model both", "--name", "a"))
    alone.run("touch b; echo b >> both", "--name", "b")
    lab.call("run", "--in", "b", "--name", "eval", "touch", "scores")
    lab.call("rm", "--outputs", "eval")
    assert sorted(tree(folder)) == ["a/model", "b", "both", "code"]
    assert "has written both too" in lab.call("rm", "--outputs", "a", status=1).stderr
    assert sorted(os.listdir(folder)) == ["b", "both", "code"]
    alone.run("touch theirs; sleep 600", "-d", "--name", "theirs", **ELSEWHERE)
    assert "is using it" in lab.call("rm", "--outputs", "b", status=1).stderr
    lab.call("stop", "theirs", **ELSEWHERE)
    lab.call("rm", "--outputs", "b")
    assert sorted(os.listdir(folder)) == ["code", "theirs"]
    lab.call("rm", "--outputs", "theirs", **ELSEWHERE)
    assert not folder.exists()
    lab.run("--name", "plain", "true")
    assert "not a job folder" in lab.call("rm", "--outputs", "plain", status=1).stderr


@pytest.mark.parametrize("shared_home", [False, True])
def test_folders_finds_what_no_record_names(make_lab, shared_home):
    project = Project(make_lab(2, shared_home=shared_home))
    lab = project.lab
    project.run("head -c 1M /dev/urandom > ckpt", "--name", "big")
    lab.call("rm", "big")
    stray = lab.cluster.path("node1", f"{ROOT}/stray")
    stray.mkdir()
    stray, big = folders(lab, **ELSEWHERE)
    assert (stray["name"], stray["jobs"]) == ("stray", [])
    assert (big["hosts"], big["jobs"][0]["name"]) == (["node1", "node2"], "big")
    assert round(big["size_bytes"] / MIB) == 2 - shared_home
    assert f"{big['name']}  node[1-2]" in lab.call("folders", *lab.hosts).stdout
    lab.call("folders", *lab.hosts, "--remove", "../..", status=2)
    lab.call("folders", *lab.hosts, "--remove", big["name"], "--remove", "stray")
    assert folders(lab) == []
