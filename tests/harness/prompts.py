"""Logins that ask a question, and a terminal to answer on."""

import pytest

from tests.e2e.ssh.support import Terminal

ENCRYPT = "ssh-keygen -q -p -a 1 -N sesame -f id_ed25519"
SECOND_FACTOR_SERVER = """
import asyncio, subprocess
import asyncssh

class Server(asyncssh.SSHServer):
    def kbdint_auth_supported(self):
        return True

    def get_kbdint_challenge(self, *args):
        return "", "", "", [("Verification code: ", False)]

    def validate_kbdint_response(self, user, responses):
        return list(responses) == ["123456"]

def run(process):
    process.stdout.write(subprocess.check_output(process.command, shell=True, text=True))

async def main():
    await asyncssh.listen(
        "10.77.0.11", 2222, server_factory=Server,
        server_host_keys=["/etc/ssh/ssh_host_ed25519_key"],
        process_factory=run,
    )
    print(flush=True)
    await asyncio.Event().wait()

asyncio.run(main())
"""


@pytest.fixture
def terminal():
    terminal = Terminal()
    yield terminal
    terminal.close()


def require_password(cluster, name, settings="PasswordAuthentication yes"):
    cluster.run(name, ["chpasswd", "-c", "SHA512"], input="root:hunter2\n", check=True)
    cluster.configure_sshd(name, f"PermitRootLogin yes\nPubkeyAuthentication no\n{settings}")
