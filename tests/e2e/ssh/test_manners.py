"""The transport hides no bug, and changes nothing in a program that imports it."""

import asyncio
import functools
import subprocess
import sys

import pytest

from sshlaunch.spec.model import Host
from sshlaunch.ssh.asyncssh.embedded import EmbeddedDialer
from sshlaunch.ssh.child import Child
from sshlaunch.ssh.local import LocalDialer
from sshlaunch.ssh.openssh.askpass import Askpass
from sshlaunch.ssh.pipe import BaseDialer, CommandPipe
from sshlaunch.ssh.settings import Settings, Target
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import Unreachable
from tests.e2e.ssh.scenarios import Recorder
from tests.e2e.ssh.support import ROOT

API_PROGRAM = """
import ctypes.util, sys, types, warnings

class Watched(types.ModuleType):
    def __setattr__(self, name, value):
        print("patched", name)

def watch(function):
    def watched(*args, **options):
        if sys._getframe(1).f_globals["__name__"].startswith("sshlaunch"):
            print("called", function.__name__)
        return function(*args, **options)
    return watched

ctypes.util.__class__ = Watched
for name in ("filterwarnings", "simplefilter"):
    setattr(warnings, name, watch(getattr(warnings, name)))
before = list(warnings.filters)

import sshlaunch
spec = sshlaunch.make_spec(hosts="node1", command=["true"])
assert sshlaunch.launch_blocking(spec).wait().exit_code == 0
assert "asyncssh" in sys.modules and warnings.filters == before
"""


@pytest.mark.parametrize("kex", ["curve25519-sha256", "diffie-hellman-group14-sha256"])
def test_the_api_patches_nothing_and_prints_nothing(cluster, kex):
    cluster.configure_sshd("node1", f"KexAlgorithms {kex}")
    done = cluster.run("head", ["python", "-c", API_PROGRAM], env={"PYTHONPATH": ROOT})
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_the_command_skips_the_search_for_optional_libraries(tmp_path):
    program = """if True:
        import ctypes.util, sys
        ctypes.util.find_library = lambda name: print("searched")
        from sshlaunch.cli import main
        main()
    """
    argv = [sys.executable, "-c", program, "run", "--local", "1", "echo", "ran"]
    env = {"PYTHONPATH": ROOT, "XDG_STATE_HOME": tmp_path, "PATH": "/usr/bin:/bin"}
    output = subprocess.check_output(argv, cwd=tmp_path, env=env, text=True)
    assert "ran" in output and "searched" not in output


def reported_by(scenario):
    """The errors that have reached the loop's handler when the scenario returns."""

    async def main():
        errors = []
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: errors.append(context["exception"]))
        await scenario()
        return list(errors)

    return asyncio.run(main())


@pytest.mark.parametrize(("error", "is_bug"), [(KeyError(), True), (Unreachable("lost"), False)])
def test_a_cancelled_login_reports_only_a_bug(error, is_bug):
    class Dialer(BaseDialer):
        async def _connect(self, pipe, host, command):
            try:
                opening.cancel()
                await asyncio.Event().wait()
            finally:
                raise error

    async def scenario():
        nonlocal opening
        dialer = Dialer()
        opening = asyncio.create_task(dialer.open(Host("node"), "true", Recorder()))
        await asyncio.wait([opening])
        await dialer.close()

    opening = None
    assert reported_by(scenario) == [error] * is_bug
    assert opening.cancelled()


@pytest.mark.parametrize("make", [LocalDialer, EmbeddedDialer])
def test_a_bug_in_a_clean_up_is_reported(make, monkeypatch):
    bug, reap = KeyError(), Child.reap

    async def reap_and_fail(child, patience):
        await reap(child, patience)
        raise bug

    async def scenario():
        dialer = make()
        await dialer.open(Host("local0"), "cat", Recorder())
        await dialer.close()

    monkeypatch.setattr(Child, "reap", reap_and_fail)
    assert reported_by(scenario) == [bug]


def test_a_bug_in_answering_ssh_is_reported():
    bug = KeyError()

    class Terminal:
        async def login_answer(self, *args):
            raise bug

    async def scenario():
        askpass = Askpass(Terminal(), None)
        with askpass.answering(CommandPipe(20), Settings(Target("node"), {}, {})) as asker:
            argv = [asker.env["SSH_ASKPASS"], "Password: "]
            await in_thread(functools.partial(subprocess.run, argv, env=asker.env))
        await askpass.close()

    assert reported_by(scenario) == [bug]
