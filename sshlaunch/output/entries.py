"""What a job's journal holds, in order: chunks of output, and events between them."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypedDict

from sshlaunch.notice import Level, Notice
from sshlaunch.wire import frames


class Chunk(NamedTuple):
    offset: int  # in the node's spool
    time: float
    attempt: int
    node: int
    label: int  # the number in the prefix
    rank: int
    stream: int
    data: bytes  # empty at the end of the stream

    @classmethod
    def parse(cls, payload: bytes) -> Chunk:
        return cls._make((*frames.CHUNK.unpack_from(payload), payload[frames.CHUNK.size :]))

    @property
    def source(self) -> tuple[int, int, int]:
        return self.node, self.rank, self.stream

    @property
    def end(self) -> int:
        """The spool offset of the next chunk."""
        return self.offset + frames.HEADER.size + frames.CHUNK.size + len(self.data)


class _Attempt(TypedDict):
    op: Literal["nodes"]
    attempt: int
    nodes: list[dict[str, str]]  # each node's "host", "log" file and log "header"


class AttemptEntry(_Attempt, total=False):
    """An older journal may have neither of these fields."""

    manifest: dict[str, Any]  # a copy, in case job.json is damaged
    after: str  # why the previous attempt ended


class NoticeEntry(TypedDict):
    op: Literal["notice"]
    level: Level
    text: str
    hint: str | None


class StoppingEntry(TypedDict):
    op: Literal["stopping"]
    by_user: bool


class _Gap(TypedDict):
    op: Literal["gap"]
    node: int | None
    why: str


class GapEntry(_Gap, total=False):
    span: tuple[int, int, int]  # the attempt, and the offsets in the node's spool
    may_close: bool  # the output may still come, so unfinished lines wait for it


Entry = Chunk | AttemptEntry | NoticeEntry | StoppingEntry | GapEntry


def encode_entry(entry: Entry) -> list[bytes]:
    """Return the entry's frame as pieces, which must be written together."""
    if not isinstance(entry, Chunk):
        return [frames.encode(entry)]
    header = frames.HEADER.pack(frames.CHUNK.size + len(entry.data), frames.OUTPUT)
    return [header + frames.CHUNK.pack(*entry[:-1]), entry.data]


def is_whole(event: Any) -> bool:
    """Whether an event that was read from disk has all its fields."""
    fields = {
        "nodes": {"attempt", "nodes"},
        "notice": {"level", "text", "hint"},
        "gap": {"node", "why"},
        "stopping": {"by_user"},
    }
    nodes = event.get("nodes", [])
    return fields[event["op"]] <= set(event) and all(
        {"host", "log", "header"} <= set(one) for one in nodes
    )


def span_of(entry: Entry) -> tuple[tuple[int, int], int, int] | None:
    """Return ((attempt, node), start offset, end offset) of the output that an entry covers."""
    if isinstance(entry, Chunk):
        return (entry.attempt, entry.node), entry.offset, entry.end
    if entry["op"] == "gap" and "span" in entry:
        attempt, start, end = entry["span"]
        return (attempt, entry["node"] or 0), start, end
    return None


def weight_of(entry: object) -> int:
    """About how much memory a chunk takes while it waits. Other entries are few, and count as 0."""
    return 256 + len(entry.data) if isinstance(entry, Chunk) else 0


def gap(node: int | None, why: str) -> GapEntry:
    return {"op": "gap", "node": node, "why": why}


def notice_entry(notice: Notice) -> NoticeEntry:
    return {"op": "notice", "level": notice.level, "text": notice.text, "hint": notice.hint}
