"""The node's side of --sync, on real files and locks but with no connection."""

import os
from pathlib import Path

import pytest

from sshlaunch.agent import sync


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def fill(home, files):
    digests = {}
    for name, text in files.items():
        (home / "source").write_text(text)
        digests[name] = sync.digest_of(str(home / "source"))
    copy = sync.Copy()
    offer = copy.offer({"name": "proj", "files": digests})
    for number, name in enumerate(offer["wanted"]):
        copy.put({"pieces": [(number, len(files[name]))], "data": files[name].encode()})
    copy.commit({"folders": []})
    copy.release()
    return Path(offer["folder"])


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
