"""The requests that start, steer and end an attempt, and the two rules by which a node says no."""

from __future__ import annotations

from .link import Done, Request, TypedDict
from .prepare import Port

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Sequence

    from .folder import Run
    from .status import Epoch, Marks, Result, Stack, Status, Stop


class PeerLink(TypedDict):
    address: str
    port: int  # 0 lets the hub choose
    secret: str
    node: int
    nnodes: int
    timeout: float
    ends_with_master: bool


class OpenHub(Request[Port]):
    link: PeerLink


class Process(TypedDict):
    rank: int
    env: dict[str, str]
    stdin: bool


class Warm(TypedDict):
    warm_server: str  # the warm server's folder
    preload: list[str]
    python: str | None  # the job's Python, if it has torch


class Start(Request[Done]):
    """Runs a command. With the defaults, it runs as for `exec`: alone, and leaving no record."""

    node: int
    argv: list[str]
    defaults: dict[str, str]
    env: dict[str, str]
    unset: list[str]
    processes: list[Process]
    allow: list[str]  # the checks that do not apply
    has_unsent_input: bool
    grace: float
    timeout: float | None
    spool_cap: int | None
    attempt: int = 0
    nnodes: int = 1
    per_rank: bool = False
    torchrun: bool = False
    hook: bool = False
    warm: Warm | None = None
    hang_timeout: float | None = None
    ends_with_master: bool = False
    run: Run | None = None
    watches_writes: bool = False  # the node reports when the job first writes in its folder
    detached: bool = False
    link: PeerLink | None = None
    neighbours: Sequence[tuple[int, str, int]] = ()  # a node's rank, address, and a port to try
    restart_data: str | None = None  # what a new coordinator needs. It is kept only in memory
    manifest: str | None = None  # in hex, for the job's record on the node


class AddToFunction(Request[Done]):
    """The next block of the archive of `sshlaunch.call`."""

    data: bytes


class Block(TypedDict):
    data: bytes


class ReadResult(Request[Block]):
    name: str
    offset: int
    size: int


class NoteWriters(Request[Done]):
    """Tells a node which others have outputs, since one that is lost later cannot be asked."""

    writers: list[int]


class FoundFiles(TypedDict):
    found: list[str]


class FindFiles(Request[FoundFiles]):
    names: list[str]  # absolute, or from the job's workdir


class StatusChanged(Request[Done]):
    status: Status


class Drained(Request[Done]):
    """The attempt is over, and all its output has been sent."""

    status: Status


class HoldOutput(Request[Done]):
    held: bool


class Steering(TypedDict):
    restart_data: str | None


class Steer(Request[Steering]):
    epoch: Epoch


class StopJob(Request[Done]):
    cause: Stop
    cancel: bool  # the user asked for the stop, so the sender need not be steering
    hurry: bool


class Conclude(Request[Done]):
    """Gives the node the verdict on its attempt."""

    result: Result
    everyone: bool  # all nodes have finished


class Release(Request[Done]):
    """Says that the launcher has stored the output."""

    is_last: bool  # no attempt will follow
    is_replaced: bool = False  # a spare replaces this node, so no later attempt will clean up here


class Stacks(TypedDict):
    stacks: list[Stack]


class ReadStacks(Request[Stacks]):
    pass


class Input(Request[Done]):
    token: str  # stays the same if the request is sent again
    debugger: int | None
    data: bytes


def objection_to_start(marks: Marks, attempt: int, epoch: Epoch) -> Stop | None:
    """Return why a coordinator of this epoch may not start this attempt, or None if it may."""
    if "stopped" in marks:
        return {"reason": "user", "code": marks["stopped"]}
    if marks.get("ended", -2) >= attempt - 1 or marks.get("epoch", epoch) > epoch:
        return {"reason": "lost", "detail": "another coordinator has taken the job over"}
    return None


def is_final(result: Result | None) -> bool:
    """A node keeps the first final verdict that it gets, so that all coordinators agree."""
    return result is not None and result["state"] != "restarting" and not result["unreached"]
