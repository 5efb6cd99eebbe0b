"""--sync, for nodes with no shared disk."""

import re
from pathlib import Path


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def test_only_wanted_and_changed_files_travel(project):
    kept = {
        "a.py": "1",
        "empty": "",
        "sub/b c.txt": "x" * 3_000_000,
        "sub/keep.log": "",
        "run": "#!/bin/sh\necho ran",
    }
    rules = {
        ".gitignore": "*.log\r\nbuild/\r\n",
        "sub/.gitignore": "!keep.log",
        ".sshlaunchignore": "/data",
    }
    project.write({**kept, **rules, "x.log": "", "build/o": "", "data/d": "", ".git/HEAD": ""})
    (project.folder / "run").chmod(0o755)
    (project.folder / "link").symlink_to("a.py")
    first = project.run("./run")
    copy = project.copy_on("node2", first)
    assert first.lines == ["ran", "ran"]
    assert listing(copy) == sorted([*kept, *rules, "link"])
    assert (copy / "link").readlink() == Path("a.py")
    assert (copy / "sub/b c.txt").read_text() == kept["sub/b c.txt"]
    project.write({"a.py": "2"})
    (project.folder / "empty").unlink()
    second = project.run("cat a.py")
    assert second.lines == ["2", "2"]
    assert "synced 1 file " in second.stderr
    assert not (copy / "empty").exists()


def test_empty_folders_travel_and_absolute_paths_mean_the_copy(project):
    project.write({"job.sh": "touch out/x && pwd"})
    (project.folder / "sub/out").mkdir(parents=True)
    words = ["--sync", "--workdir", "/tmp/proj/sub", "/tmp/proj/job.sh"]
    job = project.lab.run(*words, cwd="/tmp/proj")
    assert (project.copy_on("node2", job) / "sub/out/x").exists()
    assert "does not hold the workdir" in project.run("true", "--workdir", "/usr", status=2).stderr


def test_a_large_tree_is_refused_by_its_largest_files(project):
    project.write({"small": "x"})
    with (project.folder / "model.bin").open("wb") as file:
        file.truncate(50 << 30)
    assert re.search(r"50(\.0)? ?GiB +model.bin", project.run("true", status=2).stderr)


def test_a_dry_run_copies_nothing_and_names_no_folder(project):
    project.write({"a.py": "1"})
    job = project.run("true", "--dry-run")
    assert job.stdout.count("# in the copy that --sync makes\n") == 2
    assert "\ncd " not in job.stdout
    assert not project.lab.cluster.path("node1", ".local/share").exists()


def test_tracked_files_travel_and_a_failure_on_an_ignored_one_gets_a_hint(project):
    rules = {".gitignore": "*.json\ndata/\n", ".sshlaunchignore": "big.json"}
    tracked = ["zero2.json", "data/small.txt", "big.json"]
    project.write({**rules, **dict.fromkeys([*tracked, "new.json", "data/a/1", "data/a/2"], "")})
    for words in (["init", "-q"], ["add", "-f", *tracked]):
        project.lab.cluster.run("head", ["git", *words], cwd="/tmp/proj", check=True)
    job = project.run("cat zero2.json data/small.txt new.json", status=1)
    assert listing(project.copy_on("node1", job)) == sorted([*rules, *tracked[:2]])
    assert "ignored 4 files: big.json, data/a, new.json" in job.stderr
    assert "hint: --sync left out new.json" in job.stderr
    assert "left out data/a/2" in project.run("true", "--setup", "cat data/a/2", status=125).stderr
    assert "left out" not in project.run("cat other.json", status=1).stderr


def test_a_link_that_a_node_cannot_follow_is_refused(project):
    project.write({"lib/a": "1"})
    project.lab.cluster.path("head", "/tmp/results").mkdir()
    project.lab.cluster.path("node1", "/tmp/results").mkdir()
    links = {"results": "/tmp/results", "usr": "/usr", "dead": "/tmp/none", "own": "/tmp/proj/lib"}
    for name, target in links.items():
        (project.folder / name).symlink_to(target)
    said = project.run("cat own/a", status=125).stderr
    assert "error: node2: --sync does not follow links, and results -> /tmp/results would" in said
    project.lab.cluster.path("node2", "/tmp/results").mkdir()
    job = project.run("cat own/a")
    assert job.lines == ["1", "1"] and "warning" not in job.stderr
    (project.folder / "up").symlink_to("../results")
    assert "and up would lead nowhere" in project.run("true", status=125).stderr


def test_modes_are_kept(project):
    modes = {"private": 0o600, "shared": 0o664, "tool": 0o750, "own/plain": 0o644, "own": 0o700}
    project.write(dict.fromkeys(list(modes)[:-1], ""))
    for changes in ({}, {"private": 0o640}):
        modes |= changes
        for name, mode in modes.items():
            (project.folder / name).chmod(mode)
        copy = project.copy_on("node1", project.run("true"))
        assert {name: (copy / name).stat().st_mode & 0o777 for name in modes} == modes


def test_a_forgotten_sync_is_noticed(project):
    files = {
        "job.sh": "true || python train.py --config a.yaml --out a.json",
        "train.py": "import os, same\nfrom net import model",
        "net/model.py": "from .layers import x",
        **dict.fromkeys(["net/layers.py", "same.py", "unused.py", "a.yaml", "a.json"], ""),
    }
    project.write(files)
    for name, text in files.items():
        for node in ("node1", "node2"):
            path = project.lab.cluster.path(node, f"/tmp/proj/{name}")
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
    assert "warning" not in project.lab.run("job.sh", cwd="/tmp/proj").stderr
    edited = ["job.sh", "net/layers.py", "unused.py", "a.yaml", "a.json"]
    project.write({name: files[name] + "\n# edited" for name in edited})
    said = project.lab.run("job.sh", cwd="/tmp/proj", status=125).stderr
    assert "node[1-2] has another version of job.sh, a.yaml, net/layers.py than" in said
    assert "with --sync" in said
