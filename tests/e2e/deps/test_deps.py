"""--deps, with real uv and an index that the test serves."""

import hashlib
import io
import json
import os
import shutil
import signal
import tarfile
from pathlib import Path

import pytest
import uv

from tests.harness.cluster.processes import wait_until
from tests.harness.files import MIB, Project
from tests.harness.gpus import equip
from tests.harness.index import PORT, Index
from tests.harness.launcher import require
from tests.harness.queue import GATED, end

HERE = {"cwd": "/tmp/proj"}
DEPS = ["--deps", "requirements.txt"]
SHOW = "top-tool; python -c 'import base; base.main()'"
IN_THE_FILE = {
    "index": "--index-url URL\ntop\n",
    "index with $": "--index-url URL\ntop\n",
    "links": "--no-index\n-f URL/top/\n--find-links URL/base/\ntop\n",
    "direct with $": "top @ URL/top/top-2.0-py3-none-any.whl\nURL/base/base-1.0-py3-none-any.whl\n",
}
ENVS = ".local/share/sshlaunch/envs"


def project_with(lab, **options):
    project, index = Project(lab), Index(lab.cluster, **options)
    index.add_wheel("base", "1.0")
    index.add_wheel("top", "1.0", ["base"])
    project.write({"requirements.txt": "top\n"})
    lab.env.update(index.env)
    return project, index


def environments(lab):
    listed = json.loads(lab.call("folders", *lab.hosts, "--json").stdout)
    return [one for one in listed if one["kind"] == "environment"]


def test_a_file_is_resolved_once_and_every_later_start_gets_that_result(make_lab):
    lab = make_lab(3)
    (project, index), expected = project_with(lab), ["base 1.0"] * 2 + ["top 1.0"] * 2
    lab.hosts = ["-w", "node[1-2]"]
    assert sorted(project.run(SHOW, *DEPS, "--name", "x").lines) == expected
    fetchers = {who for who, path in index.downloads() if "top" in path}
    assert fetchers >= {lab.cluster.address("node1"), lab.cluster.address("node2")}
    index.add_wheel("base", "2.0")
    before = index.downloads()
    assert sorted(lab.call("exec", "--in", "x", "-c", SHOW).lines) == expected
    assert index.downloads() == before
    lab.hosts = ["-w", "node[1-3]"]
    assert set(project.run(SHOW, *DEPS).lines) == set(expected)
    assert "base 2.0" in project.run(SHOW, *DEPS, "--deps-arg=--upgrade").lines
    assert "base 2.0" in project.run(SHOW, *DEPS).lines

    job = lab.detach("--sync", *DEPS, "sleep", 600, **HERE)
    (idle,), (used,) = ([x for x in environments(lab) if x["in_use"] == y] for y in (False, True))
    assert "in use" in lab.call("folders", *lab.hosts, "--remove", used["name"], status=1).stderr
    lab.call("stop", job)
    lab.until_nothing_left()
    lab.call("folders", *lab.hosts, "--remove", used["name"], "--remove", idle["name"])
    assert os.listdir(lab.cluster.path("node1", ENVS)) == [".locks"]


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("why", ["no route", "password", *IN_THE_FILE])
def test_the_launcher_fetches_what_nodes_cannot_and_uploads_it_once(make_lab, why):
    lab, login = make_lab(3), "me:hunter2" * (why != "no route")
    project, index = project_with(lab, is_private=not login, login=login)
    script = {"top-2.0.data/scripts/plain": "#!python\nimport sys; print(sys.prefix)\n"}
    data = {"top-2.0.data/data/share/top": "data", "large": os.urandom(10 * MIB)}
    index.add_wheel("top", "2.0", ["base"], files={**script, **data})
    if why in IN_THE_FILE:
        lab.env.update(UV_DEFAULT_INDEX=f"http://127.0.0.1:{PORT + 1}", PW="hunter2")
        text = IN_THE_FILE[why].replace("URL", index.url)
        project.write(
            {"requirements.txt": text.replace("hunter2", "${PW}") if "$" in why else text}
        )
        if "index-url" in text:
            del lab.env["UV_DEFAULT_INDEX"]
    job = project.run(f"{SHOW}; cat $(plain)/share/top", *DEPS)
    assert sorted(job.lines) == sorted(["top 2.0", "base 1.0", "data"] * 3)
    payload = os.path.getsize(uv.find_uv_bin()) + 10 * MIB
    assert payload < lab.cluster.bytes_sent("head") < 1.2 * payload
    places = [lab.cluster.path("head", ".local/state"), lab.cluster.path("node1", ".local")]
    stored = (one for place in places for one in place.rglob("*") if one.is_file())
    assert [one for one in stored if b"hunter2" in one.read_bytes()] == []
    assert "hunter2" not in job.stderr


