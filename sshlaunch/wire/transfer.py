"""The messages of `push` and `pull`. They go only to a node that runs our own release."""

from typing import Any, Literal, TypedDict

# A piece of a file: the file's name, mode, size and time; the piece's offset and length; whether
# the writer already has the piece, which is then not sent; and the file's CRC-32 up to the piece's
# end.
Piece = tuple[str, int, int, int, int, int, bool, int]
# A file to read: its name, size and time, and how much of that version the writer already has.
Wanted = tuple[str, int, int, int]
# A name, what is wrong with it, and whether a retry may help.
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
    to_make: list[str]  # if none exists, one of these is made
    home: str  # the launcher's home. If the node lacks that folder, the node's own home is used


class Located(TypedDict):
    path: str
    is_folder: bool


class Claim(TypedDict):
    """Leaves a marker in the folder, so that hosts can detect that they share the folder."""

    op: Literal["claim"]
    folder: str
    mode: int | None  # make the folder, with this mode, if it is missing
    mark: str
    number: int


class Claimed(TypedDict):
    first: int  # the number of the host that left the marker first


class Offer(TypedDict):
    """Offers entries to the writer, which creates the folders and links at once."""

    op: Literal["offer"]
    folder: str
    entries: list[PlainEntry]
    digests: dict[str, str]


class Needs(TypedDict):
    wanted: list[Wanted]
    doubtful: list[str]  # files with the same size but another time: offer them again with digests
    links: list[str]  # the links that were created
    problems: list[Problem]


class Write(Batch):
    op: Literal["write"]
    folder: str


class Written(TypedDict):
    problems: list[Problem]


class ListFiles(TypedDict):
    """This request is repeated until the answer has no entries."""

    op: Literal["list_files"]
    folder: str
    paths: list[str]
    age: float  # the job's age. Outside a synced copy, older files are not the job's output
    mark: str  # a subfolder that has this marker is the destination of the copy


class Listed(TypedDict):
    entries: list[PlainEntry]
    found: list[str]  # the requested paths that exist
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
    wanted: list[Wanted]  # files to read after the files that were requested earlier


Request = Locate | Claim | Offer | Write | ListFiles | Digest | Read
