"""Launches whose exchange of outputs gets two faults, each followed by a launch that must be right.

python -m tests.sim.exchange_soak [--jobs 60] [--seed 1] [--clusters 3] [--only SEED]
"""

import collections
import sys
import time

from tests.harness.cluster.processes import SSHD_NAMES
from tests.harness.files import Project, small_disk
from tests.sim import soak

# Each start checks the last one's checkpoint, and saves the next. Rank 0 removes the one before it.
JOB = """
    set -e
    last=$(cat latest 2>/dev/null || echo 0)
    if [ $last != 0 ]; then
        cat step$last/sum* | md5sum --check --quiet && [ $(ls step$last | wc -l) = 6 ] || exit 77
    fi
    echo resumed $last
    [ -n "$SAVE" ] || exit 0
    rm -rf step$((last - 1)); mkdir step$((last + 1)); shard=step$((last + 1))/shard$node_rank
    head -c 3M /dev/urandom > $shard; md5sum $shard > step$((last + 1))/sum$node_rank
    [ $node_rank != 0 ] || echo $((last + 1)) > latest
"""
DISK = "/home/lab/.local"


class ExchangeTrial(soak.Trial):
    step = 0

    def __init__(self, lab, seed):
        super().__init__(lab, seed)
        kinds = ["signal", "kill_launcher", "kill_agent", "kill_session", "brief_cut", "reboot"]
        kinds += ["full_folder_disk", "full_folder_disk", "cut_between_nodes"]
        self.faults = [f"fault_{kind}" for kind in self.rng.choices(kinds, k=2)]

    @classmethod
    def set_up(cls, lab):
        Project(lab).write({"job.sh": JOB})
        for name in lab.cluster.names:
            small_disk(lab, "48m", name)
            lab.cluster.limit_rate(name, "40mbit")

    def fault_full_folder_disk(self):
        self.fill(self.node, DISK)

    def fault_kill_session(self):
        self.kill_named(*SSHD_NAMES)

    def fault_cut_between_nodes(self):
        pair, cluster = self.rng.sample(self.lab.cluster.names, 2), self.lab.cluster
        cluster.cut_between(*pair)
        self.repairs.append((time.monotonic() + 2, lambda: cluster.mend_between(*pair)))

    def begin(self, *words):
        words = ["--sync", "--grace", 1, "--orphan-timeout", 5, *words, "job.sh"]
        return self.lab.begin(*words, cwd="/tmp/proj")

    def run(self):
        counts, resumed = collections.Counter(self.faults), [f"resumed {self.step}"] * 3
        saving = self.begin("-x", "SAVE=1").finish()
        type(self).step += 1
        self.launch = self.begin()
        time.sleep(self.rng.uniform(0.5, 2.5))
        for fault in self.faults:
            self.node = self.rng.choice(self.lab.cluster.names)
            getattr(self, fault)()
            time.sleep(self.rng.uniform(0, soak.LONGEST_GAP))
        self.repair(until=time.monotonic() + 60)
        self.launch.finish()
        self.repair(until=float("inf"))
        counts["cut short"] += not self.launch.lines
        counts["wrong statuses"] += self.launch.status == 77
        self.count_leftovers(counts)
        checking = self.begin().finish()
        is_right = checking.lines == [f"resumed {self.step}"] * 3 and saving.lines == resumed
        counts["not healed"] += not (is_right and saving.status == checking.status == 0)
        folders = (self.lab.cluster.path(name, DISK) for name in self.lab.cluster.names)
        counts["drafts left"] += sum(
            len(list(one.glob("**/sync/proj*/**/.ssh*"))) for one in folders
        )
        if wrong := [name for name in soak.COUNTS if counts[name]]:
            print(self.name, self.faults, wrong, saving, self.launch, checking, flush=True)
        return counts


if __name__ == "__main__":
    sys.exit(soak.main(ExchangeTrial, jobs=60, clusters=3))
