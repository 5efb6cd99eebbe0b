"""Asks the hosts what is in a job's folder, and so chooses the folder and the hosts it holds."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Collection, Iterable, Mapping, Sequence

from sshlaunch.coordinator.prepare.order import remembered_orders
from sshlaunch.coordinator.prepare.waiting import Waiting
from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.node import Node
from sshlaunch.hosts.pool import Pool
from sshlaunch.hosts.sharing import SharingTest
from sshlaunch.notice import Notice, Say, first_lines
from sshlaunch.plan import jobfolder
from sshlaunch.plan.folders import workdirs
from sshlaunch.plan.jobfolder import Asker, Choice
from sshlaunch.plan.ranks import Ranks, bare_order, host_of_login, is_settled, keep_ranks
from sshlaunch.spec.checks import Objection, enforce, how_to_allow
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.tasks import in_thread
from sshlaunch.wire.errors import FolderBusy, LaunchError, Refused
from sshlaunch.wire.folder import FolderState, LookAtFolder, Looked, Order
from sshlaunch.wire.link import Request
from sshlaunch.wire.prepare import LookAtWorkdir

LOOK_AGAIN_SECONDS = 0.5
# Without --sync, how long a launch with spares waits for a slow host, which may have outputs.
SLOW_HOST_SECONDS = 5.0


def look_request(
    spec: JobSpec, host: Host, folder: str | None, *, seeks_outputs: bool = False
) -> Request[Looked]:
    earlier = spec.continues
    if folder:
        return LookAtFolder(
            name=folder,
            root=host.sync_root or spec.sync_root,
            is_project=jobfolder.wants_project_folder(spec),
            series=earlier.series if earlier else None,
        )
    return LookAtWorkdir(
        workdirs=workdirs(spec, host),
        seeks_outputs=seeks_outputs or (spec.nnodes or len(spec.hosts)) < len(spec.hosts),
        age=time.time() - earlier.began if earlier else None,
    )


def known_orders(spec: JobSpec, states: Iterable[FolderState | None]) -> list[Order]:
    """A job that continues another goes by that one's orders alone."""
    orders = [state["order"] for state in states if state and state["order"]]
    if not (earlier := spec.continues):
        return orders
    later = [one for one in orders if one["series"] == earlier.series and not spec.in_job]
    return later if later or not earlier.logins else [bare_order(earlier.logins, earlier.writers)]


async def is_shared(links: Mapping[int, tuple[Connection, str]], here: str) -> bool:
    """Whether these hosts share the folder. One host is compared with the launcher."""
    test = SharingTest()
    firsts = await asyncio.gather(*(test.claim(*links[number], number) for number in links))
    if firsts[1:]:
        return len(set(firsts)) == 1
    return bool(firsts) and await in_thread(lambda: test.is_seen_here(here))


def _names(logins: Iterable[str]) -> str:
    return fold_names(host_of_login(login).host for login in logins)


def left_behind(spec: JobSpec, text: str) -> Objection:
    fix = "choose other hosts" if spec.in_job else "start with no outputs with --fresh"
    return Objection("left-outputs", text, fix if spec.sync or spec.in_job else "add --fresh")


def refuse_absent(spec: JobSpec, ranks: Ranks) -> None:
    if ranks.absent:
        names = _names(ranks.absent)
        text = f"an earlier job has left outputs in this folder on {names}, which is not listed"
        enforce([left_behind(spec, text)], spec.allow)
    if ranks.emptied and spec.continues and spec.continues.folder:
        text = f"the folder of job {spec.continues.job} is gone on {_names(ranks.emptied)}"
        enforce([left_behind(spec, text)], spec.allow)


