"""The requests of --sync. The files themselves travel as in any other copy."""

from __future__ import annotations

from .link import Done, Request, TypedDict


class CopyState(TypedDict):
    """Times come from the node's clock, in nanoseconds."""

    number: int
    folder: str
    used: int  # when a job last started in it; 0 if none has
    outputs: int  # when a job last wrote in it; 0 if none has
    busy: bool  # a job is using the copy, and the copy differs from the requested files


class Copies(TypedDict):
    copies: list[CopyState]


class ListCopies(Request[Copies]):
    name: str
    files: dict[str, str]  # path -> digest


class FilesWanted(TypedDict):
    folder: str
    staging: str  # the folder to write the wanted files in
    wanted: list[str]
    diverted: bool  # the copy has become busy, so the job needs another


class OfferFiles(Request[FilesWanted]):
    name: str
    number: int  # the copy's number
    files: dict[str, str]


class FilesKept(TypedDict):
    kept: list[str]


class CommitFiles(Request[FilesKept]):
    links: dict[str, str]  # each symbolic link's target
    folders: list[str]
    folder_modes: dict[str, int]
    ignored: list[str]
    is_for_a_job: bool  # False for `check`, whose start must not count as a use of the copy


class LeaveCopy(Request[Done]):
    pass


class Sent(TypedDict):
    """What --sync has put in the copy that contains the workdir."""

    name: str
    number: int
    inside: str | None  # the workdir's path inside the copy. None if it is not in a copy
    files: dict[str, str]  # path -> digest
    folders: list[str]
    changed: list[str]  # files that were sent, but are no longer the same
    ignored: list[str]
    links: dict[str, str]
    copy: str


class ListSent(Request[Sent]):
    workdir: str
