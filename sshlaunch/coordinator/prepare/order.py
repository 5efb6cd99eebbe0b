"""The order of the ranks in earlier launches from a folder.

Where nodes do not share the folder, each keeps its own shard of a checkpoint. A relaunch finds its
shards only if every host has the rank that it had.
"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from sshlaunch.files.disk import read_json, write_json
from sshlaunch.paths import orders_path
from sshlaunch.spec.model import Host, JobSpec

MOST_ORDERS = 20  # kept for each folder; each order is for a different set of hosts


class Order(NamedTuple):
    logins: list[str]  # by rank
    is_shared: bool  # whether those hosts shared the folder

    @property
    def master(self) -> str:
        """The name of rank 0's host."""
        return self.logins[0].rpartition("@")[2].rpartition(":")[0]


def login_of(host: Host) -> str:
    return f"{host.user or ''}@{host.host}:{host.port or ''}"


def earlier_order(spec: JobSpec, wanted: int) -> Order | None:
    """Return the order of the last launch on `wanted` of these hosts. May block on a slow disk."""
    listed = Counter(map(login_of, spec.hosts))
    fitting = (one for one in _read(spec) if Counter(one.logins) <= listed)
    return next((one for one in fitting if len(one.logins) == wanted), None)


def remember_order(spec: JobSpec, order: Order) -> Order | None:
    """Store the order of a launch, and return that of the launch before it."""
    known = _read(spec)
    if known[:1] != [order]:
        others = [one for one in known if sorted(one.logins) != sorted(order.logins)]
        with contextlib.suppress(OSError):  # the record's writer reports a full disk
            write_json(_file(spec), [order, *others][:MOST_ORDERS])
    return known[0] if known else None


def arrange(logins: Sequence[str], earlier: Sequence[str]) -> list[int]:
    """Return each rank's index in `logins`. A new host takes the rank of a host that has left."""
    indexes: dict[str, list[int]] = {}
    for index, login in enumerate(logins):
        indexes.setdefault(login, []).append(index)
    kept = [indexes[login].pop(0) if indexes.get(login) else None for login in earlier]
    new = iter(sorted(index for rest in indexes.values() for index in rest))
    return [next(new) if index is None else index for index in kept]


def _file(spec: JobSpec) -> str:
    folder = spec.origin.folder
    if spec.workdir and not spec.sync:
        folder = os.path.normpath(os.path.join(folder, os.path.expanduser(spec.workdir)))
    return orders_path(folder)


def _read(spec: JobSpec) -> list[Order]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        stored = read_json(_file(spec))
        return [
            Order(list(map(str, logins)), bool(is_shared)) for logins, is_shared in stored if logins
        ]
    return []
