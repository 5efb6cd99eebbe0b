"""The order of the ranks in earlier launches from a folder.

Where nodes do not share the folder, each keeps its own shard of a checkpoint. A relaunch finds its
shards only if every host has the rank that it had.
"""

from __future__ import annotations

import contextlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sshlaunch.files.disk import write_atomically
from sshlaunch.paths import state_path
from sshlaunch.spec.model import Host, JobSpec

MOST_ORDERS = 20  # kept for each folder; each order is for a different set of hosts


class Order(NamedTuple):
    logins: list[str]  # by rank
    is_shared: bool  # whether those hosts shared the folder


def login_of(host: Host) -> str:
    return f"{host.user or ''}@{host.host}:{host.port or ''}"


def earlier_order(spec: JobSpec, wanted: int) -> Order | None:
    """Return the order of the last launch on `wanted` of these hosts. May block on a slow disk."""
    listed = Counter(map(login_of, spec.hosts))
    fitting = (one for one in _read(spec) if Counter(one.logins) <= listed)
    return next((one for one in fitting if len(one.logins) == wanted), None)


def remember_order(spec: JobSpec, order: Order) -> None:
    known = _read(spec)
    if known[:1] != [order]:
        others = [one for one in known if sorted(one.logins) != sorted(order.logins)]
        path, content = _file(spec), json.dumps([order, *others][:MOST_ORDERS])
        with contextlib.suppress(OSError):  # the record's writer reports a full disk
            path.parent.mkdir(mode=0o700, exist_ok=True)
            write_atomically(str(path), content.encode())


def arrange(logins: Sequence[str], earlier: Sequence[str]) -> list[int]:
    """Return each rank's index in `logins`. A new host takes the rank of a host that has left."""
    places: dict[str, list[int]] = {}
    for place, login in enumerate(logins):
        places.setdefault(login, []).append(place)
    kept = [places[login].pop(0) if places.get(login) else None for login in earlier]
    new = iter(sorted(place for rest in places.values() for place in rest))
    return [next(new) if place is None else place for place in kept]


def _file(spec: JobSpec) -> Path:
    folder = spec.origin.folder
    if spec.workdir and not spec.sync:
        folder = os.path.normpath(os.path.join(folder, os.path.expanduser(spec.workdir)))
    return Path(state_path(), "orders", f"{zlib.crc32(os.fsencode(folder)):08x}")


def _read(spec: JobSpec) -> list[Order]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        stored = json.loads(_file(spec).read_bytes())
        return [Order(list(map(str, logins)), bool(is_shared)) for logins, is_shared in stored]
    return []
