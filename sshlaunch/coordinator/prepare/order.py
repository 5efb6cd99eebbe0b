"""What the launcher remembers of the rank orders in a folder.

The nodes keep them too, and their answers count. This is for a host that is down and was alone.
"""

from __future__ import annotations

import contextlib
import os
from typing import Any

from sshlaunch.files.disk import read_json, write_json
from sshlaunch.paths import orders_path
from sshlaunch.plan.ranks import bare_order
from sshlaunch.spec.model import JobSpec
from sshlaunch.wire.folder import Order

MOST_ORDERS = 20  # kept for each folder; each order is for a different set of hosts

# A row has the logins, and whether they shared the folder. Since format 2 it goes on with the name
# of the job folder, if any, and the rest of the order.
Row = list[Any]


def remembered_orders(spec: JobSpec, folder: str | None) -> list[Order]:
    """Return those that had one of the listed hosts. May block on a slow disk."""
    listed, orders = {host.login for host in spec.hosts}, list[Order]()
    for age, (logins, is_shared, *rest) in enumerate(_read(spec)):
        order = bare_order(logins, time=-age)
        name, more = rest or (folder, order)
        if name == folder and listed & set(logins) and not is_shared:
            orders.append({**order, **more})
    return orders


def remember_order(spec: JobSpec, folder: str | None, order: Order) -> None:
    more = {key: value for key, value in order.items() if key != "logins"}
    others = [
        row
        for row in _read(spec)
        if sorted(row[0]) != sorted(order["logins"]) or row[2:3] not in ([], [folder])
    ]
    with contextlib.suppress(OSError):  # the record's writer reports a full disk
        write_json(_file(spec), [[order["logins"], False, folder, more], *others][:MOST_ORDERS])


def _file(spec: JobSpec) -> str:
    folder = spec.origin.folder
    if spec.workdir and not spec.sync:
        folder = os.path.normpath(os.path.join(folder, os.path.expanduser(spec.workdir)))
    return orders_path(folder)


def _read(spec: JobSpec) -> list[Row]:
    with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
        rows = [[list(map(str, row[0])), *row[1:]] for row in read_json(_file(spec))]
        is_whole = all(
            len(row) == 2 or {"time", "series", "writers"} <= set(row[3]) for row in rows
        )
        return [row for row in rows if row[0] and is_whole]
    return []
