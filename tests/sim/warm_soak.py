"""The soak with --warm: the ranks are forks of real torch, and what is kept has faults of its own.

python -m tests.sim.warm_soak [--jobs 100] [--seed 1] [--clusters 2] [--only SEED]
"""

import collections
import shutil
import signal
import sys
import textwrap
import time

from tests.harness.cluster.processes import SSHD_NAMES, signal_all
from tests.harness.launcher import ROOT
from tests.sim import soak


class WarmTrial(soak.Trial):
    last_moment = 2.5

    def __init__(self, lab, seed):
        super().__init__(lab, seed)
        own = [name for name in vars(WarmTrial) if name.startswith("fault_")]
        self.faults[self.rng.randrange(2)] = self.rng.choice(own)
        self.others = []

    @classmethod
    def set_up(cls, lab):
        shutil.copytree(ROOT / "sshlaunch", lab.folder / "lib/sshlaunch")
        lab.write("worker.py", "import torch" + textwrap.dedent(soak.WORKER))
        lab.write("nothing.py", "import torch; print('ran')")
        lab.env.update(SSHLAUNCH_WARM="1", PYTHONPATH=lab.folder / "lib")

    @classmethod
    def wind_up(cls, lab):
        lab.call("warm", "--stop")
        counts = collections.Counter()
        soak.Trial(lab, 0).count_leftovers(counts)
        return counts

    def fault_kill_daemon(self):
        self.kill("head", lambda one: one.name == "sshlaunchd")
        return self.unless_started(255)

    def fault_frozen_daemon(self):
        frozen = self.lab.cluster.pids_named("head", "sshlaunchd")
        signal_all(frozen, signal.SIGSTOP)
        thaw = time.monotonic() + self.rng.choice([0.3, float("inf")])
        self.repairs.append((thaw, lambda: signal_all(frozen, signal.SIGCONT)))
        return self.unless_started(255)

    def fault_warm_stop(self):
        self.commands.append(self.lab.start("warm", "--stop"))
        return set()

    def fault_kill_parent(self):
        self.kill(self.node, lambda one: one.name == "sshlaunch-warm")
        return set()

    def fault_kill_monitor(self):
        self.kill(self.node, lambda one: one.name.startswith("slwatch-"))
        return {137}

    def fault_upgrade(self):
        (self.lab.folder / "lib/sshlaunch/errors.py").touch()
        return self.fault_second_launch()

    def fault_changed_ssh_config(self):
        self.lab.cluster.path("head", ".ssh/config").write_text(f"SetEnv LC_NAME={self.name}\n")
        return self.fault_second_launch()

    def fault_second_launch(self):
        self.others.append(self.lab.begin("--per-rank", "nothing.py"))
        self.commands.append(self.others[-1])
        return set()

    def run(self):
        self.lab.run("--per-rank", "nothing.py")
        counts = super().run()
        counts["ran cold"] += "runs cold" in self.launch.stderr
        if all(name in vars(WarmTrial) and "kill" not in name for name in self.faults):
            for other in self.others:
                counts["wrong statuses"] += (other.status, other.lines) != (0, ["ran"] * 3)
        return counts

    def leftovers(self):
        """What is kept is counted once, at the end."""
        kept = {*SSHD_NAMES, "sh", "python3", "sshlaunch-warm", "sshlaunchd", "sshlaunch-run"}
        return [one for one in super().leftovers() if one.name not in kept]

    def is_held_port(self, line):
        return super().is_held_port(line) and "/warm-" not in line


if __name__ == "__main__":
    sys.exit(soak.main(WarmTrial, jobs=100, clusters=2))
