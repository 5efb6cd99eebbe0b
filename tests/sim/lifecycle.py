"""Seeded histories of one job with several coordinators, over a network that mistreats them.

    python -m tests.sim.lifecycle [--histories 100000] [--first SEED] [--show]

The coordinators run the real `decide`, and the nodes apply the real `wire.job`. The rest of
the agents, and the loop that carries actions out, are models of the real ones.

Messages come late, twice or never, and connections break. Coordinators sleep and crash, agents are
killed, and nodes reboot, some so slowly that a spare steps in. Users take the job over, watch it
and stop it from other machines.
"""

import argparse
import collections
import copy
import heapq
import itertools
import random
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

from sshlaunch.coordinator.lifecycle import model
from sshlaunch.coordinator.lifecycle.decide import begin, decide
from sshlaunch.hosts.node import NodeReport
from sshlaunch.plan.build import plan_before_start
from sshlaunch.plan.model import Plan, Replacement
from sshlaunch.wire.errors import Refused, Unreachable
from sshlaunch.wire.job import Conclude, Steer, StopJob, is_final, objection_to_start
from sshlaunch.wire.session import Mark
from tests.harness.lifecycle import plan_of, spec_of

FAULTS_END, HISTORY_END = 30.0, 600.0
TICK = 0.9


class Violation(AssertionError):
    pass


class Machine:
    """A node's disk."""

    def __init__(self, rank):
        self.rank, self.marks, self.agents, self.down_until = rank, {}, {}, 0.0

    def mark(self, marks):
        for kind, value in marks.items():
            self.marks[kind] = max(self.marks.get(kind, value), value)


class Agent:
    def __init__(self, world, machine, folder):
        self.world, self.machine, self.folder = world, machine, folder
        self.status = {"phase": "preparing", "stop": None, "code": 0, "epoch": [0, ""]}
        self.clients, self.has_restart_data, self.siblings = [], False, []
        machine.agents[folder] = self

    def is_steered(self):
        steering = (one for one in self.clients if one.epoch == self.status["epoch"])
        return any(self.world.now - one.heard() < 20 for one in steering)

    def publish(self):
        if self.status["phase"] == "preparing" and not self.is_steered():
            self.stop({"reason": "lost", "detail": "its link broke just before the start"})
        if self.status["phase"] == "finished" and not self.clients:
            self.has_restart_data = False  # the process has ended; its folder stays
        for client in self.clients:
            client.report(
                marks=self.machine.marks, status={**self.status, "steered": self.is_steered()}
            )

    def join(self, client, is_reconnect):
        self.clients.append(client)
        self.status["epoch"] = max(self.status["epoch"], client.epoch or [])
        if (
            is_reconnect
            and self.status["phase"] == "preparing"
            and client.epoch == self.status["epoch"]
        ):
            self.stop({"reason": "lost", "detail": "its link broke just before the start"})
        self.publish()

    def stop(self, cause):
        if self.status["phase"] in ("preparing", "running"):
            self.status.update(phase="stopping", stop=cause)
            self.world.later(self.world.rng.choice([0.01, 0.3, 3]), self.finish)
            if self.status.get("started") and self.world.spec.detach:  # the link between the nodes
                self.world.later(self.world.rng.uniform(0, 3), self.tell_peers)
            self.publish()

    def tell_peers(self):
        for agent in self.peers():
            if agent.status["phase"] == "running":
                agent.stop({"reason": "peer"})

    def peers(self):
        return [agent for agent in self.world.agents() if agent.folder in self.siblings]

    def finish(self):
        self.status["phase"] = "finished"
        self.publish()

    def die(self):
        if self.status["phase"] != "finished":
            self.status["stop"] = self.status["stop"] or {"reason": "lost", "detail": "killed"}
            self.status["phase"] = "finished"
        self.has_restart_data = False
        for client in list(self.clients):
            client.close()
        if not self.status.get("started"):
            del self.machine.agents[self.folder]

    def start(self, client, plan):
        world, machine = self.world, self.machine
        if objection := objection_to_start(machine.marks, plan.attempt, client.epoch):
            self.stop(objection)
            return
        self.siblings = [node.folder for node in plan.nodes]
        world.check_start(self, plan)
        machine.marks["latest"] = self.folder
        self.status.update(phase="running", started=True)
        self.has_restart_data = world.spec.detach
        code = world.rng.choice([0, 0, 3, 4])
        world.later(world.rng.choice([0.1, 1, 4, 12]), lambda: self.end_work(code))
        if world.spec.timeout:
            world.later(
                max(0, world.started + world.spec.timeout - world.now),
                lambda: self.stop({"reason": "timeout"}),
            )
        world.notify(machine)

    def end_work(self, code):
        if self.status["phase"] == "running" and code:
            self.status["code"] = code
            self.stop({"reason": "failure", "at": self.world.now})
        elif self.status["phase"] == "running":
            self.finish()

    def serve(self, client, order):
        phase = self.status["phase"]
        if isinstance(order, Plan) and phase == "preparing":  # the order to start
            self.start(client, order)
        elif isinstance(order, Steer):
            client.epoch = order.epoch
            self.status["epoch"] = max(self.status["epoch"], client.epoch)
            if phase == "preparing" and client.epoch == self.status["epoch"]:
                self.stop({"reason": "lost", "detail": "its launcher went away"})
            client.report(has_restart_data=self.has_restart_data)
        elif isinstance(order, Mark):
            self.machine.mark(order.marks)
            self.world.notify(self.machine)
        elif isinstance(order, StopJob):
            self.status["cancelled"] = self.status.get("cancelled") or order.cancel
            if order.cancel or client.epoch == self.status["epoch"]:
                self.stop(order.cause)
        elif (
            isinstance(order, Conclude)
            and phase == "finished"
            and not is_final(self.status.get("result"))
        ):
            self.status["result"] = order.result
        self.publish()


