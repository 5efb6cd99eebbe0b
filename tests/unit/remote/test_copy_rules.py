"""The parts of `push` and `pull` that need no host."""

import os
import stat

import pytest

from sshlaunch.files import unnamed
from sshlaunch.files.disk import OURS
from sshlaunch.files.reader import read_batches
from sshlaunch.files.tree import BLOCK
from sshlaunch.files.writer import Writer
from sshlaunch.remote import merge
from sshlaunch.remote.push import Sources
from sshlaunch.remote.tally import Tally, describe_failures, describe_progress
from sshlaunch.remote.target import Target
from sshlaunch.wire.copy import Entry, Wanted
from sshlaunch.wire.errors import InputError


def file(name, size=1, inode=1, mtime=5):
    return Entry(name, stat.S_IFREG | 0o644, size, mtime, inode, "")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "to").mkdir()
    (tmp_path / "large").write_bytes(os.urandom(3 * BLOCK + 5))
    return tmp_path / "large"


def batches_of(source):
    """With a new writer, as after a cut."""
    writer, info = Writer(str(source.parent / "to")), source.stat()
    version = source.name, info.st_size, info.st_mtime_ns
    return writer, read_batches([Wanted(*version, writer.kept(*version))], lambda name: str(source))


def copy(source):
    writer, batches = batches_of(source)
    sent = list(batches)
    problems = [problem for batch in sent for problem in writer.write(batch)]
    return sum(len(batch["data"]) for batch in sent), problems


def begin(source):
    writer, batches = batches_of(source)
    writer.write(next(batches))
    writer.close()
    (draft,) = (source.parent / "to").iterdir()
    assert draft.name != source.name
    return draft


def assert_copied(source):
    assert os.listdir(source.parent / "to") == ["large"]
    assert (source.parent / "to/large").read_bytes() == source.read_bytes()


def test_a_copy_goes_on_from_what_is_there(source):
    begin(source)
    assert copy(source) == (2 * BLOCK + 5, [])
    assert_copied(source)


def test_a_damaged_part_is_not_trusted(source):
    begin(source).write_bytes(bytes(BLOCK))
    assert copy(source)[1] == [("large", "what was written differs from what was read", True)]
    assert os.listdir(source.parent / "to") == []
    assert copy(source) == (3 * BLOCK + 5, [])
    assert_copied(source)


def test_a_part_of_another_version_is_removed(source):
    begin(source)
    source.write_bytes(os.urandom(2 * BLOCK))
    assert copy(source) == (2 * BLOCK, [])
    assert_copied(source)


def test_a_file_that_changes_while_it_is_read_gets_no_name(source):
    writer, batches = batches_of(source)
    writer.write(next(batches))
    with source.open("ab") as growing:
        growing.write(b"more")
    rest = list(batches)
    assert [writer.write(batch) for batch in rest] == [[]] * len(rest)
    assert rest[-1]["problems"] == [("large", "it keeps changing while it is read", True)]
    assert os.listdir(source.parent / "to") == []


def small_batch(tmp_path, *names):
    (tmp_path / "small").write_text("new")
    (tmp_path / "small").chmod(0o666)
    os.utime(tmp_path / "small", ns=(5, 5))
    (batch,) = read_batches(
        [Wanted(name, 3, 5, 0) for name in names], lambda _: f"{tmp_path}/small"
    )
    return batch


@pytest.fixture(params=["unnamed files", "as on NFS"])
def to(request, tmp_path, monkeypatch):
    if request.param == "as on NFS":
        monkeypatch.setattr(unnamed, "FLAGS", os.O_RDWR)
    (tmp_path / "to/sub").mkdir(parents=True)
    return tmp_path / "to"


def test_small_files_keep_their_mode_and_time(to):
    names, placed, descriptors = ["a", "sub/b", "c"], [], os.listdir("/proc/self/fd")
    writer = Writer(str(to))
    writer.on_placed = lambda piece, info: placed.append(piece[0])
    assert (writer.write(small_batch(to.parent, *names)), placed) == ([], names)
    assert len(os.listdir("/proc/self/fd")) <= len(descriptors)
    assert len(list(to.rglob("*"))) == 4
    for path in (to / name for name in names):
        info = path.stat()
        assert (path.read_text(), info.st_mode & 0o777, info.st_mtime_ns) == ("new", 0o666, 5)