class FolderSearch:
    """For a job's first start. After `settle`, it has the job's folder and the ranks to keep."""

    def __init__(self, spec: JobSpec, asker: Asker, say: Say, *, is_trial: bool = False) -> None:
        """A trial gets a folder of its own, and has no effect on later launches."""
        self.name = jobfolder.wanted_name(spec, asker.job)
        self.choice = Choice(self.name or "", "own")
        self.ranks = Ranks()
        self.latest_time = 0.0  # of all orders that we have seen
        self._spec, self._asker, self._say = spec, asker, say
        self._wanted = spec.nnodes or len(spec.hosts)
        self._looks: dict[int, asyncio.Task[list[FolderState]]] = {}
        self._request = functools.cache(
            lambda index: look_request(spec, spec.hosts[index], self.name)
        )
        is_new = spec.sync and not (spec.continues or jobfolder.wants_project_folder(spec))
        # A job of a sweep, or one in another job's folder, is no run of the launch folder.
        is_of_sweep = bool(spec.queued and spec.queued.values)
        self.notes_order = not (
            is_trial or spec.in_job or (not spec.sync and (is_of_sweep or spec.local))
        )
        is_apart = not (self.notes_order or spec.continues) or (spec.fresh and not spec.sync)
        self._looks_first = not (is_new or is_apart or is_trial)
        if is_trial and spec.sync:
            self.choice = jobfolder.trial_folder(spec, asker.job)
            self.name = self.choice.name

    def request_for(self, index: int) -> list[Request[Looked]]:
        """Return what to send with the login."""
        return [self._request(index)] if self._looks_first else []

    async def settle(self, pool: Pool, waiting: Waiting) -> None:
        while self._looks_first:
            try:
                self._looks = {
                    node.listed: asyncio.create_task(self._look(pool, node)) for node in pool.nodes
                }
                with pool.naming_the_slow():
                    return await self._settle(pool)
            except FolderBusy as busy:
                if waiting.manner != "wait" or not self._spec.continues:
                    raise
                waiting.on_waiting(busy.message)
                self.close()
                await asyncio.sleep(LOOK_AGAIN_SECONDS)
        return None

    def close(self) -> None:
        for task in self._looks.values():
            if not task.cancel() and not task.cancelled():
                task.exception()

    def preferred(self, pool: Pool) -> list[Node]:
        """Return the hosts to take before any spare."""
        ranks, answers = self.ranks, self.answers()
        kept = [pool.nodes[index] for index in ranks.hosts if index is not None]
        if ranks.shared:
            nodes = pool.preferred or pool.connected
            return [one for one in nodes if ranks.admits(one.host.login, answers.get(one.listed))]
        return kept if self.arranges else self.held(kept)

    @property
    def arranges(self) -> bool:
        return self._spec.keeps_order or bool(self._spec.in_job)

    async def fits(self, node: Node) -> bool:
        """False for a host that lacks the shared folder in which the outputs are."""
        if self.may_leave or not self.ranks.shared:
            return True
        with contextlib.suppress(LaunchError):
            state = self.state_in(await self._looks[node.listed])
            return self.ranks.admits(node.host.login, state)
        return False

    @property
    def may_leave(self) -> bool:
        return "left-outputs" in self._spec.allow

    def held(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node.listed in self.ranks.held and not self.may_leave]

    def explain(self, error: LaunchError) -> None:
        """Add to an error why the job's spares were of no use."""
        if self.ranks.has_outputs and self._wanted < len(self._spec.hosts) and not self.may_leave:
            logins = (self._spec.hosts[index].login for index in sorted(self.ranks.held))
            names = _names(sorted(self.ranks.shared) or logins)
            way = left_behind(self._spec, "").hint
            text = f"the job needs the outputs that an earlier one has left on {names}: {way}"
            error.hint = "\n  ".join(filter(None, [error.hint, text]))

    @property
    def is_beside(self) -> bool:
        """Whether another job runs in the folder."""
        states, job = filter(None, self.answers().values()), self._spec.in_job
        if self.name or not job:
            return not self._spec.sync and any(state["is_in_use"] for state in states)
        return self._asker.standing(job) != "ended"

    def check_order(self, nodes: Sequence[Node], unique: Collection[Node] | None) -> None:
        """Object to ranks that --rank-order or --master-addr has moved away from their outputs.

        After an exchange, only the nodes with `unique` outputs count.
        """
        spec, ranks = self._spec, self.ranks
        had = {index: rank for rank, index in enumerate(ranks.hosts) if index in ranks.held}
        moved = [
            f"rank {had[node.listed]} was on {node.name} last time, and has left outputs there"
            for rank, node in enumerate(nodes)
            if had.get(node.listed, rank) != rank and (unique is None or node in unique)
        ]
        text = "\n  ".join(first_lines(sorted(moved)))
        if moved and spec.rank_order == "connect" and not self.arranges:
            self._say(Notice("warning", text, "leave out --rank-order to keep the ranks"))
        elif moved and not self.may_leave:
            flag = "--master-addr" if spec.keeps_order else "--rank-order"
            raise Refused(text, f"leave out {flag}, add --fresh, or {how_to_allow('left-outputs')}")
        elif spec.keeps_order and nodes[1:] and [node.listed for node in nodes] == ranks.hosts:
            text = "keeping the order of the last launch on these hosts, so that each rank finds"
            self._say(Notice("verbose", f"{text} its files; --rank-order connect turns this off"))

    def writers(self, nodes: Sequence[Node]) -> list[int]:
        """Return the ranks of these nodes that have outputs already."""
        answers, shared = self.answers(), bool(self.ranks.shared)
        found = ({node.listed: answers.get(node.listed) for node in nodes}).items()
        return [
            rank
            for rank, (index, state) in enumerate(found)
            if index in self.ranks.held
            or (state and state["has_outputs"] and self.name)
            or (shared and self.ranks.admits(nodes[rank].host.login, state))
        ]

    async def _look(self, pool: Pool, node: Node) -> list[FolderState]:
        await pool.connection_to(node)
        return (await node.agent.call(self._request(node.listed)))["folders"]

    async def _settle(self, pool: Pool) -> None:
        spec, logins = self._spec, [host.login for host in self._spec.hosts]
        has_spares = self._wanted < len(logins)
        remembered = functools.cache(lambda name: remembered_orders(spec, name))
        deadline, tested = None, 0
        while True:
            pending = {index: task for index, task in self._looks.items() if not task.done()}
            views = self._views()
            if spec.sync:
                self.choice = await self._choose(views)
                self.name = self.choice.name
            answers = {index: self.state_in(states) for index, states in views.items()}
            if not self.name and has_spares and tested < 2 and len(answers) > tested:
                tested, paths = len(answers), {i: one["path"] for i, one in answers.items() if one}
                links = {index: (pool.nodes[index].agent, path) for index, path in paths.items()}
                if await is_shared(links, spec.origin.folder):
                    return
            orders = known_orders(spec, answers.values())
            if not spec.continues:
                orders += await in_thread(lambda: remembered(self.name))
            ranks = keep_ranks(logins, answers, orders, self._wanted)
            if not pending or (has_spares and is_settled(ranks, logins, pending)):
                break
            if not self.name and has_spares and len(answers) >= self._wanted:
                deadline = deadline or time.monotonic() + SLOW_HOST_SECONDS
            is_awaited = set(ranks.hosts) & set(pending)
            timeout = None if is_awaited or deadline is None else deadline - time.monotonic()
            done, _ = await asyncio.wait(
                pending.values(),
                timeout=timeout,
                return_when=asyncio.FIRST_COMPLETED if has_spares else asyncio.ALL_COMPLETED,
            )
            if not done:
                break
        for index, task in self._looks.items():
            if task.done() and isinstance(error := task.exception(), LaunchError):
                pool.pass_over(pool.nodes[index], error)
        if self.choice.remark:
            self._say(Notice("info", self.choice.remark))
        enforce(jobfolder.overwritten(spec, list(filter(None, answers.values()))), spec.allow)
        refuse_absent(spec, ranks)
        self.ranks, self.latest_time = ranks, max((one["time"][0] for one in orders), default=0.0)

    async def _choose(self, views: Mapping[int, list[FolderState]]) -> Choice:
        hosts = {self._spec.hosts[index].host: states for index, states in views.items()}
        return await in_thread(lambda: jobfolder.choose_folder(self._spec, self._asker, hosts))

    def _views(self) -> dict[int, list[FolderState]]:
        done = {n: task for n, task in self._looks.items() if task.done() and not task.cancelled()}
        for task in done.values():
            if not isinstance(task.exception(), LaunchError | None):
                task.result()
        return {index: task.result() for index, task in done.items() if not task.exception()}

    def answers(self) -> dict[int, FolderState | None]:
        return {index: self.state_in(states) for index, states in self._views().items()}

    def state_in(self, states: Sequence[FolderState]) -> FolderState | None:
        return next((one for one in states if one["name"] == (self.name or "")), None)
