"""The requests by which nodes exchange their outputs, so that their folders look shared.

Time is counted in starts: each has a number, which is higher than those of all before it.
"""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, Sequence

from .copy import Piece, Problem, Wanted, Written
from .link import Done, Request, TypedDict

FOLDER = -1  # the size of an empty folder
MOST_NAMES = 200_000


class Item(NamedTuple):
    """What one node has under a name."""

    size: int
    mtime: int
    link: str
    start: float  # the start after which this version was written, or removed. 0 if not known
    # own: a job wrote it here. copy: we brought it. pushed: the user did.
    # open: it is being written. gone: this version was removed.
    kind: Literal["own", "copy", "pushed", "open", "gone"]
    is_per_node: bool = False  # several nodes have written this name after one start

    @property
    def version(self) -> tuple[int, int, str]:
        return self.size, self.mtime, self.link

    @property
    def is_file(self) -> bool:
        return self.size != FOLDER and not self.link


def item_of(row: Sequence[Any]) -> Item:
    return Item._make(row[: len(Item._fields)])


class Starter(TypedDict):
    """The job that made a start."""

    job: str
    name: str
    series: str


class Shared(TypedDict):
    path: str  # of the root
    inside: str  # the workdir's path in it
    first: int  # the first host with this very root. Any other lists nothing
    is_locked: bool  # another exchange is under way
    has_too_many: bool  # if so, it lists nothing
    items: dict[str, Item]
    folders: dict[str, list[int]]  # the mtime and mode of each folder above those
    starters: dict[str, Starter]  # by start
    start: float
    last_exchange: float  # the last start at which another node took part
    free: int


class ListShared(Request[Shared]):
    """Locks the root until `FinishShared`, unless it has no marker and so only looks."""

    workdir: str
    root: str | None  # None for the job folder, or else the workdir
    patterns: list[str]  # which start from the root, or from the workdir if it has none
    marker: str | None
    number: int
    is_beside: bool  # another job runs there


class ExpectShared(Request[Done]):
    """Notes what is to change, and then makes all changes that need no other node."""

    path: str
    per_node: list[str]
    leaving: dict[str, Item | None]  # copies to remove, and what to remember of them
    deleted: dict[str, Item]  # files that stay, but count as deleted from now on
    set_aside: list[str]
    coming: dict[str, Item]
    folders: dict[str, list[int]]
    starters: dict[str, Starter]
    offered: list[str]  # the files that other nodes may read


class Fetched(TypedDict):
    size: int
    problems: list[Problem]
    is_done: bool


class FetchShared(Request[Fetched]):
    """Reads files from a peer, for a moment. It is repeated, without the files, until done."""

    path: str
    peer: int
    their_path: str
    wanted: list[Wanted]


class WriteShared(Request[Written]):
    path: str
    pieces: list[Piece]
    problems: list[Problem]
    data: bytes


class FinishShared(Request[Done]):
    path: str
    start: float | None  # None if the job does not start here, or not yet
    starter: Starter
    had_others: bool


class Unshared(TypedDict):
    has_any: bool


class FindUnshared(Request[Unshared]):
    """Asks whether jobs have left outputs here, other than logs, that --share does not name."""
