"""The messages of `push` and `pull`. They go only to a node that runs our own release."""

from typing import Any, Literal, TypedDict

# A piece of a file: its name, mode, size and time; the piece's offset and length; whether the
# writer has it already, so that the batch lacks it; and the CRC-32 of the file up to its end.
Piece = tuple[str, int, int, int, int, int, bool, int]
# A file to read: its name, size and time, and how much the writer has kept of that very version.
Wanted = tuple[str, int, int, int]
# A name, what is wrong with it, and whether another try may do better.
Problem = tuple[str, str, bool]
# `agent.transfer.files.Entry`, as JSON carries it.
PlainEntry = Any


class Batch(TypedDict):
    pieces: list[Piece]
    problems: list[Problem]
    data: bytes


class Transfer(TypedDict):
    """The first message on the connection."""

    op: Literal["transfer"]
    orphan_timeout: float


class Locate(TypedDict):
    op: Literal["locate"]
    path: str
    folders: list[str]  # a relative path starts from the first of these that exists
    home: str  # the launcher's. Where it is missing, the node's own stands in for it


class Located(TypedDict):
    path: str
    is_folder: bool


class Claim(TypedDict):
    """Leaves a mark in the folder, by which hosts find that they share it."""

    op: Literal["claim"]
    folder: str
    mode: int | None  # make the folder, with this mode, if it is missing
    mark: str
    number: int


class Claimed(TypedDict):
    first: int  # the number of whoever left the mark


class Offer(TypedDict):
    """Folders and links are made at once."""

    op: Literal["offer"]
    folder: str
    entries: list[PlainEntry]
    digests: dict[str, str]


class Needs(TypedDict):
    wanted: list[Wanted]
    doubtful: list[str]  # of the same size but another time: offer them again with their digests
    links: list[str]  # those that were made
    problems: list[Problem]


class Write(Batch):
    op: Literal["write"]
    folder: str


class Written(TypedDict):
    problems: list[Problem]


class ListFiles(TypedDict):
    """Asked again and again, until the answer has no entries."""

    op: Literal["list_files"]
    folder: str
    paths: list[str]
    age: float  # of the job. Older files in a folder that is no synced copy are not its work
    mark: str  # a folder below that has this mark is where the files are going


class Listed(TypedDict):
    entries: list[PlainEntry]
    found: list[str]  # those of the paths that exist
    older: int
    problems: list[Problem]


class Digest(TypedDict):
    op: Literal["digest"]
    folder: str
    names: list[str]


class Digests(TypedDict):
    digests: dict[str, str]  # without the files that cannot be read


class Read(TypedDict):
    """The answer is the next batch, which is empty at the end."""

    op: Literal["read"]
    folder: str
    wanted: list[Wanted]  # to be read after those that were asked for earlier


Request = Locate | Claim | Offer | Write | ListFiles | Digest | Read
