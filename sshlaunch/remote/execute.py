"""`exec`: runs one command on each host, under the same agent as a job. Hosts are independent."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from sshlaunch.coordinator.prepare.code import CodeCheck
from sshlaunch.coordinator.prepare.container import showing_pulls
from sshlaunch.coordinator.prepare.folder import look_request
from sshlaunch.coordinator.prepare.start import order_to_run, spool_limit
from sshlaunch.coordinator.prepare.survey import survey, survey_request
from sshlaunch.hosts.dialers import dialer_for_launch
from sshlaunch.hosts.node import Context, Node
from sshlaunch.hosts.session import allow_descriptors
from sshlaunch.jobs.record import new_job_id
from sshlaunch.notice import Notice, fold_by_text
from sshlaunch.output.entries import Entry, notice_entry
from sshlaunch.plan.build import Member, build_plan
from sshlaunch.plan.differences import same_machines
from sshlaunch.plan.environment import STALE, NodeVariables
from sshlaunch.plan.folders import folders_to_make
from sshlaunch.plan.images import about_images
from sshlaunch.plan.jobfolder import overwritten
from sshlaunch.plan.model import Facts, Interface, Share
from sshlaunch.plan.network import Route
from sshlaunch.remote.ending import Ending, ending_of
from sshlaunch.spec.checks import Objection, enforce
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.units import format_duration
from sshlaunch.tasks import TaskOwner, in_thread
from sshlaunch.wire.errors import InputError, LaunchError, Refused, Unreachable
from sshlaunch.wire.job import Input, Release, Start, StopJob
from sshlaunch.wire.status import Stop

if TYPE_CHECKING:
    from sshlaunch.jobs.forward import Ports

TICK_SECONDS = 0.5
CLOSED_LINK_SECONDS = 15.0  # by then the agent has stopped the command
FOLDING_SECONDS = 0.2  # how long a remark waits, so that equal remarks of hosts are merged


class Exec:
    def __init__(self, spec: JobSpec, emit: Callable[[Entry], None]) -> None:
        if spec.stdin is not None and spec.stdin >= len(spec.hosts):
            hint = f"use 0 to {len(spec.hosts) - 1}"
            raise InputError(f"--stdin {spec.stdin}: there is no host with that number", hint)
        allow_descriptors(len(spec.hosts))
        self._spec = spec = replace(spec, per_rank=True)  # so a Python script needs no torchrun
        spool_limit()  # refuse a bad value before any login
        self._show = emit
        self._ports: Ports | None = None
        if spec.forward:
            from sshlaunch.jobs import forward

            self._ports = forward.Ports(spec.forward)
        self.context = Context(spec, dialer_for_launch(spec), self._emit, epoch=[0, ""])
        self.context.dialer.say = self._say
        self.connected = asyncio.Event()  # no login will ask for the terminal any more
        # Each host gets its own job id: one machine may be several hosts, which end separately.
        self._nodes = [
            Node(self.context, host, f"{new_job_id()}.0.{os.urandom(4).hex()}")
            for host in spec.hosts
        ]
        self._wakers = [asyncio.Event() for _ in self._nodes]
        self._preparing: dict[Node, asyncio.Task[Facts]] = {}
        self._connecting = set(self._nodes)
        self._endings: dict[Node, Ending] = {}
        self._all_ended = asyncio.Event()
        # Only the files that the command uses count: `exec git pull` is how one updates the rest.
        self._code = CodeCheck(spec, whole=False)
        self._by_machine: dict[tuple[str, str], tuple[Host, Facts]] = {}
        self._remarks: dict[tuple[str, Notice], None] = {}
        self._stop: tuple[int, bool] | None = None

    async def run(self) -> list[tuple[str, Ending]]:
        """Each host's name, and how the command ended there."""
        hosts = [{"host": node.name, "log": "", "header": ""} for node in self._nodes]
        self.context.emit({"op": "nodes", "attempt": 0, "nodes": hosts, "manifest": {}})
        for warning in self._spec.warnings:
            self._say(Notice("warning", *warning))
        for number, node in enumerate(self._nodes):
            node.rank = number
        clock = asyncio.create_task(self._wake_on_news())
        try:
            with showing_pulls(self._spec, self._nodes, self._say):
                await asyncio.gather(*map(self._run_on, self._nodes))
        finally:
            clock.cancel()
            self._say_remarks()
            if self._ports:
                await self._ports.close()
            await self.context.dialer.close()
        return [(node.name, self._endings[node]) for node in self._nodes]

    def stop(self, code: int, *, hurry: bool = False) -> None:
        self._stop = code, hurry
        for preparation in self._preparing.values():
            preparation.cancel()
        self.context.changed.set()

    async def send_input(self, data: bytes, debugger: tuple[int, int] | None) -> None:
        node, token = self._nodes[self._spec.stdin or 0], os.urandom(8).hex()
        while node not in self._endings:
            with contextlib.suppress(LaunchError):
                if node.status.get("started"):
                    await node.agent.call(Input(token=token, debugger=None, data=data))
                    return
            await asyncio.sleep(0.05)

    async def _run_on(self, node: Node) -> None:
        link, facts = TaskOwner(), None
        try:
            self._preparing[node] = preparation = asyncio.create_task(self._prepare(node))
            await asyncio.wait([preparation])
            if self._stop:
                self._endings[node] = Ending(self._stop[0], "stopped")
                return
            facts = preparation.result()
            if self._ports and node.rank == 0:
                self._ports.lead_to(node, facts.machine, self._say)
            node.order(self._start_order(node, facts))
            link.start(node.stay_connected())
            self._endings[node] = await self._watch(node)
        except LaunchError as error:
            self._endings[node] = Ending.from_error(error)
        finally:
            if len(self._endings) == len(self._nodes):
                self._all_ended.set()
            if node in self._endings and facts and facts.has_made_folder:
                # Its agent removes the folder as it exits, but other hosts may share it.
                await self._all_ended.wait()
            await link.close()
            if node.drained:
                node.order(Release(is_last=True))
            await node.leave()

    async def _prepare(self, node: Node) -> Facts:
        spec = self._spec
        try:
            await node.connect("create", {})
        finally:
            self._connecting.remove(node)
            if not self._connecting:
                self.context.dialer.stop_prompting()
                self.connected.set()
        if spec.continues and spec.continues.folder:
            looked = await node.agent.call(look_request(spec, node.host, spec.continues.folder))
            enforce(overwritten(spec, looked["folders"]), spec.allow)
        request = survey_request(spec, node.host, code=self._code.request_for(node.host))
        request.to_make = folders_to_make(spec, node.host)
        try:
            facts = await survey(spec, node, request)
        except Refused as error:
            if error.about == "missing folder":
                error.hint = "name another folder with --workdir"
            raise
        surveyed = node.host, facts
        first = self._by_machine.setdefault((facts.machine, facts.ssh_port), surveyed)
        found = [Objection(*one) for one in facts.objections]
        found += same_machines(spec, [first, surveyed])
        if facts.checksums:
            found = await in_thread(lambda: self._code.objections([surveyed])) + found
        enforce(
            (one._replace(text=one.text.removeprefix(f"{node.name} ")) for one in found), spec.allow
        )
        for notice in about_images(spec, [(node.name, facts)], leases_none=True):
            self._remark(node, notice._replace(text=notice.text.removeprefix(f"{node.name}: ")))
        return facts

    def _start_order(self, node: Node, facts: Facts) -> Start:
        spec = self._spec
        alone = [Member(node.host, node.folder, facts, Share(1))]
        no_network = Route("", [Interface("", "", 0, 0)])
        plan = build_plan(replace(spec, stdin=None), "", 0, alone, no_network, 0)
        asked_for = {*spec.environment.explicit, *node.host.env}
        mentioned = {name: spec.environment.unsent[name] for name in facts.mentioned}
        position = {"node_rank": str(node.rank), "nnodes": str(len(self._nodes))}
        defaults = {"PYTHONUNBUFFERED": "1", **position, **mentioned}
        stale = [name for name in STALE if name not in asked_for]
        unset = ["SSHLAUNCH_NODES", "SSHLAUNCH_NODE_ADDR", *stale]
        variables = NodeVariables(defaults, {}, unset, {})
        return order_to_run(spec, node.rank, plan.nodes[0].argv, variables, spec.stdin == node.rank)

    async def _watch(self, node: Node) -> Ending:
        waker, ordered, down_since = self._wakers[node.rank], None, None
        while not node.drained:
            if node.reachable:
                down_since = None
            elif down_since is None:
                down_since = time.monotonic()
            else:
                self._raise_if_lost(node, time.monotonic() - down_since)
            if self._stop and ordered != (self._stop, node.agent):
                ordered, (code, hurry) = (self._stop, node.agent), self._stop
                cause: Stop = {"reason": "user", "code": code}
                node.order(StopJob(cause=cause, cancel=True, hurry=hurry))
            waker.clear()
            await waker.wait()
        for text in node.status.get("warnings", ()):
            self._remark(node, Notice("warning", text))
        return ending_of(node.status, self._spec)

    def _raise_if_lost(self, node: Node, down_for: float) -> None:
        report, limit = node.report(), self._spec.orphan_timeout
        is_closed = node.agent.ended.is_set()
        if report.gone:
            raise Unreachable("lost: the connection broke, and the command's result is unknown")
        if report.locked_out or (is_closed and down_for > CLOSED_LINK_SECONDS):
            why = node.problem.message if node.problem else "the link closed"
            raise Unreachable(f"lost: {why}")
        if report.silence > limit:
            raise Unreachable(f"lost: silent for {format_duration(limit)}")
        if self._stop and (self._stop[1] or down_for > 4 * TICK_SECONDS):
            after = format_duration(limit)
            raise Unreachable(f"the link is down; the command stops by itself within {after}")

    async def _wake_on_news(self) -> None:
        changed = self.context.changed
        while True:
            timer = asyncio.get_running_loop().call_later(TICK_SECONDS, changed.set)
            await changed.wait()
            timer.cancel()
            changed.clear()
            for waker in self._wakers:
                waker.set()

    def _emit(self, entry: Entry) -> None:
        if self._remarks:  # print them first, because they may explain the output
            self._say_remarks()
        self._show(entry)

    def _say(self, notice: Notice) -> None:
        self._show(notice_entry(notice))

    def _remark(self, node: Node, notice: Notice) -> None:
        if not self._remarks:
            asyncio.get_running_loop().call_later(FOLDING_SECONDS, self._say_remarks)
        self._remarks[node.name, notice] = None

    def _say_remarks(self) -> None:
        remarks, self._remarks = self._remarks, {}
        for notice in dict.fromkeys(notice for _, notice in remarks):
            for line in fold_by_text((host, one.text) for host, one in remarks if one == notice):
                self._say(notice._replace(text=line))
