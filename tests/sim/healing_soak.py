"""The soak with hangs and lost nodes: two ranks of real gloo, and a spare.

python -m tests.sim.healing_soak [--jobs 60] [--seed 1] [--clusters 3] [--only SEED]
"""

import sys
import time

from tests.harness.cluster.processes import wait_until
from tests.sim import soak

WORKER = """
    import os, signal, socket, subprocess, sys, time, torch, torch.distributed as dist
    name, host, attempt = sys.argv[1], socket.gethostname(), os.environ["SSHLAUNCH_RESTART_COUNT"]
    subprocess.run(["setsid", "-f", "sh", "-c", "trap '' TERM; exec sleep 600"])
    dist.init_process_group("gloo")
    open(f"{name}-began.{attempt}", "a").close()
    with open(f"{name}.{host}.{attempt}", "xb", buffering=0) as printed:
        for number in range(300):
            dist.all_reduce(torch.ones(1))
            os.write(1, f"{host} {attempt} {number} {'.' * 100}\\n".encode())
            printed.write(b".")
            time.sleep(0.01)
            if number > 100 and os.path.exists(trigger := f"{name}-hang.{host}"):
                freezes = os.path.getsize(trigger)
                os.remove(trigger)
                os.kill(os.getpid(), signal.SIGSTOP) if freezes else time.sleep(600)
    dist.destroy_process_group()
"""
# After one of these and one of ours, a job that may restart must still succeed.
HARMLESS = {"fault_cleaner", "fault_kill_rank", "fault_brief_cut", "fault_kill_session"}


class HealingTrial(soak.Trial):
    nodes = 2
    options = ("--nnodes", 2, "--rank-order", "hostfile", "--hang-timeout", 6)
    options += ("--connect-timeout", 8)

    def __init__(self, lab, seed):
        super().__init__(lab, seed)
        self.faults[self.rng.randrange(2)] = self.rng.choice(["fault_hang", "fault_lose_node"])
        self.restarts = self.rng.choice([0, 2, 2, 2])

    @classmethod
    def set_up(cls, lab):
        lab.write("worker.py", WORKER)

    def await_first_fault(self):
        wait_until(lambda: len(self.attempts()) == self.nodes, "the first step", timeout=150)
        time.sleep(self.rng.uniform(0, 1))

    def fault_hang(self):
        """The rank sleeps, or is frozen with all its threads."""
        node = self.rng.choice(self.lab.cluster.names[: self.nodes])
        (self.lab.folder / f"{self.name}-hang.{node}").write_text(self.rng.choice(["", "freeze"]))
        return {1}

    def fault_lose_node(self):
        """It is back before a spare steps in, or just then, or afterwards."""
        node = self.rng.choice(self.lab.cluster.names[: self.nodes])
        self.unread.add(node)
        self.lab.cluster.cut(node)
        mend = time.monotonic() + self.rng.uniform(12, 45)
        self.repairs.append((mend, lambda: self.lab.cluster.mend(node)))
        return {255, 1}  # the cut may be mended before the node counts as lost, and be a hang

    def count_more(self, counts, status):
        began = {
            int(path.suffix[1:]): path.stat().st_mtime
            for path in self.lab.folder.glob(f"{self.name}-began.*")
        }
        for path in self.attempts():
            later = [when for attempt, when in began.items() if attempt > int(path.suffix[1:])]
            counts["attempts that overlap"] += any(path.stat().st_mtime > when for when in later)
        counts["used the spare"] += any(".node3." in path.name for path in self.attempts())
        must_heal = self.restarts and HARMLESS.intersection(self.faults)
        counts["had to heal"] += bool(must_heal)
        counts["not healed"] += bool(must_heal and status != 0)


if __name__ == "__main__":
    sys.exit(soak.main(HealingTrial, jobs=60, clusters=3))
