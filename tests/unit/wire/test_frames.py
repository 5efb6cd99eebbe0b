"""Seeded property tests of the frame codec and the spool."""

import os
import random
from pathlib import Path

import pytest

from sshlaunch.node.job.spool import Spool
from sshlaunch.output.entries import Chunk
from sshlaunch.output.journal import JournalReader, JournalWriter
from sshlaunch.wire import frames
from tests.harness.files import cut_anywhere


@pytest.fixture
def close_new_files(tmp_path):
    """An agent leaves its spool's descriptors to its exit."""
    yield
    for link in Path("/proc/self/fd").glob("*"):
        if link.resolve().is_relative_to(tmp_path.resolve()):
            os.close(int(link.name))


def any_message(rng):
    text = "".join(rng.choices('a\n"\\\0é\udcff\U0001f600', k=rng.randrange(40)))
    data = {"data": rng.randbytes(rng.choice([0, 1, 5000]))} if rng.random() < 0.5 else {}
    return {
        "op": "notice",
        "level": "info",
        "hint": None,
        "text": text,
        "number": rng.random(),
        **data,
    }


@pytest.mark.parametrize("seed", range(50))
def test_messages_survive_any_cuts(seed):
    rng = random.Random(seed)
    messages = [any_message(rng) for _ in range(20)]
    decoder = frames.Decoder()
    pieces = cut_anywhere(rng, b"".join(map(frames.encode, messages)))
    assert [frames.decode(body) for piece in pieces for _, body in decoder.feed(piece)] == messages


def read_messages(data):
    return [
        frames.decode(body) for kind, body in frames.Decoder().feed(data) if kind == frames.MESSAGE
    ]


@pytest.mark.parametrize("seed", range(20))
def test_noise_is_a_protocol_error(seed):
    """Wherever it falls: in place of a frame, after good ones, or inside a header that is sound."""
    rng = random.Random(seed)
    messages = [any_message(rng) for _ in range(rng.randrange(4))]
    good, noise = b"".join(map(frames.encode, messages)), rng.randbytes(rng.randrange(5, 100))
    assert read_messages(good) == messages
    for bad in (noise, frames.frame(frames.MESSAGE, noise)):
        with pytest.raises(frames.ProtocolError):
            read_messages(good + bad)


@pytest.mark.parametrize("seed", range(20))
def test_a_spool_resumes_from_any_chunk_and_keeps_within_its_cap(seed, tmp_path, close_new_files):
    rng = random.Random(seed)
    spool = Spool(str(tmp_path), warn=pytest.fail)
    spool.cap = 64_000
    written = {}
    for _ in range(300):
        written[spool.end] = data = rng.randbytes(rng.randrange(600))
        spool.append(0, 0, frames.STDOUT, data)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= spool.cap
    reopened = Spool(str(tmp_path), warn=pytest.fail)
    offset = start = rng.choice(list(written))
    chunks = []
    while offset < reopened.end:
        offset, block = reopened.read(offset)
        chunks += [Chunk.parse(body) for _, body in frames.Decoder().feed(block)]
    first = max(start, min(int(file.name) for file in tmp_path.iterdir()))
    assert {one.offset: one.data for one in chunks} == {
        k: v for k, v in written.items() if k >= first
    }


@pytest.mark.parametrize("seed", range(20))
def test_a_torn_journal_gives_its_whole_entries_and_can_be_continued(
    seed, tmp_path, close_new_files
):
    rng, path = random.Random(seed), tmp_path / "journal"
    entries = [
        rng.choice([any_message(rng), Chunk(n, 1.5, 0, 1, 2, -1, 1, b"x" * n)]) for n in range(20)
    ]
    writer = JournalWriter(path)
    for entry in entries:
        writer.append(entry)
    path.write_bytes(path.read_bytes()[: rng.randrange(writer.size)])
    reader = JournalReader(path)
    whole = list(reader.read())
    successor = JournalWriter(path, reader.position)
    for entry in entries[len(whole) :]:
        successor.append(entry)
    assert whole + list(reader.read()) == entries
