"""`push`: copies files and folders to every host."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import stat
from collections import defaultdict
from collections.abc import Callable, Sequence

from sshlaunch.files.disk import write_json
from sshlaunch.files.tree import digest, walk
from sshlaunch.hosts.connection import Connection
from sshlaunch.hosts.copier import pages, read_here
from sshlaunch.hosts.session import HostSession, sessions_to
from sshlaunch.hosts.sharing import SharingTest
from sshlaunch.hosts.spread import Spread
from sshlaunch.notice import Notice, Say, count, fold_by_text
from sshlaunch.paths import pushed_path
from sshlaunch.plan.folders import folders_to_make, workdirs
from sshlaunch.remote.reconnect import SILENCE_SECONDS, persist
from sshlaunch.remote.tally import Tally, describe_amount, describe_failures, printable
from sshlaunch.spec.model import JobSpec
from sshlaunch.tasks import in_thread, join
from sshlaunch.wire.copy import Entry, Locate, MakeFolder, Needs, Offer, Problem, Wanted
from sshlaunch.wire.errors import InputError, LaunchError, Refused

GATHER_SECONDS = 5.0  # how long hosts wait for each other's logins, to get the same upload


class Sources:
    """The files and folders to copy. For a single folder, names are relative to that folder."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.problems: list[Problem] = []
        self.live_links: list[str] = []  # links that stay as they are, and work here
        self._paths: dict[str, str] = {}  # name at the destination -> local path
        for path in paths:
            try:
                mode = os.stat(path).st_mode
            except OSError as error:
                raise InputError(f"cannot push {path}: {error.strerror}") from None
            if not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
                raise InputError(f"cannot push {path}: it is neither a file nor a folder")
            name = os.path.basename(path.rstrip("/"))
            is_content = name in ("", ".", "..")  # as with cp, `data/.` is what the folder holds
            for one in sorted(os.listdir(path)) if is_content and paths[1:] else [name]:
                self._add(one, os.path.join(path, one) if one != name else path)
        self.is_lone = len(paths) == 1
        self.is_lone_folder = self.is_lone and stat.S_ISDIR(mode)
        self.lone_name = "" if is_content else name
        self.lone_path = os.path.abspath(paths[0])
        self.folder_mode = mode & 0o777 | 0o700 if self.is_lone_folder else 0o777

    def scan(self) -> list[Entry]:
        roots = {"": self.lone_path} if self.is_lone_folder else self._paths
        trees = {path: name for name, path in roots.items()}

        def follows(path: str, name: str) -> bool:
            """An absolute link to a folder may well be for a disk that the hosts have too."""
            stays = os.path.isabs(os.readlink(path)) and os.path.isdir(path)
            self.live_links += [name] * stays
            return not stays

        walks = (walk(path, name, self.problems, trees, follows) for name, path in roots.items())
        return list(itertools.chain.from_iterable(walks))

    def path_of(self, name: str) -> str:
        if self.is_lone:
            return f"{self.lone_path}/{name}" if self.is_lone_folder else self.lone_path
        first, slash, rest = name.partition("/")
        return self._paths[first] + slash + rest

    def _add(self, name: str, path: str) -> None:
        other = self._paths.setdefault(name, path)
        if os.path.abspath(other) != os.path.abspath(path):
            raise InputError(
                f"{other} and {path} would both become {name}", "push them to different folders"
            )