class Link:
    """One connection. Messages keep their order, but may be late, repeated or lost."""

    def __init__(self, node, agent):
        self.node, self.agent, self.world = node, agent, node.owner.world
        self.epoch, self.is_open = node.owner.state.epoch, True
        self.arrival = {"up": 0.0, "down": 0.0}

    def heard(self):
        owner = self.node.owner
        return owner.slept_at if owner.is_asleep() else self.world.now

    def carry(self, way, deliver, may_vanish):
        world = self.world
        if world.is_unlucky(0.01):
            world.later(0.01, self.close)  # all that is on its way is lost
        if may_vanish and world.is_unlucky(0.03):
            return
        for _ in range(1 + world.is_unlucky(0.03)):
            self.arrival[way] = max(self.arrival[way], world.now + world.delay())
            world.at(self.arrival[way], lambda: self.is_open and deliver())

    def send(self, order):
        self.carry("down", lambda: self.agent.serve(self, order), not isinstance(order, Plan))

    def report(self, **news):
        news = {key: copy.copy(value) for key, value in news.items()}
        self.carry(
            "up", lambda: self.node.owner.when_awake(lambda: self.node.hear(self, news)), False
        )

    def close(self):
        if self.is_open:
            self.is_open = False
            self.agent.clients.remove(self)
            self.agent.publish()
            self.node.owner.when_awake(self.node.redial)


