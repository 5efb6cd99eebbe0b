"""Who is slowest, and how fast a job is, from samples like those that the hook takes."""

import random

import pytest

from sshlaunch.diagnose.pace import describe_rate, find_slowest


def pace(rank, shares, rng, looks=50, events=20, quiet=0.1):
    """`shares` has, for each third of 15 s, how much of its time the rank waits."""
    spans = [
        {
            "seconds": 5.0,
            "looks": looks,
            "waits": sum(rng.random() < share for _ in range(looks)),
            "collectives": 2 * events,
            "steps": events,
        }
        for share in shares
    ]
    return {"rank": rank, "quiet": quiet, "windows": [spans]}


def named(*shares, **options):
    """All that is ever named in 300 samplings."""
    rng = random.Random(1)
    return {
        find_slowest([pace(rank, one, rng, **options) for rank, one in enumerate(shares)])
        for _ in range(300)
    }


def test_a_rank_that_never_waits_is_named_every_time():
    assert named([0.6] * 3, [0.02] * 3) == {1}
    assert named(*[[0.6] * 3] * 5, [0.05] * 3, *[[0.6] * 3] * 10) == {5}


def test_a_small_lead_needs_the_long_window():
    assert named([0.25] * 3, [0.05] * 3, [0.25] * 3, looks=400) == {1}


@pytest.mark.parametrize(
    "shares",
    [
        [[0.5] * 3] * 2,
        [[0.3] * 3] * 16,
        [[0.0] * 3] * 2,
        [[0.1] * 3, [0.1, 0.9, 0.1]],  # one checkpoint
        [[0.1, 0.1, 0.1], [0.9, 0.9, 0.1]],  # it is over
        [[0.8, 0.0, 0.8], [0.0, 0.8, 0.0]],  # they take turns
        [[0.0] * 3, [0.0] * 3, [0.8] * 3],  # two are equally slow
        [[0.0] * 3],
    ],
)
def test_no_rank_is_named_unless_one_is_steadily_slowest(shares):
    assert named(*shares) == {None}


def test_a_hang_or_too_few_looks_name_nobody():
    assert named([1.0] * 3, [0.0] * 3, events=0) == named([1.0] * 3, [0.0] * 3, looks=3) == {None}


@pytest.mark.parametrize(
    ("options", "rate"),
    [
        ({"events": 20}, "4.0 steps/s"),
        ({"events": 6000}, "1,200 steps/s"),
        ({"events": 2}, "2.5s/step"),
        ({"events": 0, "quiet": None}, ""),
        ({"events": 0, "quiet": 185}, "none for 3m5s"),
    ],
)
def test_the_rate(options, rate):
    assert describe_rate([pace(0, [0.0] * 3, random.Random(1), **options)]) == rate
