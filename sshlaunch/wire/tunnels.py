"""The request of --forward, which carries TCP connections through the link to a job's agent.

Each direction of a connection is a sequence of numbered blocks, one request at a time. A request
that is repeated after a reconnect gets the same answer and has no second effect, so no byte is
lost.
"""

from typing import Literal, TypedDict


class Forward(TypedDict):
    op: Literal["forward"]
    step: Literal["identify", "open", "read", "write", "close"]
    tunnel: str  # a random name for the TCP connection
    number: int  # to open: the port. To read or write: the block's number
    data: bytes  # the block to write. An empty one ends that direction


class Forwarded(TypedDict):
    data: bytes  # the block that was read; for `identify`, the id of the node's network stack
