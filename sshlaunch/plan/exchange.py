"""Which outputs go to which nodes before a start, so that a folder looks shared. No I/O.

Since the last start, a name was:

    written on one node   every node gets it
    written on several    each keeps its own, from then on. One with none gets the lowest rank's
    deleted on a node     it does not come back there, and our copies of it go

Only a copy is ever removed. What a job wrote is replaced only by a later version of it.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sshlaunch.files.project import CONFIG_ENDINGS
from sshlaunch.files.tree import is_log, is_table
from sshlaunch.wire.share import Item

BLOCK = 4096
SLACK = 1 << 18  # for folders, and for our own notes
SMALL = 1 << 20
_NUMBERED_CHECKPOINT = re.compile(r"(?i).*(step|ckpt|checkpoint|iter|epoch)\D*\d.*")

_CHECKPOINT_ENDINGS = (".pt", ".pth", ".ckpt", ".safetensors", ".bin", ".distcp")
_THERE = ("copy", "pushed", "own")  # of versions from one start, the last of these is the latest

Holders = Mapping[int, Item]  # by position in the list of disks


class Disk(NamedTuple):
    """A folder that one node has, or several. Lists of them are in rank order."""

    items: Mapping[str, Item]
    free: int = 1 << 62
    last_exchange: float = 0.0
    only_gives: bool = False  # the job does not run there
    heir: int | None = None  # the disk of the spare that takes its rank


@dataclass
class Changes:
    """What one disk is to do."""

    per_node: list[str] = field(default_factory=list)  # newly so
    leaving: dict[str, Item | None] = field(default_factory=dict)
    deleted: dict[str, Item] = field(default_factory=dict)  # by others. Its own file stays
    set_aside: list[str] = field(default_factory=list)
    coming: dict[str, tuple[int, Item]] = field(default_factory=dict)  # with its source
    left_out: list[str] = field(default_factory=list)  # files and folders that do not fit
    needed: int = 0  # if not 0, even the newest do not fit, and need this many bytes
    room: int = 0
    older: list[str] = field(default_factory=list)  # checkpoints that only others have saved again
    differing: list[str] = field(default_factory=list)  # those, and any that we cannot date
    has_unique: bool = False  # it has outputs, other than logs, that not all others get


class Verdict(NamedTuple):
    is_per_node: bool
    source: int | None  # the disk with the version for those that have none
    is_lasting: bool = False  # it is per node from now on, and not only while we cannot tell


def judge(name: str, holders: Holders) -> Verdict:
    live = {n: one for n, one in holders.items() if one.kind in _THERE and one.start >= 0}
    # Equal files were written once, and copied by hand. But logs may be equal by chance.
    writes = {(one.kind, one.start, n if is_log(name) else one.version) for n, one in live.items()}
    times = Counter((kind, start) for kind, start, _ in writes if kind != "copy")
    # Of files from before any known start we cannot tell, until one node writes such a file again.
    is_known = any(start for _, start in times)
    is_per_node = any(one.is_per_node for one in holders.values()) or any(
        number > 1 and (start or not is_known) for (_, start), number in times.items()
    )
    gone = [one for one in holders.values() if one.kind == "gone"]
    live = {n: one for n, one in live.items() if not _is_deleted(one, gone, is_per_node)}
    if is_per_node:
        is_known = is_log(name) or any(one.start > 0 or one.is_per_node for one in holders.values())
        lowest = min(live, key=lambda n: (live[n].kind == "copy", n), default=None)
        return Verdict(True, lowest, is_known and len(gone) < len(holders))
    order = {n: (one.start, _THERE.index(one.kind), one.mtime) for n, one in live.items()}
    return Verdict(False, max(live, key=order.__getitem__, default=None))


def plan_exchange(disks: Sequence[Disk]) -> list[Changes]:
    changes = [Changes() for _ in disks]
    by_name = holders_by_name(disks)
    sources: dict[str, tuple[int, Item]] = {}
    for name, holders in by_name.items():
        if any(one.kind == "open" for one in holders.values()):
            continue
        verdict = judge(name, holders)
        if verdict.source is not None:
            sources[name] = verdict.source, holders[verdict.source]
        for number, disk in enumerate(disks):
            if number in holders and verdict.is_lasting and not holders[number].is_per_node:
                changes[number].per_node.append(name)
            if not disk.only_gives:
                _plan_name(name, holders, verdict, number, disks, changes[number])
    for disk, own in zip(disks, changes, strict=True):
        _drop_what_is_blocked(disk, own)
    for number, own in enumerate(changes):
        if own.coming:
            _fit(number, disks[number], own, sources)
    for name, holders in by_name.items():
        for number in _sole_holders(name, holders, sources.get(name), disks, changes):
            changes[number].has_unique = True
    return changes


def holders_by_name(disks: Sequence[Disk]) -> dict[str, dict[int, Item]]:
    by_name: dict[str, dict[int, Item]] = {}
    for number, disk in enumerate(disks):
        for name, item in disk.items.items():
            by_name.setdefault(name, {})[number] = item
    return by_name


def _is_deleted(item: Item, gone: Sequence[Item], is_per_node: bool) -> bool:
    return any(
        (one.start >= item.start and one.version == item.version and item.kind == "copy")
        if is_per_node
        else one.start > item.start or (one.start == item.start and one.version == item.version)
        for one in gone
    )


def _plan_name(
    name: str, holders: Holders, verdict: Verdict, number: int, disks: Sequence[Disk], own: Changes
) -> None:
    item, source = holders.get(number), verdict.source
    is_per_node = verdict.is_lasting
    if item and item.is_per_node and all(one.kind == "gone" for one in holders.values()):
        own.leaving[name] = item._replace(is_per_node=False)  # the name begins anew
        return
    former = next((n for n in holders if disks[n].heir == number), None)
    inherits = former is not None and holders[former].kind == "own"
    if inherits and former is not None and (verdict.is_per_node or source == former):
        source = former
    elif verdict.is_per_node and item and item.kind != "copy":
        starts = _starts_of_other_saves(name, item, holders)
        own.older += [name] * any(start > item.start for start in starts)
        own.differing += [name] * any(start > item.start or not start for start in starts)
        return
    if source is None:
        gone = [one for one in holders.values() if one.kind == "gone"]
        latest = max(gone, key=lambda one: one.start, default=None)
        if latest and len(gone) == len(holders):
            latest = latest._replace(is_per_node=False)
        # One that never had the name remembers too, since the node that deleted it may leave.
        if item.kind == "copy" if item else latest:
            own.leaving[name] = latest
        elif item and latest and item.kind != "gone":
            own.deleted[name] = latest
        return
    wanted = holders[source]
    if item and item.kind in _THERE and item.version == wanted.version:
        return
    kind = "own" if source == former and inherits else "copy"
    own.coming[name] = source, wanted._replace(kind=kind, is_per_node=is_per_node)  # type: ignore[arg-type]
    # The later version was not made from this one, if this one has never been exchanged.
    if item and item.kind == "own" and not 0 < item.start < disks[number].last_exchange:
        own.set_aside.append(name)


def _starts_of_other_saves(name: str, item: Item, holders: Holders) -> list[float]:
    """When other nodes saved their versions of this file, if it is a checkpoint."""
    if item.kind == "gone" or not name.endswith(_CHECKPOINT_ENDINGS):
        return []
    return [
        one.start for one in holders.values() if one.kind == "own" and one.version != item.version
    ]


def _above(name: str) -> Iterator[str]:
    while name := name.rpartition("/")[0]:
        yield name


def _drop_what_is_blocked(disk: Disk, own: Changes) -> None:
    """A node keeps a file where another has a folder of that name, and the other way round."""
    if not own.coming:
        return
    staying = {
        k: one for k, one in disk.items.items() if one.kind != "gone" and k not in own.leaving
    }
    files = {name for name, one in staying.items() if one.is_file or one.link}
    folders = {folder for name in staying for folder in _above(name)} | (staying.keys() - files)
    for name, (_, item) in sorted(own.coming.items()):
        is_folder = not (item.is_file or item.link)
        if files.intersection(_above(name)) or name in (files if is_folder else folders):
            del own.coming[name]
        elif not is_folder:
            files.add(name)
    own.set_aside = [name for name in own.set_aside if name in own.coming]


def group_of(name: str) -> str:
    """Return the checkpoint that the file is part of. Half a checkpoint would be of no use."""
    folders, last = list(_above(name))[::-1], os.path.basename(name)
    for folder in folders:
        if _NUMBERED_CHECKPOINT.fullmatch(os.path.basename(folder)):
            return folder
    if not folders or _NUMBERED_CHECKPOINT.fullmatch(last) or _is_note(name):
        return name
    is_numbered = re.search(r"\d", last) and not re.search(r"\d", os.path.basename(folders[-1]))
    return (
        name if is_numbered and not re.search(r"(?i)rank|shard|distcp|-of-", last) else folders[-1]
    )


def _is_note(name: str) -> bool:
    """Whether the file is written beside checkpoints, and so does not make them old."""
    is_pointer = os.path.basename(name).startswith("latest")
    return is_log(name) or is_table(name) or name.endswith(CONFIG_ENDINGS) or is_pointer


def _size(item: Item) -> int:
    return -(-max(item.size, 0) // BLOCK) * BLOCK


def _fit(number: int, disk: Disk, own: Changes, sources: Mapping[str, tuple[int, Item]]) -> None:
    """Keep to the disk's room, newest first. Room for the job's next checkpoint stays free."""
    groups: dict[str, list[str]] = {}
    for name in sorted(
        sources, key=lambda k: (sources[k][1].start, sources[k][1].mtime), reverse=True
    ):
        groups.setdefault(group_of(name), []).append(name)
    newest: dict[int, str] = {}  # by source
    latest = None
    for group, names in groups.items():
        for source, item in (sources[name] for name in names if not _is_note(name)):
            latest = item.start if latest is None else latest
            if item.start == latest and item.is_file:
                newest.setdefault(source, group)
    own_sizes = (sources[name] for name in groups.get(newest.get(number, ""), ()))
    headroom = sum(_size(item) for source, item in own_sizes if source == number)
    wanted = {name: _size(item) for name, (_, item) in own.coming.items()}
    own.coming = {
        name: own.coming[name] for names in groups.values() for name in names if name in wanted
    } | own.coming
    if sum(wanted.values()) + headroom + SLACK <= disk.free:
        return
    # A copy may go if it is stale, or if the node that wrote it still has it.
    copies = {
        name: _size(item)
        for name, item in disk.items.items()
        if item.kind == "copy"
        and (
            name in wanted
            or name in own.leaving
            or (name in sources and sources[name][1].kind == "own")
        )
    }
    sizes = {**{k: size for k, size in copies.items() if k not in own.leaving}, **wanted}
    costs = {group: sum(sizes.get(name, 0) for name in names) for group, names in groups.items()}
    small_notes = (group for group in groups if _is_note(group) and costs[group] <= SMALL)
    required = {*newest.values(), *small_notes}
    own.room = disk.free + sum(copies.values())
    left = own.room - sum(costs[group] for group in required)
    if left < 0:
        own.needed = own.room - left
        return
    left -= headroom + SLACK
    for group in (group for group in groups if costs[group] and group not in required):
        if costs[group] <= left:
            left -= costs[group]
            continue
        own.left_out.append(group)
        for name in groups[group]:
            own.coming.pop(name, None)
            if name in copies:
                own.leaving.setdefault(name, None)
    own.leaving |= {name: None for name in copies if name in wanted}
    own.set_aside = [name for name in own.set_aside if name in own.coming]


def _sole_holders(
    name: str,
    holders: Holders,
    source: tuple[int, Item] | None,
    disks: Sequence[Disk],
    changes: Sequence[Changes],
) -> Iterator[int]:
    """Yield the disks whose version of this output some other disk of the job will lack."""
    versions = {}
    for number, (disk, own) in enumerate(zip(disks, changes, strict=True)):
        item = own.coming[name][1] if name in own.coming else holders.get(number)
        if not disk.only_gives:
            versions[number] = None if name in own.leaving and name not in own.coming else item
    is_alike = (
        len({item and item.kind != "gone" and item.version for item in versions.values()}) == 1
    )
    if source and not (is_alike and len(versions) > 1) and not is_log(name):
        yield from (number for number, item in versions.items() if item and item.kind == "own")
