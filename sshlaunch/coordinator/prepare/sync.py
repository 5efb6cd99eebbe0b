"""The launcher's side of --sync: sends each node the files that it lacks."""

from __future__ import annotations

import asyncio
import contextlib
import os
import random
import re
import time
import zlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from sshlaunch.coordinator.prepare.filetree import MOST_IGNORED, Tree, scan
from sshlaunch.coordinator.prepare.snapshot import open_snapshot
from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.copier import Source, copy, read_here, write_to
from sshlaunch.hosts.node import Node, try_on_all
from sshlaunch.notice import Notice, Say, count, fold_by_text, some_of
from sshlaunch.plan.copies import choose_copy, left_behind
from sshlaunch.spec.checks import enforce
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.units import format_size
from sshlaunch.tasks import in_thread
from sshlaunch.wire.copy import Batch, Wanted
from sshlaunch.wire.errors import LaunchError, Refused
from sshlaunch.wire.sync import (
    CommitFiles,
    CopyState,
    FilesWanted,
    LeaveCopy,
    ListCopies,
    OfferFiles,
)

PROGRESS_SECONDS = 2.0
RACES_FOR_ONE_COPY, MOST_RACES = 3, 30


def scan_remarks(tree: Tree) -> list[Notice]:
    if not tree.ignored_files:
        return []
    more = " or more" * (tree.ignored_files >= MOST_IGNORED)
    text = f"--sync ignored {count(tree.ignored_files, 'file')}{more}: {some_of(tree.ignored)}"
    notices = [Notice("info", text)]
    if tree.secrets:
        notices.append(Notice("info", f"of those, these hold secrets: {some_of(tree.secrets)}"))
    return notices


def scan_for(spec: JobSpec) -> Tree:
    """Scan the job's folder, and refuse what --sync should not send as it is."""
    environment = spec.environment
    sources = [*environment.files, environment.job_file, environment.hostfile]
    tree = scan(Path(spec.origin.folder), [Path(one) for one in sources if one])
    enforce(tree.objections, spec.allow)
    return tree


async def fill_staging(
    link: Connection,
    offer: FilesWanted,
    links: Collection[str],
    source: Source,
    on_copied: Callable[[Batch], object] = lambda batch: None,
) -> None:
    """Send a node the files that it wants. The symbolic `links` go with the commit instead."""
    wanted = [Wanted(name) for name in offer["wanted"] if name not in links]
    failed = await copy(wanted, source, write_to(link, offer["staging"]), on_copied)
    for name, why in failed.items():
        raise Refused(f"--sync: {name}: {why}")


