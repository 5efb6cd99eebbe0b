"""From a file to exact versions, with real uv and wheels in a folder."""

import asyncio
import hashlib
import os
import subprocess
from dataclasses import replace

import pytest
import uv

from sshlaunch import make_spec
from sshlaunch.deps.inputs import Inputs
from sshlaunch.deps.lock import read_lock, with_lock
from sshlaunch.deps.projects import import_roots
from sshlaunch.spec.secrets import is_credential
from sshlaunch.wire.errors import LaunchError
from tests.harness.index import wheel_of

PROJECT = "[project]\nname='mine'\nversion='1'\nrequires-python='>=3.9'\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    monkeypatch.setenv("UV_CONFIG_FILE", str(tmp_path / "settings.toml"))
    write({"settings.toml": f"no-index = true\nfind-links = ['{tmp_path}/wheels']\n"})
    for name in ("base", "more"):
        write({f"wheels/{name}-1.0-py3-none-any.whl": wheel_of(name, "1.0")})


def write(files):
    for name, content in files.items():
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        with open(name, "wb") as file:
            file.write(content if isinstance(content, bytes) else content.encode())


def node(*versions, named=None):
    pythons = {key: one for one in versions for key in (one.rpartition(".")[0], one)}
    return {"arch": "x86_64", "glibc": 36, "pythons": pythons, "named": named, "built": []}


def spec_of(file, **options):
    return make_spec(command=["true"], hosts="a", deps=file, **options)


def locked(file, *, is_named=True, **options):
    spec = replace(spec_of(file, **options), deps_may_build=is_named)
    spec = asyncio.run(with_lock(spec, [node("3.11.2")]))
    return {one["name"]: one.get("version") for one in read_lock(spec.deps_name).packages}


def test_a_hash_in_the_file_is_kept():
    right = hashlib.sha256(wheel_of("base", "1.0")).hexdigest()
    write({"r.txt": f"Base==1.0 \\\n  --hash=sha256:{'0' * 64} \\\n  --hash=sha256:{right}\n"})
    assert locked("r.txt") == {"base": "1.0"}
    write({"r.txt": f"Base==1.0 --hash=sha256:{'0' * 64}\n"})
    with pytest.raises(LaunchError, match=r"no file of base has a hash that r\.txt allows"):
        locked("r.txt")


@pytest.mark.parametrize("words", [["--upgrade"], ["-P", "base"], ["--upgrade-package=base"]])
def test_an_upgrade_lasts(words):
    write({"r.txt": "base\n"})
    locked("r.txt")
    write({"wheels/base-2.0-py3-none-any.whl": wheel_of("base", "2.0")})
    assert locked("r.txt") == {"base": "1.0"}
    assert locked("r.txt", deps_arg=words) == locked("r.txt") == {"base": "2.0"}


def test_what_a_local_package_needs_is_read_again_when_it_changes():
    write({"r.txt": "-e ./lib\n"})
    for name in ("base", "more"):
        write({"lib/pyproject.toml": f"{PROJECT}dependencies=['{name}']\n"})
        assert locked("r.txt", is_named=False) == {name: "1.0"}


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [
        ("pyproject.toml", "Big_Run=[]", "Big_Run=['base']"),
        ("pyproject.toml", "dev=['more']", "dev=['more>=2']"),
        ("pyproject.toml", "['base',", "['base[fast]',"),
        ("pyproject.toml", "['base',", "['base','more',"),
        ("lib/pyproject.toml", "[]", "['more']"),
    ],
)
def test_a_lock_that_is_older_than_any_part_of_the_project_is_refused(file, old, new):
    files = {"lib/pyproject.toml": f"{PROJECT.replace('mine', 'lib')}dependencies=[]\n"}
    files["pyproject.toml"] = (
        f"{PROJECT}dependencies=['base','lib']\n[project.optional-dependencies]\nBig_Run=[]\n"
        "Other_Run=['more; os_name == \"posix\"','mine[Big_Run]']\n"
        "[dependency-groups]\ndev=['more']\n"
        "[tool.uv]\nworkspace.members=['lib']\nsources.lib={workspace=true}\n"
    )
    write(files)
    subprocess.run([uv.find_uv_bin(), "lock", "-q"], check=True)
    assert locked("uv.lock", is_named=False).keys() == {"base", "more"}
    with pytest.raises(LaunchError, match="cannot upgrade"):
        locked("uv.lock", deps_arg="--upgrade")
    write({file: files[file].replace(old, new)})
    with pytest.raises(LaunchError, match="is older than"):
        locked("uv.lock")