def test_ctrl_c_does_not_wait_for_the_downloads_to_be_removed(lab):
    project_with(lab, is_private=True)
    gate, slow_rm = lab.folder / "gate", lab.cluster.bin("head") / "rm"
    slow_rm.write_text(f'#!/bin/sh\nuntil [ -e {gate} ]; do sleep 0.05; done; exec /bin/rm "$@"\n')
    slow_rm.chmod(0o755)
    downloads = lambda: list(lab.cluster.path("head", "/tmp").glob("sshlaunch-deps-*"))  # noqa: E731
    job = lab.begin(*DEPS, "--sync", "sleep", 600, **HERE)
    wait_until(downloads, "the downloads")
    job.send(signal.SIGINT)
    job.finish(130)
    assert downloads()
    gate.touch()
    wait_until(lambda: not downloads(), "their removal")


@pytest.mark.slow(except_first=True)
@pytest.mark.parametrize("file", ["uv.lock", "pyproject.toml", "pylock.toml"])
def test_a_project_is_imported_from_the_jobs_folder(lab, file):
    project, index = project_with(lab)
    index.add_wheel("more", "1.0")
    text = "[project]\nname='mine'\nversion='1'\nrequires-python='>=3.9'\ndependencies=['top']\n"
    text += "[project.optional-dependencies]\ntrain=['more']\n[tool.uv]\npackage=true\n"
    project.write({"pyproject.toml": text, "src/mine/__init__.py": "print(__file__)"})
    if file != "pyproject.toml":
        words = ["export", "-q", "--extra=train", "-o", "pylock.toml"]
        lab.call(*words, program=[uv.find_uv_bin()], **HERE)
        lab.env.clear()
    extra = ["--deps-arg=--extra=train"] * (file != "pylock.toml")
    job = project.run("cd /; python -c 'import mine, top, more'", "--deps", file, *extra)
    assert len(job.lines) == 2 and all("/sshlaunch/sync/proj-" in line for line in job.lines)
    if file == "uv.lock":
        project.write({"pyproject.toml": text.replace("['top']", "['top>=2']")})
        assert "run `uv lock`" in project.run("true", "--deps", file, status=2).stderr


