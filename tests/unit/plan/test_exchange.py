"""Which outputs fit, and who may restart. tests/sim/exchange.py checks the other rules."""

import itertools

import pytest

from sshlaunch.coordinator.prepare.vote import is_majority
from sshlaunch.plan.exchange import SLACK, Disk, group_of, plan_exchange
from sshlaunch.wire.share import Item

MIB = 1 << 20


def item(mebibytes, mtime, kind="own", start=1):
    return Item(mebibytes * MIB, mtime, "", start, kind)


def second(theirs, ours, free):
    return plan_exchange([Disk(theirs), Disk(ours, free * MIB + SLACK)])[1]


STEPS = {f"out/step{n}/{part}": item(5, n) for n in (1, 2, 3) for part in ("model", "optimizer")}


def test_the_newest_go_first():
    folders = [name.split("/")[1] for name in second(STEPS, {}, 100).coming]
    assert folders == ["step3", "step3", "step2", "step2", "step1", "step1"]


def test_an_older_checkpoint_is_left_out_as_a_whole():
    own = second(STEPS, {}, 26)
    assert (own.left_out, len(own.coming), own.needed) == (["out/step1"], 4, 0)


def test_no_stale_copy_stays_of_what_is_left_out():
    own = second(STEPS, {"out/step1/model": item(5, 0, "copy", start=0.5)}, 16)
    assert own.left_out == ["out/step1"]
    assert "out/step1/model" in own.leaving.keys() - own.coming.keys()


def test_older_copies_make_room_for_the_newest():
    copies = {name: one._replace(kind="copy") for name, one in STEPS.items() if one.mtime < 3}
    own = second(STEPS, copies, 1)
    assert sorted(own.leaving) == ["out/step1/model", "out/step1/optimizer"]
    assert len(own.coming) == 2


def test_what_a_job_wrote_never_makes_room():
    own = second(STEPS, {"old.pt": item(50, 0, start=0.5)}, 9)
    assert (own.needed, own.leaving) == (10 * MIB, {})


def test_a_later_log_does_not_make_the_checkpoint_old():
    assert second({**STEPS, "train.log": item(1, 9)}, {}, 9).needed


def test_room_stays_free_for_the_nodes_own_next_shard():
    ours = {"out/step3/shard1": item(10, 3)}
    assert second(STEPS, ours, 31).left_out == ["out/step1"]


@pytest.mark.parametrize(
    ("name", "group"),
    [
        ("out/checkpoint-20/global_step20/mp_rank_00.pt", "out/checkpoint-20"),
        ("ckpt/__1_0.distcp", "ckpt"),
        ("out/ckpt_100.pt", "out/ckpt_100.pt"),
        ("samples/0001.png", "samples/0001.png"),
        ("final/model-00001-of-00002.safetensors", "final"),
        ("ckpt.pt", "ckpt.pt"),
    ],
)
def test_the_files_of_a_checkpoint_belong_together(name, group):
    assert group_of(name) == group


def test_a_file_that_is_being_written_stays_where_it_is():
    own = second({"last.pt": item(1, 2, "open")}, {"last.pt": item(1, 1, "copy")}, 100)
    assert (own.coming, own.leaving) == ({}, {})


@pytest.mark.parametrize("hosts", range(1, 7))
def test_two_majorities_always_have_a_host_in_common(hosts):
    voters = "abcdef"[:hosts]
    groups = (set(one) for n in range(hosts + 1) for one in itertools.combinations(voters, n))
    majorities = [group for group in groups if is_majority(group, voters)]
    assert all(one & other for one in majorities for other in majorities)
    if hosts >= 3:
        assert all(set(voters) - {lost} in majorities for lost in voters)
