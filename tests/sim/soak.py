"""Runs many jobs, each with two random faults close together, and counts what went wrong.

python -m tests.sim.soak [--jobs 500] [--seed 1] [--clusters 6] [--only SEED]
"""

import argparse
import collections
import contextlib
import random
import re
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor

from tests.harness.cluster import Cluster
from tests.harness.cluster.processes import (
    SSHD_NAMES,
    let_children_get_signals,
    signal_all,
    wait_until,
)
from tests.harness.jobs import is_daemon
from tests.harness.launcher import Launcher

# Each line also goes to a file, just after it is printed, as the truth to compare with.
WORKER = """
    import os, socket, subprocess, sys, time
    host, attempt = socket.gethostname(), os.environ["SSHLAUNCH_RESTART_COUNT"]
    subprocess.run(["setsid", "-f", "sh", "-c", "trap '' TERM; exec sleep 600"])
    if os.environ["RANK"] == "0":
        master = socket.create_server(("", int(os.environ["MASTER_PORT"])))
    with open(f"{sys.argv[1]}.{host}.{attempt}", "xb", buffering=0) as printed:
        for number in range(200):
            os.write(1, f"{host} {attempt} {number} {'.' * 100}\\n".encode())
            printed.write(b".")
            time.sleep(0.01)
"""
STATE, ELSEWHERE = "/home/lab/.local/state", {"XDG_STATE_HOME": "/tmp/another-machine"}
LONGEST_GAP = 0.5
COUNTS = (
    "leftover processes",
    "held ports",
    "lost lines",
    "repeated lines",
    "wrong statuses",
    "machines that disagree",
    "runs after a stop",
    "tracebacks",
    "attempts that overlap",
    "not healed",
    "drafts left",
    "jobs that ran twice or never",
    "wrong values",
    "ends told twice or never",
)


