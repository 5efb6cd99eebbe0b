"""The contract, for every dialer, and what is special to those that need no cluster."""

import asyncio
import os
import subprocess
import sys

import asyncssh
import pytest

from sshlaunch.spec.model import Host
from sshlaunch.ssh.asyncssh.embedded import EmbeddedDialer
from sshlaunch.ssh.local import LocalDialer
from tests.e2e.ssh.contract import CHECKS
from tests.e2e.ssh.scenarios import Recorder
from tests.e2e.ssh.support import BOTH, ROOT, configure, play
from tests.harness.cluster.processes import wait_until

here = pytest.mark.parametrize("make", [LocalDialer, EmbeddedDialer])


def using(make, function, *arguments):
    async def main():
        dialer = make()
        try:
            return await function(dialer, *arguments)
        finally:
            await dialer.close()

    return asyncio.run(main())


async def output_of(dialer, command):
    recorder = Recorder()
    await dialer.open(Host("local0"), command, recorder)
    return (await recorder.until()).decode()


@here
@pytest.mark.parametrize("check", CHECKS)
def test_contract_on_this_machine(make, check):
    using(make, check, "local0")


@pytest.mark.parametrize("mode", BOTH)
@pytest.mark.parametrize("host", ["node1", "node2"])
def test_contract_over_sshd(cluster, mode, host):
    cluster.configure_sshd(host, "Banner /etc/hostname")
    configure(cluster, "Host node2\n ProxyJump node1")
    assert play(cluster, "contract", host=host, mode=mode) == len(CHECKS)


@here
def test_the_command_starts_as_after_a_login(make, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_TOKEN", "secret")
    monkeypatch.setenv("LC_PAPER", "C")
    monkeypatch.setenv("PATH", f"/launcher:{os.environ['PATH']}")
    session = f"{sys.executable} -c 'import os; print(os.getsid(0))'"
    folder, session_id, *variables = using(make, output_of, f"pwd; {session}; env").splitlines()
    env = dict(line.partition("=")[::2] for line in variables)
    assert os.path.samefile(folder, tmp_path)
    assert int(session_id) != os.getsid(0)
    assert "HF_TOKEN" not in env and env["LC_PAPER"] == "C"
    assert ("/launcher" in env["PATH"]) == (make is EmbeddedDialer)


@here
def test_a_daemon_keeps_the_pipe_and_is_not_waited_for(make, tmp_path):
    daemon = f"cat <&3; until test -e {tmp_path}/go; do sleep .01; done; touch {tmp_path}/alive"

    async def talk(dialer):
        recorder = Recorder()
        pipe = await dialer.open(Host("local0"), f"exec 3<&0; ({daemon}) &", recorder)
        pipe.write(b"hello")
        return await recorder.until(b"hello")

    assert using(make, talk) == b"hello"
    (tmp_path / "go").touch()
    wait_until((tmp_path / "alive").exists, "the daemon to go on")


def test_each_embedded_host_has_one_loopback_server_that_admits_no_other_key():
    async def intrude(dialer):
        for name in ("local0", "local1", "local0"):
            await dialer.open(Host(name), "cat", Recorder())
        servers = [task.result() for task in dialer._servers.values()]
        addresses = [address for server in servers for address in server.get_addresses()]
        for keys in (None, [asyncssh.generate_private_key("ssh-ed25519")]):
            with pytest.raises(asyncssh.PermissionDenied):
                await asyncssh.connect(
                    *addresses[0],
                    username="sshlaunch",
                    client_keys=keys,
                    password="",
                    agent_path=None,
                    known_hosts=None,
                    config=None,
                )
        return [ip for ip, _ in addresses]

    assert using(EmbeddedDialer, intrude) == ["127.0.0.1"] * 2


def test_an_embedded_command_sees_eof_when_the_launcher_dies(tmp_path):
    program = f"""if True:
        import asyncio, os
        from sshlaunch.ssh.asyncssh.embedded import EmbeddedDialer, Host
        from tests.e2e.ssh.scenarios import Recorder
        async def main():
            recorder, command = Recorder(), "echo up; cat; touch {tmp_path}/eof"
            await EmbeddedDialer().open(Host("local0"), command, recorder)
            await recorder.until(b"up")
            os.kill(os.getpid(), 9)
        asyncio.run(main())
    """
    assert subprocess.run([sys.executable, "-c", program], cwd=ROOT).returncode == -9
    wait_until((tmp_path / "eof").exists, "the command to see EOF")


def test_asyncssh_is_imported_only_when_needed():
    program = (
        "import sys, sshlaunch.ssh.local, sshlaunch.ssh.dialer as it\n"
        "it.make_dialer(it.SshOptions()); print('asyncssh' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT) == b"False\n"
