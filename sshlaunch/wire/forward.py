"""The requests of --forward, which carry TCP connections through the link to a job's agent.

Each direction of a connection is a sequence of numbered blocks, one request at a time. A request
that is repeated after a reconnect gets the same answer and has no second effect, so no byte is
lost.
"""

from __future__ import annotations

from .link import Done, Request, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Literal


BLOCK = 1 << 18
ABANDONED_SECONDS = 60.0


class Identity(TypedDict):
    machine: str  # the id of the node's network stack


class Identify(Request[Identity]):
    pass


class Forwarded(TypedDict):
    data: bytes  # the block that was read


class Forward(Request[Forwarded]):
    step: Literal["open", "read", "write"]
    tunnel: str  # a random name for the TCP connection
    number: int  # to open: the port. To read or write: the block's number
    data: bytes  # the block to write. An empty one ends that direction


class CloseTunnel(Request[Done]):
    tunnel: str
