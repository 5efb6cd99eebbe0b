"""The requests that read and write trees of files, for every kind of copy."""

from __future__ import annotations

import stat
from typing import TYPE_CHECKING, NamedTuple

from .link import Done, Request, TypedDict

if TYPE_CHECKING:
    from .prepare import Address

CHANGED = "a job has just written it anew"
UNFINISHED = "it is still being written; pull again when it is whole"


class Entry(NamedTuple):
    name: str
    mode: int  # includes the type: file, folder or link
    size: int
    mtime: int
    inode: int
    link: str  # a link's target

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)


class Wanted(NamedTuple):
    """A file to read. The other fields describe the version that the writer expects."""

    name: str
    size: int = 0
    mtime: int = 0
    kept: int = 0  # how many bytes of that version the writer already has


class Piece(NamedTuple):
    name: str
    mode: int
    size: int  # of the whole file
    mtime: int
    offset: int
    length: int
    is_kept: bool  # the writer already has these bytes, so they are not sent
    crc: int  # the file's CRC-32, up to the end of this piece


class Problem(NamedTuple):
    name: str
    why: str
    is_temporary: bool = False


class Batch(TypedDict):
    pieces: list[Piece]
    problems: list[Problem]
    data: bytes


def with_names(batch: Batch) -> Batch:
    """Give a batch's rows their field names again, since JSON carries them as plain lists."""
    pieces, problems = map(Piece._make, batch["pieces"]), map(Problem._make, batch["problems"])
    return {"pieces": list(pieces), "problems": list(problems), "data": batch["data"]}


class Located(TypedDict):
    path: str
    is_folder: bool


class Locate(Request[Located]):
    path: str
    folders: list[str]  # a relative path starts from the first of these that exists
    to_make: list[str]  # if none exists, one of these is made
    home: str  # the launcher's home. If the node lacks that folder, the node's own home is used


class MakeFolder(Request[Done]):
    folder: str
    mode: int


class Needs(TypedDict):
    wanted: list[Wanted]
    doubtful: list[str]  # files with the same size but another time: offer them again with digests
    links: list[str]  # the links that were created
    problems: list[Problem]


class Offer(Request[Needs]):
    """Offers entries to the writer, which creates the folders and links at once."""

    folder: str
    entries: list[Entry]
    digests: dict[str, str]
    live_links: list[str]  # absolute links whose targets exist on the launcher
    overwrite: bool


class Written(TypedDict):
    problems: list[Problem]


class Write(Request[Written]):
    folder: str
    pieces: list[Piece]
    problems: list[Problem]
    data: bytes


class Listed(TypedDict):
    entries: list[Entry]
    found: list[str]  # the requested paths that exist
    older: int  # how many files were there before the job
    later: int  # how many only later jobs have made
    is_contested: bool  # another job runs there, so a file that changes now is not the job's
    problems: list[Problem]
    conflicts: dict[str, str]  # name -> what a later job has done to it
    growing: list[str]  # logs that are open for writing
    unfinished: list[str]  # other files that are


class ListFiles(Request[Listed]):
    """This request is repeated until the answer has no entries."""

    folder: str
    paths: list[str]
    series: str
    age: float  # of its first job. Outside a job folder, older files are not its outputs
    # Each job that has run there since, with the ages of its start and end. Its own have no name.
    jobs: list[tuple[str, float, float]]
    marker: str  # a subfolder that has this marker is the destination of the copy


class Digests(TypedDict):
    digests: dict[str, str]  # without the files that cannot be read


class Digest(Request[Digests]):
    folder: str
    names: list[str]


class Read(Request[Batch]):
    """The answer is the next batch, which is empty at the end."""

    folder: str
    wanted: list[Wanted]  # files to read after the files that were requested earlier
    only_as_listed: bool = False


class Relay(TypedDict):
    port: int
    machine: str
    interfaces: list[Address]


class OpenRelay(Request[Relay]):
    """Lets the other nodes of one copy connect. They all have the same key and certificate."""

    pem: str
    listens: bool
    loopback_only: bool


class Met(TypedDict):
    reached: list[int]


class MeetPeers(Request[Met]):
    peers: list[tuple[int, list[str], int]]  # each one's number, addresses (best first) and port


class CloseRelay(Request[Done]):
    pass


class KeepBatch(Request[Done]):
    """Keeps a batch in memory, for this node and its peers."""

    number: int
    pieces: list[Piece]
    problems: list[Problem]
    data: bytes


class GetBatch(Request[Batch]):
    """From one node to another."""

    number: int


class Applied(TypedDict):
    problems: list[Problem]
    seconds: float  # that it took to get the batch


class ApplyBatch(Request[Applied]):
    """Writes a kept batch. After one has failed, all others of that copy fail too."""

    folder: str
    number: int
    peer: int | None  # None if this node has kept it
    skipped: list[str]  # the files of the batch that this node does not need
