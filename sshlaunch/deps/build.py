"""Builds an environment on nodes, once for each disk. What they cannot fetch is sent to them."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from sshlaunch.deps.inputs import Toml
from sshlaunch.deps.lock import read_lock, sources_of
from sshlaunch.deps.scratch import scratch_folder
from sshlaunch.deps.supply import Supply, pack, uv_name
from sshlaunch.hosts.copier import Progress, read_here
from sshlaunch.hosts.node import try_on_all
from sshlaunch.hosts.session import HostSession
from sshlaunch.hosts.sharing import SharingTest
from sshlaunch.hosts.spread import Spread
from sshlaunch.notice import Notice, Say, count
from sshlaunch.spec.model import Host, JobSpec
from sshlaunch.spec.ranges import fold_names
from sshlaunch.spec.units import format_duration
from sshlaunch.ssh.base import Dialer
from sshlaunch.tasks import in_thread
from sshlaunch.wire.copy import Wanted
from sshlaunch.wire.errors import LaunchError, Refused
from sshlaunch.wire.folder import BuildEnvironment, Platform, PrepareBuild

FIRST_NEWS_SECONDS, NEWS_SECONDS = 3.0, 15.0
GATHER_SECONDS = 1.0


@dataclass(eq=False)
class _Node:
    session: HostSession
    platform: Platform
    staging: str = ""  # the folder for what we send
    has: set[str] = field(default_factory=set)  # the files that it has been sent earlier
    unreached: list[Toml] = field(default_factory=list)  # packages
    needs: list[str] = field(default_factory=list)  # files that the build will use
    is_first: bool = True  # of the nodes that are alike and share the disk

    @property
    def name(self) -> str:
        return self.session.name


class Build:
    def __init__(self, spec: JobSpec, dialer: Dialer, say: Say) -> None:
        self._spec, self._dialer, self._say = spec, dialer, say
        self._lock = read_lock(spec.deps_name or "")
        self._sharing = SharingTest()
        self._claimed: set[tuple[int, str, int, bool]] = set()
        self._files: dict[str, Path] = {}  # to send, by name
        self._cores = asyncio.Semaphore(os.cpu_count() or 1)
        self._doing = "connecting"

    async def run(self, hosts: Sequence[tuple[Host, Platform]]) -> list[LaunchError | None]:
        nodes = [_Node(HostSession.of(self._spec, self._dialer, one[0]), one[1]) for one in hosts]
        errors: dict[_Node, LaunchError | None] = dict.fromkeys(nodes)
        news = asyncio.create_task(self._tell_of_progress(nodes))
        try:
            async with scratch_folder() as folder:
                prepared = await try_on_all(nodes, lambda one: self._prepare(one, nodes.index(one)))
                errors.update(zip(nodes, prepared, strict=True))
                ready = [node for node in nodes if not errors[node]]
                await self._fetch(ready, folder)
                self._doing = "installing"
                source, progress = (
                    read_here(lambda name: str(self._files[name])),
                    Progress("uploading packages", self._say),
                )
                firsts = [node for node in ready if node.is_first]
                with contextlib.closing(
                    Spread(self._spec, source, len(firsts), GATHER_SECONDS)
                ) as spread:
                    built = await try_on_all(firsts, lambda one: self._build(one, spread, progress))
                    errors.update(zip(firsts, built, strict=True))
                others = [node for node in ready if not node.is_first]  # they find it built
                errors.update(zip(others, await try_on_all(others, self._install), strict=True))
        finally:
            news.cancel()
            await asyncio.gather(*(node.session.leave() for node in nodes))
        return list(errors.values())

    async def _tell_of_progress(self, nodes: Sequence[_Node]) -> None:
        began, packages = time.monotonic(), count(len(self._lock.packages), "package")
        hosts = fold_names(node.name for node in nodes)
        self._say(Notice("verbose", f"{hosts}: building {self._spec.deps_name}, with {packages}"))
        await asyncio.sleep(FIRST_NEWS_SECONDS)
        while True:
            took = format_duration(round(time.monotonic() - began))
            text = f"{hosts}: building an environment of {packages}: {self._doing}, after {took}"
            self._say(Notice("info", text))
            await asyncio.sleep(NEWS_SECONDS)

    async def _prepare(self, node: _Node, number: int) -> None:
        samples = {_server(one): one["url"] for p in self._lock.packages for one in _on_the_web(p)}
        root = node.session.host.sync_root or self._spec.sync_root
        found = await node.session.call(PrepareBuild(root=root, urls=list(samples.values())))
        reached = {server for server, url in samples.items() if url in found["reached"]}
        node.staging, node.has = found["staging"], set(found["files"])
        node.unreached = [
            package
            for package in self._lock.packages
            if not all(
                one in _on_the_web(package) and _server(one) in reached
                for one in sources_of(package)
            )
        ]
        disk = await self._sharing.claim(node.session.link, found["tools"], number)
        platform = node.platform
        kind = disk, platform["arch"], platform["glibc"], self._lock.python in platform["pythons"]
        node.is_first = kind not in self._claimed
        self._claimed.add(kind)

    async def _fetch(self, nodes: Sequence[_Node], top: Path) -> None:
        """Get each node's `needs`. Nodes that are alike need the same."""
        self._doing, alike = "downloading them here for the nodes", dict[object, list[_Node]]()
        for node in nodes:
            names = tuple(one["name"] for one in node.unreached)
            alike.setdefault((node.platform["arch"], node.platform["glibc"], names), []).append(
                node
            )
        for number, group in enumerate(alike.values()):
            folder, platform = top / str(number), group[0].platform
            folder.mkdir()
            supply, uv = Supply(self._spec, self._lock, platform, folder), uv_name(platform)
            if any(uv not in node.has for node in group):
                self._files[uv] = await supply.uv()
            python = f"python-{self._lock.python}-{platform['arch']}-{platform['glibc']}.tar.gz"
            without = [one for one in group if self._lock.python not in one.platform["pythons"]]
            if without and python not in self._files:
                self._files[python] = await supply.python()
            wheels = await supply.wheels(group[0].unreached) if group[0].unreached else {}
            new = [one for one in wheels if any(one not in node.has for node in group)]
            await asyncio.gather(*(self._pack(wheels[one], folder / one) for one in new))
            self._files |= {name: folder / name for name in new}
            for node in group:
                node.needs = [uv, *[python] * (node in without), *wheels]

    async def _pack(self, package: Path, wheel: Path) -> None:
        async with self._cores:
            await in_thread(lambda: pack(package, wheel))

    async def _build(self, node: _Node, spread: Spread, progress: Progress) -> None:
        lacking = {name: self._files[name] for name in node.needs if name not in node.has}
        sizes = await in_thread(lambda: {name: os.stat(path) for name, path in lacking.items()})
        wanted = [Wanted(name, info.st_size, info.st_mtime_ns) for name, info in sizes.items()]
        progress.total += sum(one.size for one in wanted)
        link, host = node.session.link, node.session.host
        for name, why in (
            await spread.copy(link, host, node.staging, wanted, progress.note)
        ).items():
            raise Refused(f"--deps: {name} has not arrived: {why}")
        await self._install(node)

    async def _install(self, node: _Node) -> None:
        host, lock = node.session.host, self._lock
        reached = [one for one in lock.packages if one not in node.unreached]
        request = BuildEnvironment(
            root=host.sync_root or self._spec.sync_root,
            name=self._spec.deps_name or "",
            version=lock.python,
            python=host.python or self._spec.python,
            pylock=lock.as_toml(reached) if reached else "",
            files=node.needs,
            staging=node.staging,
        )
        await node.session.link.call(request)


def _on_the_web(package: Toml) -> list[Toml]:
    """Return its files that a node may be able to download. A node need not have git."""
    sources = [] if "vcs" in package else sources_of(package)
    return [one for one in sources if one.get("url", "").startswith(("http:", "https:"))]


def _server(source: Toml) -> str:
    return str(urlsplit(source["url"]).netloc)