@pytest.mark.parametrize("text", ["", "a = 1", "lock-version = '1.0'\npackages = [1]"])
def test_a_file_that_is_no_lock_is_refused(text):
    write({"pylock.toml": text})
    with pytest.raises(LaunchError, match="needs a lock-version"):
        locked("pylock.toml")


def test_a_file_that_was_not_named_gets_no_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2")
    write({"r.txt": "--extra-index-url http://127.0.0.1:1/${MY_TOKEN}\nbase\n"})
    with pytest.raises(LaunchError, match="would send your MY_TOKEN"):
        locked("r.txt", is_named=False)


@pytest.mark.parametrize("setting", ["", "no-cache = true", "no-build-isolation = true"])
@pytest.mark.parametrize("line", ["-e ./lib", "./lib"])
def test_a_file_that_was_not_named_runs_no_code_here(tmp_path, line, setting):
    write({"settings.toml": setting})
    backend = "[build-system]\nrequires=[]\nbuild-backend='b'\nbackend-path=['.']"
    write({"r.txt": line, "lib/pyproject.toml": backend})
    write({"lib/b.py": f"open('{tmp_path}/ran', 'w')"})
    with pytest.raises(LaunchError) as refused:
        locked("r.txt", is_named=False)
    assert not os.path.exists("ran")
    assert "--deps" in refused.value.hint


def test_a_password_for_uv_is_refused():
    write({"r.txt": ""})
    with pytest.raises(LaunchError, match="UV_DEFAULT_INDEX") as refused:
        spec_of("r.txt", deps_arg="--index=http://me:hunter2@127.0.0.1")
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize(
    ("line", "is_kept_here"),
    [
        ("--extra-index-url https://me:pw@host/simple", True),
        ("-i https://me:pw@host/simple", True),
        ("a @ git+https://ghp_" + "a" * 36 + "@host/a", True),
        ('url = "https://me:pw@host/simple"', True),
        ("--index-url https://me:${PW}@host/simple", False),
        ("a @ git+https://host/a@main", False),
        ("a @ git+ssh://git@host/a", False),
        ("Log in as in https://me:pw@host", False),
    ],
)
def test_a_file_with_the_password_of_an_index_is_not_synced(tmp_path, line, is_kept_here):
    write({"r.txt": f"torch\n{line}\n"})
    assert is_credential(tmp_path / "r.txt", is_file=True) == is_kept_here


@pytest.mark.parametrize(
    ("asked", "pinned", "nodes", "chosen"),
    [
        (">=3.9", None, [["3.10.4"], ["3.11.2"], ["3.11.9"]], "3.11"),
        (">=3.11.5", None, [["3.11.2"]], "3.12"),
        (">=3.11.5", None, [["3.11.2", "3.13.0"]], "3.13"),
        ("~=3.11.5", None, [["3.11.2"], ["3.11.9"]], "3.11.9"),
        ("==3.11.5", None, [["3.11.2"]], "3.11.5"),
        (">=3.9", "3.10", [["3.11.2"]], "3.10"),
        (">=3.11", "3.10", [["3.11.2"]], None),
    ],
)
def test_the_python_fits_the_project_on_every_node(asked, pinned, nodes, chosen):
    write({"env/pyproject.toml": f"requires-python = '{asked}'"})
    write({".python-version": pinned} if pinned else {})
    inputs, platforms = Inputs(spec_of("env/pyproject.toml")), [node(*one) for one in nodes]
    if chosen:
        assert inputs.choose_python(platforms) == chosen
    else:
        with pytest.raises(LaunchError, match=r"which is not \.python-version"):
            inputs.choose_python(platforms)


@pytest.mark.parametrize(
    ("files", "settings", "roots"),
    [
        (["src/mine/__init__.py", "datasets/__init__.py"], "", ["src"]),
        (["src/kernel.cu", "mine/__init__.py"], "", ["."]),
        (["src/generate.py", "mine/__init__.py"], "", [".", "src"]),
        (["src/__init__.py"], "", ["."]),
        (["src/a.py"], "[tool.setuptools.packages.find]\nwhere=['lib']", ["lib"]),
        ([], "[tool.hatch.build.targets.wheel]\npackages=['python/mine']", ["python"]),
    ],
)
def test_a_project_is_imported_from_where_its_packages_are(files, settings, roots):
    write({**dict.fromkeys(files, ""), "pyproject.toml": PROJECT + settings})
    assert import_roots(".") == roots
