"""What the daemon knows about one `submit`."""

from __future__ import annotations

import os
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from sshlaunch.jobs.queue_link import how_to_supply
from sshlaunch.queue.schedule import Batch, Start
from sshlaunch.queue.watcher import LOCKED_OUT_SECONDS
from sshlaunch.spec.codec import spec_from_json, spec_to_json
from sshlaunch.spec.model import Continued, JobSpec
from sshlaunch.wire.control import Orders
from sshlaunch.wire.errors import LaunchError, LoginRefused, NoRoom, Refused, Unreachable

MOST_TRIES = 6  # for a launch that fails although its hosts seem healthy
RETRY_SECONDS = 5.0


class Login(NamedTuple):
    host: str
    user: str | None
    port: int | None
    way: str  # the ssh options, as text, which is quick to hash


class Submission:
    def __init__(self, batch_id: str, stored: Mapping[str, Any], env: Mapping[str, str]) -> None:
        """`stored` is the spec of one of its records. Its variables come with `take_orders`."""
        self.id = batch_id
        self.env = env
        self.batch = Batch(spec_from_json(stored), [], None, {})
        self.is_sweep = bool(self.spec.queued and self.spec.queued.values)
        self.lacking = _variable_names(stored)
        self.after: str | None = None  # the job or sweep that it waits for now
        self.is_admitted = False  # its hosts have been looked at since it was submitted
        self.failure: LaunchError | None = None  # the last launch's error, if it delays the next
        self.refusal: str | None = None  # the last refusal by a host, except for lack of room
        self._continues: dict[str, Continued | None] = {}  # by job
        self._due = 0.0
        self._tries: Counter[str] = Counter()
        self.set_spec(self.spec)

    @property
    def spec(self) -> JobSpec:
        return self.batch.spec

    @property
    def needs_hosts(self) -> bool:
        return bool(self.batch.waiting or any(one.claims for one in self.batch.started.values()))

    def set_spec(self, spec: JobSpec) -> None:
        way = repr((spec.local, spec.ssh))
        logins = [Login(host.host, host.user, host.port, way) for host in spec.hosts]
        asked = (spec.gpu, spec.nnodes, spec.nproc_per_node, spec.cpus_per_gpu, spec.mem_per_gpu)
        seen = [one.get("CUDA_VISIBLE_DEVICES") for one in _variables(spec)]
        shape: Hashable = hash((spec.hosts, way, asked, spec.has_setup, *seen))
        self.batch.spec, self.batch.logins = spec, logins
        self.batch.shape = self.id if self.is_sweep else shape
        for job in self._continues:
            self._keep_to_outputs(job)

    def add(self, job: str, name: str, continues: Continued | None) -> None:
        self.batch.waiting[job], self._continues[job] = name, continues
        self._keep_to_outputs(job)

    def _continued_by(self, job: str) -> Continued | None:
        """All jobs with --in continue the same one, whose hosts we may only just have learned."""
        return self.spec.continues if self.spec.in_job else self._continues.get(job)

    def _keep_to_outputs(self, job: str) -> None:
        if (earlier := self._continued_by(job)) and earlier.hosts:
            hosts = enumerate(self.spec.hosts)
            self.batch.only_on[job] = frozenset(n for n, one in hosts if one.login in earlier.hosts)

    def take_orders(self, orders: Orders) -> None:
        spec = spec_from_json(orders["spec"])
        if self.spec.in_job and not self.spec.awaits_place:  # we may have found the hosts by now
            found = self.spec
            spec = replace(spec, hosts=found.hosts, awaits_place=False, continues=found.continues)
        self.set_spec(spec)
        self.lacking, self.env = orders["lacking"], orders["env"]
        self.batch.ticket = orders.get("ticket", self.batch.ticket)

    def orders(self) -> Orders:
        spec, ticket = spec_to_json(self.spec, values=True), self.batch.ticket
        return {"spec": spec, "lacking": self.lacking, "env": dict(self.env), "ticket": ticket}

    def hold(self) -> str | None:
        """Return why the batch cannot have a place in the queue, or None if it can."""
        if self.lacking:
            names = ", ".join(self.lacking)
            return f"it cannot start without {names}; {how_to_supply(self.id, self.lacking)}"
        if self.after:
            return f"held by --after {self.after}"
        if self.failure and time.monotonic() < self._due:
            return f"cannot launch it, and will try again: {' '.join(self.failure.message.split())}"
        return None

    def retry_login(self) -> None:
        if isinstance(self.failure, LoginRefused):
            self.failure = None

    def spec_for(self, start: Start) -> JobSpec:
        """Return the spec to launch. A sweep's job gets only the hosts that were chosen for it.

        If the daemon is unsure whether a job fits, the job gets all its hosts and waits by itself.
        """
        earlier = self._continued_by(start.job)
        spec = replace(self.spec, continues=earlier)
        if start.is_unsure:
            return replace(spec, wait=True)
        needs_some = earlier and earlier.writers and not earlier.hosts  # the launch finds out which
        if self.is_sweep and spec.nnodes and not needs_some:
            hosts = tuple(spec.hosts[position] for position in sorted(start.hosts))
            if spec.max_restarts and spec.nnodes > 1:  # the other hosts are its spares
                spares = (host for n, host in enumerate(spec.hosts) if n not in start.hosts)
                return replace(spec, hosts=(*hosts, *spares), rank_order="hostfile")
            return replace(spec, hosts=hosts, nnodes=None)
        return spec

    def has_been_misjudged(self, job: str) -> bool:
        return self._tries[job] >= 2

    def may_return(self, start: Start, error: LaunchError) -> bool:
        """Whether a launch that failed with this error might work on another try."""
        if isinstance(error, LoginRefused):
            return True
        has_other_hosts = self.spec_for(start).hosts != self.spec.hosts
        may_pass = isinstance(error, NoRoom | Unreachable) or error.temporary or has_other_hosts
        return may_pass and self._tries[start.job] < MOST_TRIES

    def take_back(self, start: Start, error: LaunchError | None) -> None:
        """Put the job back at the front of its batch, with the ticket that it had."""
        batch = self.batch
        batch.waiting = {start.job: start.name, **batch.waiting}
        batch.ticket = start.ticket or batch.ticket
        if isinstance(error, LoginRefused):
            self.failure, self._due = error, time.monotonic() + LOCKED_OUT_SECONDS
        elif error:
            self._tries[start.job] += 1
            if isinstance(error, Refused) and not isinstance(error, NoRoom):
                self.refusal = error.message
            if isinstance(error, Unreachable) and self._tries[start.job] > 1:
                self.failure = error
                self._due = time.monotonic() + RETRY_SECONDS * self._tries[start.job]

    def login_variables(self, latest: Mapping[str, str]) -> Mapping[str, str]:
        """Return the variables, with the `latest` command's ssh-agent if the original is gone."""
        is_gone = not os.path.exists(self.env.get("SSH_AUTH_SOCK", ""))
        agent = latest.get("SSH_AUTH_SOCK") if is_gone else None
        return {**self.env, "SSH_AUTH_SOCK": agent} if agent else self.env


def varying_names(submissions: Iterable[Submission]) -> list[str]:
    """Return the variables whose values differ between submissions.

    One shell cannot supply all of those values again.
    """
    values: defaultdict[str, set[str]] = defaultdict(set)
    for one in submissions:
        environment = one.spec.environment
        for name, value in (*environment.explicit.items(), *environment.forwarded.items()):
            values[name].add(value)
    return [name for name in values if len(values[name]) > 1]


def _variables(spec: JobSpec) -> list[Mapping[str, str]]:
    return [spec.environment.explicit, *(host.env for host in spec.hosts)]


def _variable_names(stored: Mapping[str, Any]) -> list[str]:
    lists = [stored["environment"][key] for key in ("explicit", "forwarded", "this_machine")]
    lists += [host["env"] for host in stored["hosts"]]
    return sorted({name for names in lists for name in names})