class Trial:
    """One job. A fault's method returns the statuses that the job may then end with."""

    last_moment = 3.5
    nodes = 3  # of the cluster's three hosts
    options = ()

    def __init__(self, lab, seed):
        self.lab, self.rng, self.name = lab, random.Random(seed), f"job{seed}"
        self.faults = self.rng.choices(
            [name for name in dir(self) if name.startswith("fault_")], k=2
        )
        self.detach, self.restarts = self.rng.random() < 0.6, self.rng.choice([0, 2])
        self.node = None
        self.repairs, self.commands, self.unread = [], [], set()
        self.is_elsewhere = False
        self.when_stopped = []  # the attempts that had run when a `stop` exited with 0

    @classmethod
    def set_up(cls, lab):
        lab.write("worker.py", WORKER)

    @classmethod
    def wind_up(cls, lab):
        return collections.Counter()

    def fault_signal(self):
        number = self.rng.choice([signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
        self.launch.send(number)
        return {128 + number, 143}

    def fault_stop(self):
        self.stop()
        return {143}

    def fault_stop_from_elsewhere(self):
        self.is_elsewhere = True
        self.stop(*self.lab.hosts, env=ELSEWHERE)
        return {143}

    def fault_takeover(self):
        self.is_elsewhere = True
        self.commands.append(self.lab.start("logs", *self.lab.hosts, self.name, env=ELSEWHERE))
        return set()

    def fault_kill_launcher(self):
        self.signal_launcher(signal.SIGKILL)
        return {255, 143}

    def fault_sleeping_launcher(self):
        asleep, seconds = self.signal_launcher(signal.SIGSTOP), self.rng.uniform(0.5, 7)
        if self.rng.random() < 0.5:
            for host in self.lab.cluster.names:
                self.kill(host, lambda one: one.name in SSHD_NAMES)
        self.repairs.append(
            (time.monotonic() + seconds, lambda: signal_all(asleep, signal.SIGCONT))
        )
        return {255} if not (self.detach and self.attempts()) else set()

    def fault_kill_rank(self):
        self.kill(self.node, lambda one: "worker.py" in one.argv)
        return {137}

    def fault_kill_agent(self):
        self.unread.add(self.node)
        return self.kill_named("sshlaunch-agent")

    def fault_kill_guardian(self):
        return self.kill_named("sshlaunch-guard")

    def fault_kill_session(self):
        self.kill_named(*SSHD_NAMES)
        return self.unless_started(255)

    def fault_brief_cut(self):
        node = self.node
        self.lab.cluster.cut_from_head(node)
        mend = time.monotonic() + self.rng.uniform(0.1, 3)
        self.repairs.append((mend, lambda: self.lab.cluster.mend_from_head(node)))
        return self.unless_started(255)

    def fault_reboot(self):
        self.unread.add(self.node)
        self.lab.cluster.reboot(self.node)
        return {255}

    def fault_full_launcher_disk(self):
        return self.fill("head", STATE)

    def fault_full_node_disk(self):
        return self.fill(self.node, "/var/tmp")

    def fault_cleaner(self):
        self.lab.cluster.run(self.node, ["sh", "-c", "rm -f /var/tmp/*/*/socket*"])
        return set()

    def fill(self, host, folder):
        """For a moment, or until the job has ended."""
        run = self.lab.cluster.run
        run(host, ["sh", "-c", f"cat /dev/zero >> {folder}/filler"])
        until = time.monotonic() + self.rng.choice([0.5, float("inf")])
        self.repairs.append((until, lambda: run(host, ["rm", "-f", f"{folder}/filler"])))
        return self.unless_started(125)

    def unless_started(self, status):
        return set() if len(self.attempts()) >= self.nodes else {status}

    def attempts(self):
        return sorted(self.lab.folder.glob(f"{self.name}.*"))

    def stop(self, *words, **options):
        stopping = self.lab.start("stop", *words, self.name, **options)
        self.commands.append(stopping)

        def note():
            if stopping.process.wait() == 0:
                self.when_stopped.append({path: path.stat().st_size for path in self.attempts()})

        threading.Thread(target=note).start()

    def signal_launcher(self, number):
        """`run` and its daemon, but not the commands of other faults."""
        ours = lambda one: "run" in one.argv or is_daemon(one)  # noqa: E731
        pids = [one.pid for one in self.lab.cluster.processes("head") if ours(one)]
        signal_all(pids, number)
        return pids

    def kill_named(self, *names):
        self.kill(self.node, lambda one: one.name in names)
        return {255}

    def kill(self, host, chosen):
        signal_all(
            [one.pid for one in self.lab.cluster.processes(host) if chosen(one)], signal.SIGKILL
        )

    def repair(self, until):
        self.repairs.sort(key=lambda repair: repair[0])
        while self.repairs and self.repairs[0][0] <= until:
            when, undo = self.repairs.pop(0)
            time.sleep(max(0, when - time.monotonic()) if when < float("inf") else 0)
            undo()

    def await_first_fault(self):
        """Half of them fall in the first moments, while nodes connect and start."""
        time.sleep(self.rng.uniform(0, self.rng.choice([self.last_moment / 3, self.last_moment])))

    def count_more(self, counts, status):
        pass

    def run(self):
        lab, counts = self.lab, collections.Counter(self.faults)
        words = ["--name", self.name, "--grace", "1", "--orphan-timeout", "15", "--per-rank"]
        words += ["--max-restarts", self.restarts, *["-d"] * self.detach, *self.options]
        self.launch = lab.begin(*words, "worker.py", self.name)
        self.await_first_fault()
        allowed = {0}
        for fault in self.faults:
            self.node = self.rng.choice(lab.cluster.names)
            allowed |= getattr(self, fault)()
            time.sleep(self.rng.uniform(0, LONGEST_GAP))
        self.repair(until=time.monotonic() + 60)
        for command in (self.launch, *self.commands):
            command.process.wait(200)
        waited = lab.call("wait", self.name, status=None)
        self.repair(until=float("inf"))
        # A foreground job runs without a record if the disk was full from the start, and says so.
        is_unrecorded = waited.status == 2 and "cannot write the job's logs" in self.launch.stderr
        never_began = waited.status == 2 and self.launch.status != 0
        status = self.launch.status if is_unrecorded else waited.status
        counts["wrong statuses"] += not (status in allowed or never_began)
        if not self.detach and self.launch.status >= 0 and waited.status != 2:
            counts["machines that disagree"] += self.launch.status != waited.status
        logs = [lab.call("logs", self.name, status=None)]
        if self.detach and self.attempts():
            theirs = lab.call("wait", *lab.hosts, self.name, env=ELSEWHERE, status=None)
            self.commands.append(theirs)
            counts["machines that disagree"] += theirs.status not in (waited.status, 2)
        if self.is_elsewhere:
            logs.append(lab.call("logs", self.name, env=ELSEWHERE, status=None))
        if not is_unrecorded:
            self.count_lines(counts, logs, whole=True)
        if not self.detach:
            self.count_lines(
                counts, [self.launch], whole=self.launch.status >= 0 and not self.is_elsewhere
            )
        counts["before the start"] += not self.attempts()
        counts["restarted"] += any(path.suffix != ".0" for path in self.attempts())
        self.count_more(counts, status)
        self.count_leftovers(counts)
        sizes = {path: path.stat().st_size for path in self.attempts()}
        counts["runs after a stop"] += any(then != sizes for then in self.when_stopped)
        said = [one.stderr for one in (self.launch, waited, *logs, *self.commands)]
        counts["tracebacks"] += sum("/sshlaunch/" in text and "Traceback" in text for text in said)
        if wrong := [name for name in COUNTS if counts[name]]:
            about = (self.name, self.faults, f"detach {self.detach}", f"restarts {self.restarts}")
            print(*about, wrong, self.leftovers())
            for command in (self.launch, waited, *logs, *self.commands):
                print(
                    "  ",
                    *command.process.args[-5:],
                    command.status,
                    command.stderr[-1500:],
                    flush=True,
                )
        return counts

    def leftovers(self):
        return [*self.lab.leftovers(), *self.lab.cluster.processes("head")]

    def is_held_port(self, line):
        return ":22 " not in line

    def count_leftovers(self, counts):
        cluster = self.lab.cluster
        with contextlib.suppress(TimeoutError):
            wait_until(lambda: not self.leftovers(), "the end")
        counts["leftover processes"] += len(self.leftovers())
        for name in cluster.names:
            listening = cluster.run(name, ["ss", "-Hltnx"]).stdout
            counts["held ports"] += sum(map(self.is_held_port, listening.splitlines()))
        for log in cluster.path("head", "/var/tmp").glob("*/daemon-*-log"):
            if text := log.read_text():
                counts["tracebacks"] += 1
                print(text)
                log.write_text("")
        for folder in (f"{STATE}/sshlaunch/jobs", f"{ELSEWHERE['XDG_STATE_HOME']}/sshlaunch/jobs"):
            for log in cluster.path("head", folder).glob("*/daemon.log"):
                if text := log.read_text():
                    counts["tracebacks"] += 1
                    print(text)
            shutil.rmtree(cluster.path("head", folder), ignore_errors=True)

    def count_lines(self, counts, commands, whole):
        """A line is lost if no machine has it. Those in a gap that was warned of count apart."""
        is_marked = any("gap in the output" in command.stderr for command in commands)
        for truth in self.attempts():
            _, host, attempt = truth.name.split(".")
            pattern = rf"^\[\S+\] {host} {attempt} (\d+) "
            each = [list(map(int, re.findall(pattern, one.stdout, re.M))) for one in commands]
            seen = {number for numbers in each for number in numbers}
            # What a dying agent had not yet read from the pipe goes with it.
            expected = (
                truth.stat().st_size if whole and host not in self.unread else max([0, *seen])
            )
            counts["lines"] += len(seen)
            counts["repeated lines"] += sum(len(numbers) - len(set(numbers)) for numbers in each)
            missing = len(set(range(expected)) - seen)
            counts["lines in marked gaps" if is_marked else "lost lines"] += missing
            if missing and is_marked and self.detach:
                print(self.name, self.faults, "has a marked gap:", commands[0].stderr, flush=True)


def soak(kind, seeds):
    total = collections.Counter()
    with Cluster(3) as cluster:
        lab = Launcher(cluster.shared, cluster)
        kind.set_up(lab)
        for host, folder in (("head", STATE), *((name, "/var/tmp") for name in cluster.names)):
            cluster.path(host, folder).mkdir(parents=True, exist_ok=True)
            cluster.run(
                host, ["mount", "-t", "tmpfs", "-o", "size=16m", "none", folder], check=True
            )
        for seed in seeds:
            total += kind(lab, seed).run()
        return total + kind.wind_up(lab)


def main(kind=Trial, jobs=500, clusters=6):
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {
        "--jobs": jobs,
        "--seed": 1,
        "--clusters": clusters,
        "--only": None,
    }.items():
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    let_children_get_signals()
    seeds = range(options.seed * 10000, options.seed * 10000 + options.jobs)
    if options.only:
        seeds = [options.only] * options.jobs
    with ProcessPoolExecutor(options.clusters) as pool:
        shares = [seeds[first :: options.clusters] for first in range(options.clusters)]
        total = sum(pool.map(soak, [kind] * len(shares), shares), collections.Counter())
    for name in (*sorted(set(total) - set(COUNTS)), *COUNTS):
        print(f"{name.replace('_', ' '):34}{total[name]:8}")
    return any(total[name] for name in COUNTS)


if __name__ == "__main__":
    sys.exit(main())