def test_a_damaged_small_file_gets_no_name(to):
    problems = Writer(str(to)).write({**small_batch(to.parent, "a", "b"), "data": b"NEWnew"})
    assert problems == [("a", "what was written differs from what was read", True)]
    assert sorted(os.listdir(to)) == ["b", "sub"]


def test_a_small_file_takes_no_name_that_it_may_not(to):
    (to / "mine").write_text("mine")
    (to / "sub/link").symlink_to("../../outside")
    writer = Writer(str(to))
    writer.objection = lambda name, draft: "it is mine" if name == "mine" else None
    problems = writer.write(small_batch(to.parent, "mine", "sub/link"))
    assert problems == [("mine", "it is mine", False)]
    assert ((to / "mine").read_text(), (to / "sub/link").read_text()) == ("mine", "new")
    assert not (to.parent / "outside").exists()


def places(listings, disks, digests=None):
    versions = merge.collect(dict(enumerate(listings)), dict(enumerate(disks)))
    found, clashes = merge.lay_out(versions, digests or {}, ["a", "b"])
    return {name: one.node for name, one in found}, clashes


def test_merging():
    listings = [[file("0"), file("same"), file("log")], [file("1"), file("same"), file("log")]]
    digests = {(0, "same"): "x", (1, "same"): "x", (0, "log"): "y", (1, "log"): "z"}
    apart = {"0": 0, "1": 1, "same": 0, "log": 0, "b/log": 1}
    assert places(listings, [0, 1], digests) == (apart, ["log"])
    # On a shared disk, a log that grew between two listings is still one file.
    assert places([[file("log", 1)], [file("log", 2)]], [0, 0]) == ({"log": 0}, [])
    assert places([[file("x")], [file("x/y")]], [0, 1]) == ({"a/x": 0, "x/y": 1}, ["x"])
    assert merge.label_hosts(["a", "b", "a"]) == ["a-0", "b", "a-2"]


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/x", "", "a//b", ".", "a\0", f"a/{OURS}"])
def test_a_name_that_leaves_the_folder_is_refused(name):
    assert merge.objection(file(name))


@pytest.mark.parametrize(
    ("name", "link", "is_out"),
    [
        ("latest", "ckpt/9", False),
        ("a/latest", "../ckpt", False),
        ("latest", "../ckpt", True),
        ("latest", "/etc", True),
        ("a/latest", "self/..", True),
    ],
)
def test_links_that_lead_out(name, link, is_out):
    assert merge.leads_out(name, link) == is_out


def test_what_may_be_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folder = tmp_path / "to"
    first = Target(str(folder), overwrite=False, series="a")
    for name in ("own", "pulled", "touched", "edited"):
        (folder / name).write_text("1")
        if name != "own":
            first.note_written(name, 0x83DCEFB7, 5)
    first.close()
    (folder / "out").symlink_to(tmp_path)
    os.utime(folder / "touched", (1, 1))
    (folder / "edited").write_text("2")
    os.utime(folder / "edited", (2, 2))

    def verdicts(overwrite, series="a"):
        target = Target(str(folder), overwrite, series)
        target.load()
        names = ("own", "pulled", "touched", "edited", "new", "out/x", "own/x")
        return " ".join(target.judge(name, file(name, size=9))[0] for name in names)

    assert verdicts(False) == "conflict write write conflict write conflict conflict"
    assert verdicts(True) == "write write write write write conflict conflict"
    assert verdicts(False, "b") == "conflict conflict conflict conflict write conflict conflict"
    first.judge("late", file("late"))
    (folder / "late").write_text("made while the copy ran")
    assert first.objection("late", "") == "it was changed here while the copy ran"


def test_bad_sources(tmp_path):
    for name in ("a", "b"):
        (tmp_path / name / "data").mkdir(parents=True)
    with pytest.raises(InputError, match="would both become data"):
        Sources([f"{tmp_path}/a/data", f"{tmp_path}/b/data/"])
    with pytest.raises(InputError, match="No such file"):
        Sources([f"{tmp_path}/missing"])


def test_words():
    progress = describe_progress([Tally(sent=BLOCK, left=3 * BLOCK)], 2)
    assert progress == "1 MiB of 4 MiB (25%), 512 KiB/s, 6s left"
    code, (report,) = describe_failures([("ash", Tally(problems={"\x1b[2J": "why"}))])
    assert (code, report.text) == (1, "some files were not copied:\n  ash: ?[2J: why")
