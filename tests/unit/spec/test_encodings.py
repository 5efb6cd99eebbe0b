"""Small text files read the same, whichever editor saved them."""

from pathlib import Path

import pytest

from sshlaunch.coordinator.prepare.filetree import scan
from tests.unit.spec.helpers import hosts_in, job, refusal, spec, write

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


@pytest.mark.parametrize(("encoding", "mark"), UNICODE)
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


@pytest.mark.parametrize("encoding", ["cp1251", "cp1252", "shift_jis"])
@pytest.mark.parametrize(
    ("read", "text"),
    [
        (lambda content: spec(env_file=write("env", content)), "A={} # {}\n"),
        (job, "hosts: ash\ncommand: [t.py, {}] # {}\n"),
        (job, "hosts: ash\ncommand: t.py\nenv:\n  A: {} # {}\n"),
        (hosts_in, "ash user={} # {}\n"),
        (hosts_in, "[gpu]\nash ansible_user={} # {}\n"),
        (synced_with, "{}\n# {}\n"),
    ],
)
def test_other_bytes_may_stand_only_in_a_comment(read, text, encoding):
    odd = {"cp1251": "данные", "cp1252": "é à", "shift_jis": "日本語"}[encoding].replace(" ", "")
    assert read(text.format("plain", odd).encode(encoding))
    assert "not UTF-8" in refusal(read, text.format(odd, "plain").encode(encoding))
