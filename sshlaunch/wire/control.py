"""The requests on the launcher: to a job's coordinator, to the queue, and from ssh's askpass."""

from __future__ import annotations

from .link import Done, Request, TypedDict

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Literal


class Check(Request[Done]):
    """Shows that the daemon is awake."""


class Underway(Request[Done]):
    """From a job's daemon to the command that has started it: the job runs on every node."""


class Coordinate(Request[Done]):
    """The first request to a job's daemon. Without a spec, it takes over an existing job."""

    spec: dict[str, Any] | None = None  # with the values of variables
    ssh: dict[str, Any] | None = None  # overrides the job's own ssh options
    reopen: bool = False  # look again at a job that ended without some of its nodes
    stop: tuple[int, bool] | None = None  # the exit status, and whether to skip the grace period


class Stop(Request[Done]):
    code: int
    hurry: bool


class PassInput(Request[Done]):
    debugger: tuple[int, int] | None  # a node and a rank
    data: bytes


class CatchUp(Request[Done]):
    pass


class StacksText(TypedDict):
    stacks: str


class ShowStacks(Request[StacksText]):
    pass


class Orders(TypedDict):
    """The data that the records of one batch do not store."""

    values: dict[str, str]  # of its variables, by their keys
    env: dict[str, str]  # the submitting command's variables, for logins and --on-end


class Scan(Request[Done]):
    """Has the queue read what is pending again."""

    orders: dict[str, Orders]  # by batch
    env: dict[str, str]
    awaits_places: bool  # the answer comes when the new jobs have theirs


class NoteStops(Request[Done]):
    """Has the queue drop the jobs that have lost their entries, and take in no new ones."""


class Trouble(TypedDict):
    batch: str
    kind: Literal["variables", "code", "host"]
    text: str
    hint: str


class Description(TypedDict):
    stamp: int  # the version stamp of the daemon's code
    reasons: dict[str, str]  # why each job waits
    troubles: list[Trouble]


class Describe(Request[Description]):
    env: dict[str, str]


class Answer(TypedDict):
    answer: str


class AskUser(Request[Answer]):
    ticket: str  # names the login
    kind: str
    prompt: str