class Push:
    def __init__(
        self, spec: JobSpec, sources: Sequence[str], dest: str, overwrite: bool, say: Say
    ) -> None:
        if not dest:
            raise InputError("DEST is empty", "if it came from a shell variable, that was unset")
        if dest.partition(":")[1] and any(dest.startswith(one.host + ":") for one in spec.hosts):
            raise InputError(
                f"DEST is a path, and {dest} names a host", "choose hosts with -w or -i"
            )
        self.tallies = [Tally() for _ in spec.hosts]
        self._spec, self._dest, self._overwrite, self._say = spec, dest, overwrite, say
        self._sources = Sources(sources)
        self._sharing = SharingTest()
        self._spread = Spread(
            spec, read_here(self._sources.path_of), len(spec.hosts), GATHER_SECONDS
        )
        self._awaited = set(range(len(spec.hosts)))  # by the spread
        self._disks: dict[int, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._served: dict[int, str] = {}  # by disk: the host through which it got the files
        self._digests: dict[str, str] = {}
        self._has_dest: dict[int, bool | None] = {}  # by host; None if it failed or does not matter
        self._all_located = asyncio.Event()
        self._outcomes: list[tuple[str, str]] = []

    async def run(self) -> tuple[int, list[Notice]]:
        """The exit status and the report."""
        self._scan = asyncio.create_task(in_thread(self._sources.scan))
        async with sessions_to(self._spec, self._spec.hosts, SILENCE_SECONDS) as sessions:
            sessions[0].dialer.say = self._say
            with contextlib.closing(self._spread):
                await asyncio.gather(*map(self._push_to, itertools.count(), sessions))
        named = [(one.name, tally) for one, tally in zip(sessions, self.tallies, strict=True)]
        code, failures = describe_failures(named)
        return code, [*(Notice("info", one) for one in fold_by_text(self._outcomes)), *failures]

    async def _push_to(self, number: int, session: HostSession) -> None:
        tally, say = self.tallies[number], self._say
        try:
            target = await persist(session, tally, say, lambda: self._locate(number, session))
            outcome = await persist(
                session, tally, say, lambda: self._copy(number, session, *target)
            )
            self._outcomes.append((session.name, printable(outcome)))
        except LaunchError as error:
            tally.error = error
        self._located(number, None)
        self._stop_waiting_for(number)
        tally.left = 0

    def _stop_waiting_for(self, number: int) -> None:
        if number in self._awaited:
            self._awaited.remove(number)
            self._spread.skip()

    async def _locate(self, number: int, session: HostSession) -> tuple[str, str | None]:
        """The folder to write in, and the name that a lone file gets there."""
        sources, dest = self._sources, self._dest
        found = await session.link.call(
            Locate(
                path=dest,
                folders=workdirs(self._spec, session.host),
                to_make=folders_to_make(self._spec, session.host),
                home=self._spec.origin.home,
            )
        )
        path = found["path"]
        must_be_folder = os.path.basename(dest) in ("", ".", "..", "~")
        if not sources.is_lone:
            if not (must_be_folder or found["is_folder"]):
                raise Refused(f"{path} is not a folder", "end DEST with / to have it made")
            return path, None
        if not sources.is_lone_folder:
            is_inside = must_be_folder or found["is_folder"]
            return (path, sources.lone_name) if is_inside else os.path.split(path)
        if must_be_folder or not await self._is_the_copy(number, path, found["is_folder"]):
            path = os.path.normpath(os.path.join(path, sources.lone_name))
        return path, None

    def _located(self, number: int, has_dest: bool | None) -> None:
        self._has_dest.setdefault(number, has_dest)
        if len(self._has_dest) == len(self.tallies):
            self._all_located.set()

    async def _is_the_copy(self, number: int, path: str, exists: bool) -> bool:
        """Whether DEST itself becomes the copy of the folder.

        As with cp, a folder goes inside a DEST that exists. But a repeated push must not nest.
        """
        note = pushed_path(self._sources.lone_path, path)
        if os.path.basename(path) == self._sources.lone_name or os.path.exists(note):
            self._located(number, None)
            return True
        self._located(number, exists)
        await self._all_located.wait()
        if {True, False} <= set(self._has_dest.values()):
            source, dest = self._sources.lone_name, self._dest
            raise Refused(
                f"{dest} exists on some hosts only, so the files would go to different places",
                f"name {source} {dest}/ to make {dest}/{source}, or {source}/. {dest}/ to fill it",
            )
        if not exists:
            with contextlib.suppress(OSError):
                write_json(note, None)
        return not exists

    async def _copy(self, number: int, session: HostSession, folder: str, name: str | None) -> str:
        tally, link = self.tallies[number], session.link
        await link.call(MakeFolder(folder=folder, mode=self._sources.folder_mode))
        disk = await self._sharing.claim(link, folder, number)
        entries = await join(self._scan)
        if name:
            entries = [entry._replace(name=name) for entry in entries]
        if disk == number:
            tally.left = sum(entry.size for entry in entries)
        if self._disks[disk].locked():
            self._stop_waiting_for(number)
        # Hosts that share a disk take turns, so all but the first find that nothing is missing.
        async with self._disks[disk]:
            tally.problems = {one.name: one.why for one in self._sources.problems}
            wanted = await self._offer(link, tally, folder, entries)
            tally.left = sum(one.size for one in wanted)
            self._awaited.discard(number)
            tally.problems |= await self._spread.copy(link, session.host, folder, wanted, tally.add)
            through = self._served.setdefault(disk, session.name)
        where = os.path.join(folder, name) if name else folder
        files = {entry.name for entry in entries if not entry.is_folder}
        below = tuple(f"{name}/" for name in tally.problems)
        same = sum(not one.startswith(below) for one in files - tally.files - tally.problems.keys())
        if not tally.files and through != session.name:
            return f"shares {where} with {through}"
        unchanged = f"; {count(same, 'file')} unchanged" if same else ""
        return f"copied {describe_amount([tally])} to {where}{unchanged}"

    async def _offer(
        self, link: Connection, tally: Tally, folder: str, entries: list[Entry]
    ) -> list[Wanted]:
        wanted: list[Wanted] = []
        for page in pages(entries):
            digests: dict[str, str] = {}
            while page:
                offer = Offer(
                    folder=folder,
                    entries=page,
                    digests=digests,
                    live_links=self._sources.live_links,
                    overwrite=self._overwrite,
                )
                needs = await link.call(offer)
                _require_offered(needs, page)
                wanted += map(Wanted._make, needs["wanted"])
                tally.problems.update((name, why) for name, why, _ in needs["problems"])
                tally.files.update(needs["links"])
                doubtful = set() if digests else set(needs["doubtful"])
                digests = await in_thread(self._digest_all(doubtful)) if doubtful else {}
                page = [entry for entry in page if entry.name in doubtful]
        return wanted

    def _digest_all(self, names: set[str]) -> Callable[[], dict[str, str]]:
        def digest_all() -> dict[str, str]:
            paths = {name: self._sources.path_of(name) for name in names}
            for path in set(paths.values()) - self._digests.keys():
                self._digests[path] = digest(path) or ""
            return {name: self._digests[path] for name, path in paths.items()}

        return digest_all


def _require_offered(needs: Needs, offered: list[Entry]) -> None:
    """Refuse a file that was not offered, so that a node cannot read any file of the launcher."""
    names = {entry.name for entry in offered if entry.is_file}
    if not names.issuperset([*(one[0] for one in needs["wanted"]), *needs["doubtful"]]):
        raise Refused("it asked for a file that was not offered")
