"""Starting the job's processes, also under a Python such as conda's."""

import os
import signal

import pytest

from sshlaunch.node import spawn


@pytest.fixture(params=["posix_spawn", "fork"])
def start(request, monkeypatch, tmp_path):
    def lacking(*words, **options):
        raise NotImplementedError("posix_spawn: setsid unavailable on this platform")

    if request.param == "fork":
        monkeypatch.setattr(os, "posix_spawn", lacking)
    monkeypatch.chdir(tmp_path)
    with open(tmp_path / "output", "w+b") as file:
        yield lambda *argv: spawn.spawn(list(argv), {}, (file.fileno(),) * 3, str(tmp_path))


def test_a_process_has_its_own_session_and_default_signals(start, tmp_path):
    (tmp_path / "job").write_text("/bin/cat /proc/$$/stat; kill -HUP $$")  # with no #! line
    (tmp_path / "job").chmod(0o755)
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        pid = start("./job")
    finally:
        signal.signal(signal.SIGHUP, before)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGHUP
    assert int((tmp_path / "output").read_text().split()[5]) == pid


def test_a_missing_program_is_an_error(start):
    with pytest.raises(FileNotFoundError):
        start("./missing")
