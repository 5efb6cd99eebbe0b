"""One user's queue: which of the waiting jobs may start, and which places the others hold.

`schedule` does no I/O. It follows the rules in `turns`, which also make it fair to other queues.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from sshlaunch.plan import turns
from sshlaunch.plan.demand import Demand, demand_of, needs_a_look
from sshlaunch.plan.inventory import Holder, Inventory
from sshlaunch.plan.placement import Grant, Shortfall, place_job, usable_gpus
from sshlaunch.plan.placement_words import in_one_line
from sshlaunch.spec.model import Host, JobSpec

MOST_MOVES = 3  # to other hosts, for one job. After that, the fault is likely the job's own
MOST_PLACES = 200  # shown on one host; the last stands for all the rest


class HostState(NamedTuple):
    inventory: Inventory = Inventory()
    problem: str | None = None  # why its GPUs cannot be seen
    is_reachable: bool = True


@dataclass
class Start:
    """A job that has had its turn."""

    job: str
    name: str
    ticket: int
    hosts: list[int]  # positions in the batch's host list
    claims: list[tuple[Hashable, Holder]]  # resources held for the job until it has its leases
    is_unsure: bool = False  # only the job itself can tell whether it fits, so it may still wait


@dataclass(eq=False)
class Batch:
    """The jobs of one `submit`. They differ only in their commands, and share one place."""

    spec: JobSpec
    logins: Sequence[Hashable]  # a key for each of the batch's hosts
    shape: Hashable  # equal for batches that ask the same of the same hosts
    waiting: dict[str, str]  # ids and names, in order
    started: dict[str, Start] = field(default_factory=dict)  # jobs stay here until they end
    # For a job that must go where an earlier one's outputs are: its positions in the host list.
    only_on: dict[str, frozenset[int]] = field(default_factory=dict)
    hold: str | None = None  # a reason, set by the caller, why the batch gets no place in the queue
    ticket: int | None = None
    reason: str = ""  # why its first job waits
    group: Hashable = field(
        default_factory=object
    )  # batches of one sweep have their limits in common
    faults: dict[int, list[str]] = field(default_factory=dict)  # by host: the jobs that it failed
    passed_over: set[int] = field(default_factory=set)

    def unfit_for(self, job: str) -> set[int]:
        """Return the hosts to keep the job from. One that is passed over is better than none."""
        own = {position for position, jobs in self.faults.items() if job in jobs}
        return own | self.passed_over if self._fits_without(job, own | self.passed_over) else own

    def hosts_for(self, job: str) -> frozenset[int]:
        return self._possible(job) - self.unfit_for(job)

    def may_move(self, job: str, blamed: Collection[int]) -> bool:
        """Whether the job can go on without these hosts, which have refused or failed it."""
        own = {position for position, jobs in self.faults.items() if job in jobs}
        is_new = not own.issuperset(blamed)
        return (
            is_new
            and len(own) < MOST_MOVES * _nodes(self.spec)
            and self._fits_without(job, {*own, *blamed})
        )

    def note_fault(self, job: str, blamed: Collection[int]) -> None:
        for position in blamed:
            self.faults.setdefault(position, []).append(job)
            if len(self.faults[position]) > 1:
                self.passed_over.add(position)

    def note_own_fault(self, job: str) -> None:
        """The job has failed on other hosts too, so those that failed it first may be healthy."""
        for position, jobs in self.faults.items():
            jobs[:] = [one for one in jobs if one != job]
            if len(jobs) < 2:
                self.pardon(position)

    def pardon(self, position: int) -> None:
        self.passed_over.discard(position)

    def _possible(self, job: str) -> frozenset[int]:
        return self.only_on.get(job, frozenset(range(len(self.spec.hosts))))

    def _fits_without(self, job: str, hosts: set[int]) -> bool:
        return len(self._possible(job) - hosts) >= _nodes(self.spec)


class Round(NamedTuple):
    starts: list[tuple[Batch, Start]]
    places: dict[Hashable, list[Holder]]  # by login


def schedule(
    batches: Sequence[Batch], hosts: Mapping[Hashable, HostState], owner: str, most_starts: int
) -> Round:
    """Run one round, and update `batches`, which are in arrival order. `owner` tags our places."""
    return _Scheduler(batches, hosts, owner).run(most_starts)


class _Verdict(NamedTuple):
    logins: list[Hashable]  # where it holds a place
    claims: list[tuple[Hashable, Holder]]
    chosen: list[int] | None  # its hosts, if it can start
    why: str = ""
    is_unsure: bool = False


class _Scheduler:
    def __init__(
        self, batches: Sequence[Batch], hosts: Mapping[Hashable, HostState], owner: str
    ) -> None:
        self._batches = batches
        self._hosts = hosts
        self._owner = owner
        self._round = Round([], {login: [] for login in hosts})
        self._claims: dict[str, list[Holder]] = {}  # ours, by machine
        self._ahead: Counter[Hashable] = Counter()  # our waiting jobs so far, by login
        self._waits: dict[Hashable, _Verdict] = {}  # by shape
        self._line: list[tuple[int, str, Batch]] = []
        started = [start for batch in batches for start in batch.started.values()]
        tickets = [0, *(one.ticket or 0 for one in batches), *(one.ticket for one in started)]
        self._ticket = max(turns.next_ticket(one.inventory for one in hosts.values()) - 1, *tickets)
        self._running: Counter[Hashable] = Counter()  # jobs, by group
        self._load: defaultdict[Hashable, Counter[Hashable]] = defaultdict(Counter)  # and by login
        for batch in batches:
            for start in batch.started.values():
                self._count_start(batch, start)

    def run(self, most_starts: int) -> Round:
        for batch in self._batches:
            self._line_up(batch)
        while self._line:
            ticket, job, batch = heapq.heappop(self._line)
            if limit := self._limit_reached(batch):  # by another batch of its group
                batch.ticket, batch.reason = None, limit
                continue
            claim = Holder(job, name=batch.waiting[job], ticket=ticket, waits=True)
            # A job that asks for the same as an earlier waiting job has nothing more to claim.
            shape = batch.shape, batch.hosts_for(job)
            verdict = self._waits.get(shape) or self._consider(batch, claim)
            if verdict.chosen is None:
                claim, verdict = self._later_job_that_fits(batch, claim, verdict)
            if verdict.chosen is not None and len(self._round.starts) < most_starts:
                self._start(batch, claim, verdict)
                continue
            self._show(verdict.claims)
            claimed = {login for login, _ in verdict.claims}
            for login in verdict.logins:
                self._ahead[login] += 1
                if login not in claimed:
                    self._count_in(login, claim)
            if verdict.chosen is None:
                self._waits[shape] = verdict._replace(claims=[])
            batch.reason = self._explain(claim, verdict)
        return self._round

    def _later_job_that_fits(
        self, batch: Batch, claim: Holder, verdict: _Verdict
    ) -> tuple[Holder, _Verdict]:
        """A job that waits for certain hosts holds up no job of its sweep that needs others."""
        needed = batch.hosts_for(claim.job)
        tried = {needed}
        is_special = len(needed) < len(batch.spec.hosts) - len(batch.passed_over)
        for job, name in batch.waiting.items() if is_special else ():
            if (hosts := batch.hosts_for(job)) not in tried:
                tried.add(hosts)
                other = replace(claim, job=job, name=name)
                found = self._consider(batch, other)
                if found.chosen and needed.isdisjoint(found.chosen):
                    return other, found
        return claim, verdict

    def _line_up(self, batch: Batch) -> None:
        hold = batch.waiting and (batch.hold or self._limit_reached(batch))
        if hold or not batch.waiting:
            batch.ticket, batch.reason = None, hold or ""
            return
        if batch.ticket is None:
            batch.ticket = self._ticket = self._ticket + 1
        heapq.heappush(self._line, (batch.ticket, next(iter(batch.waiting)), batch))

    def _limit_reached(self, batch: Batch) -> str | None:
        if any(start.is_unsure for start in batch.started.values()):
            return "an earlier job of the sweep is starting, or waits for GPUs"
        limit = batch.spec.max_running
        if limit and self._running[batch.group] >= limit:
            return f"held by --max-running {limit}"
        if self._running[batch.group] and len(self._open_hosts(batch)) < _nodes(batch.spec):
            return "waits for a free host; --max-running N runs more at once"
        return None

    def _open_hosts(self, batch: Batch) -> list[int]:
        """Return the hosts that have room for one more of the batch's jobs, least used first.

        If nothing else sets a limit, the batch runs one job on each host or shared GPU.
        """
        spec = batch.spec
        load, places = self._load[batch.group], Counter(batch.logins)  # a host may be listed twice
        load = Counter({n: load[login] // places[login] for n, login in enumerate(batch.logins)})
        positions = sorted(range(len(spec.hosts)), key=lambda position: load[position])

        def has_room(position: int) -> bool:
            demand, view = _ask(spec, spec.hosts[position], self._hosts[batch.logins[position]])
            request = demand.request
            if request is None:
                return False
            is_limited = request.j_exclusive or request.gmem
            room = len(usable_gpus(demand, view)) // (demand.gpus or 1)
            return bool(is_limited or load[position] < room)

        return [one for one in positions if spec.max_running or not load[one] or has_room(one)]

    def _consider(self, batch: Batch, claim: Holder) -> _Verdict:
        spec, wanted = batch.spec, _nodes(batch.spec)
        allowed, needs_outputs = batch.hosts_for(claim.job), claim.job in batch.only_on
        open_hosts = [one for one in self._open_hosts(batch) if one in allowed]
        if len(open_hosts) < wanted:
            which = "the hosts that have its outputs" if needs_outputs else "a host that works"
            return _Verdict([], [], None, f"waits for {which}")
        states = {one: self._hosts[batch.logins[one]] for one in open_hosts}
        problems = {
            position: state.problem or ""
            for position, state in states.items()
            if state.problem and (needs_a_look(spec) or not state.is_reachable)
        }
        positions = [position for position in states if position not in problems]
        asked = [_ask(spec, spec.hosts[position], states[position]) for position in positions]
        hosts = [(demand, self._behind_others(view, claim)) for demand, view in asked]
        results = place_job(claim.job, hosts, wanted)
        short = {positions[n]: one for n, one in results.items() if isinstance(one, Shortfall)}
        chosen = [positions[n] for n, one in results.items() if isinstance(one, Grant)]
        if len(chosen) + sum(not one.lasting for one in short.values()) < wanted:
            if _may_see_more(spec) and len(positions) >= wanted:
                return _Verdict([], [], [], is_unsure=True)
            # The job cannot start until a host is fixed. Until then it blocks no other job.
            problems |= {position: one.text for position, one in short.items() if one.lasting}
            why = [(spec.hosts[position].host, text) for position, text in sorted(problems.items())]
            return _Verdict([], [], None, in_one_line(why))
        claims = [
            (batch.logins[positions[n]], replace(one, name=claim.name, ticket=claim.ticket))
            for n, one in turns.claims_of(claim.job, hosts, results, wanted).items()
        ]
        logins = list(dict.fromkeys(login for login, _ in claims))
        if len(chosen) >= wanted:
            return _Verdict(logins, claims, chosen, "it is about to start")
        found = [(spec.hosts[position].host, one) for position, one in sorted(short.items())]
        held = "; it needs the outputs there" * (needs_outputs and len(allowed) < len(spec.hosts))
        return _Verdict(logins, claims, None, in_one_line(found) + held)

    def _behind_others(self, view: Inventory, claim: Holder) -> Inventory:
        leased = {job.job for job in view.jobs if job.mine and job.settled}
        ours = [one for one in self._claims.get(view.machine_key, []) if one.job not in leased]
        others = turns.places_before(view, (claim.ticket, claim.job), self._owner)
        return turns.behind(view, [*others, *ours])

    def _start(self, batch: Batch, claim: Holder, verdict: _Verdict) -> None:
        chosen, claims = verdict.chosen or [], verdict.claims
        start = Start(claim.job, claim.name, claim.ticket, chosen, claims, verdict.is_unsure)
        self._count_start(batch, start)
        self._round.starts.append((batch, start))
        del batch.waiting[claim.job]
        batch.started[claim.job], batch.ticket = start, None
        self._line_up(batch)

    def _count_start(self, batch: Batch, start: Start) -> None:
        self._show(start.claims)
        self._running[batch.group] += 1
        self._load[batch.group].update(batch.logins[position] for position in start.hosts)

    def _show(self, claims: list[tuple[Hashable, Holder]]) -> None:
        for login, claim in claims:
            if claim.gpus or claim.cpus or claim.memory:
                self._round.places[login].append(claim)
                self._claims.setdefault(self._hosts[login].inventory.machine_key, []).append(claim)

    def _count_in(self, login: Hashable, claim: Holder) -> None:
        """Show a ticket even if the place claims nothing, so that new jobs queue behind it."""
        places = self._round.places[login]
        if not places:
            return
        last = places[-1]
        if last.ticket + last.count == claim.ticket:
            places[-1] = replace(last, count=last.count + 1)
        elif len(places) < MOST_PLACES:
            places.append(claim)
        else:
            places[-1] = replace(last, count=claim.ticket - last.ticket + 1)

    def _explain(self, claim: Holder, verdict: _Verdict) -> str:
        def number(login: Hashable) -> int:
            view = self._hosts[login].inventory
            others = turns.places_before(view, (claim.ticket, claim.job), self._owner)
            return self._ahead[login] + sum(one.count for one in others)

        if not verdict.logins or verdict.chosen:
            return verdict.why
        return f"place {max(map(number, verdict.logins))} in the queue; {verdict.why}"


def _nodes(spec: JobSpec) -> int:
    return spec.nnodes or len(spec.hosts)


def _ask(spec: JobSpec, host: Host, state: HostState) -> tuple[Demand, Inventory]:
    view = state.inventory.within(_variable(spec, host, "CUDA_VISIBLE_DEVICES"))
    return demand_of(spec, host, view), view


def _may_see_more(spec: JobSpec) -> bool:
    """Whether the job may find GPUs that a plain login does not show."""
    names = ("PATH", "CUDA_VISIBLE_DEVICES")
    return spec.has_setup or any(_variable(spec, one, name) for one in spec.hosts for name in names)


def _variable(spec: JobSpec, host: Host, name: str) -> str | None:
    return host.env.get(name, spec.environment.explicit.get(name))
