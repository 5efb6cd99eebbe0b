"""The launcher's side of --sync: sends each node those files of a snapshot that it lacks."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Awaitable, Callable, Iterator, Sequence
from pathlib import Path

from sshlaunch.coordinator.prepare.filetree import MOST_IGNORED, Tree, scan
from sshlaunch.coordinator.prepare.snapshot import Snapshot
from sshlaunch.files.pulled import PulledFiles
from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.copier import Progress, source_of
from sshlaunch.hosts.node import Node, try_on_all
from sshlaunch.hosts.spread import Spread
from sshlaunch.notice import Notice, Say, count, fold_by_text, some_of
from sshlaunch.paths import pulled_path
from sshlaunch.plan.folders import project_paths
from sshlaunch.plan.jobfolder import Choice
from sshlaunch.spec.checks import enforce
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.units import format_size
from sshlaunch.tasks import in_thread
from sshlaunch.wire.copy import Wanted
from sshlaunch.wire.errors import ROOM_HINT, DiskFull, FolderBusy, LaunchError, Refused
from sshlaunch.wire.folder import Code, CommitCode, Committed, LeaveFolder, TakeFolder

GATHER_SECONDS = 1.0  # how long nodes wait for each other, to get the same upload


def scan_remarks(tree: Tree) -> list[Notice]:
    notices = []
    if left_out := [name for name in tree.pulled if name not in tree.files]:
        notices.append(Notice("info", f"--fresh leaves out what you pulled: {some_of(left_out)}"))
    if not tree.ignored_files:
        return notices
    more = " or more" * (tree.ignored_files >= MOST_IGNORED)
    text = f"--sync ignored {count(tree.ignored_files, 'file')}{more}: {some_of(tree.ignored)}"
    notices.append(Notice("verbose", text))
    if tree.secrets:
        notices.append(Notice("verbose", f"of those, these hold secrets: {some_of(tree.secrets)}"))
    return notices


def take_snapshot(spec: JobSpec) -> Snapshot:
    """Read the job's folder, and refuse what --sync should not send as it is."""
    environment, root = spec.environment, Path(spec.origin.folder)
    sources = [*environment.files, environment.job_file, environment.hostfile]
    tree = scan(root, [Path(one) for one in sources if one])
    enforce(tree.objections, spec.allow)
    tree.pulled = list(_pulled_files(os.path.realpath(root), tree))
    for name in tree.pulled if spec.fresh else ():  # they are outputs of an earlier job
        tree.files.pop(name, None)
        tree.targets.pop(name, None)
    return Snapshot.of_project(root, tree)


def _pulled_files(root: str, tree: Tree) -> Iterator[str]:
    """A pull may have gone into the project, a folder inside it, or one above it."""
    targets = [*map(str, Path(root).parents), root, *(f"{root}/{name}" for name in tree.folders)]
    for target in targets:
        pulled = PulledFiles(target, pulled_path(target))
        pulled.load()
        for row in pulled.rows:
            name = os.path.join(target, row).removeprefix(f"{root}/")
            if name in tree.files and pulled.is_unchanged(row):
                yield name


async def send_code(
    link: Connection,
    request: TakeFolder,
    fill: Callable[[str, list[Wanted]], Awaitable[dict[str, str]]],
) -> tuple[str, Committed]:
    """Take the job folder on one node, and bring it up to date. Return its path there.

    `fill` copies the wanted contents into the staging folder, and returns those that have failed.
    """
    taken = await link.call(request)
    if taken["is_busy"]:
        raise FolderBusy(f"another job has {taken['path']}", "launch again", temporary=True)
    try:
        if not request.sizes.keys() >= set(taken["wanted"]):
            raise Refused("it asked for a file that was not offered")
        wanted = [Wanted(content, request.sizes[content]) for content in taken["wanted"]]
        for why in (await fill(taken["staging"], wanted)).values():
            raise Refused(f"--sync: a file has not arrived: {why}")
        return taken["path"], await link.call(CommitCode())
    except Refused as error:
        link.send(LeaveFolder())  # nodes that share this home are waiting for it
        if isinstance(error, DiskFull):
            text = f"there is no room for the code in {os.path.dirname(taken['path'])}"
            raise DiskFull(text, ROOM_HINT) from None
        raise


class Sync:
    def __init__(self, spec: JobSpec, say: Say, job_id: str) -> None:
        self._spec, self._say, self._job_id = spec, say, job_id
        self._progress = Progress("syncing", say)
        self._findings: dict[Node, list[str]] = {}

    @property
    def links(self) -> list[str]:
        return self._snapshot.tree.absolute_links

    async def read(self) -> None:
        spec, queued = self._spec, self._spec.queued
        self._snapshot = await in_thread(
            lambda: Snapshot.of_batch(queued) if queued else take_snapshot(spec)
        )
        for notice in scan_remarks(self._snapshot.tree):
            self._say(notice)

    async def send_to(self, nodes: Sequence[Node], choice: Choice) -> dict[Node, str | LaunchError]:
        """Fill the folder on these nodes, and return its path on each."""
        source = source_of(self._snapshot.batches)
        with contextlib.closing(Spread(self._spec, source, len(nodes), GATHER_SECONDS)) as spread:
            paths = await try_on_all(nodes, lambda node: self._send(node, choice, spread))
        for path in paths:
            if isinstance(path, FolderBusy):
                raise path
        return dict(zip(nodes, paths, strict=True))

    def report(self, nodes: Sequence[Node]) -> None:
        findings = ((node.name, text) for node in nodes for text in self._findings[node])
        for line in fold_by_text(findings):
            self._say(Notice("info" if line.count(" set aside: ") else "verbose", line))

    async def _send(self, node: Node, choice: Choice, spread: Spread) -> str:
        spec, snapshot, tree = self._spec, self._snapshot, self._snapshot.tree
        code: Code = {
            "files": tree.files,
            "links": tree.targets,
            "folders": {name: tree.folder_modes.get(name, 0o755) for name in tree.folders},
            "ignored": [*[".git"] * tree.has_git, *tree.ignored, *tree.ignored_below][
                :MOST_IGNORED
            ],
            "origins": project_paths(spec),
        }
        request = TakeFolder(
            name=choice.name,
            root=node.host.sync_root or spec.sync_root,
            kind=choice.kind,
            job=self._job_id,
            code=code,
            sizes=snapshot.sizes,
            pulled=tree.pulled,
            stores_code=bool(spec.max_restarts and (spec.nnodes or 0) in range(2, len(spec.hosts))),
            later_holds=list(choice.later_holds),
            void_holds=list(choice.void_holds),
        )
        size = 0

        async def fill(staging: str, wanted: list[Wanted]) -> dict[str, str]:
            nonlocal size
            size = sum(one.size for one in wanted)
            self._progress.total += size
            return await spread.copy(node.agent, node.host, staging, wanted, self._progress.note)

        path, done = await send_code(node.agent, request, fill)
        sent = f"synced {count(done['changed'], 'file')} ({format_size(size)})"
        sent = sent if done["changed"] else "its code is already up to date"
        self._findings[node] = [f"{sent}; the job's outputs stay in {path}"]
        if moves := [f"{old} as {new}" for old, new in done["set_aside"].items()]:
            text = "your edits replace what a job wrote there, which is set aside"
            self._findings[node].append(f"{text}: {some_of(moves)}")
        return path
