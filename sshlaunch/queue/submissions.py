"""What the daemon knows about one `submit`."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Collection, Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from sshlaunch.jobs.queue_link import about_lack, name_batch
from sshlaunch.plan.manifest import Manifest
from sshlaunch.queue.schedule import Batch, Start
from sshlaunch.queue.watcher import LOCKED_OUT_SECONDS
from sshlaunch.spec.injob import on_hosts_of
from sshlaunch.spec.kept import keys_in, matches, with_values
from sshlaunch.spec.model import Continued, JobSpec
from sshlaunch.wire.control import Orders, Trouble
from sshlaunch.wire.errors import CHANGED, LaunchError, LoginRefused, NoRoom, Unreachable

MOST_TRIES = 6  # for a launch that fails although its hosts seem healthy
RETRY_SECONDS = 5.0
LONGEST_RETRY_SECONDS = 60.0
PARDON_SECONDS = 1800.0  # after this, a host that is passed over gets one more job


class Login(NamedTuple):
    host: str
    user: str | None
    port: int | None
    way: str  # the ssh options, as text, which is quick to hash


class Submission:
    def __init__(self, manifest: Manifest, env: Mapping[str, str]) -> None:
        """`manifest` is that of one of its jobs. More variables come with `take_orders`."""
        self.id, self.sweep = manifest.submission, manifest.batch
        self.env = env
        self.batch = Batch(manifest.read_spec(), [], None, {}, group=self.sweep)
        self.is_sweep = bool(self.spec.queued and self.spec.queued.values)
        self.after: str | None = None  # the job or sweep that it waits for now
        self.is_admitted = False  # its hosts have been looked at since it was submitted
        self.failure: LaunchError | None = None  # the last launch's error, if it delays the next
        self._stored, self._kept = manifest.spec, manifest.variables
        self._values = dict(self._kept["values"] if self._kept else {})
        self._placed: JobSpec | None = None  # the job of --in, if that had yet to start
        self._continues: dict[str, Continued | None] = {}  # by job
        self._due = 0.0
        self._pause = RETRY_SECONDS
        self._tries: Counter[str] = Counter()
        self._misfits: Counter[str] = Counter()  # launches that found no room after all
        self._faults: dict[int, tuple[str, float]] = {}  # each host's last one, and its time
        self._make_spec()

    @property
    def spec(self) -> JobSpec:
        return self.batch.spec

    @property
    def needs_hosts(self) -> bool:
        return bool(self.batch.waiting or any(one.claims for one in self.batch.started.values()))

    def add(self, job: str, name: str, continues: Continued | None) -> None:
        self.batch.waiting[job], self._continues[job] = name, continues
        self._keep_to_outputs(job)

    def take_orders(self, orders: Orders) -> None:
        self._values, self.env, self._due = self._values | orders["values"], orders["env"], 0.0
        self._make_spec()

    def note_caller(self, env: Mapping[str, str]) -> None:
        """Take the lacking values that this command's shell has, if they are the job's own."""
        if isinstance(self.failure, LoginRefused):
            self.failure = None
        if self._kept and self.spec.environment.lacking:
            keys = (key for key in keys_in(self._stored) if key in env and key not in self._values)
            self._values |= {key: env[key] for key in keys if matches(self._kept, key, env[key])}
            self._make_spec()

    def note_place(self, placed: JobSpec) -> None:
        self.batch.spec, self._placed = on_hosts_of(self.spec, placed), placed
        self._make_spec()

    def hold(self) -> str | None:
        """Return why the batch cannot have a place in the queue, or None if it can."""
        for position, (_, when) in self._faults.items():
            if time.monotonic() - when > PARDON_SECONDS:
                self.batch.pardon(position)
        is_paused = self.failure and time.monotonic() < self._due
        return self.obstacle() if self.spec.environment.lacking or self.after or is_paused else None

    def obstacle(self) -> str | None:
        """Like `hold`, but also while a launch is tried again."""
        for trouble in self.troubles():
            if trouble["kind"] != "host":
                return f"{trouble['text']}; {trouble['hint']}"
        if self.after:
            return f"held by --after {self.after}"
        if self.failure and time.monotonic() < self._due:
            return f"cannot launch it, and will try again: {' '.join(self.failure.message.split())}"
        return None

    def troubles(self) -> Iterator[Trouble]:
        """Yield what will not go away by itself."""
        if lacking := self.spec.environment.lacking:
            yield about_lack(self.sweep, lacking)
        if self.failure and self.failure.about == CHANGED:
            text = f"{name_batch(self.sweep)} is held: {self.failure.message}"
            yield {
                "batch": self.sweep,
                "kind": "code",
                "text": text,
                "hint": self.failure.hint or "",
            }
        for position in sorted(self.batch.passed_over):
            host, why = self.spec.hosts[position].host, self._faults[position][0]
            text = (
                f"{name_batch(self.sweep)} passes over {host}, where two of its jobs failed: {why}"
            )
            hint = f"its jobs run on the other hosts; `sshlaunch check -w {host}` tests that one"
            yield {"batch": self.sweep, "kind": "host", "text": text, "hint": hint}

    def spec_for(self, start: Start) -> JobSpec:
        """Return the spec to launch. A sweep's job gets only the hosts that were chosen for it.

        If the daemon is unsure whether a job fits, the job gets all its hosts and waits by itself.
        """
        earlier, listed = self._continued_by(start.job), self.spec.hosts
        unfit = self.batch.unfit_for(start.job)
        others = [host for n, host in enumerate(listed) if n not in {*unfit, *start.hosts}]
        fit = tuple(host for n, host in enumerate(listed) if n not in unfit)
        spec = replace(self.spec, continues=earlier, hosts=fit)
        if start.is_unsure:
            return replace(spec, wait=True)
        needs_some = earlier and earlier.writers and not earlier.hosts  # the launch finds out which
        if self.is_sweep and spec.nnodes and not needs_some:
            hosts = tuple(listed[position] for position in sorted(start.hosts))
            if spec.max_restarts and spec.nnodes > 1:  # the other hosts are its spares
                return replace(spec, hosts=(*hosts, *others), rank_order="hostfile")
            return replace(spec, hosts=hosts, nnodes=None)
        return spec

    def has_been_misjudged(self, job: str) -> bool:
        return self._misfits[job] >= 2

    def positions_of(self, names: Collection[str]) -> list[int]:
        return [n for n, host in enumerate(self.spec.hosts) if host.host in names]

    def may_return(self, start: Start, error: LaunchError) -> bool:
        """Whether a launch that failed with this error might work on another try."""
        if isinstance(error, LoginRefused) or error.about in ("records", CHANGED):
            return True
        if self.batch.may_move(start.job, self._blamed(start, error)):
            return True
        may_pass = isinstance(error, NoRoom | Unreachable) or error.temporary
        return may_pass and self._tries[start.job] < MOST_TRIES

    def take_back(self, start: Start, error: LaunchError | None) -> None:
        """Put the job back at the front of its batch, with the ticket that it had."""
        batch, now = self.batch, time.monotonic()
        batch.waiting = {start.job: start.name, **batch.waiting}
        batch.ticket = start.ticket or batch.ticket
        if error is None:
            return
        if isinstance(error, LoginRefused):
            self.failure, self._due = error, now + LOCKED_OUT_SECONDS
        elif error.about == "records":
            self.failure, self._due = error, now + 1
        elif error.about == CHANGED:
            self.failure, self._due = error, now + self._pause
            self._pause = min(1.5 * self._pause, LONGEST_RETRY_SECONDS)
        elif batch.may_move(start.job, blamed := self._blamed(start, error)):
            batch.note_fault(start.job, blamed)
            self._faults |= dict.fromkeys(blamed, (" ".join(error.message.split()), now))
        else:
            self._tries[start.job] += 1
            self._misfits[start.job] += isinstance(error, NoRoom)
            if isinstance(error, Unreachable) and self._tries[start.job] > 1:
                self.failure, self._due = error, now + RETRY_SECONDS * self._tries[start.job]

    def note_start(self) -> None:
        if self.failure and self.failure.about == CHANGED and time.monotonic() >= self._due:
            self.failure, self._pause = None, RETRY_SECONDS

    def login_variables(self, latest: Mapping[str, str]) -> Mapping[str, str]:
        """Return the variables, with the `latest` command's ssh-agent if the original is gone."""
        is_gone = not os.path.exists(self.env.get("SSH_AUTH_SOCK", ""))
        agent = latest.get("SSH_AUTH_SOCK") if is_gone else None
        return {**self.env, "SSH_AUTH_SOCK": agent} if agent else self.env

    def _blamed(self, start: Start, error: LaunchError) -> list[int]:
        """Return the hosts to keep the job from. A launch that had others has tried those too."""
        if error.about == "hardware":
            return self.positions_of(error.hosts)
        spec = self.spec_for(start)
        is_first_loss = isinstance(error, Unreachable) and not self._tries[start.job]
        if spec.nnodes or isinstance(error, NoRoom) or error.temporary or is_first_loss:
            return []
        return [one for one in self.positions_of(error.hosts) if one in start.hosts] or start.hosts

    def _make_spec(self) -> None:
        spec = with_values(self._stored, self._values)
        spec = on_hosts_of(spec, self._placed) if self._placed else spec
        way = repr((spec.local, spec.ssh))
        logins = [Login(host.host, host.user, host.port, way) for host in spec.hosts]
        asked = (spec.gpu, spec.nnodes, spec.nproc_per_node, spec.cpus_per_gpu, spec.mem_per_gpu)
        variables = [spec.environment.explicit, *(host.env for host in spec.hosts)]
        seen = [one.get("CUDA_VISIBLE_DEVICES") for one in variables]
        shape: Hashable = hash((spec.hosts, way, asked, spec.has_setup, *seen))
        self.batch.spec, self.batch.logins = spec, logins
        self.batch.shape = self.id if self.is_sweep else shape
        for job in self._continues:
            self._keep_to_outputs(job)

    def _continued_by(self, job: str) -> Continued | None:
        """All jobs with --in continue the same one, whose hosts we may only just have learned."""
        return self.spec.continues if self.spec.in_job else self._continues.get(job)

    def _keep_to_outputs(self, job: str) -> None:
        if (earlier := self._continued_by(job)) and earlier.hosts:
            hosts = enumerate(self.spec.hosts)
            self.batch.only_on[job] = frozenset(n for n, one in hosts if one.login in earlier.hosts)
