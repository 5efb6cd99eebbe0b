"""The start of an agent, through a real sh and with no SSH."""

import os
import shutil
import subprocess
import sys

import pytest

from sshlaunch.hosts import bootstrap
from sshlaunch.wire import frames
from sshlaunch.wire.session import Bye, Ping

SH = shutil.which("sh")


def feed(argv, bundle, rest, home):
    """All at once, which shows that no reader takes bytes that are meant for the next."""
    sent = bootstrap.opening([sys.executable]) + bundle + rest
    env = {"PATH": os.defpath, "HOME": str(home)}
    done = subprocess.run(argv, input=sent, env=env, cwd=home, capture_output=True, timeout=60)
    first, _, after = done.stdout.partition(b"\n")
    assert first.startswith(bootstrap.MARKER), done
    return after


@pytest.mark.parametrize(
    "command",
    [
        bootstrap.COMMAND,
        bootstrap.COMMAND.replace("_sl_try /usr/bin/", "_sl_try /no/").replace(" python3 ", " no "),
        "exec bash",  # as when a start-up file ends so, and the command is lost
    ],
    ids=["usual", "from the opening", "lost command"],
)
def test_each_way_in_leaves_the_requests_for_the_session(command, tmp_path):
    requests = frames.encode({**Ping(patience=9).message(), "id": 1}) + frames.encode(
        Bye().message()
    )
    after = feed([SH, "-c", command], bootstrap.bundle_for(b""), requests, tmp_path)
    ((_, reply),) = frames.Decoder().feed(after)
    assert frames.decode(reply).keys() == {"op", "id", "time"}


def test_sh_never_runs_what_follows_a_broken_bundle(tmp_path):
    feed([SH, "-c", bootstrap.COMMAND], b"N", b"touch ran\n", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_kept_bundle_follows_the_source(tmp_path):
    shutil.copytree(
        bootstrap._TREE, tmp_path / "sshlaunch", ignore=shutil.ignore_patterns("bundle.*")
    )
    show = "from sshlaunch.hosts.bootstrap import *; print(len(bundle_for(b'')))"

    def size():
        return int(subprocess.check_output([sys.executable, "-E", "-c", show], cwd=tmp_path))

    first = size()
    (kept,) = tmp_path.rglob("bundle.*")
    kept.write_bytes(kept.read_bytes()[:-5])
    assert size() == first
    with (tmp_path / "sshlaunch/hook/wiring.py").open("a") as file:
        file.write(f"# {os.urandom(100).hex()}\n")
    assert size() > first
