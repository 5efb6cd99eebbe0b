"""The requests that copy the job's code to a spare node, and that read a node for `top`."""

from typing import Literal, TypedDict

from .messages import Listing
from .queue import Resources
from .status import Pace


class ListSent(TypedDict):
    op: Literal["list_sent"]
    workdir: str


class Sent(TypedDict):
    """What --sync has put in the copy that contains the workdir."""

    name: str
    number: int
    inside: str | None  # the workdir's path inside the copy. None if it is not in a copy
    files: dict[str, str]  # path -> digest
    folders: list[str]
    changed: list[str]  # files that were sent, but are no longer the same
    ignored: list[str]


class ReadSent(TypedDict):
    op: Literal["read_sent"]
    workdir: str
    names: list[str]
    offset: int  # where to start in the first file


class SentBlock(TypedDict):
    sizes: list[int]  # the size of each piece in `data`, in the order of the requested names
    offset: int  # where the last of these files continues, or 0 if it is complete
    data: bytes


class ReadOverview(TypedDict):
    op: Literal["overview"]


class Glance(TypedDict):
    """What a job's agent tells another agent of the same machine."""

    paces: list[Pace]
    line: str  # the end of the latest output
    silence: float | None  # seconds since the latest output


class NodeOverview(TypedDict):
    resources: Resources | None
    problem: str | None  # why `resources` is None
    temperatures: dict[str, float]  # in degrees Celsius, by UUID
    ages: dict[str, float]  # in seconds, by a lease's file name or by pid
    jobs: list[Listing]  # this user's jobs that have a live agent
    glances: dict[str, Glance]  # by folder