class Node:
    """A coordinator's end, as `agents.node.Node` behaves."""

    def __init__(self, owner, planned):
        self.owner, self.folder = owner, planned.folder
        self.machine = owner.world.machines[int(planned.host.removeprefix("node"))]
        self.report = NodeReport(planned.host, clock=owner.world.rng.uniform(0, 0.5))
        self.link, self.unsent, self.is_dialling, self.is_wanted = None, {}, False, True

    def dial(self, create=False, marks=None):
        """Returns whether the node answered. The session's work is one step."""
        world = self.owner.world
        if self.machine.down_until > world.now or world.is_unlucky(0.05):
            self.report = self.report._replace(dialled=True, problem=Unreachable("no answer"))
            return False
        agent = (
            Agent(world, self.machine, self.folder)
            if create
            else self.machine.agents.get(self.folder)
        )
        self.machine.mark(marks or self.unsent)
        self.unsent, old = {}, self.link
        self.report = self.report._replace(
            dialled=True,
            problem=None,
            gone=not agent,
            connection=self.report.connection + 1,
            marks=dict(self.machine.marks),
        )
        if agent:
            self.link = Link(self, agent)
            agent.join(self.link, not create)
            self.hear(self.link, {"status": {**agent.status, "steered": agent.is_steered()}})
        if old:
            old.close()
        world.notify(self.machine)
        return True

    def redial(self):
        is_served = self.report.gone or (self.link and self.link.is_open)
        if self.is_wanted and not self.is_dialling and (self.unsent or not is_served):
            self.is_dialling = True
            self.owner.later(self.owner.world.rng.choice([0.05, 0.5, 2]), self._redial)

    def _redial(self):
        if self.is_wanted:
            self.dial()
        self.is_dialling = False
        self.redial()
        self.owner.observe()

    def hear(self, link, news):
        if link is self.link:
            if "status" in news:
                news = {
                    **news,
                    "drained": self.report.drained or news["status"]["phase"] == "finished",
                }
            self.report = self.report._replace(**news)
            self.owner.observe()

    def snapshot(self):
        return self.report._replace(
            reachable=bool(self.link and self.link.is_open and not self.report.gone)
        )

    def order(self, order):
        if self.snapshot().reachable:
            self.link.send(order)
        elif isinstance(order, Mark):
            self.unsent = order.marks
            self.redial()

    def leave(self):
        self.is_wanted = False
        if self.link:
            self.link.close()


