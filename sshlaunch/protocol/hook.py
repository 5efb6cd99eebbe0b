"""What reaches the agent through its Unix socket: mostly the hook's reports.

The agent asks the hook with an `op` of stack, exception, hold or leave.
"""

from typing import Literal, TypedDict

from .messages import Join
from .status import Error, Frame, Group, Torchrun


class HookGreeting(TypedDict):
    role: Literal["hook"]
    pid: int
    rank: int | None
    streams: list[int]


class DebuggerGreeting(TypedDict):
    role: Literal["debugger"]
    rank: int


class SessionGreeting(Join):
    role: Literal["link"]


class HookAnswer(TypedDict, total=False):
    op: Literal["answer"]
    id: int
    frames: list[Frame]
    error: Error | None


class TorchrunBegan(Torchrun):
    op: Literal["torchrun"]


class WorkerSpawned(TypedDict):
    op: Literal["spawned"]
    rank: int
    pid: int


class WorkerEnded(TypedDict):
    op: Literal["ended"]
    rank: int
    code: int


class GroupChanged(Group):
    op: Literal["joining", "world", "left"]


class Raised(Error):
    op: Literal["error"]


class Exiting(TypedDict):
    op: Literal["exiting"]


Greeting = HookGreeting | DebuggerGreeting | SessionGreeting
HookReport = (
    HookAnswer | TorchrunBegan | WorkerSpawned | WorkerEnded | GroupChanged | Raised | Exiting
)
