"""The launcher's side of --sync: sends each node the files that it lacks."""

from __future__ import annotations

import os
import re
import time
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from sshlaunch.coordinator.agents.node import Node
from sshlaunch.coordinator.launch.filetree import scan
from sshlaunch.errors import Refused
from sshlaunch.notice import Notice, Say, count, fold_by_text
from sshlaunch.spec.units import format_size
from sshlaunch.tasks import in_thread

BATCH_BYTES = 1 << 20
PROGRESS_SECONDS = 2.0


class Sync:
    def __init__(self, folder: str, say: Say) -> None:
        self._root = Path(folder)
        plain = re.sub(r"[^\w.-]", "_", self._root.name, flags=re.ASCII)[:40]
        self._name = f"{plain}-{zlib.crc32(os.fsencode(folder)):08x}"
        self._say = say
        self._files: dict[str, str] = {}
        self._folders: list[str] = []
        self._sent = self._total = 0
        self._reported = 0.0
        self._findings: dict[Node, list[Notice]] = {}

    async def scan(self) -> None:
        self._files, self._folders, outward = await in_thread(lambda: scan(self._root))
        if outward:
            text = f"--sync does not follow links, and {', '.join(outward[:5])} would lead nowhere"
            self._say(Notice("warning", text, "launch from a folder that holds the targets too"))

    async def send_to(self, node: Node) -> str:
        """Returns the copy's folder on the node."""
        offer = await node.agent.call(
            {"op": "offer_files", "name": self._name, "files": self._files}
        )
        self._reported = self._reported or time.monotonic()
        try:
            paths = [self._root / name for name in offer["wanted"]]
            size = await in_thread(lambda: sum(path.lstat().st_size for path in paths))
            self._total += size
            batches = self._batches(offer["wanted"])
            while batch := await in_thread(lambda: next(batches, None)):
                pieces, data = batch
                await node.agent.call({"op": "put_files", "pieces": pieces, "data": data})
                self._progress(len(data))
        except OSError as error:
            raise Refused(f"--sync: {error.filename}: {error.strerror}") from None
        kept = (await node.agent.call({"op": "commit_files", "folders": self._folders}))["kept"]
        sent = f"synced {count(len(offer['wanted']), 'file')} ({format_size(size)})"
        findings = [Notice("info", f"{sent}; the job's outputs stay in {offer['folder']}")]
        if offer["diverted"]:
            text = (
                "a job is running in the usual copy, so this one has another, without its outputs"
            )
            findings.append(Notice("warning", text))
        if kept:
            names = ", ".join(kept[:5]) + (f" and {len(kept) - 5} more" if kept[5:] else "")
            text = (
                f"not overwriting {names}: made or changed on the node; remove it there to sync it"
            )
            findings.append(Notice("warning", text))
        self._findings[node] = findings
        return offer["folder"]

    def report(self, nodes: Sequence[Node]) -> None:
        for level in ("info", "warning"):
            found = (
                (n.name, one) for n in nodes for one in self._findings[n] if one.level == level
            )
            for line in fold_by_text((name, notice.text) for name, notice in found):
                self._say(Notice(level, line))

    def _progress(self, size: int) -> None:
        self._sent += size
        if time.monotonic() - self._reported > PROGRESS_SECONDS:
            self._reported = time.monotonic()
            done = f"{format_size(self._sent)} of {format_size(self._total)}"
            self._say(Notice("info", f"syncing: {done}"))

    def _batches(self, names: list[str]) -> Iterator[tuple[list[tuple[int, int]], bytes]]:
        pieces, data = [], bytearray()
        for number, name in enumerate(names):
            for block in self._read(name):
                pieces.append((number, len(block)))
                data += block
                if len(data) >= BATCH_BYTES:
                    yield pieces, bytes(data)
                    pieces, data = [], bytearray()
        if pieces:
            yield pieces, bytes(data)

    def _read(self, name: str) -> Iterator[bytes]:
        """At least one block, so that an empty file is made too."""
        if self._files[name].startswith("l"):
            yield os.fsencode(os.readlink(self._root / name))
            return
        with (self._root / name).open("rb") as file:
            yield file.read(BATCH_BYTES)
            yield from iter(lambda: file.read(BATCH_BYTES), b"")