class Sync:
    def __init__(self, spec: JobSpec, say: Say, job_id: str | None = None) -> None:
        """Without a `job_id`, the copy that is filled does not become the default copy."""
        folder, self._spec = spec.origin.folder, spec
        self._root = Path(folder)
        plain = re.sub(r"[^\w.-]", "_", self._root.name, flags=re.ASCII)[:40]
        self._name = f"{plain}-{zlib.crc32(os.fsencode(folder)):08x}"
        if spec.queued and spec.queued.values:  # each job of a sweep has its own outputs
            self._name += f"-{job_id}"
        self._say = say
        self._is_for_a_job = job_id is not None
        self._tree = Tree()
        self._sent = self._total = 0
        self._reported = 0.0
        self._number = 0  # the number of the job's copy
        self._copies: dict[Node, list[CopyState]] = {}  # each node's copies before this sync
        self._findings: dict[Node, list[Notice]] = {}

    @property
    def links(self) -> list[str]:
        return self._tree.absolute_links

    async def scan(self) -> None:
        if queued := self._spec.queued:
            self._root, self._tree = await in_thread(lambda: open_snapshot(queued.batch))
        else:
            self._tree = await in_thread(lambda: scan_for(self._spec))
        for notice in scan_remarks(self._tree):
            self._say(notice)

    async def send_to(self, nodes: Sequence[Node]) -> dict[Node, str | LaunchError]:
        """Fill the same copy on all these nodes, and return its folder on each.

        If a node cannot use the copy that the nodes of an earlier call have, all of them move to
        another copy. The result then includes the earlier nodes too.
        """
        failed: dict[Node, str | LaunchError] = {}
        lost_races: list[int] = []
        while len(lost_races) < MOST_RACES:
            asked = [node for node in nodes if node not in failed]
            for node, answer in zip(asked, await try_on_all(asked, self._list), strict=True):
                if isinstance(answer, LaunchError):
                    failed[node] = answer
                    self.forget(node)
            if self._settle_number(lost_races):
                nodes = list(dict.fromkeys([*nodes, *self._copies]))
            asked = [node for node in nodes if node not in failed]
            results = dict(zip(asked, await try_on_all(asked, self._fill), strict=True))
            filled = {node: one for node, one in results.items() if one is not None}
            if len(filled) == len(asked):
                return {**filled, **failed}
            # Another launch took the copy on some node. Release it everywhere, or both would fail.
            nodes = list(dict.fromkeys([*nodes, *self._copies]))
            await try_on_all(nodes, lambda node: node.agent.call(LeaveCopy()))
            lost_races.append(self._number)
            self._number = 0
            await asyncio.sleep(random.uniform(0, 0.2 * len(lost_races)))
        raise Refused("--sync: other launches keep taking this folder's copies", "launch again")

    def forget(self, node: Node) -> None:
        """Drop a node that is not in the job, so that it does not affect the choice of copy."""
        self._copies.pop(node, None)

    def report(self, nodes: Sequence[Node]) -> None:
        found: dict[tuple[bool, str | None], list[tuple[str, str]]] = {}
        for node in nodes:
            for one in (*self._findings[node], *left_behind(self._copies[node], self._number)):
                found.setdefault((one.level == "warning", one.hint), []).append(
                    (node.name, one.text)
                )
        for (is_warning, hint), texts in found.items():
            for line in fold_by_text(texts):
                self._say(Notice("warning" if is_warning else "info", line, hint))

    async def _list(self, node: Node) -> None:
        answer = await node.agent.call(ListCopies(name=self._name, files=self._tree.files))
        self._copies[node] = answer["copies"]

    def _settle_number(self, lost_races: list[int]) -> bool:
        """Choose the job's copy, and return True if it changed. A chosen copy stays unless busy."""
        nodes = list(self._copies.values())
        busy = {copy["number"] for copies in nodes for copy in copies if copy["busy"]}
        if self._number and self._number not in busy:
            return False
        shunned = [one for one in lost_races if lost_races.count(one) >= RACES_FOR_ONE_COPY]
        self._number = choose_copy(nodes, shunned)
        return True

    async def _fill(self, node: Node) -> str | None:
        """The copy's folder on the node, or None if the copy has just become busy."""
        try:
            return await self._update(node)
        except Refused:  # release the copy: nodes that share this home are waiting for it
            with contextlib.suppress(LaunchError):
                await node.agent.call(LeaveCopy())
            raise

    async def _update(self, node: Node) -> str | None:
        tree = self._tree
        offer = await node.agent.call(
            OfferFiles(name=self._name, number=self._number, files=tree.files)
        )
        if offer["diverted"]:
            return None
        if not tree.files.keys() >= set(offer["wanted"]):
            raise Refused("it asked for a file that was not offered")
        self._reported = self._reported or time.monotonic()
        try:
            paths = [self._root / name for name in offer["wanted"]]
            size = await in_thread(lambda: sum(path.lstat().st_size for path in paths))
        except OSError as error:
            raise Refused(f"--sync: {error.filename}: {error.strerror}") from None
        self._total += size
        # The project may hold a log or a database that is open, which is no reason to refuse a job.
        source = read_here(lambda name: f"{self._root}/{name}", takes_live_files=True)
        await fill_staging(node.agent, offer, tree.targets, source, self._progress)
        committed = await node.agent.call(
            CommitFiles(
                links=tree.targets,
                folders=tree.folders,
                folder_modes=tree.folder_modes,
                ignored=[*tree.ignored, *tree.ignored_below][:MOST_IGNORED],
                is_for_a_job=self._is_for_a_job,
            )
        )
        sent = f"synced {count(len(offer['wanted']), 'file')} ({format_size(size)})"
        sent = sent if offer["wanted"] else "its copy is already up to date"
        findings = [Notice("info", f"{sent}; the job's outputs stay in {offer['folder']}")]
        if kept := committed["kept"]:
            why = "the node's version was made or changed there; remove it there to get yours"
            findings.append(Notice("warning", f"not overwriting {some_of(kept)}: {why}"))
        self._findings[node] = findings
        return offer["folder"]

    def _progress(self, batch: Batch) -> None:
        self._sent += len(batch["data"])
        if time.monotonic() - self._reported > PROGRESS_SECONDS:
            self._reported = time.monotonic()
            done = f"{format_size(self._sent)} of {format_size(self._total)}"
            self._say(Notice("info", f"syncing: {done}"))