class Coordinator:
    """Carries actions out, as `lifecycle.run` does."""

    def __init__(self, world, role, plan, stop=None):
        self.world, self.name = world, f"{role}{len(world.coordinators)}"
        self.nodes, self.former, self.preparing, self.launch = [], [], [], None
        self.plan, self.is_alive, self.is_stopping = plan, True, bool(stop)
        self.slept_at = self.wakes_at = 0.0
        self.inbox, self.is_due, self.unstarted = [], False, []
        world.coordinators.append(self)
        self.state, actions = begin(world.spec, role, self.name, plan, world.started)
        self.carry_out(actions)
        if stop:
            self.take(model.StopRequested(stop))
        self.tick()

    def is_asleep(self):
        return self.wakes_at > self.world.now

    def sleep(self, seconds):
        if not self.is_asleep():
            self.slept_at, self.wakes_at = self.world.now, self.world.now + seconds
            self.world.at(self.wakes_at, self.wake)
            for pause in (20.1, seconds):  # its agents notice the silence, and its end
                self.world.later(pause, lambda: [agent.publish() for agent in self.world.agents()])

    def wake(self):
        while self.inbox and self.is_alive and not self.is_asleep():
            self.inbox.pop(0)()

    def when_awake(self, work):
        self.inbox.append(work)
        if len(self.inbox) == 1 and not self.is_asleep():
            self.world.later(0, self.wake)

    def later(self, seconds, work):
        self.world.later(seconds, lambda: self.when_awake(work))

    def tick(self):
        self.observe()
        self.later(TICK, self.tick)

    def observe(self):
        def now():
            self.is_due = False
            if any(node.report.status.get("started") for node in self.nodes):
                for node in (one for one in self.unstarted if one in self.nodes):
                    node.order(self.plan)
                self.unstarted = []
            self.take(model.Observed([node.snapshot() for node in self.nodes]))

        if not self.is_due:
            self.is_due = True
            self.when_awake(now)

    def take(self, event):
        self.carry_out(decide(self.state, event, self.world.now))

    def carry_out(self, actions):
        for action in actions:
            self.world.log(self.name, action)
            match action:
                case model.Send(rank, order):
                    self.nodes[rank].order(order)
                case model.Launch(launch, attempt, history, vacancies):
                    self.prepare(launch, attempt, history, vacancies)
                case model.CancelLaunch():
                    self.give_back()
                case model.Start(plan, later):
                    self.world.started = self.world.started or self.world.now
                    nodes, self.preparing = self.preparing, []
                    self.unstarted = [nodes[rank] for rank in later]
                    for node in nodes:
                        if node not in self.unstarted:
                            node.order(plan)
                    self.watch(plan, nodes)
                case model.Watch(plan):
                    self.watch(plan, [Node(self, planned) for planned in plan.nodes])
                case model.Search():
                    self.later(
                        self.world.delay(), lambda: self.take(model.Found(self.world.discover()))
                    )
                case model.Announce():
                    self.dismiss_former()
                case model.Finish(outcome):
                    self.world.check_finish(self, outcome)
                    self.end()
                case model.GiveUp():
                    self.end()

    def place(self, plan, history, vacancies):
        """Spares are taken in the order of the list, and all hosts share a folder."""
        size, replaced = self.world.size, list(history.replaced)
        for rank, *_ in vacancies:
            replaced.append(
                Replacement(plan.attempt, rank, "", None, None, 0, size + len(replaced))
            )
        for one in replaced:
            plan.nodes[one.rank] = replace(plan.nodes[one.rank], host=f"node{one.new}")
        folders = [0] * size if self.world.machines[size:] else []
        return replace(plan, history=replace(history, folders=folders, replaced=replaced))

    def prepare(self, launch, attempt, history, vacancies):
        world = self.world
        plan = self.place(plan_of(world.size, attempt, f"{self.name}-{launch}"), history, vacancies)
        nodes = self.preparing = [Node(self, planned) for planned in plan.nodes]
        waiting = set(nodes)

        def fail(error):
            self.give_back()
            self.take(model.LaunchFailed(launch, error))

        def create(node):
            if nodes is self.preparing:
                node.is_wanted = False  # until the start
                if not node.dial(
                    create=True, marks={"epoch": self.state.epoch} if attempt else None
                ):
                    return fail(Unreachable("no answer"))
                self.take(model.MarksSeen(node.report.marks))
                waiting.remove(node)
                if not waiting:
                    self.later(world.delay(), ready)
            return None

        def ready():
            if nodes is self.preparing and world.is_unlucky(0.05):
                fail(Refused("its folder is not there yet"))
            elif nodes is self.preparing:
                self.plan = self.plan or plan  # the first attempt is recorded before its start
                self.take(model.LaunchPrepared(launch, plan))

        for node in nodes:
            self.later(world.delay(), lambda node=node: create(node))

    def give_back(self):
        nodes, self.preparing = self.preparing, []
        for node in nodes:
            node.leave()

    def watch(self, plan, nodes):
        self.dismiss_former()
        self.plan, self.former, self.nodes = plan, self.nodes, nodes
        for node in self.former:
            node.is_wanted = False
        for node in nodes:
            node.is_wanted = True
            node.redial()
        self.observe()

    def dismiss_former(self):
        while self.former:
            self.former.pop().leave()

    def end(self):
        self.is_alive = False
        for node in (*self.nodes, *self.former, *self.preparing):
            node.leave()


