"""The test's side of scenarios.py."""

import fcntl
import json
import os
import select
import subprocess
import sys
import termios
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
BOTH = ["asyncssh", "openssh"]


def start(cluster, scenario, env=None, terminal=None, wrapper=(), **arguments):
    argv = [sys.executable, "-Wdefault::ResourceWarning", "-m", "tests.e2e.ssh.scenarios"]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    if terminal:
        streams["preexec_fn"] = terminal.make_controlling
    argv += [scenario, json.dumps(arguments)]
    env = {"PYTHONPATH": ROOT, **(env or {})}
    return cluster.popen("head", [*wrapper, *argv], env=env, text=True, **streams)


def finish(process):
    stdout, stderr = process.communicate(timeout=200)
    assert (process.returncode, stderr) == (0, ""), stderr
    return json.loads(stdout)


def play(cluster, scenario, **arguments):
    return finish(start(cluster, scenario, **arguments))


def outcomes(results):
    return [result.get("said", result.get("error")) for result in results]


def tell(process, line):
    process.stdin.write(f"{line}\n")
    process.stdin.flush()


def hear(process):
    return process.stdout.readline().strip()


def order(process, line):
    tell(process, line)
    return hear(process)


def sh(cluster, script, host="head"):
    return cluster.run(host, ["sh", "-ec", script], cwd=cluster.home / ".ssh", check=True).stdout


def configure(cluster, text):
    cluster.path("head", ".ssh/config").write_text(text)


def quicken(cluster):
    """OpenSSH's post-quantum key exchange would be most of these tests' time."""
    with cluster.path("head", "/etc/ssh/ssh_config").open("a") as config:
        config.write("KexAlgorithms -sntrup*\n")
    return cluster


def logins(cluster, name):
    return cluster.sshd_log(name).count("Accepted ")


class Terminal:
    def __init__(self):
        self._keyboard, self._device = os.openpty()
        self.screen = ""
        self._seen = 0

    def make_controlling(self):
        fcntl.ioctl(self._device, termios.TIOCSCTTY, 0)

    def expect(self, text):
        while text not in self.screen[self._seen :]:
            assert self._read(60), f"no {text!r} in {self.screen!r}"
        self._seen = self.screen.index(text, self._seen) + len(text)

    def answer(self, prompt, text):
        self.expect(prompt)
        self.type(f"{text}\n")

    def type(self, text):
        os.write(self._keyboard, text.encode())

    def everything(self):
        while self._read(0):
            pass
        return self.screen

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._keyboard)[3] & termios.ECHO)

    def close(self):
        if self._keyboard is not None:
            os.close(self._device)
            os.close(self._keyboard)
            self._keyboard = None

    def _read(self, patience):
        if not select.select([self._keyboard], [], [], patience)[0]:
            return False
        self.screen += os.read(self._keyboard, 4096).decode()
        return True
