"""What a node makes of a job folder's files."""

import hashlib
import os
from pathlib import Path
from unittest.mock import Mock

import pytest

from sshlaunch.files.digests import make_digest
from sshlaunch.files.editable import VARIABLE, in_snapshot
from sshlaunch.files.tree import is_log
from sshlaunch.node.folder.makers import UNNOTED, after_changes, foreign, made_by
from sshlaunch.node.folder.place import JobFolder
from sshlaunch.node.folder.store import Store
from sshlaunch.node.folder.update import Update
from sshlaunch.node.folder.use import FolderUse
from sshlaunch.node.prepare.ignored import find_ignored
from sshlaunch.wire.errors import Refused
from sshlaunch.wire.folder import CommitCode, TakeFolder

JOBS = {
    job: {"name": job, "series": series}
    for job, series in [(UNNOTED, UNNOTED), ("a", "a"), ("b", "b"), ("rerun", "a")]
}


def written(*steps):
    """Each step has the jobs that ran, and the folder's files after them."""
    outputs = {}
    for jobs, files in steps:
        stamps = {name: [version, hash(name)] for name, version in files.items()}
        outputs = after_changes(outputs, stamps, jobs, JOBS)
    return outputs


def test_a_series_keeps_what_it_wrote_and_what_was_there_before():
    outputs = written(
        ([UNNOTED], {"old": 1}),
        (["a"], {"old": 1, "model": 1, "own": 1, "gone": 1}),
        (["b"], {"old": 1, "model": 2, "own": 1, "later": 1}),
        (["rerun"], {"old": 1, "model": 2, "own": 2, "later": 1}),
    )
    found = {name: one["was_ours"] for name, one in foreign(outputs, JOBS, "a").items()}
    assert found == {"model": True, "gone": True, "later": False}
    assert foreign(outputs, JOBS, "a job that no node has noted").keys() == {*found, "own"}
    assert made_by(outputs, {"a", "rerun"}, {"a", "rerun"}) == (["own"], {"model": "b"})


def test_a_checkpoint_that_a_later_job_has_renamed_is_not_that_jobs_alone():
    first = after_changes({}, {"last": [5, 1]}, ["a"], JOBS)
    outputs = after_changes(first, {"last": [5, 2], "previous": [5, 1]}, ["b"], JOBS)
    assert made_by(outputs, {"b"}, {"b"}) == ([], {"last": "a", "previous": "a"})


def test_an_update_that_is_cut_short_keeps_jobs_out_and_spares_the_stored_code(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))

    def bring(name, text):
        use, sha256 = FolderUse(), hashlib.sha256(text.encode()).hexdigest()
        files = dict.fromkeys("ab", make_digest(sha256, 0o644))
        code = {"files": files, "links": {}, "folders": {}, "ignored": [], "origins": []}
        rest = {
            "pulled": [],
            "stores_code": False,
            "later_holds": [],
            "void_holds": [],
            "sizes": {},
        }
        taken = use.take(TakeFolder(name=name, root=None, kind="own", job=text, code=code, **rest))
        for content in taken["wanted"]:
            Path(taken["staging"], content).write_text(text)
        try:
            use.commit(CommitCode())
            use.note_start({"job": text, "name": text, "series": text}, taken["path"])
        finally:
            use.close()
        return JobFolder(taken["path"])

    cut, whole = bring("1", "old"), bring("2", "old")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Update, "_make_folders", Mock(side_effect=KeyboardInterrupt))
        bring("1", "new")
    Store(cut.root).tidy()
    with pytest.raises(Refused, match="cut short"):
        FolderUse().enter(cut)
    FolderUse().enter(whole)
    assert Path(whole.path, "a").read_text() == "old"
    FolderUse().enter(bring("1", "new"))
    assert Path(cut.path, "b").read_text() == "new"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, True) for name in ("log", "train_log.txt", "a/log_rank0.txt", "x.log.1", "a.out")),
        *((name, False) for name in ("logits.txt", "logs/last.pt", "log.pt", "preds.jsonl")),
    ],
)
def test_what_is_a_log(name, expected):
    assert is_log(name) == expected


def test_a_file_that_its_own_series_has_removed_is_forgotten():
    assert written((["a"], {"ckpt-1": 1}), (["rerun"], {"ckpt-2": 1})).keys() == {"ckpt-2"}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("[Errno 2] No such file or directory: '../my data.csv'", "my data.csv"),
        ("[Errno 2] No such file or directory: '{copy}/out/new/x.pt'", "out"),
        ("bash: line 1: cd: ../out: No such file or directory", "out"),
        ("No module named 'ops.fast'", "src/ops/fast.cpython-311-x86_64-linux-gnu.so"),
        ("cannot import name 'keys' from 'ops' (ops/__init__.py)", "src/ops/keys.py"),
        ("Command '['git', 'rev-parse', 'HEAD']' returned non-zero exit status 128.", ".git"),
        ("cannot write made.log", None),
        ("cannot read other.csv", None),
        ("the model has too many weights", None),
    ],
)
def test_errors_that_name_an_ignored_file(tmp_path, line, name):
    ignored = [".git", "my data.csv", "out", "src/made.log", "src/weights", "src/ops/keys.py"]
    ignored.append("src/ops/fast.cpython-311-x86_64-linux-gnu.so")
    (tmp_path / "src").mkdir()
    (tmp_path / "src/made.log").touch()
    found = find_ignored(ignored, str(tmp_path), f"{tmp_path}/src", [line.format(copy=tmp_path)])
    assert set(found.values()) == ({name} if name else set())


@pytest.mark.parametrize(
    ("path", "is_ours"),
    [
        ("home/proj/src", True),
        ("sync/proj-1234abcd-a1234567/src", True),  # `pip install -e .` in another job's setup
        ("clone/proj/src", True),
        ("home/proj/.venv/src", False),
        ("sync/other-1234abcd/src", False),
        ("unrelated/proj/src", False),
    ],
)
def test_which_paths_lead_into_the_snapshot(tmp_path, path, is_ours):
    folder = tmp_path / "sync/proj-1234abcd"
    for one in (folder / "src", tmp_path / "clone/proj"):
        os.makedirs(one)
    for one in (folder, tmp_path / "clone/proj"):
        (one / "pyproject.toml").touch()
    env = {VARIABLE: f"{folder}\n{tmp_path}/home/proj"}
    assert in_snapshot(f"{tmp_path}/{path}", env) == (f"{folder}/src" if is_ours else None)
