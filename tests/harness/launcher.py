"""Runs the real command, here or on a cluster's head, and watches it as a user would."""

import itertools
import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tests.harness.cluster.processes import wait_until

ROOT = Path(__file__).resolve().parents[2]
SSHLAUNCH = [str(Path(sys.executable).parent / "sshlaunch")]
# `make test-warm` runs whole suites this way.
IS_WARM = os.environ.get("SSHLAUNCH_WARM") == "1"
cold_only = pytest.mark.skipif(IS_WARM, reason="it is about what --warm changes")
_numbers = itertools.count()


class Running:
    """A command whose output goes to files, so that it never waits for the test."""

    def __init__(self, start, folder, **options):
        self._paths = [folder / f".{name}{next(_numbers)}" for name in ("stdout", "stderr")]
        with self._paths[0].open("wb") as stdout, self._paths[1].open("wb") as stderr:
            self.process = start(**{"stdout": stdout, "stderr": stderr, **options})

    @property
    def raw(self):
        return self._paths[0].read_bytes()

    @property
    def stdout(self):
        return self.raw.decode(errors="replace")

    @property
    def stderr(self):
        return self._paths[1].read_text(errors="replace")

    @property
    def lines(self):
        """The job's lines without their prefixes."""
        return re.findall(r"^\[\S+:\d+\] (.*)$", self.stdout, re.MULTILINE)

    @property
    def status(self):
        return self.process.returncode

    def until(self, text, times=1):
        """Wait for `text` in either stream."""

        def seen():
            ended = self.process.poll() is not None
            found = (self.stdout + self.stderr).count(text) >= times
            assert found or not ended, f"ended without {text!r}: {self}"
            return found

        wait_until(seen, f"{text!r} in the output", timeout=150)
        return self

    def send(self, number):
        self.process.send_signal(number)
        return self

    def finish(self, status=None):
        self.process.wait(200)
        assert f'File "{ROOT}/sshlaunch/' not in self.stderr, self
        assert status is None or self.status == status, self
        return self

    def __repr__(self):
        return f"status {self.status}\n{self.stdout[-3000:]}\n{self.stderr[-5000:]}"


class Launcher:
    """Where `sshlaunch` is typed: a cluster's head, or this machine."""

    def __init__(self, folder, cluster=None):
        self.folder = folder
        self.cluster = cluster
        self.hosts = ["-H", str(cluster.hostfile)] if cluster else ["--local", "2"]
        self.env = {} if cluster else {"XDG_STATE_HOME": str(folder / ".state")}
        self.env.update({"SSHLAUNCH_WARM": "1"} if IS_WARM else {})
        self._started = []
        self._may_be_warm = IS_WARM
        self._has_queue = False

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return name

    def start(self, *words, env=None, on="head", program=SSHLAUNCH, **options):
        argv, env = [*program, *map(str, words)], {**self.env, **(env or {})}
        self._may_be_warm |= "--warm" in argv
        self._has_queue |= "submit" in argv

        def start(**options):
            if self.cluster:
                return self.cluster.popen(on, argv, env=env, **options)
            plain = {name: os.environ[name] for name in ("PATH", "HOME")}
            options = {"cwd": self.folder, "stdin": subprocess.DEVNULL, **options}
            return subprocess.Popen(argv, env={**plain, **env}, start_new_session=True, **options)

        self._started.append(Running(start, self.folder, **options))
        return self._started[-1]

    def call(self, *words, status=0, **options):
        """Run any command of sshlaunch to its end. A `status` of None accepts any."""
        return self.start(*words, **options).finish(status)

    def begin(self, *words, **options):
        """Start a job on all hosts, with all that the launch has to say."""
        verbose = [] if "program" in options else ["-v"]  # earlier releases have no such option
        return self.start("run", *verbose, *self.hosts, *words, **options)

    def run(self, *words, status=0, **options):
        return self.begin(*words, **options).finish(status)

    def detach(self, *words, **options):
        return self.run("--detach", *words, **options).stdout.strip()

    def jobs(self, *words, **options):
        listed = json.loads(self.call("ps", "--all", "--json", *words, **options).stdout)
        return {job["id"]: job for job in listed}

    def until_logged(self, job, text, times=1, *words, **options):
        following = self.start("logs", "-f", *words, job, **options).until(text, times)
        following.send(signal.SIGKILL).finish()

    def leftovers(self):
        """Processes on the nodes; without a cluster, those that run in this test's folder."""
        if self.cluster:
            return [one for name in self.cluster.names for one in self.cluster.processes(name)]
        return [pid for pid in os.listdir("/proc") if pid.isdigit() and self._runs_here(pid)]

    def assert_nothing_left(self):
        """At once for the job; sshd's sessions and the agent may take a moment more."""
        if self.cluster:
            ours = ("sshd", "_sl_script", "sshlaunch-agent-ready", "sshlaunch-warm")
            left = [" ".join(one.argv) for one in self.leftovers()]
            left = [one for one in left if one and not any(word in one for word in ours)]
            assert left == [], left
        self.until_nothing_left()

    def until_nothing_left(self):
        if IS_WARM:
            self.call("warm", "--stop")
        try:
            wait_until(lambda: not self.leftovers(), "all processes to end")
        except TimeoutError:
            raise AssertionError(f"left behind: {self.leftovers()}") from None

    def close(self):
        for running in self._started:
            running.process.kill()
            running.process.wait()
        if self._has_queue:
            self.call("stop", "--all")
        if self._may_be_warm:
            self.call("warm", "--stop")

    def _runs_here(self, pid):
        try:
            return os.readlink(f"/proc/{pid}/cwd") == str(self.folder)
        except OSError:
            return False


def require(found, what):
    """Skip without it. In CI that is a failure, so that it cannot go unnoticed."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
    return found


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
