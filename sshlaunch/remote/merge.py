"""Merges the outputs of several nodes into one tree, and checks their file names. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from sshlaunch.files.disk import OURS
from sshlaunch.plan.exchange import Disk, holders_by_name, judge
from sshlaunch.wire.copy import Entry
from sshlaunch.wire.share import Item


class Found(NamedTuple):
    node: int
    entry: Entry


Versions = dict[str, list[Found]]
Digests = Mapping[tuple[int, str], str]  # by node and name


def objection(entry: Entry) -> str | None:
    """Return the reason why a node's entry is refused, or None."""
    parts = entry.name.split("/")
    if "\0" in entry.name or {"", ".", ".."}.intersection(parts) or parts[-1].startswith(OURS):
        return "that name leads out of the folder"
    return None


def leads_out(name: str, link: str) -> bool:
    """Whether a link may lead out of the folder. `name/..` counts, as `name` may be a link."""
    parts = [part for part in link.split("/") if part not in ("", ".")]
    up = parts.count("..")
    return link.startswith("/") or "\0" in link or ".." in parts[up:] or up > name.count("/")


def collect(listings: Mapping[int, Sequence[Entry]], disks: Mapping[int, int]) -> Versions:
    """Map each name to the files that have it. A file on a shared disk is listed only once."""
    versions: Versions = {}
    for node, entries in listings.items():
        for entry in entries:
            known = versions.setdefault(entry.name, [])
            for other in known:
                if (disks[other.node], other.entry.inode) == (disks[node], entry.inode):
                    break
            else:
                known.append(Found(node, entry))
    return versions


def without_copies(versions: Versions, shared: Mapping[int, Mapping[str, Item]]) -> Versions:
    """Leave out what nodes have only got from each other, or what a later version has replaced.

    `shared` has what each node knows of the files that it has exchanged.
    """
    numbers, current = list(shared), {}
    holders = holders_by_name([Disk(items) for items in shared.values()])
    for name, found in versions.items():
        items = holders.get(name, {})
        is_per_node, source, _ = judge(name, items)
        latest = items[source] if source is not None and not is_per_node else None
        copies = {
            numbers[n]
            for n, item in items.items()
            if n != source and (item.kind == "copy" or (latest and 0 < item.start < latest.start))
        }
        first = numbers[source] if source is not None and latest else None
        if kept := [one for one in found if one.node not in copies]:
            current[name] = sorted(kept, key=lambda one: one.node != first)
    return current


def look_alikes(versions: Versions) -> Iterator[Found]:
    """Yield the files that match in name and size, so that their contents must be compared."""
    for found in versions.values():
        first, *others = found
        alike = [one for one in others if one.entry.is_file and one.entry.size == first.entry.size]
        yield from [first, *alike] if alike and first.entry.is_file else ()


def lay_out(
    versions: Versions, digests: Digests, labels: Sequence[str]
) -> tuple[list[tuple[str, Found]], list[str]]:
    """Each file's place in the target folder, and the names under which the nodes differ.

    The first node's version stays in place, so that its checkpoint is whole.
    """
    folders: set[str] = set()
    for name in versions:
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders.add(name)
    layout, clashes = [], []
    for name, found in versions.items():
        if len(found) == 1 and name not in folders:
            layout.append((name, found[0]))
            continue
        layout += [(name, one) for one in found if one.entry.is_folder][:1]
        others = [one for one in found if not one.entry.is_folder]
        contents = {
            one: one.entry.link or digests.get((one.node, name), one.node) for one in others
        }
        if others == found and name not in folders:
            layout.append((name, found[0]))
            others = [one for one in others if contents[one] != contents[found[0]]]
        if others:
            clashes.append(name)
            layout += [(f"{labels[one.node]}/{name}", one) for one in others]
    return layout, clashes


def label_hosts(hosts: Sequence[str]) -> list[str]:
    """Return a distinct folder name for each node. One host may be several nodes."""
    plain = [host.replace("/", "_").strip(".") or "_" for host in hosts]
    times = Counter(plain)
    return [name if times[name] == 1 else f"{name}-{rank}" for rank, name in enumerate(plain)]
