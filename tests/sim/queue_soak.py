"""Sweeps of four queued jobs, with two random faults for each job.

python -m tests.sim.queue_soak [--jobs 50] [--seed 1] [--clusters 3] [--only SEED]

Here, --jobs counts sweeps.
"""

import collections
import shutil
import signal
import sys
import time

from tests.harness.cluster.processes import signal_all
from tests.harness.launcher import ROOT
from tests.harness.queue import daemons
from tests.sim import soak

SIZE = 4
JOB = """
    [ ! -e $1-bad.$(hostname) ] || { echo 'CUDA error: uncorrectable ECC error' >&2; exit 1; }
    echo $2 $TYPED $HASHED >> $1-ran; sleep 1
"""
FAULTS = ["kill_daemon", "freeze_daemon", "lose_sockets", "full_launcher_disk", "rename"]
FAULTS += ["other_installation", "brief_cut", "bad_host", "other_shell"]


class QueueTrial(soak.Trial):
    def __init__(self, lab, seed):
        super().__init__(lab, seed)
        self.faults = [f"fault_{kind}" for kind in self.rng.choices(FAULTS, k=2 * SIZE)]
        self.has_lost_daemon = False

    @classmethod
    def set_up(cls, lab):
        lab.write("job.sh", JOB)
        shutil.copytree(ROOT / "sshlaunch", lab.folder / "other/sshlaunch")

    def fault_kill_daemon(self):
        self.has_lost_daemon = True
        signal_all(daemons(self.lab), signal.SIGKILL)

    def fault_freeze_daemon(self):
        signal_all(frozen := daemons(self.lab), signal.SIGSTOP)
        time.sleep(self.rng.uniform(0, 2))
        signal_all(frozen, signal.SIGCONT)

    def fault_lose_sockets(self):
        self.lab.cluster.run("head", ["sh", "-c", "rm -f /var/tmp/*/*queue* /var/tmp/*/control*"])

    def fault_rename(self):
        self.lab.cluster.run("head", ["hostname", f"laptop{self.rng.randrange(99)}"], check=True)

    def fault_other_installation(self):
        other = {"PYTHONPATH": str(self.lab.folder / "other")}
        self.commands.append(self.lab.call("submit", "-w", "node1", "true", env=other, status=None))

    def fault_bad_host(self):
        (self.lab.folder / f"{self.name}-bad.node3").touch()

    def fault_other_shell(self):
        self.commands.append(self.lab.call("ps", env={"TYPED": "other", "HASHED": "other"}))

    def run(self):
        lab, counts, own = self.lab, collections.Counter(self.faults), {"HASHED": "own"}
        words = ["--nnodes", 1, "--max-running", 2, "--name", self.name + "-{n}", "-x", "TYPED=own"]
        words += ["-x", "HASHED", "--sweep", "n=" + ",".join(map(str, range(SIZE)))]
        words += ["--on-end", f"echo $SSHLAUNCH_JOB_NAME >> {self.name}-ends"]
        lab.call("submit", *lab.hosts, *words, "job.sh", self.name, "{n}", env=own)
        for fault in self.faults:
            self.node = self.rng.choice(lab.cluster.names)
            getattr(self, fault)()
            time.sleep(self.rng.uniform(0, soak.LONGEST_GAP))
            self.repair(until=time.monotonic())
        self.repair(until=float("inf"))
        waited = lab.call("wait", f"{self.name}-*", env=own, status=None)
        lab.call("wait", "--all", status=None)
        jobs = [one for one in lab.jobs(env=own).values() if one["values"]]
        # With no daemon to see it fail, a job stays failed on the bad host.
        eaten = [one for one in jobs if one["hosts"] == ["node3"] and one["exit_code"] == 1]
        excused = {one["values"]["n"] for one in eaten if self.has_lost_daemon}
        counts["queued jobs"] += len(jobs)
        counts["failed while no daemon lived"] += len(excused)
        counts["wrong statuses"] += waited.status != bool(excused)
        logs = lab.cluster.path("head", f"{soak.STATE}/sshlaunch/queue").glob("*/daemon.log")
        self.count_leftovers(counts)
        said = [
            *(one.stderr for one in (waited, *self.commands)),
            *(one.read_text() for one in logs),
        ]
        counts["tracebacks"] += sum("Traceback" in text for text in said)
        ran = [line.split() for line in self.lines("ran")]
        expected = sorted({*map(str, range(SIZE))} - excused)
        counts["jobs that ran twice or never"] += sorted(one[0] for one in ran) != expected
        counts["wrong values"] += sum(one[1:] != ["own", "own"] for one in ran)
        ends = sorted(self.lines("ends"))
        counts["ends told twice or never"] += ends != [f"{self.name}-{n}" for n in range(SIZE)]
        if wrong := [name for name in soak.COUNTS if counts[name]]:
            print(self.name, self.faults, wrong, ran, ends, waited, *said[1:], flush=True)
        shutil.rmtree(lab.cluster.path("head", f"{soak.STATE}/sshlaunch/queue"))
        return counts

    def lines(self, kind):
        path = self.lab.folder / f"{self.name}-{kind}"
        return path.read_text().splitlines() if path.exists() else []


if __name__ == "__main__":
    sys.exit(soak.main(QueueTrial, jobs=50, clusters=3))
