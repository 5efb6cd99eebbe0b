"""`logs --tail` shows what a full reading ends with, and reads only the end."""

import random
from dataclasses import replace

import pytest

from sshlaunch.output import journal, tail
from sshlaunch.output.entries import Chunk, encode_entry, gap
from sshlaunch.output.journal import JournalReader
from sshlaunch.output.lines import Multiplexer
from sshlaunch.plan.model import History, Replacement
from tests.harness.lifecycle import plan_of

HEAD = {
    "op": "nodes",
    "attempt": 0,
    "nodes": [{"host": host, "log": "", "header": ""} for host in ("ash", "birch")],
}


def write(path, entries):
    path.write_bytes(b"".join(piece for entry in entries for piece in encode_entry(entry)))


def chunk(node, data):
    return Chunk(0, 1.8e9, 0, node, node, -1, 1, data)


def printed(entries, wanted=lambda chunk: True):
    lines = Multiplexer()
    chosen = (entry for entry in entries if not isinstance(entry, Chunk) or wanted(entry))
    runs = [*(run for entry in chosen for run in lines.take(entry)), *lines.flush()]
    return [(lines.host(one.node), line) for one, text in runs for line in text.split(b"\n")[:-1]]


@pytest.mark.parametrize("seed", range(30))
def test_the_tail_is_the_end_of_the_whole(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(tail, "FIRST_WINDOW", 2000)
    rng, path = random.Random(seed), tmp_path / "journal"
    pieces = (bytes(rng.choices(b"ab\0\n", k=rng.randrange(1, 30))) for _ in range(3000))
    write(path, [HEAD, *(chunk(rng.randrange(2), piece) for piece in pieces)])
    count, nodes = rng.choice([0, 1, 7, 300, 10**6]), rng.choice([{0, 1}, {1}])

    def wanted(one):
        return one.node in nodes

    whole = printed(JournalReader(path).read(), wanted)
    shown = printed(tail.read_tail(JournalReader(path), wanted, count, more_follows=False))
    assert shown == whole[max(0, len(whole) - count) :]


@pytest.mark.parametrize(("count", "attempts"), [(0, [2]), (1, [2]), (2, [1, 2]), (9, [0, 1, 2])])
def test_attempts_stay_in_their_places(tmp_path, count, attempts):
    whole = [one for n in range(3) for one in ({**HEAD, "attempt": n}, chunk(0, b"%d\n" % n))]
    write(tmp_path / "journal", whole)
    shown = list(tail.read_tail(JournalReader(tmp_path / "journal"), bool, count, False))
    assert shown == whole[2 * attempts[0] :][: None if count else 1]


def test_lines_from_the_middle_name_the_hosts_of_their_own_attempt(tmp_path, monkeypatch):
    monkeypatch.setattr(tail, "FIRST_WINDOW", 8000)
    later = chunk(1, b"x\n")._replace(attempt=1)
    write(tmp_path / "journal", [HEAD, chunk(1, b"x\n"), {**HEAD, "attempt": 1}, *[later] * 1000])
    replaced = [Replacement(1, 1, "birch", None, None, 1, 2)]
    plan = replace(plan_of(2, 1), history=History(replaced=replaced))
    shown = tail.read_tail(JournalReader(tmp_path / "journal"), bool, 1, False, plan)
    assert printed(shown) == [("node1", b"x")]


def test_a_long_journal_costs_no_more_than_its_end(tmp_path, monkeypatch):
    path, parsed, parse = tmp_path / "journal", [], journal._parse
    monkeypatch.setattr(journal, "_parse", lambda *frame: parsed.append(1) or parse(*frame))
    work = []
    for size in (30_000, 300_000):
        write(
            path, [HEAD, *[chunk(0, b"x" * 80 + b"\n")] * size, gap(0, "why"), chunk(1, b"end\n")]
        )
        entries = list(tail.read_tail(JournalReader(path), lambda one: True, 1000, False))
        assert (len(printed(entries)), gap(0, "why") in entries) == (1000, True)
        work.append(len(parsed))
        parsed.clear()
    assert work[0] == work[1]
