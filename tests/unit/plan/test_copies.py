"""The node's side of --sync, on real files and locks but with no connection."""

import os
import re
from pathlib import Path

import pytest

from sshlaunch.coordinator.prepare.order import arrange
from sshlaunch.files.copies import CopyRecord, digest_of
from sshlaunch.node.copy import sync
from sshlaunch.node.prepare.ignored import find_ignored
from sshlaunch.plan.copies import choose_copy, left_behind
from sshlaunch.wire.sync import CommitFiles, ListCopies, OfferFiles


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def digests_of(home, files):
    digests = {}
    for name, text in files.items():
        (home / "source").write_text(text)
        digests[name] = digest_of(str(home / "source"))
    return digests


def fill(home, files, copy=None, ignored=()):
    """A `copy` that is given stays in use."""
    user = copy or sync.Copy()
    offer = user.offer(OfferFiles(name="proj", number=1, files=digests_of(home, files)))
    assert not offer["diverted"]
    for name in offer["wanted"]:
        Path(offer["staging"], name).write_text(files[name])
    rest = {"links": {}, "folders": [], "folder_modes": {}, "is_for_a_job": True}
    user.commit(CommitFiles(ignored=list(ignored), **rest))
    if copy is None:
        user.release()
    return Path(offer["folder"])


def state(number, used, outputs=0, busy=False):
    return {
        "number": number,
        "folder": f"c{number}",
        "used": used,
        "outputs": outputs,
        "busy": busy,
    }


def test_sent_files_are_those_that_nobody_has_changed(home):
    copy = fill(home, {"a": "1", "edited": "1", "gone": "1", "sub/touched": "1", "subway": "1"})
    (copy / "edited").write_text("theirs")
    (copy / "gone").unlink()
    (copy / "sub/result").write_text("theirs")
    os.utime(copy / "sub/touched", (1, 1))
    assert sync.sent_files(str(copy)) == {"a", "sub/touched", "subway"}
    assert sync.sent_files(str(copy / "sub")) == {"touched"}
    for other in (home, copy.parent, copy.parent / ".sshlaunch"):
        assert sync.sent_files(str(other)) is None


def test_a_file_that_cannot_be_placed_does_not_make_a_shared_copy_busy(home):
    files = {"out/x": "1"}
    folder = fill(home, files)
    (folder / "out").rename(home / "elsewhere")
    (folder / "out").symlink_to(home / "elsewhere")
    first_node = sync.Copy()
    fill(home, files, first_node)
    assert fill(home, files) == folder
    edited = {"name": "proj", "number": 1, "files": digests_of(home, {"new": "2"})}
    assert [copy["busy"] for copy in sync.list_copies(ListCopies(**edited))["copies"]] == [True]
    assert sync.Copy().offer(OfferFiles(**edited))["diverted"]
    first_node.release()


@pytest.mark.parametrize(
    ("nodes", "number", "said"),
    [
        ([[], []], 1, []),
        ([[state(1, 5), state(2, 6)]], 2, []),
        ([[state(1, 5, 5), state(2, 6), state(3, 0)]], 1, []),
        ([[state(1, 5, 5), state(2, 6, 6)]], 2, ["info c1"]),
        ([[state(1, 5, 9), state(2, 6, 6)]], 2, ["warning c1"]),
        ([[state(1, 5, 5)], [state(1, 1), state(2, 6, 6)]], 2, ["warning c1"]),
        ([[state(1, 5, busy=True)], [state(1, 5, 5), state(2, 0)]], 2, ["warning c1"] * 2),
        ([[state(1, 5, 5), state(2, 6, busy=True)]], 1, []),
    ],
)
def test_the_choice_of_a_copy_and_what_is_said_of_it(nodes, number, said):
    assert choose_copy(nodes) == number
    notices = [notice for copies in nodes for notice in left_behind(copies, number)]
    assert [f"{one.level} {re.search('c[0-9]', one.text)[0]}" for one in notices] == said


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("[Errno 2] No such file or directory: '../my data.csv'", "my data.csv"),
        ("[Errno 2] No such file or directory: '{copy}/out/new/x.pt'", "out"),
        ("bash: line 1: cd: ../out: No such file or directory", "out"),
        ("No module named 'ops.fast'", "src/ops/fast.cpython-311-x86_64-linux-gnu.so"),
        ("cannot import name 'keys' from 'ops' (ops/__init__.py)", "src/ops/keys.py"),
        ("cannot write made.log", None),
        ("cannot read other.csv", None),
        ("the model has too many weights", None),
    ],
)
def test_errors_that_name_an_ignored_file(home, line, name):
    ignored = ["my data.csv", "out", "src/made.log", "src/weights", "src/ops/keys.py"]
    ignored.append("src/ops/fast.cpython-311-x86_64-linux-gnu.so")
    copy = fill(home, {"src/a": ""}, ignored=ignored)
    (copy / "src/made.log").touch()
    found = find_ignored(CopyRecord(str(copy)), str(copy / "src"), [line.format(copy=copy)])
    assert set(found.values()) == ({name} if name else set())


def test_a_new_host_takes_the_rank_of_one_that_dropped_out():
    assert arrange(["d", "c", "a", "a"], ["a", "b", "c", "a"]) == [2, 0, 1, 3]