def test_a_failure_has_uvs_words_and_leaves_nothing_to_use(lab):
    project, index = project_with(lab)
    project.write({"other.txt": "missing\n"})
    refused = project.run("true", "--deps", "other.txt", status=125).stderr
    assert "uv says" in refused and "missing was not found" in refused
    wheel = index.add_wheel("base", "2.0")
    whole, page = wheel.read_bytes(), (wheel.parent / "index.html").read_text()
    wheel.write_bytes(index.add_wheel("base", "2.0", files={"more": "x"}).read_bytes())
    (wheel.parent / "index.html").write_text(page)
    assert "Hash mismatch" in project.run("true", *DEPS, status=125).stderr
    assert environments(lab) == []
    wheel.write_bytes(whole)
    assert "base 2.0" in project.run(SHOW, *DEPS).lines
    assert "--image" in project.run("true", *DEPS, "--image", "any", status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize(("tag", "status"), [("py3-none-any", 0), ("py3-none-linux_x86_64", 125)])
def test_without_a_route_a_package_that_must_be_compiled_is_refused_by_name(lab, tag, status):
    project, index = project_with(lab, is_private=True)
    index.add_source("fast", "1.0", tag)
    project.write({"requirements.txt": "fast\n"})
    job = project.run("fast-tool", *DEPS, status=status)
    assert "fast-1.0 must be compiled" in job.stderr if status else job.lines == ["fast 1.0"] * 2


@pytest.mark.slow
def test_two_launches_on_a_shared_home_build_once_and_hold_no_gpu_meanwhile(make_lab):
    lab = make_lab(2, shared_home=True)
    _, index = project_with(lab)
    equip(lab, 2, 2)
    index.add_wheel("base", "2.0", files={"large": os.urandom(MIB)})
    lab.cluster.limit_rate("head", "40mbit")
    words = ["--sync", "--fresh", "--gpu", 1, *DEPS, "-c", SHOW]
    killed = lab.begin(*words, **HERE).until("building an environment of 2 packages")
    killed.send(signal.SIGKILL).finish()
    jobs = [lab.begin(*words, **HERE).until("building env-") for _ in range(2)]
    lab.run("--gpu", 2, "true")
    lab.cluster.limit_rate("head", None)
    assert all(job.finish(0).lines.count("base 2.0") == 2 for job in jobs)
    head = lab.cluster.address("head")
    assert len([who for who, path in index.downloads() if "base" in path and who != head]) == 1


@pytest.mark.slow
def test_a_queued_job_and_its_spare_get_the_versions_of_the_submit(make_lab):
    lab = make_lab(3)
    project, index = project_with(lab)
    lab.call("submit", "-w", "node1", "--name", "first", "-c", GATED.format("first"))
    words = ["--nnodes", 2, "--rank-order", "hostfile", "--max-restarts", 2, "--after", "first"]
    fault = "[ $(hostname) != node2 ] || { echo uncorrectable ECC error >&2; exit 1; }"
    text = f"{SHOW}; {fault}"
    job = lab.call("submit", *lab.hosts, *words, "--sync", *DEPS, "-c", text, **HERE).stdout.strip()
    index.add_wheel("base", "2.0")
    project.write({"requirements.txt": "base==2.0\n"})
    end(lab, "first")
    lab.call("wait", job)
    logged = lab.call("logs", job)
    assert "[node3:1] base 1.0" in logged.stdout and set(logged.lines) == {"top 1.0", "base 1.0"}


@pytest.mark.slow
def test_a_python_that_the_nodes_lack_is_brought(lab):
    """The download is a small archive around a Python that is installed here."""
    found = sorted(Path.home().glob(".pyenv/versions/3.12*"))
    real = require(found and found[0], "Python 3.12 under pyenv")
    shutil.copytree(real, lab.folder / "python", True, shutil.ignore_patterns("test", "*.pyc"))
    project, index = project_with(lab)
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1) as archive:
        archive.add(lab.folder / "python", "python")
    index.add("python-3.12.tar.gz", content.getvalue())
    major, minor, patch = map(int, real.name.split("."))
    download = {"name": "cpython", "os": "linux", "libc": "gnu", "prerelease": "", "variant": None}
    download |= {"major": major, "minor": minor, "patch": patch}
    download |= {"arch": {"family": os.uname().machine, "variant": None}}
    download |= {"url": f"{index.url}/python/python-3.12.tar.gz"}
    download |= {"sha256": hashlib.sha256(content.getvalue()).hexdigest()}
    lab.write("pythons.json", json.dumps({"only": download}))
    lab.env["UV_PYTHON_DOWNLOADS_JSON_URL"] = str(lab.folder / "pythons.json")
    project.write({".python-version": "3.12\n"})
    job = project.run("python -c 'import sys, top; print(sys.version_info[1])'", *DEPS)
    assert job.lines == ["12", "12"]


def test_a_local_wheel_that_was_built_again_reaches_the_nodes(lab):
    project, index = project_with(lab)
    project.write({"requirements.txt": "./mine-1.0-py3-none-any.whl\n"})
    for number in "12":
        wheel = index.add_wheel("mine", "1.0", files={"mine.py": f"print({number})"})
        shutil.copy(wheel, lab.cluster.path("head", "/tmp/proj"))
        assert project.run("python -m mine", *DEPS).lines == [number] * 2
    failed = project.run("python -c 'import top'", *DEPS, status=1).stderr
    assert "if top is a package, add it to requirements.txt" in failed


def test_a_node_without_torch_gets_the_suggestion(lab):
    project, _ = project_with(lab)
    project.write({"train.py": ""})
    words = ["--sync", "--python", "/usr/bin/python3", "train.py"]
    assert "add --deps requirements.txt" in lab.run(*words, status=125, **HERE).stderr
