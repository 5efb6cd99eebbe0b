"""Seeded histories of several users' queues on shared hosts. `python -m` runs many of them.

The real `schedule` and the real rules of `turns` decide. The hosts, and the daemon that carries
the decisions out, are models: views are stale, places reach the hosts late and one by one, launches
race each other, and daemons die. A user's disk may be full, a host may be down for a while, and one
may fail every job of a sweep. No part has a clock.
"""

import itertools
import random
import sys
from collections import Counter
from dataclasses import dataclass, field, replace

from sshlaunch.plan import turns
from sshlaunch.plan.demand import demand_of
from sshlaunch.plan.placement import Grant, as_holder, place_job
from sshlaunch.queue.schedule import Batch, HostState, schedule
from sshlaunch.spec.model import Host
from tests.harness.placement import job, node

GPUS = 4
BUSY_STEPS = 300  # while users keep submitting
MOST_STEPS = 30_000


@dataclass(eq=False)
class User:
    name: str
    batches: list = field(default_factory=list)
    views: dict = field(default_factory=dict)
    unsent: dict = field(default_factory=dict)  # places, by host
    launching: list = field(default_factory=list)
    is_full: bool = False  # its disk


class History:
    def __init__(self, seed, users=None, shows_places=True):
        self.dice = dice = random.Random(seed)
        self.hosts = [f"h{number}" for number in range(dice.randint(1, 3))]
        self.users = [User(f"u{number}") for number in range(users or dice.randint(2, 3))]
        self.shows_places = shows_places
        self.leases = {host: [] for host in self.hosts}
        self.places = {host: {} for host in self.hosts}  # by user
        self.running = []
        self.counts = Counter()
        self.submitted = {}  # the jobs that wait, and when each had its place
        self.whole = set()  # those of them that need every GPU of every host
        self.numbers = itertools.count()
        self.down = None  # a host
        self.bad = {}  # for a batch: the position of the host that fails all its jobs

    def run(self):
        """The counts of what has happened. A broken rule raises AssertionError."""
        usual = [self.look, self.decide, self.send, self.launch] * 3 + [self.end]
        faults = [one for one in (self.crash, self.fill, self.cut) if self.dice.random() < 0.3]
        busy = [*usual, self.submit, *faults]
        for step in range(MOST_STEPS):
            if step == BUSY_STEPS:
                self.mend()
            if step > BUSY_STEPS and not (self.submitted or self.running):
                return self.counts
            self.dice.choice(busy if step < BUSY_STEPS else usual)(self.dice.choice(self.users))
        raise AssertionError(f"deadlock: {sorted(self.submitted)} never started")

    def view(self, user, host):
        view = node(GPUS, host)
        for lease in self.leases[host]:
            view = view.with_job(replace(lease, mine=lease.user == user.name))
        places = [
            replace(one, user=owner, owner=owner, mine=owner == user.name)
            for owner, held in self.places[host].items()
            for one in held
        ]
        return replace(view, places=tuple(places) * self.shows_places)

    def look(self, user, hosts=None):
        for host in hosts or [self.dice.choice(self.hosts)]:
            is_up = host != self.down
            user.views[host] = (
                HostState(self.view(user, host)) if is_up else HostState(problem="down")
            )

    def fill(self, user):
        user.is_full = self.dice.random() < 0.3

    def cut(self, _):
        """A job that cannot start blocks no other, so it may now be overtaken."""
        self.down = self.dice.choice([None, None, *self.hosts])
        self.whole.clear()

    def mend(self):
        self.down = None
        for user in self.users:
            user.is_full = False

    def decide(self, user):
        if user.batches:
            decided = schedule(user.batches, user.views, user.name, most_starts=8)
            for batch, start in decided.starts:
                assert batch.passed_over.isdisjoint(start.hosts), "a bad host got another job"
            user.unsent, user.launching = decided.places, user.launching + decided.starts

    def send(self, user, everywhere=False):
        for host in list(user.unsent):
            if everywhere or self.dice.random() < 0.5:
                self.places[host][user.name] = user.unsent.pop(host)

    def submit(self, user):
        """As the real command does, it returns once the job holds its place."""
        dice, is_whole = self.dice, self.dice.random() < 0.15
        hosts = dice.sample(self.hosts, dice.randint(1, len(self.hosts)))
        gpus, nnodes = dice.choice([1, 1, 2, GPUS]), dice.choice([1, len(hosts)])
        if is_whole:
            hosts, gpus, nnodes = dice.sample(self.hosts, len(self.hosts)), GPUS, len(self.hosts)
        size = 1 if is_whole else dice.choice([1, 1, 3])
        spec = job(str(gpus), nnodes=nnodes, max_running=dice.choice([None, 2]))
        spec = replace(spec, hosts=tuple(map(Host, hosts)))
        ids = [f"{dice.randrange(99):02}-{next(self.numbers)}" for _ in range(size)]
        shape = ids[0] if ids[1:] else (tuple(hosts), gpus, nnodes)
        user.batches.append(Batch(spec, hosts, shape, dict.fromkeys(ids, "")))
        self.submitted |= dict.fromkeys(ids, next(self.numbers))
        self.whole |= set(ids[: is_whole and self.down is None])
        if size > 1 and nnodes < len(hosts) and dice.random() < 0.5:
            self.bad[user.batches[-1]] = dice.randrange(len(hosts))
        self.line_up(user)

    def line_up(self, user):
        self.look(user, self.hosts)
        self.decide(user)
        self.send(user, everywhere=True)

    def crash(self, user):
        """Its waiting jobs lose their places, and line up again at the end."""
        if self.dice.random() < 0.9:
            return
        self.counts["crashes"] += 1
        for batch, start in reversed(user.launching):
            self.take_back(batch, start)
        user.launching = []
        for places in self.places.values():
            places.pop(user.name, None)
        for batch in user.batches:
            batch.ticket = None
            self.submitted |= dict.fromkeys(batch.waiting, next(self.numbers))
        self.line_up(user)

    def launch(self, user):
        """It looks for itself, and leaves earlier jobs their GPUs, as `Reservation` does."""
        if not user.launching:
            return None
        batch, start = user.launching.pop(self.dice.randrange(len(user.launching)))
        spec, hosts = batch.spec, [batch.logins[position] for position in start.hosts]
        if user.is_full or self.down in hosts:
            self.counts["launches that had to wait"] += 1
            return self.take_back(batch, start)
        if (bad := self.bad.get(batch)) in start.hosts:
            assert batch.may_move(start.job, [bad]), f"the bad host has eaten {start.job}"
            batch.note_fault(start.job, [bad])
            self.counts["hosts passed over"] += bad in batch.passed_over
            return self.take_back(batch, start)
        views = [self.view(user, host) for host in hosts]
        views = [turns.behind(v, turns.places_before(v, (start.ticket, start.job))) for v in views]
        asked = [(demand_of(spec, Host(""), view), view) for view in views]
        results = place_job(start.job, asked, len(hosts))
        if all(isinstance(one, Grant) for one in results.values()):
            for position, grant in results.items():
                lease = as_holder(start.job, asked[position][0], grant)
                self.take(hosts[position], replace(lease, user=user.name, ticket=start.ticket))
            self.note_start(user, batch, start)
        else:
            self.counts["returns"] += 1
            self.take_back(batch, start)
        start.claims = []
        return self.look(user, hosts)

    def take(self, host, lease):
        held = {uuid for other in self.leases[host] for uuid in other.gpus}
        assert not held & set(lease.gpus), f"a GPU of {host} was given twice"
        self.leases[host].append(lease)

    def note_start(self, user, batch, start):
        when = self.submitted.pop(start.job)
        passed = [one for one in self.whole if self.submitted.get(one, when) < when]
        assert not passed, f"starvation: {start.job} has overtaken {passed}"
        limit = batch.spec.max_running
        assert not limit or sum(one[1] is batch for one in self.running) < limit
        self.running.append((user, batch, start.job))
        self.counts["starts"] += 1
        self.counts["whole"] += start.job in self.whole

    def take_back(self, batch, start):
        del batch.started[start.job]
        batch.waiting, batch.ticket = {start.job: "", **batch.waiting}, start.ticket

    def end(self, _):
        if self.running:
            user, batch, ended = self.running.pop(self.dice.randrange(len(self.running)))
            del batch.started[ended]
            for leases in self.leases.values():
                leases[:] = [one for one in leases if one.job != ended]
            if not (batch.waiting or batch.started):
                user.batches.remove(batch)
                self.send(user, everywhere=True)
                if not user.batches:  # the daemon ends
                    for places in self.places.values():
                        places.pop(user.name, None)


def run_many(seeds, **options):
    total = Counter()
    for seed in seeds:
        try:
            total += History(seed, **options).run()
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
    return total


if __name__ == "__main__":
    histories = int(sys.argv[1]) if sys.argv[1:] else 300
    print(f"{histories:,} histories of the queue: {dict(run_many(range(histories)))}")
