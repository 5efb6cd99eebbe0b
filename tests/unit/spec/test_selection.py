import pytest

from sshlaunch.spec.build import build_hosts
from tests.unit.spec.helpers import refusal


def chosen(**filters):
    hosts = build_hosts({"hosts": "w-1:4,w-0:2,ash,birch gpus=4-6,::1", **filters})
    return {host.host: (host.slots, host.gpus) for host in hosts}


@pytest.mark.parametrize("text", ["ash,w-0,w-1", "ash@w-[0-1]", "w-[0,1], ash", ["ash", "w-[0-1]"]])
def test_include_keeps_the_order_of_the_list(text):
    assert list(chosen(include=text)) == ["w-1", "w-0", "ash"]


def test_include_gpus():
    assert chosen(include="w-0@w-1:0,2") == {"w-1": (2, (0, 2)), "w-0": (2, None)}
    assert chosen(include="ash:3,0-1,birch:5") == {"ash": (None, (0, 1, 3)), "birch": (None, (5,))}
    assert chosen(include="w-0:5@w-0:6,7") == {"w-0": (2, (5, 6, 7))}
    assert chosen(include="[::1]:1") == {"::1": (None, (1,))}


def test_exclude():
    assert list(chosen(exclude="w-[0-9],::1")) == ["ash", "birch"]
    assert chosen(exclude="w-1:0@w-0:0,1@birch:5@ash@::1") == {
        "w-1": (3, (1, 2, 3)),
        "birch": (None, (4, 6)),
    }
    assert list(chosen(include="w-[0-1]", exclude="w-0,ash")) == ["w-1"]


@pytest.mark.parametrize(
    ("filters", "words"),
    [
        ({"include": "brich"}, "did you mean birch?"),
        ({"exclude": "brich"}, "did you mean birch?"),
        ({"include": "w-[0-3]"}, "w-[2-3] is not in the host list"),
        ({"include": "birch:0"}, "its GPUs are 4-6"),
        ({"include": "ash:x"}, "not a number"),
        ({"include": "w[1-99999999]"}, "more than 10,000"),
        ({"include": ""}, "empty"),
        ({"exclude": "w-0:2"}, "its GPUs are 0-1"),
        ({"exclude": "ash:0"}, "does not say which GPUs"),
        ({"include": "ash", "exclude": "ash"}, "no host is left"),
    ],
)
def test_mistakes(filters, words):
    assert words in refusal(chosen, **filters)
