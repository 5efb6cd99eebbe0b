"""`pull`: brings back what a job made. It lists every node, merges, decides, and then copies."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field

from sshlaunch.files import tree
from sshlaunch.files.tree import is_table
from sshlaunch.files.writer import Writer
from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.copier import answers, copy, pages, read_from, write_here
from sshlaunch.hosts.session import HostSession, sessions_to
from sshlaunch.hosts.sharing import SharingTest
from sshlaunch.hosts.spread import BUSY_HOSTS
from sshlaunch.notice import LINES_SHOWN, Notice, Say, count
from sshlaunch.plan.folders import shared_roots
from sshlaunch.remote import merge
from sshlaunch.remote.merge import Found
from sshlaunch.remote.reconnect import SILENCE_SECONDS, persist
from sshlaunch.remote.tally import Tally, describe_amount, describe_failures, listing
from sshlaunch.remote.target import Target
from sshlaunch.spec.model import JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.tasks import in_thread
from sshlaunch.wire.copy import UNFINISHED, Batch, Digest, Entry, ListFiles, Piece, Wanted
from sshlaunch.wire.errors import DiskFull, InputError, LaunchError, Refused
from sshlaunch.wire.share import Item, ListShared, item_of

YEAR = 365 * 86400.0
HERE = -1  # the launcher's number, when it claims the target folder

Layout = list[tuple[str, Found]]


@dataclass
class _Notes:
    """What a node has said of its files, beside listing them. `Listed` explains the fields."""

    conflicts: dict[str, str] = field(default_factory=dict)
    growing: set[str] = field(default_factory=set)
    unfinished: set[str] = field(default_factory=set)
    is_contested: bool = False


class Pull:
    def __init__(
        self,
        job: JobSpec,
        jobs_since: Sequence[tuple[str, float, float]],
        paths: Sequence[str],
        to: str,
        overwrite: bool,
        say: Say,
    ) -> None:
        """`job` is the spec after placement, so each host has its working folder set."""
        assert job.continues
        self.tallies = [Tally() for _ in job.hosts]
        self._job, self._series, self._jobs_since, self._say = job, job.continues, jobs_since, say
        self._folders = [host.workdir or "" for host in job.hosts]
        name = job.continues.folder
        if name and any(os.path.normpath(path).split("/")[0] == ".." for path in paths):
            # A PATH above --workdir: the files arrive as they lie in the whole job folder.
            paths = [os.path.join(self._folders[0], path) for path in paths]
            self._folders = ["".join(one.rpartition(f"/{name}")[:2]) for one in self._folders]
        self._paths = [_inside(path, self._folders) for path in paths]
        self._target = Target(to, overwrite, job.continues.series)
        self._sharing = SharingTest()
        self._busy = asyncio.Semaphore(BUSY_HOSTS)
        self._sessions: list[HostSession] = []
        self._listings: dict[int, list[Entry]] = {}
        self._disks: dict[int, int] = {}
        self._digests: dict[tuple[int, str], str] = {}
        self._found: set[str] = set()
        self._has_entries = False
        self._older = self._later = self._same = 0
        self._notes: dict[int, _Notes] = {}  # by node
        self._shared: dict[int, dict[str, Item]] = {}
        self._clashes: list[str] = []
        self._conflicts: list[str] = []
        self._lost: dict[str, str] = {}  # outputs that a later job has replaced, and how
        self._outward: list[str] = []
        self._full: Refused | None = None

    async def run(self) -> tuple[int, list[Notice]]:
        """The exit status and the report."""
        if not self._target.try_lock():
            self._say(Notice("info", f"waiting for another pull into {self._target.folder}"))
            while not self._target.try_lock():
                await asyncio.sleep(0.1)
        with contextlib.closing(self._target):
            async with sessions_to(self._job, self._job.hosts, SILENCE_SECONDS) as self._sessions:
                self._sessions[0].dialer.say = self._say
                with self._sharing.claimed_here(self._target.folder, HERE):
                    await asyncio.gather(self._on_each(self._list), in_thread(self._target.load))
                due = await self._choose(await self._merge())
                await self._on_each(lambda node, link: self._fetch(node, link, due.get(node, {})))
        return self._report()

    async def _on_each(self, work: Callable[[int, Connection], Awaitable[None]]) -> None:
        async def on_one(number: int) -> None:
            session, tally = self._sessions[number], self.tallies[number]
            try:
                if not tally.error:
                    await persist(session, tally, self._say, lambda: work(number, session.link))
            except LaunchError as error:
                tally.error, tally.left = error, 0

        await asyncio.gather(*map(on_one, range(len(self._sessions))))

    async def _list(self, number: int, link: Connection) -> None:
        folder = self._folders[number]
        first = await self._sharing.claim(link, folder, number)
        entries: dict[str, Entry] = {}  # paths may overlap
        problems = self.tallies[number].problems
        now, notes = time.time(), _Notes()
        request = ListFiles(
            folder=folder,
            paths=self._paths,
            series=self._series.series,
            age=now - self._series.began,
            jobs=[
                (job, now - start, max(now - end, -YEAR)) for job, start, end in self._jobs_since
            ],
            marker=self._sharing.marker,
        )
        async for page in answers(link, [], then=request):
            notes.conflicts.update(page["conflicts"])
            notes.growing.update(page["growing"])
            notes.unfinished.update(page["unfinished"])
            notes.is_contested, self._later = page["is_contested"], max(self._later, page["later"])
            problems.update((name, why) for name, why, _ in page["problems"])
            for entry in map(Entry._make, page["entries"]):
                if objection := merge.objection(entry):
                    problems[entry.name] = objection
                else:
                    entries[entry.name] = entry
            self._found.update(page["found"])
            if first != HERE:
                self._older = max(self._older, page["older"])
            if len(page["entries"]) < tree.PAGE:
                break
        if self._folders[1:] and first in (number, HERE):
            await self._list_shared(number, link)
        self._has_entries |= bool(entries)
        self._listings[number] = list(entries.values())
        self._disks[number], self._notes[number] = first, notes
        gone = notes.conflicts.keys() - entries.keys()
        self._lost.update((name, notes.conflicts[name]) for name in gone)

    async def _list_shared(self, number: int, link: Connection) -> None:
        for root in (one for one in shared_roots(self._job) if one.path is None):
            request = ListShared(
                workdir=self._job.hosts[number].workdir or "",
                root=None,
                patterns=list(root.patterns),
                marker=None,
                number=number,
                is_beside=False,
            )
            shared = await link.call(request)
            prefix = os.path.relpath(self._folders[number], shared["path"]) + "/"
            prefix = "" if prefix == "./" else prefix
            rows = (one for one in shared["items"].items() if one[0].startswith(prefix))
            self._shared[number] = {name[len(prefix) :]: item_of(row) for name, row in rows}

    async def _merge(self) -> Layout:
        # Among equal files the first is used, so nodes that share the target folder go first.
        order = sorted(self._listings, key=lambda node: (self._disks[node] != HERE, node))
        listings = {node: self._listings.pop(node) for node in order}
        versions = await in_thread(lambda: merge.collect(self._made_there(listings), self._disks))
        if len(self._shared) > 1:
            versions = merge.without_copies(versions, dict(sorted(self._shared.items())))
        await self._ask_for_digests(merge.look_alikes(versions))
        labels = merge.label_hosts([host.host for host in self._job.hosts])
        layout, self._clashes = await in_thread(
            lambda: merge.lay_out(versions, self._digests, labels)
        )
        return layout

    def _made_there(self, listings: dict[int, list[Entry]]) -> dict[int, list[Entry]]:
        """If the target is a node's own folder, drop from its listing what earlier pulls wrote."""
        for node in (node for node in listings if self._disks[node] == HERE):
            is_pulled = self._target.pulled.is_unchanged
            listings[node] = [one for one in listings[node] if not is_pulled(one.name)]
        return listings

    async def _ask_for_digests(self, of: Iterable[Found]) -> None:
        names: dict[int, list[str]] = {}
        for node, entry in of:
            if (node, entry.name) not in self._digests:
                names.setdefault(node, []).append(entry.name)

        async def ask(number: int, link: Connection) -> None:
            for page in pages(names.get(number, [])):
                answer = await link.call(Digest(folder=self._folders[number], names=page))
                self._digests.update(((number, k), v) for k, v in answer["digests"].items())

        await self._on_each(ask)

    async def _choose(self, layout: Layout) -> dict[int, dict[str, Entry]]:
        """Choose the files to copy from each node, by their names here."""
        due: dict[int, dict[str, Entry]] = {}
        taken: set[str] = set()

        def sort_out(layout: Layout, differs: bool) -> Layout:
            alike = []
            for name, found in layout:
                if not differs and not self._is_free(name, found, taken):
                    continue
                try:
                    verdict, why = self._target.judge(name, found.entry, differs)
                except OSError as error:
                    self.tallies[found.node].problems[name] = f"cannot write it: {error.strerror}"
                    continue
                if verdict == "write" and self._may_be_another_nodes(name, found):
                    why = "a node that may have written the file that is here has not answered"
                    self.tallies[found.node].problems[name] = why
                elif verdict == "write":
                    due.setdefault(found.node, {})[name] = found.entry
                elif verdict == "compare":
                    alike.append((name, found))
                elif verdict == "conflict":
                    self._conflicts.append(f"{name}: {why}")
                else:
                    self._same += not found.entry.is_folder
            return alike

        alike = await in_thread(lambda: sort_out(layout, differs=False))
        paths = [f"{self._target.folder}/{name}" for name, _ in alike]
        ours, _ = await asyncio.gather(
            in_thread(lambda: [tree.digest(path) for path in paths]),
            self._ask_for_digests(found for _, found in alike),
        )
        others = [
            (name, found)
            for (name, found), digest in zip(alike, ours, strict=True)
            if digest is None or digest != self._digests.get((found.node, found.entry.name))
        ]
        self._same += len(alike) - len(others)
        await in_thread(lambda: sort_out(others, differs=True))
        for node, chosen in due.items():
            self.tallies[node].left = sum(entry.size for entry in chosen.values())
        return due

    def _may_be_another_nodes(self, name: str, found: Found) -> bool:
        """Whether the place belongs to a node of a lower rank, whose listing we lack."""
        is_behind = any(node not in self._disks for node in range(found.node))
        is_there = os.path.lexists(f"{self._target.folder}/{name}")
        return is_behind and is_there and name == found.entry.name

    def _is_free(self, name: str, found: Found, taken: set[str]) -> bool:
        """Whether `Target.judge` must decide. If not, the file is counted or reported here."""
        node, entry = found
        path = f"{self._target.folder}/{name}"
        # On a shared disk, only the node that writes a file can tell.
        notes = [self._notes[one] for one, disk in self._disks.items() if disk == self._disks[node]]
        if is_table(name) and any(entry.name in one.growing for one in notes):
            self._target.only_longer.add(name)
        if why := self._notes[node].conflicts.get(entry.name):
            self._lost[entry.name] = why
        elif self._disks[node] == HERE and name == entry.name and os.path.lexists(path):
            self._same += not entry.is_folder
        elif any(entry.name in one.unfinished for one in notes):
            self.tallies[node].problems[entry.name] = UNFINISHED
        elif name in taken:
            self._conflicts.append(f"{name}: another node's file has taken that name")
        elif not (entry.is_file or entry.is_folder) and (
            merge.leads_out(name, entry.link)
            or not f"{_follow(path, entry.link)}/".startswith(self._target.folder.rstrip("/") + "/")
        ):
            self._outward.append(f"{entry.name} -> {entry.link}")
        else:
            taken.add(name)
            return True
        return False

    async def _fetch(self, number: int, link: Connection, due: dict[str, Entry]) -> None:
        """Fetch the files. Remove finished ones from `due`, so that a reconnect skips them."""
        tally, target, writer = self.tallies[number], self._target, Writer(self._target.folder)
        theirs = {name: entry.name for name, entry in due.items()}

        def placed(piece: Piece, info: os.stat_result | None) -> None:
            target.note_written(piece.name, piece.crc, piece.mtime, info)
            del due[piece.name]

        def copied(batch: Batch) -> None:
            target.pulled.save()
            tally.add(batch)
            if self._full:
                raise self._full

        writer.objection, writer.on_placed = target.objection, placed
        try:
            async with self._busy:
                self._make_links(writer, tally, due)
                wanted = [
                    Wanted(name, one.size, one.mtime, writer.kept(name, one.size, one.mtime))
                    for name, one in due.items()
                ]
                tally.left = sum(one.size for one in wanted)
                if wanted and not self._full:
                    folder, is_strict = self._folders[number], self._notes[number].is_contested
                    source = read_from(link, folder, theirs.__getitem__, only_as_listed=is_strict)
                    tally.problems |= await copy(wanted, source, write_here(writer), copied)
        except DiskFull as error:
            self._full = error
        finally:
            writer.close()
        tally.left = 0

    def _make_links(self, writer: Writer, tally: Tally, due: dict[str, Entry]) -> None:
        for name in [name for name, entry in due.items() if not entry.is_file]:
            entry = due.pop(name)
            try:
                writer.make_link(name, entry.link)
                self._target.note_written(name, 0, 0)
                tally.files.add(name)
            except OSError as error:
                tally.problems[name] = writer.problem(name, error).why

    def _report(self) -> tuple[int, list[Notice]]:
        names = [host.host for host in self._job.hosts]
        report = []
        if here := [names[node] for node, disk in self._disks.items() if disk == HERE]:
            report.append(
                Notice("info", f"{fold_names(here)}: the job ran in the target folder itself")
            )
        same = f"; {count(self._same, 'file')} unchanged" if self._same else ""
        amount = describe_amount(self.tallies)
        report.append(Notice("info", f"copied {amount} to {self._target.folder}{same}"))
        if self._found and self._paths and not self._has_entries:
            text = f"the job has no output in {', '.join(sorted(self._found))}"
            hint = "pull leaves out what --sync sent; to name the folder to copy into, use --to DIR"
            report.append(Notice("warning", text, hint))
        if self._older:
            text = f"left out {count(self._older, 'file')} that the folder had before the job"
            report.append(
                Notice("info", text, "to get those too, name a PATH; a dot means the whole folder")
            )
        if self._later:
            report.append(Notice("info", f"left out {count(self._later, 'file')} of later jobs"))
        if self._clashes:
            lead = "nodes differ in these files; the others' versions are kept as HOST/NAME:"
            report.append(Notice("info", listing(lead, self._clashes, LINES_SHOWN)))
        if self._outward:
            lead = "left out links that lead out of the folder, to nothing that the job wrote:"
            hint = "to copy a link's target, name the link as a PATH"
            report.append(Notice("info", listing(lead, self._outward, LINES_SHOWN), hint))
        if self._lost:
            lead = f"{count(len(self._lost), 'conflict')}; these files are no longer this job's:"
            lines = [f"{name}: {why}" for name, why in self._lost.items()]
            hint = "to get what is there now, pull the job that wrote it"
            report.append(Notice("error", listing(lead, lines), hint))
        if error := self._target.pulled.save_error:
            text = f"cannot record which files were pulled ({error.strerror})"
            report.append(
                Notice("warning", f"{text}, so a later pull will not replace these files")
            )
        if self._conflicts:
            lead = (
                f"{count(len(self._conflicts), 'conflict')}; these local files were not replaced:"
            )
            hint = "use --overwrite to replace files (not folders), or --to DIR to pull elsewhere"
            report.append(Notice("error", listing(lead, self._conflicts, 1000), hint))
        if self._disks and (missing := [path for path in self._paths if path not in self._found]):
            text = f"the job's folder has no {', '.join(missing)}"
            report.append(Notice("error", text, f"see `sshlaunch exec --in {self._job.in_job} ls`"))
        if self._full:
            report.append(Notice("error", listing(self._full.message, []), self._full.hint))
        code, failures = describe_failures(list(zip(names, self.tallies, strict=True)))
        return code or int(any(one.level == "error" for one in report)), report + failures


def _inside(path: str, folders: Sequence[str]) -> str:
    relative = os.path.normpath(path)
    for folder in folders if os.path.isabs(path) else ():
        if f"{relative}/".startswith(f"{folder}/"):
            return os.path.relpath(relative, folder)
    if not path or os.path.isabs(relative) or relative.split("/")[0] == "..":
        raise InputError(
            f"{path!r} is not inside the job's folder, {folders[0]}",
            "give a path that starts from that folder, such as ckpt",
        )
    return relative


def _follow(path: str, link: str) -> str:
    return os.path.realpath(os.path.join(os.path.dirname(path), link))
