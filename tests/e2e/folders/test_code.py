"""A job's code is one snapshot."""

import sys
import sysconfig
import venv

import pytest

from tests.harness.cluster.processes import wait_until
from tests.harness.files import tree
from tests.harness.launcher import cold_only

HERE = {"cwd": "/tmp/proj"}


@cold_only
def test_an_edit_during_the_launch_reaches_no_node_and_no_later_launch(project):
    lab, gate = project.lab, project.lab.folder / "go"
    wait = f"touch {gate}.waits; until [ -e {gate} ]; do sleep 0.02; done\n"
    lab.cluster.path("node2", ".bashrc").write_text(wait)
    project.write({"version": "good\n"})
    job = lab.begin("--sync", "cat", "version", **HERE)
    wait_until(gate.with_suffix(".waits").exists, "the login")
    project.write({"version": "broken\n"})
    gate.touch()
    assert job.finish(0).lines == ["good"] * 2
    project.write({"version": "good\n"})
    assert project.run("cat version").lines == ["good"] * 2


def test_an_edit_replaces_what_a_job_wrote_and_nothing_is_lost(project):
    names = ["edited", "unedited", "deleted", "out/x"]
    project.write(dict.fromkeys(names, "ours\n"))
    moved = "mv out /tmp/elsewhere; ln -s /tmp/elsewhere out"
    first = project.run(f"for f in edited unedited deleted new; do echo theirs > $f; done; {moved}")
    project.write({"edited": "edit\n", "new": "edit\n"})
    (project.folder / "deleted").unlink()
    second = project.run("echo $(cat edited new unedited deleted; readlink out)")
    assert second.lines == ["edit edit theirs theirs /tmp/elsewhere"] * 2
    assert "set aside: edited as set-aside/" in second.stderr and "warning" not in second.stderr
    (aside,) = (project.copy_on("node2", first) / "set-aside").iterdir()
    assert tree(aside) == {"edited": b"theirs\n", "new": b"theirs\n"}


def test_a_pulled_checkpoint_is_no_edit(alone):
    alone.write({"exp/config": ""})
    alone.run("echo 100 > ckpt", "--name", "a", "--workdir", "exp")
    alone.lab.call("pull", "a", "--to", "exp", **HERE)
    alone.run("echo 200 > exp/ckpt")
    assert alone.run("cat exp/ckpt").lines == ["200"]
    assert alone.run("ls exp", "--fresh").lines == ["config"]
    elsewhere = alone.lab.call("run", "--in", "a", "--sync", "true", cwd="/tmp/proj/exp", status=2)
    assert "launch from /tmp/proj" in elsewhere.stderr


def test_a_deleted_package_is_gone_in_spite_of_its_bytecode(alone):
    alone.write({"old/deep/__init__.py": "", "old/__init__.py": "", "swap/__init__.py": ""})
    python = f"{sys.executable} -X pycache_prefix= -c"
    first = alone.run(f"unset PYTHONDONTWRITEBYTECODE; {python} 'import old.deep, swap'")
    assert (alone.copy_on("node1", first) / "old/deep/__pycache__").is_dir()
    for name in ("old/deep/__init__.py", "old/__init__.py", "swap/__init__.py"):
        (alone.folder / name).unlink()
    (alone.folder / "swap").rmdir()
    alone.write({"old/deep/__pycache__/x.pyc": "", "swap": "now a file"})
    assert alone.run("find . -mindepth 1").lines == ["./swap"]


FINDER = """
import importlib.util, sys
MAPPING: dict = {{'lab': '{}/src/lab'}}
class Finder:
    def find_spec(name, path=None, target=None):
        if name in MAPPING:
            return importlib.util.spec_from_file_location(name, MAPPING[name] + "/__init__.py")
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("kind", ["path", "finder"])
def test_an_editable_install_imports_the_snapshot(alone, kind):
    lab = alone.lab
    venv.create(lab.folder / "env", symlinks=True)
    (site,) = lab.folder.glob("env/lib/*/site-packages")
    (site / "torch.pth").write_text(sysconfig.get_path("purelib"))
    if kind == "path":
        (site / "__editable__.lab.pth").write_text("/tmp/proj/src\n")
    else:
        (site / "__editable___lab_finder.py").write_text(FINDER.format("/tmp/proj"))
        (site / "__editable__.lab.pth").write_text("import __editable___lab_finder\n")
    alone.write({"src/lab/__init__.py": "print('snapshot')", "main.py": "import lab"})
    words = ["--python", lab.folder / "env/bin/python", "--per-rank", "--sync", "--name", "a"]
    assert lab.run(*words, "main.py", **HERE).lines == ["snapshot"]  # the node has no original
    stale = lab.cluster.path("node1", "/tmp/proj/src/lab/__init__.py")
    stale.parent.mkdir(parents=True)
    stale.write_text("print('stale')")
    activate = f". {lab.folder}/env/bin/activate; python main.py"
    assert alone.run(activate).lines == ["snapshot"]
    assert lab.run("--no-hook", *words, "main.py", **HERE).lines == ["snapshot"]
    assert lab.call("exec", "--in", "a", "main.py").lines == ["snapshot"]


def test_a_job_that_needs_git_is_told_why_it_has_none(alone):
    for host, folder in (("head", "/tmp/proj"), ("node1", alone.lab.cluster.home)):
        alone.lab.cluster.run(host, ["git", "init", "-q"], cwd=folder, check=True)
    said = alone.run("git rev-parse --git-dir", status=128).stderr
    assert "hint: --sync leaves out .git" in said