class World:
    def __init__(self, seed, show=False):
        self.rng = rng = random.Random(seed)
        self.show, self.now, self.queue, self.order = show, 1.0, [], itertools.count()
        self.size = rng.choice([1, 2, 2, 3])
        self.machines = [Machine(rank) for rank in range(self.size + rng.choice([0, 0, 1, 2]))]
        self.spec = spec_of(
            len(self.machines),
            detach=rng.random() < 0.8,
            max_restarts=rng.choice([0, 1, 2, 3]),
            timeout=rng.choice([None, None, None, 9.0]),
            orphan_timeout=25.0,
            grace=3.0,
        )
        self.roughness = rng.choice([0, 1, 1, 3])
        self.started, self.plans, self.coordinators = None, {}, []
        self.verdicts, self.stopped_by, self.counts = [], None, collections.Counter()

    def log(self, *words):
        if self.show:
            print(f"{self.now:7.2f}", *words)

    def at(self, time, work):
        heapq.heappush(self.queue, (time, next(self.order), work))

    def later(self, seconds, work):
        self.at(self.now + seconds, work)

    def is_unlucky(self, chance):
        return self.now < FAULTS_END and self.rng.random() < chance * self.roughness

    def delay(self):
        return self.rng.uniform(0.5, 6) if self.is_unlucky(0.06) else self.rng.uniform(0, 0.05)

    def agents(self):
        return [agent for machine in self.machines for agent in machine.agents.values()]

    def notify(self, machine):
        """Agents between attempts look at the marks once a second."""

        def notice():
            for agent in list(machine.agents.values()):
                if agent.status["phase"] == "preparing" and "stopped" in machine.marks:
                    agent.stop({"reason": "user", "code": machine.marks["stopped"]})
                agent.publish()

        if len(machine.agents) > 1:
            self.later(self.rng.random(), notice)

    def discover(self):
        up = [one for one in self.machines if one.down_until <= self.now and "latest" in one.marks]
        return max(
            (self.plans[one.marks["latest"]] for one in up),
            key=lambda plan: plan.attempt,
            default=None,
        )

    # The invariants.

    def running(self):
        return [
            one
            for one in self.agents()
            if one.status.get("started") and one.status["phase"] != "finished"
        ]

    def check_start(self, agent, plan):
        self.log("start", agent.folder)
        self.plans[agent.folder] = plan
        self.counts["restarts"] += plan.attempt > 0 and agent.folder == plan.nodes[0].folder
        self.counts["starts on a spare"] += agent.machine.rank >= self.size
        if self.stopped_by:
            raise Violation(f"{agent.folder} starts after {self.stopped_by} has stopped the job")
        if self.verdicts:
            raise Violation(f"{agent.folder} starts after the verdict {self.verdicts[0]}")
        for other in self.running():
            if other.folder not in agent.siblings:
                raise Violation(f"{agent.folder} overlaps with {other.folder}")

    def check_finish(self, coordinator, outcome):
        self.counts["verdicts"] += 1
        if outcome.unreached or coordinator.plan is None:
            self.counts["verdicts that name a node as not reached"] += bool(outcome.unreached)
            return
        if self.running():
            raise Violation(f"{coordinator.name} is done while {self.running()[0].folder} runs")
        if coordinator.is_stopping:
            self.stopped_by = coordinator.name
            self.counts["stops that exit with 0"] += 1
        if self.plans:  # a job that ran nowhere leaves no verdict on the nodes
            self.verdicts.append((outcome.state, outcome.exit_code))
        if len(set(self.verdicts)) > 1:
            raise Violation(f"{coordinator.name} disagrees: {self.verdicts}")

    # What befalls the job.

    def fault(self):
        rng, alive = self.rng, [one for one in self.coordinators if one.is_alive]
        kind = rng.choice(
            ["sleep", "sleep", "cut", "crash", "agent", "reboot", "look", "look", "stop", "stop"]
        )
        machine, victim = (
            rng.choice(self.machines[: self.size + 1]),
            rng.choice(alive) if alive else None,
        )
        self.log("FAULT", kind, machine.rank, victim and victim.name)
        if kind in ("sleep", "cut") and victim:
            if kind == "sleep":
                victim.sleep(rng.choice([1, 5, 40]))
            for node in (*victim.nodes, *victim.preparing) if rng.random() < 0.6 else ():
                node.link and node.link.close()
        elif kind == "crash" and victim:
            victim.end()
        elif kind in ("agent", "reboot"):
            self.bring_down(machine, rng.choice([1, 8, 40]) if kind == "reboot" else 0)
        elif kind == "stop" and victim and rng.random() < 0.3:
            victim.is_stopping = True
            victim.when_awake(lambda: victim.take(model.StopRequested(130)))
        elif kind in ("look", "stop"):
            self.command(143 if kind == "stop" else None)

    def bring_down(self, machine, seconds):
        machine.down_until = self.now + seconds
        for agent in list(machine.agents.values()):
            agent.die()

    def lose_a_node(self):
        """It comes back, and more befalls the job, just when a spare would step in."""
        self.log("FAULT a lost node")
        self.bring_down(self.rng.choice(self.machines[: self.size]), self.rng.uniform(27, 45))
        for _ in range(self.rng.randrange(4)):
            self.later(self.rng.uniform(27, 36), self.fault)

    def command(self, stop):
        """A command on some machine, with a record that may be stale or with the nodes' word."""
        known = self.rng.choice(self.coordinators)
        # The plan before the start is never stored, so no later command can read it.
        stored = known.plan if known.plan and known.plan.attempt >= 0 else None
        plan = self.rng.choice([stored, self.discover() or stored])
        if known.is_alive and known.is_asleep():
            Coordinator(self, "observer", plan or plan_before_start(self.spec, "job"), stop)
        elif plan:
            Coordinator(self, "successor", plan, stop)

    def run(self):
        Coordinator(self, "launcher", None)
        moment = 1.0
        loses_a_node = self.machines[self.size :] and self.rng.random() < 0.4
        if loses_a_node:
            self.later(self.rng.uniform(0.1, 2), self.lose_a_node)
        for _ in range(self.rng.randrange(2 if loses_a_node else 7)):  # faults come close together
            moment += self.rng.choice([0.05, 0.5, 2, 6]) * self.rng.random()
            self.at(moment, self.fault)
        self.drain()
        if plan := self.discover_when_all_are_up():  # in the end a stop always works
            last = Coordinator(self, "successor", plan, 143)
            self.drain()
            if self.stopped_by != last.name:
                raise Violation("a stop without faults did not exit with 0")
        return self.counts

    def discover_when_all_are_up(self):
        self.now = max(self.now, FAULTS_END, *(machine.down_until for machine in self.machines))
        return self.discover()

    def drain(self):
        end = self.now + HISTORY_END
        while self.queue:
            self.now, _, work = heapq.heappop(self.queue)
            work()
            waiting = [one for one in self.coordinators if one.is_alive]
            if self.now > FAULTS_END and all(
                one.state.role == "observer" and not one.is_stopping for one in waiting
            ):
                for one in waiting:  # the coordinator that it stood in for has gone
                    one.end()
            if self.now > end:
                raise Violation(f"{[one.name for one in waiting]} never came to an end")


def run_histories(seeds, show=False):
    total = collections.Counter()
    for seed in seeds:
        try:
            total += World(seed, show).run()
        except Violation as violation:
            print(f"seed {seed}: {violation}")
            total["violations"] += 1
        total["histories"] += 1
    return total


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--histories", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--show", action="store_true", help="print every step")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.histories)
    shares = [seeds[start : start + 500] for start in range(0, len(seeds), 500)]
    with ProcessPoolExecutor() as pool:
        total = sum(
            pool.map(run_histories, shares, itertools.repeat(options.show)), collections.Counter()
        )
    for name in (*sorted(set(total) - {"violations"}), "violations"):
        print(f"{name:45}{total[name]:8}")
    return bool(total["violations"])


if __name__ == "__main__":
    sys.exit(main())
