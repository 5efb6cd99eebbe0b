"""Seeded property tests of the line splitter."""

import random

import pytest

from sshlaunch.output.splitter import MAX_LINE, LineSplitter, prefix_lines
from tests.harness.files import cut_anywhere


def split(pieces, *, show_redraws=False, seconds_apart=0.0):
    splitter = LineSplitter(show_redraws=show_redraws)
    runs = [splitter.feed(piece, n * seconds_apart) for n, piece in enumerate(pieces) if piece]
    assert all(run.endswith(b"\n") for run in runs if run)
    return b"".join(runs) + splitter.flush()


@pytest.mark.parametrize("seed", range(100))
def test_lines_do_not_depend_on_how_the_stream_is_cut(seed):
    rng = random.Random(seed)
    lines = [
        bytes(rng.choices(b"ab \0\xff\xc3\x1b", k=rng.randrange(20))) + rng.choice([b"\n", b"\r\n"])
        for _ in range(40)
    ]
    text = b"".join(lines)
    result = split(cut_anywhere(rng, text + b"last"), show_redraws=True)
    assert result == text + b"last\n"
    prefixed = b"".join(prefix_lines(b"[a:0] ", result))
    assert prefixed == b"".join(b"[a:0] " + line for line in [*lines, b"last\n"])


@pytest.mark.parametrize("seed", range(100))
def test_a_redrawn_line_ends_as_its_last_state(seed):
    rng = random.Random(seed)
    bars = [[b"%d%%" % rng.randrange(100) for _ in range(rng.randint(1, 9))] for _ in range(10)]
    text = b"".join(b"".join(b"\r" + state for state in bar) + b"\n" for bar in bars)
    assert split(cut_anywhere(rng, text)).split(b"\n")[:-1] == [bar[-1] for bar in bars]


def test_a_pipe_sees_a_slow_bar_now_and_then():
    pieces = [b"\r%d" % second for second in range(35)]
    assert split(pieces, show_redraws=True, seconds_apart=1).split() == b"0 10 20 30 34".split()


@pytest.mark.parametrize("seed", range(5))
def test_an_endless_line_is_cut_between_characters(seed):
    rng = random.Random(seed)
    text = "x" * seed + "€" * MAX_LINE
    lines = split(cut_anywhere(rng, text.encode())).split(b"\n")
    assert max(map(len, lines)) <= MAX_LINE
    assert "".join(line.decode() for line in lines) == text
