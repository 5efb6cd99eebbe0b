"""Which hosts a launch keeps. Hosts are letters, and a capital one has outputs."""

import pytest

from sshlaunch.plan.ranks import keep_ranks


def order(hosts, time=1):
    writers = [rank for rank, host in enumerate(hosts) if host.isupper()]
    return {"time": [time, 0], "series": "", "logins": list(hosts.lower()), "writers": writers}


def launch(earlier, listed, wanted=None, down=""):
    orders = [order(hosts, time) for time, hosts in enumerate(earlier.split())]
    answers = {
        index: {
            "has_outputs": host.upper() in earlier,
            "has_only_copies": False,
            "is_there": True,
            "order": None,
            "sharers": [],
        }
        for index, host in enumerate(listed)
        if host not in down
    }
    ranks = keep_ranks(listed, answers, orders, wanted or len(listed))
    kept = "".join(
        "_" if index is None else listed[index].upper() if index in ranks.held else listed[index]
        for index in ranks.hosts
    )
    return kept, "".join(ranks.absent)


@pytest.mark.parametrize(
    ("arguments", "kept", "absent"),
    [
        (("", "ab"), "", ""),
        (("Ba", "cab"), "Ba_", ""),  # the list grows
        (("Ba", "abc", 2, "b"), "Ba", ""),  # the other nodes say that a host that is down has some
        (("Ba", "ac"), "_a", "b"),
        (("Ba", "bc"), "B_", ""),  # a host without outputs may go
        (("ba", "bc"), "", ""),
        (("AB AC", "abc", 2), "AC", ""),  # a spare has taken a rank
        (("AB AC", "ab"), "Ab", "c"),
        (("ABC C", "abc"), "ABC", ""),  # a smaller job in between
    ],
)
def test_ranks(arguments, kept, absent):
    assert launch(*arguments) == (kept, absent)


def test_another_launcher_may_know_the_hosts_by_other_names():
    known = order("AB")
    state = {"has_outputs": True, "has_only_copies": False, "order": known}
    answers = {n: {**state, "sharers": [was]} for n, was in enumerate("ba")}
    assert keep_ranks(["a", "10.0.0.1"], answers, [known], 2).hosts == [1, 0]
