"""Which hosts a launch needs, and in which ranks, to find the outputs of the last. No I/O.

Where nodes do not share the folder, each keeps what its ranks have saved. So a host with outputs is
held: it must take part, in the rank that it had. A host is known by its index in the host list.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from sshlaunch.spec.model import Host
from sshlaunch.wire.folder import FolderState, Order

Answers = Mapping[int, FolderState | None]  # None for a host that has no such folder


def host_of_login(login: str) -> Host:
    user, _, address = login.rpartition("@")
    host, _, port = address.rpartition(":")
    return Host(host, user or None, int(port) if port else None)


def bare_order(logins: Sequence[str], writers: Sequence[int] = (), time: float = 0) -> Order:
    """Return an order that no node has noted."""
    return {
        "time": [time, 0],
        "series": "",
        "logins": list(logins),
        "writers": list(writers),
        "has_outputs": False,
    }


class Ranks(NamedTuple):
    hosts: Sequence[int | None] = ()  # by rank. None is for any other host
    held: Collection[int] = ()  # those of them that have outputs
    absent: Sequence[str] = ()  # logins with outputs, for which no host is listed
    emptied: Sequence[str] = ()  # logins that had outputs, and whose folder is gone
    # If not empty, these logins have all outputs in one folder, which enough hosts share. The job
    # may then have any hosts that have it too, in any order.
    shared: frozenset[str] = frozenset()
    order: Order | None = None  # the earlier one

    @property
    def has_outputs(self) -> bool:
        return bool(self.held or self.absent or self.shared)

    def admits(self, login: str, state: FolderState | None) -> bool:
        return not self.shared or (
            state is not None and self.shared <= _stands_for(login, state, self.order)
        )

    def arrange(self, chosen: Sequence[int]) -> list[int]:
        """Put the chosen hosts in rank order. New hosts fill the free ranks, in the order given."""
        kept = [index if index in chosen else None for index in self.hosts][: len(chosen)]
        new = (index for index in chosen if index not in kept)
        return [*(next(new) if index is None else index for index in kept), *new]


def keep_ranks(
    logins: Sequence[str], answers: Answers, known: Iterable[Order], wanted: int
) -> Ranks:
    """`known` has the orders of which the launcher or a node knows. `wanted` counts the nodes."""
    orders = sorted(known, key=lambda order: order["time"], reverse=True)
    order = _order_to_keep(orders, logins, wanted)
    hosts: list[int | None] = [None] * wanted
    held, absent, emptied, keepers = set(), [], [], set()
    for rank, login in enumerate(order["logins"][:wanted] if order else ()):
        assert order
        found = _hosts_for(login, logins, answers, order)
        seen = [_has_own_outputs(answers[index]) for index in found if index in answers]
        hosts[rank] = index = next((one for one in found if one not in hosts), None)
        if any(seen) if seen and None not in seen else rank in order["writers"]:
            keepers.add(login)
            if index is not None:
                held.add(index)
            elif not found:
                absent.append(login)
        elif rank in order["writers"] and not any(_is_there(answers.get(one)) for one in found):
            emptied.append(login)
    if order and not keepers:
        # All hosts of that order have the same outputs, if any. One of them is enough.
        places = list(zip(order["logins"], hosts, strict=False))
        found_on = [
            one for one in places if one[1] in answers and _has_outputs(answers[one[1] or 0])
        ]
        unseen = [one for one in places if one[1] not in answers and order.get("has_outputs")]
        for login, index in [*found_on, *unseen][:1]:
            keepers.add(login)
            held, absent = ({index}, []) if index is not None else (held, [login])
    if order:
        in_one = Ranks(emptied=emptied, shared=frozenset(keepers or order["logins"]), order=order)
        sharers = [answers[one] for one in answers if in_one.admits(logins[one], answers[one])]
        if keepers and sum(_has_outputs(one) is not False for one in sharers) >= wanted:
            return in_one
        if not keepers and sharers and order["logins"][1:]:
            return Ranks()
        if not (keepers or set(order["logins"]) <= set(logins)):
            hosts = [None] * wanted
    _fill_free_ranks(hosts, logins, answers, orders)
    return Ranks(hosts if set(hosts) != {None} else (), held, absent, emptied, order=order)


def _order_to_keep(orders: Sequence[Order], logins: Sequence[str], wanted: int) -> Order | None:
    """Return the latest, with all writers that anyone knows of.

    But a smaller job in between, as for debugging, does not change the order of the full one.
    """
    full = next((one for one in orders if len(one["logins"]) >= wanted), None)
    order = full if full and set(full["logins"]) <= set(logins) else next(iter(orders), None)
    if order is None:
        return None
    writers = {rank for one in orders if one["time"] == order["time"] for rank in one["writers"]}
    return {**order, "writers": sorted(writers)}


def is_settled(ranks: Ranks, logins: Sequence[str], pending: Collection[int]) -> bool:
    """Whether the hosts that have yet to answer no longer matter.

    Until outputs are found, any of them may have the only ones. After that, every later launch on
    these hosts has had to keep them.
    """
    if ranks.shared or not pending:
        return True
    return bool(ranks.held) and not ranks.absent and not set(ranks.hosts) & set(pending)


def _has_own_outputs(state: FolderState | None) -> bool | None:
    return False if state and state["has_only_copies"] else _has_outputs(state)


def _is_there(state: FolderState | None) -> bool:
    return bool(state and state["is_there"])


def _has_outputs(state: FolderState | None) -> bool | None:
    return state["has_outputs"] if state else False


def _stands_for(login: str, state: FolderState, order: Order | None) -> set[str]:
    """Return the logins under which this folder is known. Another launcher may use other names."""
    is_of_order = order and state["order"] and state["order"]["time"] == order["time"]
    return {*state["sharers"], *([] if is_of_order else [login])}


def _hosts_for(login: str, logins: Sequence[str], answers: Answers, order: Order) -> list[int]:
    """Return the hosts that have the folder of this earlier login, or may have it, best first."""

    def fits(index: int) -> bool:
        state = answers.get(index)
        return (
            login in _stands_for(logins[index], state, order) if state else logins[index] == login
        )

    found = filter(fits, range(len(logins)))
    return sorted(found, key=lambda one: (not _has_outputs(answers.get(one)), logins[one] != login))


def _fill_free_ranks(
    hosts: list[int | None], logins: Sequence[str], answers: Answers, orders: Sequence[Order]
) -> None:
    """Prefer hosts that have had those ranks before, and then others that have outputs."""
    for order in (one for one in orders if set(one["logins"]) <= set(logins)):
        for rank, login in enumerate(order["logins"][: len(hosts)]):
            if hosts[rank] is None:
                found = _hosts_for(login, logins, answers, order)
                hosts[rank] = next((one for one in found if one not in hosts), None)
    others = [one for one in sorted(answers) if _has_outputs(answers[one]) and one not in hosts]
    if len(others) + len(set(hosts) - {None}) < len(logins):
        for rank in [rank for rank, index in enumerate(hosts) if index is None][: len(others)]:
            hosts[rank] = others.pop(0)
