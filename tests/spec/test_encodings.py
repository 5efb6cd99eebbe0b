"""Small text files read the same, whichever editor saved them."""

from pathlib import Path

import pytest

from sshlaunch.coordinator.launch.filetree import scan
from tests.spec.helpers import hosts_in, spec, write

UNICODE = [
    (encoding, mark)
    for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
    for mark in ("", "\ufeff")
]


def synced_with(ignore_file):
    for name in ("données.bin", "train.py"):
        write(name, "")
    write(".sshlaunchignore", ignore_file)
    return set(scan(Path()).files) - {".sshlaunchignore"}


@pytest.mark.parametrize(("encoding", "mark"), [*UNICODE, ("cp1252", "")])
def test_an_env_file_keeps_its_values(encoding, mark):
    path = write("env", f"{mark}PRICE=5 € à Noël\r\n".encode(encoding))
    assert spec(env_file=path).environment.explicit == {"PRICE": "5 € à Noël"}


@pytest.mark.parametrize(("encoding", "mark"), UNICODE)
def test_an_ignore_file_is_honoured(encoding, mark):
    assert synced_with(f"{mark}données.bin\r\n".encode(encoding)) == {"train.py"}


def test_a_stray_byte_in_an_ignore_file_leaves_the_other_lines_alone():
    assert synced_with(b"# caf\xe9\n" + "données.bin\n".encode()) == {"train.py"}


@pytest.mark.parametrize(
    "content", ["ash\n# the end".encode("utf-16")[:-1], b"\xef\xbb\xbfash # caf\xe9"]
)
def test_a_damaged_comment_does_not_spoil_a_hostfile(content):
    assert [host.host for host in hosts_in(content)] == ["ash"]
