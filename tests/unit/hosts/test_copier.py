"""The copier between two folders of this machine. tests/e2e/remote has it between hosts."""

import asyncio

from sshlaunch.files import disk
from sshlaunch.files.tree import BLOCK
from sshlaunch.files.writer import Writer
from sshlaunch.hosts.copier import TRIES, copy, read_here, write_here
from sshlaunch.wire.copy import Wanted


def copy_damaged(tmp_path, times):
    """Copy one file that is damaged on its way so many times, and one that is missing."""
    (tmp_path / "from").write_bytes(b"whole")
    (tmp_path / "to").mkdir()
    write, damage = write_here(Writer(str(tmp_path / "to"))), iter(range(times))

    def sink(batch):
        return write({**batch, "data": b"holes"} if next(damage, None) is not None else batch)

    source = read_here(lambda name: f"{tmp_path}/{name}")
    failed = asyncio.run(copy([Wanted("from"), Wanted("missing")], source, sink))
    return sorted(failed), {one.name: one.read_bytes() for one in (tmp_path / "to").iterdir()}


def test_a_damaged_file_is_sent_again(tmp_path):
    assert copy_damaged(tmp_path, TRIES - 1) == (["missing"], {"from": b"whole"})


def test_a_file_that_never_arrives_whole_is_named_and_leaves_nothing(tmp_path):
    assert copy_damaged(tmp_path, TRIES) == (["from", "missing"], {})


def test_a_file_that_never_rests_is_not_copied(tmp_path):
    live = tmp_path / "model.pt"
    live.write_bytes(bytes(3 * BLOCK))
    (tmp_path / "to").mkdir()
    write = write_here(Writer(str(tmp_path / "to")))

    def sink(batch):
        with live.open("ab") as file:
            file.write(b"more")
        return write(batch)

    failed = asyncio.run(copy([Wanted(live.name)], read_here(lambda name: str(live)), sink))
    assert (list(failed), list((tmp_path / "to").iterdir())) == (["model.pt"], [])


def test_a_folder_that_takes_no_marker_counts_as_not_shared(tmp_path):
    assert [disk.claim(f"{tmp_path}/marker", number) for number in (3, 4)] == [3, 3]
    assert [disk.claim("/proc/marker", number) for number in (3, 4)] == [3, 4]
