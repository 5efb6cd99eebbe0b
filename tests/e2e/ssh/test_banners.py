"""A banner is shown if the login waits after it, and only then."""

import asyncio
import subprocess

import pytest

from sshlaunch.ssh import banners
from sshlaunch.ssh.pipe import CommandPipe
from sshlaunch.ssh.terminal import Terminal as RealTerminal
from tests.e2e.ssh.support import BOTH, ROOT, Terminal, configure, finish, outcomes, start
from tests.harness.launcher import Launcher

LINK = "https://login.example/a/1f2e"
# Like Tailscale SSH: it sends a link, and lets the user in once that has been followed.
WAITING_SERVER = f"""
import asyncio, os, subprocess, sys
import asyncssh

class Server(asyncssh.SSHServer):
    def connection_made(self, connection):
        self.connection = connection

    async def begin_auth(self, user):
        self.connection.send_auth_banner("# A check.\\x1b[2J\\x07\\x9b\\r\\n# Visit: {LINK}\\n")
        while not os.path.exists(sys.argv[1]):
            await asyncio.sleep(0.02)
        return False

def run(process):
    process.stdout.write(subprocess.check_output(process.command, shell=True, text=True))

async def main():
    await asyncssh.listen(
        "10.77.0.11", 2222, server_factory=Server, process_factory=run,
        server_host_keys=["/etc/ssh/ssh_host_ed25519_key"],
    )
    print(flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def approval(cluster):
    """The file that lets logins to node1 go on."""
    path = cluster.shared / "approved"
    argv = ["python", "-c", WAITING_SERVER, path]
    cluster.popen("node1", argv, cwd=ROOT, stdout=subprocess.PIPE).stdout.readline()
    configure(cluster, "Host node1\n Port 2222")
    return path


@pytest.mark.parametrize("mode", BOTH)
def test_the_link_is_shown_and_the_login_goes_on(cluster, approval, mode):
    terminal = Terminal()
    launcher = start(cluster, "dial", hosts=["node1", "node2"], mode=mode, terminal=terminal)
    terminal.expect(f"| # Visit: {LINK}")
    approval.touch()
    assert outcomes(finish(launcher)) == ["root@node1", "root@node2"]
    assert "the login to node1 is waiting" in terminal.everything()
    assert terminal.screen.replace("\r\n", "").isprintable()
    terminal.close()


@pytest.mark.parametrize(("mode", "flags"), [("asyncssh", ["--detach"]), ("openssh", ["--quiet"])])
def test_without_a_terminal_it_is_printed_and_explains_the_timeout(cluster, approval, mode, flags):
    words = ("-w", "node1", "--transport", mode, "--connect-timeout", 4, *flags, "true")
    said = Launcher(cluster.shared, cluster).call("run", *words, status=255).stderr
    assert f"\n  | # Visit: {LINK}\n" in said
    assert f"node1: timed out after 4 s; during the login it said: # Visit: {LINK}" in said
    assert said.replace("\n", "").isprintable()


def test_a_legal_notice_and_a_slow_talkative_shell_are_not_shown(cluster):
    cluster.configure_sshd("node1", "Banner /etc/hostname")
    slow = f"echo loading modules >&2; sleep {banners.QUIET_SECONDS + 0.3}\n"
    cluster.path("node1", ".bashrc").write_text(slow)
    launchers = [start(cluster, "dial", hosts=["node1"], mode=mode) for mode in BOTH]
    for launcher in launchers:
        assert outcomes(finish(launcher)) == ["root@node1"]  # and its stderr is empty


class Screen(RealTerminal):
    def __init__(self):
        super().__init__()
        self.told = []

    def tell(self, text):
        self.told.append(text)
        return True


def log_in(monkeypatch, texts, seconds_each, timeout=60):
    """Every host sends its banner at once, and then they let us in one after another."""
    monkeypatch.setattr(banners, "QUIET_SECONDS", 0.05)
    screen, timed_out = Screen(), []

    async def main():
        loop, now = asyncio.get_running_loop(), [0.0]

        def tick():  # a clock that neither takes time nor minds a busy machine
            now[0] += 0.001
            loop.call_soon(tick)

        loop.time = lambda: now[0]
        tick()
        watcher, pipes = banners.Banners(screen, None), [CommandPipe(timeout) for _ in texts]
        turn = asyncio.Lock()

        async def one(pipe, text):
            with watcher.watching(pipe, "gpu") as banner:
                banner.add(text)
                async with turn:
                    await asyncio.sleep(seconds_each)
                timed_out.append(pipe.deadline.expired.done())

        await asyncio.gather(*map(one, pipes, texts))

    asyncio.run(main())
    return screen.told, timed_out


def test_many_logins_that_queue_are_not_waiting(monkeypatch):
    texts = [f"gpu{n} is watched. See https://example.org/rules" for n in range(64)]
    assert log_in(monkeypatch, texts, 0.01)[0] == []


def test_hosts_that_all_wait_share_a_banner_unless_their_links_differ(monkeypatch):
    texts = ["gpu1 is watched", "gpu2 is watched", f"visit {LINK}a", f"visit {LINK}b"]
    told, timed_out = log_in(monkeypatch, texts, 0.2, timeout=0.1)
    assert [text.partition("| ")[2] for text in told] == [texts[0], *texts[2:]]
    assert timed_out == [True, True, False, False]  # a link gets time for the browser
