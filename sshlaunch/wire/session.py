"""What every link to a node can do, and how a link reaches a job's agent."""

from __future__ import annotations

from .link import Done, Request, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .status import Epoch, Marks


class Clock(TypedDict):
    time: float


class Ping(Request[Clock]):
    """The answer has the node's monotonic clock."""

    patience: float  # a session with no job ends after this long a silence
    collected: int = 0  # how much of the job's output the launcher has


class Bye(Request[Done]):
    """Ends the link. The other side first removes what it has made for the link."""


class Joined(TypedDict):
    is_gone: bool  # the node has no such attempt


class Join(Request[Joined]):
    """Moves this link to the agent of an attempt. The marks and a status precede the answer."""

    folder: str
    creates: bool  # the attempt is new
    epoch: Epoch | None  # None for a client that only watches
    offset: int  # where in the output to begin
    orphan_timeout: float


class Adopt(Request[Done]):
    """Gives an agent a session's link. The agent answers only if it exits as that link ends."""

    fds: list[int]  # the link's two directions
    data: bytes  # what the session has read from it, starting with the `Join`


class Mark(Request[Done]):
    job: str
    marks: Marks  # to add to those on the node


class MarksChanged(Request[Done]):
    marks: Marks


class Claimed(TypedDict):
    first: int  # the number of the host that has left the marker


class Claim(Request[Claimed]):
    """Leaves a marker in a folder, so that hosts learn which of them share that folder."""

    folder: str
    marker: str
    number: int
